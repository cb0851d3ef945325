"""Which form the CPU's kernels give a block that is reused. Sizes decide, never timings."""

from __future__ import annotations

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.processor import CACHE_LINE

#: CSR, as the block comes; and that of `cpu.panels`.
CSR, PANELS = "csr", "panels"
#: Wider rows of B take longer to copy than panels save, and A's bytes hardly count.
WIDEST_FOR_PANELS = CACHE_LINE
#: A smaller block is multiplied in less time than a call takes.
LEAST_FOR_PANELS = 1 << 13
#: Inspecting takes time and memory for each column.
_MOST_COLUMNS_PER_NONZERO = 32


def form_for(row_bytes: float) -> str:
    """For rows of the result that have so many bytes."""
    return PANELS if row_bytes <= WIDEST_FOR_PANELS else CSR


def suits_panels(block: Block) -> bool:
    return (
        block.nnz >= LEAST_FOR_PANELS
        and block.shape[1] <= _MOST_COLUMNS_PER_NONZERO * block.nnz
        and max(block.shape) < 2**31
    )
