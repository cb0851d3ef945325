"""Compile Numba functions into a disk cache that several processes can fill at once.

Numba numbers the cached variants of a function by reading its index file and adding
one, with no lock. Two workers that compile different variants at the same moment pick
the same number, and one later loads the other's machine code. Here every variant gets
a name of its own, and so an index of its own with one entry: racing writers then write
the same thing, and Numba replaces files atomically.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import time
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import compiler, untyped_passes
from numba.core.registry import cpu_target
from numpy.typing import DTypeLike

_PATIENCE = 15


def target_features() -> str:
    """LLVM's feature string for the CPU that Numba compiles for."""
    return str(cpu_target.target_context.codegen().magic_tuple()[2])


def vector_of(dtype: DTypeLike) -> Any:
    """Numba's type for an input, which off the wire may be read-only and misaligned."""
    item = numba.from_dtype(np.dtype(dtype))
    return numba.types.Array(item, 1, "C", readonly=True, aligned=False)


@functools.cache
def _fingerprint() -> str:
    # Numba watches only the file that defines a function, not its intrinsics' file.
    # The CPU is included for mixed clusters that share one installation.
    machine = cpu_target.target_context.codegen().magic_tuple()
    digest = hashlib.sha256(repr((numba.__version__, machine)).encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:12]


@contextlib.contextmanager
def _turn(name: str) -> Iterator[None]:
    """Wait a while for a process that is compiling the same, and so load its work.

    This only saves effort, so it does nothing where files can't be locked.
    """
    folder = Path(numba.config.CACHE_DIR or Path(__file__).with_name("__pycache__"))
    deadline = time.monotonic() + _PATIENCE
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            file = stack.enter_context((folder / f"{name}.lock").open("a"))
            while time.monotonic() < deadline:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.02)
        yield


class _PruningFirst(compiler.CompilerBase):
    """Drops the branches that a variant never takes before closures are inlined.

    Inlining is most of the time that Numba takes, and it would inline into those too.
    """

    def define_pipelines(self) -> list[Any]:
        passes = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        passes.add_pass_after(
            untyped_passes.DeadBranchPrune, untyped_passes.IRProcessing
        )
        passes.finalize()
        return [passes]


def compile_variant(
    decorator: Callable[..., Any],
    function: Callable[..., Any],
    signature: Any,
    variant: str,
    **options: Any,
) -> Any:
    """Compile ``function`` with ``numba.njit`` or ``numba.cfunc``, or load it.

    ``variant`` must differ whenever the signature or the function's closure does.
    """
    name = f"{function.__name__}_{variant}_{_fingerprint()}"
    renamed = types.FunctionType(
        function.__code__, function.__globals__, name, None, function.__closure__
    )
    renamed.__qualname__ = name
    options |= {"error_model": "numpy", "pipeline_class": _PruningFirst}
    try:
        with _turn(name):
            return decorator(signature, cache=True, **options)(renamed)
    except Exception:
        # No writable folder, a full disk or a damaged file. A real compilation error
        # is raised again by this second attempt.
        return decorator(signature, **options)(renamed)
