"""Compile this folder's CUDA C on first use, and launch its kernels."""

from __future__ import annotations

import functools
import re
from importlib import resources
from typing import Any

import cupy
import numpy as np

from dask_distspmm.kernels import compile_time

#: Threads in a block; the kernels are compiled for at most as many.
THREADS = 128


def source(file: str) -> str:
    """A file's text, with its includes inlined: CuPy's cache wouldn't see them change."""
    text = resources.files(__package__).joinpath(file).read_text()
    return re.sub(r'#include "(.+)"', lambda found: source(found[1]), text)


def kernel(file: str, name: str, options: tuple[str, ...] = ()) -> Any:
    """The function ``name`` of a CUDA file, compiled once for each device."""
    return _kernel(file, name, options, cupy.cuda.runtime.getDevice())


@functools.cache
@compile_time.timed()
def _kernel(file: str, name: str, options: tuple[str, ...], device: int) -> Any:
    return cupy.RawModule(code=source(file), options=options).get_function(name)


def launch(function: Any, threads: int, groups: int, *arguments: Any) -> None:
    """Run at least ``threads`` threads, for each of ``groups`` groups of columns.

    An argument is a contiguous device array, an integer, or None for a null pointer.
    """
    if threads:
        array = cupy.ndarray
        words = [x if isinstance(x, array) else _word(x) for x in arguments]
        function((-(-threads // THREADS), groups), (THREADS,), tuple(words))


@functools.lru_cache(1024)  # a loop gives the same ones in every hop
def _word(number: int | None) -> np.int64:
    return np.int64(number or 0)
