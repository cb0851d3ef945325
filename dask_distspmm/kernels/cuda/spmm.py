"""One block of A times rows of B, on the device."""

from __future__ import annotations

from typing import Any

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cuda.arrays import check_arithmetic, to_block
from dask_distspmm.kernels.cuda.choice import chosen_kernel
from dask_distspmm.kernels.cuda.edges import extremes
from dask_distspmm.kernels.reductions import identity
from dask_distspmm.kernels.rows import Rows


def multiply(
    block: Block,
    offset: int,
    rows: Rows,
    out: Any,
    *,
    accumulate: bool,
    team: Any = None,
    reduce: str = "sum",
) -> Any:
    """The count returned may be a 0-d device array, so that nothing waits for it."""
    height, columns = block.shape
    if (height, *rows.panel) != out.shape or not out.flags.c_contiguous:
        raise ValueError(
            f"chunks don't line up: a block of {height} rows times a panel of shape "
            f"{rows.panel} can't be added to a result of shape {out.shape}"
        )
    if offset < 0 or offset + columns > rows.total:
        raise ValueError(
            f"the sparse operand has {offset + columns} columns "
            f"but the dense one has {rows.total} rows"
        )
    check_arithmetic(out.dtype)
    if out.size and block.nnz and any(len(view) for view in rows.views):
        matrix = out.reshape(height, rows.width)
        operands = (to_block(block), offset, rows, matrix, accumulate)
        if reduce == "sum":
            return chosen_kernel(out.dtype)(*operands)
        return extremes(*operands, reduce)
    if out.size and not accumulate:
        out.fill(identity(reduce, out.dtype))
    return 0


class Repeated:
    """It takes no halo: devices share no memory, so a halo has a block of its own."""

    def __init__(self, block: Block, team: Any, dtype: Any, width: int) -> None:
        self.block = to_block(block)
        self.shape, self.nbytes = block.shape, block.nbytes

    @staticmethod
    def form_for(width: int) -> str:
        return "rows"

    def times(self, own: Any, out: Any, accumulate: bool = False) -> None:
        multiply(self.block, 0, Rows.of(own), out, accumulate=accumulate)
