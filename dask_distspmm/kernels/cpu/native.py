"""Compile the functions that `codegen` writes to machine code, with llvmlite.

The product's kernels are built this way, so that a product never waits for Numba to load.
"""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from dask_distspmm.kernels import compile_time
from dask_distspmm.kernels.cpu.codegen import define
from dask_distspmm.kernels.cpu.disk_cache import stored

#: The JIT engines, which own the machine code. None is ever dropped: threads that race
#: each load their own, and any of them may be running.
_engines: list[Any] = []


@functools.cache
def target() -> tuple[str, str, str]:
    """LLVM's triple, CPU name and features. Numba's environment variables override them."""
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
@compile_time.timed()
def compiled(emit: Callable[..., Any], count: int, *variant: Any) -> Any:
    """Compile or load the function that ``emit(*variant, code, *words)`` writes.

    The result is a ctypes function that takes ``count`` integers, returns an integer and
    releases the GIL. Its attribute ``address`` lets other kernels call it.
    """
    name = "_".join(map(str, (emit.__name__.strip("_"), *variant)))

    def build() -> bytes:
        module, machine = optimized(functools.partial(emit, *variant), count)
        return bytes(machine.emit_object(module))

    binary, machine = stored(name, (llvmlite.__version__, target()), build), _machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(binary))
    engine.finalize_object()
    entry = engine.get_function_address("kernel")
    function: Any = ctypes.CFUNCTYPE(*[ctypes.c_int64] * (count + 1))(entry)
    function.address = entry
    _engines.append(engine)
    return function


def optimized(emit: Callable[..., Any], count: int) -> tuple[Any, Any]:
    """Return the optimized LLVM module, and the target machine that can assemble it."""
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
