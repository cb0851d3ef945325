"""Which form the CPU's kernels give a block that is reused. Counts decide, not timings."""

from __future__ import annotations

from typing import NamedTuple

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.processor import CACHE_LINE

#: As the block comes, and as `cpu.panels` describes.
CSR, PANELS = "csr", "panels"
#: Panels take wider rows of B in strips of so many bytes, which stay in the cache.
STRIP_BYTES = CACHE_LINE
#: A smaller block is multiplied in less time than a call takes.
LEAST_FOR_PANELS = 1 << 13
#: Even an empty row takes room in a panel, and time.
_LEAST_PER_ROW = 1
#: Inspecting takes time and memory for each column.
_MOST_COLUMNS_PER_NONZERO = 32
#: What panels save at the end of a row, in what they save on a nonzero.
_ROW_SAVING = 4
#: With a `worth` of this, copying rows of B is a small part of a product.
AMPLE_WORTH = 8
#: Each strip reads rows of B and writes rows of C, which takes so many nonzeros for each
#: to repay. Fewer rows of B than the second number stay in the cache even if whole.
_LEAST_USES_OF_A_STRIP, _LEAST_COLUMNS_FOR_STRIPS = 16, 4096


class Rule(NamedTuple):
    """For panels that serve results with rows of about one size."""

    #: Strips go by their shape instead.
    least_worth: float = AMPLE_WORTH
    #: Whether a panel may have more rows of B than 16 bits can number.
    may_be_large: bool = False
    is_in_strips: bool = False

    def suits(self, block: Block) -> bool:
        """Whether it is worth inspecting."""
        return (
            block.nnz >= LEAST_FOR_PANELS
            and self.suits_shape(block.nnz, *block.shape)
            and block.shape[1] <= _MOST_COLUMNS_PER_NONZERO * block.nnz
            and max(block.shape) < 2**31
        )

    def suits_shape(self, nnz: float, rows: float, columns: float) -> bool:
        if self.is_in_strips:
            is_wide = columns >= _LEAST_COLUMNS_FOR_STRIPS
            return is_wide and nnz >= _LEAST_USES_OF_A_STRIP * rows
        return nnz >= _LEAST_PER_ROW * rows

    def pays(self, block: Block, copied: int, panels: int) -> bool:
        """For so many panels, which together copy so many rows of B."""
        if self.is_in_strips:
            return self.suits_shape(block.nnz, block.shape[0] + copied, copied / panels)
        return worth(block, copied) >= self.least_worth


def rule_for(row_bytes: float) -> Rule:
    if row_bytes <= STRIP_BYTES // 2:
        return Rule(2.5, may_be_large=True)
    return Rule(is_in_strips=row_bytes > STRIP_BYTES)


def worth(block: Block, copied: int) -> float:
    """What panels save for each of the rows of B that they copy."""
    return (block.nnz + _ROW_SAVING * block.shape[0]) / max(copied, 1)
