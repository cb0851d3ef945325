"""One block of A times rows of B, on the device."""

from __future__ import annotations

from typing import Any

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cuda import choice, own
from dask_distspmm.kernels.cuda.arrays import check_arithmetic, synchronize, to_block
from dask_distspmm.kernels.cuda.edges import semiring_product
from dask_distspmm.kernels.cuda.own import Variant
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
    combine: str = "multiply",
) -> Any:
    """As `cpu.multiply`. The count may be a 0-d device array, to avoid a wait for it."""
    rows.check_product(block.shape, offset, out)
    check_arithmetic(out.dtype)
    if out.size and block.nnz and any(len(view) for view in rows.views):
        matrix = out.reshape(len(out), rows.width)
        operands = (to_block(block), offset, rows, matrix, accumulate)
        if (reduce, combine) == ("sum", "multiply"):
            return choice.multiply(*operands)
        return semiring_product(*operands, reduce, combine)
    if out.size and not accumulate:
        out.fill(identity(reduce, out.dtype))
    return 0


class Repeated:
    """As `cpu.Repeated`, but without a halo: on a device, the halo has its own block.

    The launches are worked out once, since that may take longer than a hop's kernels.
    """

    def __init__(self, block: Block, team: Any, dtype: Any, width: int) -> None:
        values = block.data.astype(dtype, copy=False)
        self.block = to_block(Block(block.indptr, block.indices, values, block.shape))
        self.shape, self.nbytes = block.shape, self.block.nbytes
        self.launches: dict[Any, own.Launches | None] = {}
        synchronize()  # another loop may use it on another stream

    @staticmethod
    def form_for(dtype: Any, width: int) -> str:
        """The configured kernel's name, since the cached launches depend on it."""
        return choice.configured()

    def times(self, X: Any, out: Any, accumulate: bool = False) -> None:
        """Set or add to ``out`` the product with X.

        Both must be in C order, of the block's dtype and of matching shapes.
        """
        origin = X.data.ptr
        form = (X.shape, origin % 16, out.data.ptr % 16)
        if form not in self.launches:
            self.launches[form] = self._launches(Rows.of(X), out)
        if launches := self.launches[form]:
            launches.run(
                self.block.indices, origin, launches.row_bytes, out, accumulate
            )
        else:
            multiply(self.block, 0, Rows.of(X), out, accumulate=accumulate)

    def _launches(self, rows: Rows, out: Any) -> own.Launches | None:
        """Launches to reuse, or None unless our kernel runs with no lookup of addresses."""
        check_arithmetic(out.dtype)
        if not (out.size and self.block.nnz):
            return None
        variant = Variant.of(self.block, 0, rows, out)
        if variant.is_located or choice.chosen_kernel(variant) is not own.multiply:
            return None
        return own.Launches(self.block, variant, rows.width)
