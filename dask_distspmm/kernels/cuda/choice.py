"""Choose the product's kernel: the configured one, if it passes a check against SciPy."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import cupy
import dask.config
import numpy as np

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cuda import library, own
from dask_distspmm.kernels.cuda.arrays import to_block, to_device
from dask_distspmm.kernels.cuda.own import Variant
from dask_distspmm.kernels.cuda.packing import pack, rows_needed_by
from dask_distspmm.kernels.cuda.soundness import is_sound
from dask_distspmm.kernels.rows import Rows, TileFormat

Kernel = Callable[[Block, int, Rows, Any, bool], Any]

#: A kernel that fails its check gives way to the next. The last is never checked.
KERNELS: dict[str, Kernel] = {
    "distspmm": own.multiply,
    "cusparse": functools.partial(library.multiply, library.row_major),
    "cupy": functools.partial(library.multiply, library.plain),
}


def configured() -> str:
    name = dask.config.get("distspmm.gpu-kernel", "distspmm")
    if name not in (names := tuple(KERNELS)):
        raise ValueError(f"distspmm.gpu-kernel must be one of {names}, not {name!r}")
    return str(name)


def chosen_kernel(variant: Variant) -> Kernel:
    names = list(KERNELS)
    for name in names[names.index(configured()) : -1]:
        if is_sound(name, variant, functools.partial(_check, KERNELS[name])):
            return KERNELS[name]
    return KERNELS[names[-1]]


def multiply(block: Block, offset: int, rows: Rows, out: Any, accumulate: bool) -> Any:
    """`own.multiply`, but by the chosen kernel."""
    kernel = chosen_kernel(Variant.of(block, offset, rows, out))
    return kernel(block, offset, rows, out, accumulate)


def trial(variant: Variant) -> tuple[Block, Any, list[Rows]]:
    """Make a small test case that runs this variant of a kernel.

    Returns a block, a dense operand, and that operand's `Rows` for each step of the
    product. The block has empty, short and long rows, unsorted and with duplicates. The
    numbers are small integers, so any order of adding gives the same sums.
    """
    rng, total, dtype, width = (
        np.random.default_rng(0),
        300,
        variant.dtype,
        variant.width,
    )

    def numbers(*shape: int) -> np.ndarray:
        real, imaginary = rng.integers(-4, 5, (2, *shape))
        return (real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)

    indptr = np.cumsum([0, 0, 1, 3, 0, 700, 4, 33, 129, 0])
    indices = rng.integers(0, total, indptr[-1]).astype(variant.index_dtype)
    shape = (len(indptr) - 1, total)
    block = to_block(Block.of(indptr, indices, numbers(len(indices)), shape))
    dense = to_device(numbers(total, width))
    if not variant.is_located:
        return block, dense, [Rows.of(dense)]
    wanted, layout = (
        rows_needed_by([(block, 0)], total),
        TileFormat(0, (width,), dtype, True),
    )
    local = Rows([dense[:100]], [(0, 100)], total, layout)
    remote = Rows([dense[100:]], [(100, total)], total, layout)
    packed = Rows([pack(remote, wanted)], remote.spans, total, layout, wanted)
    return block, dense, [local, packed]


def _check(kernel: Kernel, variant: Variant) -> None:
    block, dense, steps = trial(variant)
    expected = block.to_scipy() @ dense.get()
    out = cupy.full(expected.shape, np.nan, variant.dtype)
    for times in (1, 2):  # the second adds to the first
        adds = ((rows, times + n > 1) for n, rows in enumerate(steps))
        used = sum(int(kernel(block, 0, rows, out, add)) for rows, add in adds)
        if used != block.nnz or not np.array_equal(out.get(), times * expected):
            raise ArithmeticError("its result differs from SciPy's")
