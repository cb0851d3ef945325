"""`from_scipy`, and the rule that chooses the heights of row blocks.

`prepare` and the file readers use the same rule, through `block_lengths`.
"""

from __future__ import annotations

import math
from numbers import Integral
from typing import Any

import dask.array as da
import dask.config
import numpy as np
import scipy.sparse
from dask.array.core import normalize_chunks
from dask.system import CPU_COUNT
from dask.tokenize import tokenize
from dask.utils import parse_bytes
from distributed.system import MEMORY_LIMIT

from dask_distspmm.kernels.backends import is_on_device
from dask_distspmm.kernels.blocks import Block, host_block
from dask_distspmm.kernels.checks import is_matrix, is_sparse
from dask_distspmm.plan.cuts import (
    LEAST_NONZEROS,
    Bounds,
    bounded_lengths,
    equal_lengths,
    spans,
)
from dask_distspmm.plan.room import usable
from dask_distspmm.plan.statistics import Footprint
from dask_distspmm.runtime.cluster.state import ClusterState, cluster_state
from dask_distspmm.runtime.device_transfer import moved_sparse
from dask_distspmm.runtime.graphs import on_top
from dask_distspmm.runtime.matrix import Matrix, MatrixLayer, ours
from dask_distspmm.runtime.operands import Operand

#: Some row boundaries, from 0 to the number of rows, and the nonzeros above each.
Profile = tuple[np.ndarray, np.ndarray]
#: The bytes assumed for a row of a product's result, since a block's height decides the
#: size of its result: 32 columns of float32 usually, and 256 at worst.
_ROW_BYTES, _WIDE_ROW_BYTES = 128, 1024
#: The most rows in a block, whatever the memory limit. Even an empty row takes memory.
TALLEST_BLOCK = 1 << 24
#: The most rows in a block if there is no cluster. The blocks may be stored, and must then
#: suit whichever cluster reads them.
_PORTABLE_ROWS = 1 << 17
#: Blocks get taller rather than more numerous than this, since each one costs tasks.
_MANY_BLOCKS = 4096


def from_scipy(M: Any, chunks: Any = "auto") -> da.Array:
    """Make a Dask array from a sparse matrix that is in memory.

    The matrix is checked and copied now. The columns that each chunk uses are noted, so
    that a product can skip the chunks of the dense operand that it doesn't need.

    Parameters
    ----------
    M : SciPy, pydata or cupyx sparse matrix
        Two-dimensional, in any format. A cupyx matrix is cut on the host, and its
        chunks go back to a GPU when they are computed.
    chunks : "auto", str, int, tuple or dict
        ``"auto"`` cuts whole rows into blocks of about equal nonzeros: enough for every
        worker, each within Dask's ``array.chunk-size``, and none so tall that its chunk of
        a result would fill a worker. A size such as ``"32MiB"`` replaces Dask's. An
        integer is the number of rows per block, -1 for all. A tuple or dict gives both
        axes, as in `dask.array.from_array`.

    Returns
    -------
    dask.array.Array
        Its chunks are ``csr_array``, or ``csr_matrix`` if ``M`` is a ``*_matrix``.

    Examples
    --------
    >>> import scipy.sparse
    >>> import dask_distspmm as dsp
    >>> dsp.from_scipy(scipy.sparse.eye_array(5), chunks=2).chunks
    ((2, 2, 1), (5,))
    """
    if not is_sparse(M):
        raise TypeError(f"from_scipy takes a sparse matrix, not {type(M).__name__}")
    if M.ndim != 2:
        raise ValueError(f"from_scipy takes a matrix, but this has shape {M.shape}")
    whole = host_block(M)
    chunks = _chunks(whole, chunks)
    kind = csr_kind(M)
    token = tokenize(whole.indptr, whole.indices, whole.data, chunks, kind.__name__)
    name = f"from-scipy-{token}"
    rows, columns = map(spans, chunks)
    layer, footprints = {}, {}
    for i, row_span in enumerate(rows):
        block_row = whole.rows(*row_span)
        for j, column_span in enumerate(columns):
            block = block_row.columns(*column_span)
            layer[name, i, j] = block.to_scipy(kind, copy=True)
            footprints[i, j] = Footprint.of(block.indptr, block.indices, block.shape[1])
    is_tidy = whole.to_scipy().has_canonical_format
    matrix = Matrix(footprints, counts_only=None if is_tidy else name)
    graph = on_top(name, MatrixLayer(layer, matrix))
    meta = kind((0, 0), dtype=whole.data.dtype)
    array = ours(da.Array(graph, name, chunks, meta=meta))
    return moved_sparse(Operand.of(array), meta, True) if is_on_device(M) else array


def csr_kind(like: Any) -> Any:
    """``csr_matrix`` if ``like`` is a ``*_matrix``, and else ``csr_array``."""
    return scipy.sparse.csr_matrix if is_matrix(like) else scipy.sparse.csr_array


def check_chunks(chunks: Any) -> None:
    is_count = isinstance(chunks, int | np.integer) and (chunks > 0 or chunks == -1)
    if not is_count and not isinstance(chunks, str):
        raise ValueError(
            "chunks must be 'auto', a size such as '32MiB', or a number of rows "
            f"(-1 for all), not {chunks!r}"
        )


def block_bounds(
    height: int, itemsize: int, cluster: ClusterState, size: str = "auto"
) -> Bounds:
    """The most rows and nonzeros in a block, for a chunk size of ``size``.

    On "auto", six blocks or their results fit in the smallest worker's usable memory.
    """
    given = dask.config.get("array.chunk-size") if size == "auto" else size
    most: float = parse_bytes(given)
    if most <= 0:
        raise ValueError(f"the chunk size must be positive, not {size!r}")
    limit = cluster.limits()[0]
    room = usable(limit if limit < math.inf else MEMORY_LIMIT) / 6
    rows = 1 << max(int(room / _WIDE_ROW_BYTES), 1).bit_length() - 1
    rows = rows if cluster.addresses else min(rows, _PORTABLE_ROWS)
    rows = min(max(rows, math.ceil(height / _MANY_BLOCKS)), TALLEST_BLOCK)
    return Bounds(rows, (min(most, room) if size == "auto" else most) / (4 + itemsize))


def block_lengths(
    profile: Profile,
    itemsize: int,
    chunks: str | int,
    cluster: ClusterState | None = None,
    least: int = LEAST_NONZEROS,
) -> tuple[int, ...]:
    """The heights of row blocks, for a ``chunks`` argument.

    On "auto", a matrix isn't cut into blocks with fewer than ``least`` nonzeros and rows.
    """
    height, nnz = int(profile[0][-1]), int(profile[1][-1])
    if not isinstance(chunks, str):
        return equal_lengths(height, height if chunks == -1 else int(chunks))
    cluster = cluster or cluster_state()
    bounds = block_bounds(height, itemsize, cluster, chunks)
    takers = len(cluster.addresses) or CPU_COUNT
    weight = nnz + height * _ROW_BYTES / (4 + itemsize)
    parts = takers * math.ceil(weight / bounds.nonzeros / takers)
    if chunks == "auto":
        parts = min(parts, (nnz + height) // min(least, math.ceil(bounds.nonzeros)))
    return bounded_lengths(*profile, max(min(parts, height), 1), bounds, takers)


def _chunks(whole: Block, chunks: Any) -> tuple[tuple[int, ...], ...]:
    """The ``chunks`` argument of `from_scipy`, as Dask's explicit chunk lengths."""
    if isinstance(chunks, str | Integral):
        chunks = (chunks, -1)
    if isinstance(chunks, dict) and set(chunks) <= {0, 1}:
        chunks = (chunks.get(0, -1), chunks.get(1, -1))
    if not isinstance(chunks, tuple | list) or len(chunks) != 2:
        raise ValueError(
            "chunks must be 'auto', a size such as '32MiB', a number of rows, "
            f"or a pair (rows, columns), not {chunks!r}"
        )
    rows, columns = chunks
    if isinstance(columns, str):
        columns = -1  # sizes are met by cutting rows
    if isinstance(rows, str):
        profile = (np.arange(whole.shape[0] + 1), whole.indptr)
        rows = block_lengths(profile, whole.data.itemsize, rows)
    for size, length in zip((rows, columns), whole.shape, strict=True):
        if isinstance(size, Integral) and size != -1 and size < min(length, 1):
            raise ValueError(f"chunk lengths must be positive or -1, not {size}")
    return normalize_chunks((rows, columns), whole.shape)
