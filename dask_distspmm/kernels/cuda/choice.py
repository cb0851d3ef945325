"""Which kernel multiplies: the configured one, once it has agreed with CuPy's product."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import cupy
import dask.config
import numpy as np

from dask_distspmm.kernels import compile_time
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cuda import library, own
from dask_distspmm.kernels.cuda.arrays import to_block, to_device
from dask_distspmm.kernels.cuda.packing import pack, rows_needed_by
from dask_distspmm.kernels.rows import Rows, TileFormat

Kernel = Callable[[Block, int, Rows, Any, bool], Any]

#: Each gives way to the next if it fails its check.
KERNELS: dict[str, Kernel] = {
    "distspmm": own.multiply,
    "cusparse": functools.partial(library.multiply, library.row_major),
    "cupy": functools.partial(library.multiply, library.plain),
}

_verdicts: dict[tuple[Any, ...], bool] = {}
_lock = threading.Lock()


def chosen_kernel(dtype: np.dtype[Any]) -> Kernel:
    names = list(KERNELS)
    name = dask.config.get("distspmm.gpu-kernel", names[0])
    if name not in names:
        raise ValueError(
            f"distspmm.gpu-kernel must be one of {tuple(names)}, not {name!r}"
        )
    for candidate in names[names.index(name) : -1]:
        if is_sound(candidate, dtype, functools.partial(_check, KERNELS[candidate])):
            return KERNELS[candidate]
    return KERNELS[names[-1]]


def is_sound(
    name: str, dtype: np.dtype[Any], check: Callable[[np.dtype[Any]], None]
) -> bool:
    """Whether a kernel passes its check on this device. Warns, once, if it doesn't."""
    key = (name, dtype, cupy.cuda.runtime.getDevice())
    with _lock:
        if key not in _verdicts:
            try:
                with compile_time.timed():
                    check(dtype)
            except MemoryError:
                raise  # says nothing of the kernel
            except Exception as error:
                _verdicts[key] = False
                warnings.warn(
                    f"the GPU kernel {name!r} failed its check in {dtype} and won't be "
                    f"used on device {key[2]}: {error!r}",
                    RuntimeWarning,
                    stacklevel=2,
                )
            else:
                _verdicts[key] = True
        return _verdicts[key]


def dropped() -> list[str]:
    """The kernels that have failed their check in this process."""
    return sorted({name for (name, *_), passed in _verdicts.items() if not passed})


def trials(dtype: np.dtype[Any]) -> Iterator[tuple[Block, Any, list[Rows]]]:
    """A block, a dense operand, and that as the rows of some steps.

    There are empty, short and long rows, unsorted and with duplicates; whole and packed
    tiles. The numbers are small integers, so any order of adding gives the same sums.
    """
    rng, total = np.random.default_rng(0), 300

    def numbers(*shape: int) -> np.ndarray:
        real, imaginary = rng.integers(-4, 5, (2, *shape))
        return (real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)

    indptr = np.cumsum([0, 0, 1, 3, 0, 700, 4, 33, 129, 0])
    indices = rng.integers(0, total, indptr[-1], "i4")
    shape = (len(indptr) - 1, total)
    block = to_block(Block.of(indptr, indices, numbers(len(indices)), shape))
    wanted = rows_needed_by([(block, 0)], total)
    for width in (3, 136, 128):
        dense = to_device(numbers(total, width))
        layout = TileFormat(0, (width,), dtype, True)
        local = Rows([dense[:100]], [(0, 100)], total, layout)
        remote = Rows([dense[100:]], [(100, total)], total, layout)
        packed = Rows([pack(remote, wanted)], remote.spans, total, layout, wanted)
        yield block, dense, [Rows.of(dense)]
        yield block, dense, [local, packed]


def _check(kernel: Kernel, dtype: np.dtype[Any]) -> None:
    for block, dense, steps in trials(dtype):
        expected = cupy.empty((block.shape[0], dense.shape[1]), dtype)
        library.plain(block, dense, expected, False)
        out = cupy.full(expected.shape, np.nan, dtype)
        used = sum(int(kernel(block, 0, x, out, n > 0)) for n, x in enumerate(steps))
        if used != block.nnz or not np.array_equal(out.get(), expected.get()):
            raise ArithmeticError("its result differs from CuPy's csr @ dense")
