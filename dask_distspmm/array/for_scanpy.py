"""What scanpy asks of a Dask array, and what would be refused to anyone else.

Its functions say that they make a dense array, and take no advice from an error.
"""

from __future__ import annotations

from typing import Any

import dask.array as da
import dask.config
import numpy as np
from dask.utils import parse_bytes

from dask_distspmm.array import indexing
from dask_distspmm.array.blockwise import check_sizes, dense
from dask_distspmm.array.cures import is_called_by
from dask_distspmm.array.rechunk import concatenate, rechunked
from dask_distspmm.plan.cuts import split_lengths


def is_scaling() -> bool:
    """``sc.pp.scale`` subtracts the means, and with a mask it assigns rows."""
    return is_called_by("scanpy.preprocessing._scale")


def is_tabulating() -> bool:
    """``sc.get.obs_df`` takes the genes that a plot shows."""
    return is_called_by("scanpy.get")


def in_small_dense_chunks(A: da.Array) -> da.Array:
    """Chunks that were cut by their nonzeros may be far too large once they are dense."""
    check_sizes(A)
    size = parse_bytes(dask.config.get("array.chunk-size"))
    most = max(size // (8 * max(*A.chunks[1], 1)), 1)
    rows = split_lengths(A.chunks[0], lambda _: most)
    return dense(rechunked(A, (rows, A.chunks[1])))


def with_rows(A: da.Array, mask: Any, rows: da.Array) -> da.Array:
    """A after ``A[mask] = rows``."""
    mask = np.asarray(mask)
    both = concatenate([indexing.getitem(A, ~mask), rows.astype(A.dtype)])
    return indexing.getitem(both, np.argsort(np.argsort(mask, kind="stable")))
