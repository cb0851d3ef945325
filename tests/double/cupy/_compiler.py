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
            f'extern "C" int run_{name}(long long* shape, long long* words) '
            f"{{ return run({name}, shape, words); }}\n"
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
        run = getattr(self._library, f"run_{name}")

        def launch(grid, block, args):
            (blocks, groups), (threads,) = grid, block
            if not (
                0 < blocks < 2**31
                and 0 < groups < 2**16
                and threads in range(32, 1025, 32)
            ):
                raise RuntimeError(f"invalid configuration: {grid}, {block}")
            # The order changes from launch to launch, which exposes races.
            backwards = next(_launches) % 3 == 0
            shape = np.array([blocks, groups, threads, len(args), backwards], "i8")
            words = np.array([*map(_word, args)], "i8")
            if status := run(shape.ctypes, words.ctypes):
                raise RuntimeError(f"{name}: {_FAULTS[status]}")

        return launch
