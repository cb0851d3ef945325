"""Turn emitted functions into machine code, which is kept on disk for other processes.

A product's kernels come this way, so that it never waits for Numba to load. A file is
named for the kernels' source and the processor, is replaced whole, and ends with its
checksum. So any number of workers, on mixed machines, may share one folder.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib import resources
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from dask_distspmm.kernels import compile_time
from dask_distspmm.kernels.cpu.codegen import define

_PATIENCE, _CHECKSUM = 15, 32
#: They own the code. Threads that race each load their own, and any may be running.
_engines: list[Any] = []


@functools.cache
def target() -> tuple[str, str, str]:
    """LLVM's triple, processor and features. Numba's variables can name others."""
    name = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    features = "" if name == "generic" else llvm.get_host_cpu_features().flatten()
    features = os.environ.get("NUMBA_CPU_FEATURES", features)
    return llvm.get_process_triple(), name, features


def registers() -> tuple[int, int]:
    """The bytes of a vector register, and how many there are."""
    triple, _, features = target()
    if not triple.startswith("x86"):
        return 16, 32
    found = features.split(",")
    return (64, 32) if "+avx512f" in found else (32 if "+avx" in found else 16, 16)


@functools.cache
def fingerprint() -> str:
    """Of all that the machine code depends on."""
    digest = hashlib.sha256(repr((llvmlite.__version__, target())).encode())
    kernels = resources.files("dask_distspmm.kernels")
    for folder in (kernels, kernels / "cpu"):
        for source in sorted(folder.iterdir(), key=lambda file: file.name):
            digest.update(source.read_bytes() if source.name.endswith(".py") else b"")
    return digest.hexdigest()[:12]


@contextlib.contextmanager
def turn(path: Path) -> Iterator[None]:
    """Wait a while for a process that is compiling the same, and so load its work.

    This only saves effort, so it does nothing where files can't be locked.
    """
    deadline = time.monotonic() + _PATIENCE
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            file = stack.enter_context(path.with_suffix(".lock").open("a"))
            while time.monotonic() < deadline:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.02)
        yield


@functools.cache
@compile_time.timed()
def compiled(emit: Callable[..., Any], count: int, *variant: Any) -> Any:
    """The C function of ``count`` integers that ``emit(*variant, code, *words)`` writes.

    It returns an integer, and holds no GIL. Its own address is its ``address``.
    """
    name = "_".join(map(str, (emit.__name__.strip("_"), *variant, fingerprint())))

    def build() -> bytes:
        module, machine = optimized(functools.partial(emit, *variant), count)
        return bytes(machine.emit_object(module))

    binary, machine = _stored(f"{name}.o", build), _machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(binary))
    engine.finalize_object()
    entry = engine.get_function_address("kernel")
    function: Any = ctypes.CFUNCTYPE(*[ctypes.c_int64] * (count + 1))(entry)
    function.address = entry
    _engines.append(engine)
    return function


def optimized(emit: Callable[..., Any], count: int) -> tuple[Any, Any]:
    """LLVM's module, and the machine that makes an object or assembly of it."""
    machine, source = _machine(), ir.Module()
    define(source, "kernel", emit, count)
    module = llvm.parse_assembly(str(source))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2))
    passes.getModulePassManager().run(module, passes)
    return module, machine


def _machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, name, features = target()
    architecture = llvm.Target.from_triple(triple)
    return architecture.create_target_machine(name, features, jit=True)


def _folders() -> list[Path]:
    """Any may hold a kernel. A new one goes to the first that can be written."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen, "dask_distspmm")]
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [Path(__file__).with_name("__pycache__"), Path(home, "dask_distspmm")]


def _stored(name: str, build: Callable[[], bytes]) -> bytes:
    paths = [folder / name for folder in _folders()]
    if binary := next(filter(None, map(_read, paths)), None):
        return binary
    for path in paths:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch, turn(path):
                if found := _read(path):
                    return found
                binary, fresh = binary or build(), Path(scratch, name)
                fresh.write_bytes(binary + hashlib.sha256(binary).digest())
                fresh.replace(path)
                break
    return binary or build()


def _read(path: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        binary, checksum = content[:-_CHECKSUM], content[-_CHECKSUM:]
        if hashlib.sha256(binary).digest() == checksum:
            return binary
    return None
