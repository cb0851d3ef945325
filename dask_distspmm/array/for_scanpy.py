"""Operations that our arrays allow only when scanpy calls them.

Those functions of scanpy are documented to make a dense array, and their user couldn't
follow the advice in our errors.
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
    """Whether ``sc.pp.scale`` is calling. It subtracts means, and may assign rows."""
    return is_called_by("scanpy.preprocessing._scale")


def is_tabulating() -> bool:
    """Whether ``sc.get`` is calling, as it does to fetch the genes that a plot shows."""
    return is_called_by("scanpy.get")


def in_small_dense_chunks(A: da.Array) -> da.Array:
    """A made dense, after its rows are recut to fit Dask's ``array.chunk-size``.

    Chunks that were sized by their nonzeros may be far too large once they are dense.
    """
    check_sizes(A)
    size = parse_bytes(dask.config.get("array.chunk-size"))
    most = max(size // (8 * max(*A.chunks[1], 1)), 1)
    rows = split_lengths(A.chunks[0], lambda _: most)
    return dense(rechunked(A, (rows, A.chunks[1])))


def with_rows(A: da.Array, mask: Any, rows: da.Array) -> da.Array:
    """The matrix that ``A[mask] = rows`` would leave in A."""
    mask = np.asarray(mask)
    both = concatenate([indexing.getitem(A, ~mask), rows.astype(A.dtype)])
    return indexing.getitem(both, np.argsort(np.argsort(mask, kind="stable")))
