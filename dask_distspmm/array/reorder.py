"""`reorder`: renumber a graph so that few of its edges join different workers."""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np

from dask_distspmm.array.creation import csr_kind, from_scipy
from dask_distspmm.array.prepare import collected
from dask_distspmm.compat import dask_private
from dask_distspmm.kernels.blocks import host_block
from dask_distspmm.kernels.checks import is_sparse
from dask_distspmm.plan.partition import partition
from dask_distspmm.runtime.cluster.state import cluster_state
from dask_distspmm.runtime.cluster.topology import Topology
from dask_distspmm.runtime.operands import Operand

#: How many parts are made if the cluster is unknown. They divide evenly among any number of
#: workers that is a power of two, up to this.
_PARTS = 64


def reorder(A: Any, topology: Topology | None = None) -> tuple[da.Array, np.ndarray]:
    """Reorder a square matrix so that its products move few rows. Needs ``pymetis``.

    METIS divides the graph among the nodes, and each node's share among its workers,
    with equal nonzeros. That happens now, on the client, which needs about 100 bytes for
    each nonzero.

    Parameters
    ----------
    A : Dask array of sparse chunks, or a sparse matrix in memory
    topology : Topology, optional
        By default, that of the running cluster. With neither, the order suits any number
        of workers that is a power of two, up to 64.

    Returns
    -------
    A2 : dask.array.Array
        ``A[order][:, order]``, on the host, with a block for each worker.
    order : numpy.ndarray
        So ``A2 @ X[order]`` is ``(A @ X)[order]``.

    Examples
    --------
    >>> import scipy.sparse
    >>> import dask_distspmm as dsp
    >>> A = scipy.sparse.csr_array([[1, 0, 1, 0], [0, 1, 0, 1]] * 2)
    >>> A2, order = dsp.reorder(A, dsp.Topology(1, 2))
    >>> order
    array([0, 2, 1, 3])
    """
    if not isinstance(A, da.Array) and not is_sparse(A):
        raise TypeError(f"reorder takes a sparse matrix, not {type(A).__name__}")
    if topology is not None and not isinstance(topology, Topology):
        raise TypeError(f"topology must be a Topology, not {type(topology).__name__}")
    _check_square(A.shape)
    if isinstance(A, da.Array):
        kind, M = csr_kind(dask_private.meta_of(A)), collected(Operand.of(A))
    else:
        kind, M = csr_kind(A), host_block(A).to_scipy()
    _check_square(M.shape)
    network = topology or cluster_state().network
    anywhere = topology is None and network.workers == 1
    parts = partition(M, (_PARTS,) if anywhere else network.sizes)
    order = parts.argsort(kind="stable")
    positions = np.empty(len(order), M.indices.dtype)
    positions[order] = np.arange(len(order))
    rows = M[order]
    reordered = kind((rows.data, positions[rows.indices], rows.indptr), shape=M.shape)
    reordered.sort_indices()
    lengths = tuple(np.bincount(parts, minlength=network.workers).tolist())
    return from_scipy(reordered, "auto" if anywhere else (lengths, -1)), order


def _check_square(shape: tuple[float, ...]) -> None:
    if len(shape) != 2 or abs(shape[0] - shape[1]) > 0:  # NaN may be anything
        raise ValueError(f"reorder takes a square matrix, but this has shape {shape}")
