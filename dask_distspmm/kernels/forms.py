"""Decide whether the CPU keeps a reused block as CSR, or converts it to `cpu.panels`.

Only counts decide, never timings, so a block gets the same form in every run.
"""

from __future__ import annotations

from typing import NamedTuple

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.processor import CACHE_LINE

#: The form in which a block arrives.
CSR = "csr"
#: The form that `cpu.panels` describes.
PANELS = "panels"
#: Panels multiply wider rows of B in strips of this many bytes, which stay in the cache.
STRIP_BYTES = CACHE_LINE
#: A block of fewer nonzeros is multiplied in less time than the call itself takes.
LEAST_FOR_PANELS = 1 << 13
#: The least mean number of nonzeros in a row. Even an empty row costs a panel room and
#: time.
_LEAST_PER_ROW = 1
#: Building panels takes time and memory for each column, whether it is used or not.
_MOST_COLUMNS_PER_NONZERO = 32
#: Panels save as much time at the end of each row as on this many nonzeros.
_ROW_SAVING = 4
#: At this `worth`, copying rows of B is a small part of a product.
AMPLE_WORTH = 8
#: Each strip reads rows of B and writes rows of C. It takes this many nonzeros for each
#: such row to repay that.
_LEAST_USES_OF_A_STRIP = 16
#: Fewer rows of B stay in the cache even when whole, so strips would gain nothing.
_LEAST_COLUMNS_FOR_STRIPS = 4096


class Rule(NamedTuple):
    """When panels pay, for results whose rows have about one size. See `rule_for`."""

    #: The `worth` that panels need. Strips are judged by `suits_shape` instead.
    least_worth: float = AMPLE_WORTH
    #: Whether a panel may have more rows of B than 16 bits can number.
    may_be_large: bool = False
    #: Whether rows of B are wider than `STRIP_BYTES`.
    is_in_strips: bool = False

    def suits(self, block: Block) -> bool:
        """Whether panels might pay, judging by the block's size alone."""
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
        """Whether ``panels`` panels pay, if they copy ``copied`` rows of B in all."""
        if self.is_in_strips:
            return self.suits_shape(block.nnz, block.shape[0] + copied, copied / panels)
        return worth(block, copied) >= self.least_worth


def rule_for(row_bytes: float) -> Rule:
    """The rule for a product whose result has ``row_bytes`` bytes in each row."""
    if row_bytes <= STRIP_BYTES // 2:
        return Rule(2.5, may_be_large=True)
    return Rule(is_in_strips=row_bytes > STRIP_BYTES)


def worth(block: Block, copied: int) -> float:
    """The work that panels speed up, in nonzeros, for each row of B that they copy."""
    return (block.nnz + _ROW_SAVING * block.shape[0]) / max(copied, 1)
