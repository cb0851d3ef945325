"""Compile Numba functions into a disk cache that several processes can fill at once.

Numba numbers the cached variants of a function by reading its index file and adding
one, with no lock. Two workers that compile different variants at the same moment pick
the same number, and one later loads the other's machine code. Here every variant gets
a name of its own, and so an index of its own with one entry: racing writers then write
the same thing, and Numba replaces files atomically.
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numpy.typing import DTypeLike

from dask_distspmm.kernels import compile_time
from dask_distspmm.kernels.cpu.native import fingerprint, turn


def vector_of(dtype: DTypeLike) -> Any:
    """Numba's type for an input, which off the wire may be read-only and misaligned."""
    item = numba.from_dtype(np.dtype(dtype))
    return numba.types.Array(item, 1, "C", readonly=True, aligned=False)


@compile_time.timed()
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
    # Numba watches only the file that defines a function, not its intrinsics' file.
    name = f"{function.__name__}_{variant}_{numba.__version__}_{fingerprint()}"
    name = name.replace(".", "_")
    renamed = types.FunctionType(
        function.__code__, function.__globals__, name, None, function.__closure__
    )
    renamed.__qualname__ = name
    options["error_model"] = "numpy"
    # With no writable folder or a full disk, there is no cache. A real compilation error
    # is raised again by the last attempt.
    with contextlib.suppress(Exception):
        cache = FunctionCache(renamed)
        with turn(Path(cache.cache_path, name)):
            try:
                return decorator(signature, cache=True, **options)(renamed)
            except Exception:
                cache.flush()  # it may have been damaged
                return decorator(signature, cache=True, **options)(renamed)
    return decorator(signature, **options)(renamed)
