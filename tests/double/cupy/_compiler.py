"""`RawModule`: CUDA C, built by g++ against ``emulator.h``."""

import ctypes
import functools
import hashlib
import itertools
import os
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from cupy._array import ndarray
from cupy._memory import watched
from cupy._streams import get_current_stream, settings

_HERE = Path(__file__).parents[1]
_FAULTS = {
    1: "misaligned address",
    2: "wrong number of arguments",
    3: "divergent shuffle",
}
_launches = itertools.count()


@functools.cache
def _library(code, options):
    names = re.findall(r"__global__ void (?:__launch_bounds__\(.+?\) )?(\w+)", code)
    program = (_HERE / "emulator.h").read_text() + code
    for name in names:
        program += (
            f'extern "C" int run_{name}(long long* shape, long long* words, Watch* all) '
            f"{{ return run({name}, shape, words, all); }}\n"
        )
    command = ["g++", "-std=c++17", "-O1", "-fno-strict-aliasing", "-shared", "-fPIC"]
    command += [*options, *os.environ.get("DISTSPMM_EMULATOR_FLAGS", "").split()]
    digest = hashlib.sha256(repr((program, command)).encode()).hexdigest()
    built = _HERE / "__pycache__" / f"{digest}.so"
    if not built.exists():
        built.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=built.parent) as folder:
            fresh = Path(folder, "kernel.so")
            command += ["-x", "c++", "-", "-o", fresh]
            subprocess.run(command, input=program, text=True, check=True)
            fresh.replace(built)
    return ctypes.CDLL(str(built))


def _word(argument):
    if isinstance(argument, ndarray) and argument.flags.c_contiguous:
        return argument.data.ptr
    if isinstance(argument, np.int64):
        return argument
    raise TypeError(f"a kernel was given {argument!r}")


class RawModule:
    def __init__(self, *, code, options=()):
        self._library = _library(code, options)

    def get_function(self, name):
        if name == os.environ.get("DISTSPMM_DOUBLE_FAILS"):
            raise RuntimeError(f"{name} doesn't compile")
        run = getattr(self._library, f"run_{name}")

        def launch(grid, block, args):
            get_current_stream()._launch(name)
            if settings.idle:
                return
            (blocks, groups), (threads,) = grid, block
            if not (
                0 < blocks < 2**31
                and 0 < groups < 2**16
                and threads in range(32, 1025, 32)
            ):
                raise RuntimeError(f"invalid configuration: {grid}, {block}")
            # The order changes from launch to launch, which exposes races.
            backwards = next(_launches) % 3 == 0
            allocations = watched()
            counts = (len(args), backwards, len(allocations))
            shape = np.array([blocks, groups, threads, *counts], "i8")
            words = np.array([*map(_word, args)], "i8")
            watches = np.zeros((len(allocations), 3, 2), "i8")
            for watch, allocation in zip(watches, allocations, strict=True):
                watch[0] = allocation.bounds()
            if status := run(shape.ctypes, words.ctypes, watches.ctypes):
                raise RuntimeError(f"{name}: {_FAULTS[status]}")
            # `run` has left, for each argument, whether it points to what may be written.
            for argument, writes in zip(args, words.tolist(), strict=True):
                if isinstance(argument, ndarray):
                    argument._access(bool(writes))
            for watch, allocation in zip(watches.tolist(), allocations, strict=True):
                for writes, (low, high) in enumerate(watch[1:]):
                    if high:
                        allocation.access(low, high, bool(writes))

        return launch
