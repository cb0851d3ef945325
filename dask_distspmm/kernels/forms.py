"""Which form the CPU's kernels give a block that is reused. Counts decide, not timings."""

from __future__ import annotations

from typing import NamedTuple

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.processor import CACHE_LINE

#: As the block comes, and as `cpu.panels` describes.
CSR, PANELS = "csr", "panels"
#: Wider rows of B take longer to copy than panels save, and A's bytes hardly count.
WIDEST_FOR_PANELS = CACHE_LINE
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


class Rule(NamedTuple):
    """For panels that serve results with rows up to some size."""

    least_worth: float
    #: Whether a panel may have more rows of B than 16 bits can number.
    may_be_large: bool


def rule_for(row_bytes: float) -> Rule | None:
    """None where panels never pay."""
    if row_bytes <= WIDEST_FOR_PANELS // 2:
        return Rule(2.5, True)
    return Rule(AMPLE_WORTH, False) if row_bytes <= WIDEST_FOR_PANELS else None


def worth(block: Block, copied: int) -> float:
    """What panels save for each of the rows of B that they copy."""
    return (block.nnz + _ROW_SAVING * block.shape[0]) / max(copied, 1)


def suits_panels(block: Block) -> bool:
    return (
        block.nnz >= max(LEAST_FOR_PANELS, _LEAST_PER_ROW * block.shape[0])
        and block.shape[1] <= _MOST_COLUMNS_PER_NONZERO * block.nnz
        and max(block.shape) < 2**31
    )
