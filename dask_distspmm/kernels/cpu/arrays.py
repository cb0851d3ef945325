"""The host's versions of `cuda.arrays`, most of which have nothing to do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_distspmm.kernels.blocks import Block


def meta(ndim: int, dtype: np.dtype[Any]) -> np.ndarray:
    """The meta of a result."""
    return np.empty((0,) * ndim, dtype)


def occupied_rows(blocks: Sequence[Block]) -> np.ndarray:
    """The rows in which any of some blocks, side by side, has an entry."""
    occupied = np.zeros(blocks[0].shape[0], bool)
    for block in blocks:
        occupied |= block.indptr[1:] > block.indptr[:-1]
    return np.flatnonzero(occupied)


def row_numbers(rows: np.ndarray) -> np.ndarray:
    """Prepare row numbers that `take_rows` or `add_rows` will be given many times."""
    return rows


def synchronize() -> None:
    """Wait for the work that this thread has launched, so that its results can be sent."""
