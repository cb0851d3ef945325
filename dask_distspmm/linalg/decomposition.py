"""`svd`: find the singular vectors of the shorter side, and derive the factors from them.

A matrix in memory is decomposed by an `SvdSearch` under `spmd`. For a lazy matrix, which
may not fit, the search runs on the client and each pass is a Dask computation with a
small result. A tall matrix with few columns needs no search if its `Gram` matrix is
accurate enough.
"""

from __future__ import annotations

import operator
import warnings
from typing import Any

import dask.array as da
import numpy as np

from dask_distspmm.array.blockwise import as_matrix, as_our_matrix, check_sizes
from dask_distspmm.array.loop_memory import Needs
from dask_distspmm.array.shares import room_in_a_loop, room_of
from dask_distspmm.array.spmd import run_loop
from dask_distspmm.compat import dask_private
from dask_distspmm.kernels.backends import backend, is_on_device, namespace
from dask_distspmm.kernels.checks import computing_dtype, floating
from dask_distspmm.linalg.budget import ClientBudget, MemoryUse, RankBudget
from dask_distspmm.linalg.centred import Centred, computed
from dask_distspmm.linalg.columns import ColumnMoments
from dask_distspmm.linalg.gram import Gram, is_narrow
from dask_distspmm.linalg.singular import SvdRequest, SvdResult, SvdSearch, basis_sizes
from dask_distspmm.linalg.spaces import Space, double_of
from dask_distspmm.plan.cuts import split_lengths
from dask_distspmm.runtime.spmd.progress import Progress
from dask_distspmm.runtime.spmd.share import Share, context_of

#: Copies of the shorter side's k vectors that the client makes on the way to the factors.
_CLIENT_COPIES = 5
#: The largest fraction of a process's memory that one chunk of U, or of a product, may
#: take.
_CHUNK_SHARE = 1 / 8


def svd(
    A: Any,
    k: int,
    center: bool = False,
    *,
    scale: bool = False,
    seed: int | np.random.Generator | None = 0,
    tol: float = 1e-3,
    max_passes: int = 100,
) -> tuple[da.Array, da.Array, da.Array]:
    """The ``k`` largest singular values of a sparse matrix, and their vectors.

    This call is not lazy. Each iteration is a pass over A, so `prepare` A first if it
    fits in the cluster's memory. The search holds about ``15 * (k + 16)`` vectors as long
    as A's shorter side, on the workers or, for a lazy A, on the client. If memory is short
    it holds as few as ``10 * k``, and takes more passes. The singular vectors of the
    longer side are returned lazily.

    A tall matrix of whole rows and few columns, such as up to 3,000 for ``k=50``, usually
    takes only one pass, which makes the dense ``A' A``. Preparing it then gains nothing.

    Parameters
    ----------
    A : Dask array of sparse or dense chunks, or a sparse matrix in memory
    k : int
        The number of singular values, from 1 to the length of A's shorter side.
    center : bool
        Whether to decompose A minus each column's mean, as PCA does. A stays sparse.
    scale : bool
        Whether each column is divided by its standard deviation, with ``ddof=1``. A
        constant column is left undivided. A stays sparse.
    seed : int, numpy.random.Generator or None
        The seed of the random starting vectors. None gives new ones at each call.
    tol : float
        The search stops once ``|A' u - s v| <= tol * s`` for each triplet, and no larger
        value can have been missed by more than ``tol``. The values are then usually right
        to about ``tol ** 2``. Values far below the largest take more passes, and float64.
    max_passes : int
        After this many passes, the best result so far is returned with a warning.

    Returns
    -------
    U, s, Vt : dask.array.Array
        ``s`` is in descending order, and ``(U * s) @ Vt`` is the best approximation of
        rank k. Each vector of the shorter side has its largest entry positive. The vectors
        are orthonormal, even where a value is 0. A `RuntimeWarning` is given if rounding
        in float64 leaves a value in doubt.

    Raises
    ------
    ValueError
        If the vectors don't fit in memory, or a number isn't finite.

    Examples
    --------
    >>> import scipy.sparse
    >>> import dask_distspmm as dsp
    >>> A = scipy.sparse.csr_array([[0, 4.0], [3, 0], [0, 3]])
    >>> U, s, Vt = dsp.svd(A, 2)
    >>> s.compute().round(6)
    array([5., 3.])
    >>> U, s, Vt = dsp.svd(A, 2, center=True, scale=True)
    >>> (s**2 / (3 - 1)).compute().round(3)  # the variances of scaled PCA
    array([1.971, 0.029])
    """
    A, k = as_matrix(A, "svd"), operator.index(k)
    check_sizes(A)
    height, width = A.shape
    if not 1 <= k <= min(height, width):
        raise ValueError(
            f"k must be from 1 to {min(height, width)} for a matrix of shape "
            f"{height, width}, not {k}"
        )
    if not tol >= 0 or max_passes < 1:
        raise ValueError("tol must be at least 0, and max_passes at least 1")
    if not isinstance(scale, bool | np.bool_):
        raise TypeError(
            f"scale must be True or False, not {type(scale).__name__}: for factors of "
            "your own, use dsp.scale(A, cols=...)"
        )
    rng, dtype, is_wide = np.random.default_rng(seed), floating(A.dtype), height < width
    how = (tol, max_passes, rng, computing_dtype(dtype), height, is_wide)
    wanted = SvdRequest(k, center, *how)
    client = _checked_budget(A, wanted)
    gram = Gram.of(A) if is_narrow(A, k, client.room) else None
    if scale:
        wanted = wanted.scaled(gram.columns(A) if gram else ColumnMoments.of(A))
    solved = gram.solved(wanted) if gram else None
    del gram
    V, means, found = solved or _search(A, wanted, client)
    if found.doubt:
        warnings.warn(found.doubt, RuntimeWarning, stacklevel=2)
    values, working = found.values, V.dtype
    matrix = Centred(_in_short_chunks(A, k * V.itemsize), means, wanted.factors)
    V = V.astype(double_of(working), copy=False) @ found.rotation
    largest = V[np.abs(V).argmax(axis=0), np.arange(k)]
    V *= np.abs(largest) / largest
    inverses = np.divide(1, values, out=np.zeros(k), where=values > 0)
    U = (matrix.T if is_wide else matrix).times((V * inverses).astype(working))
    U = _complete_basis(U, int(np.count_nonzero(values))).astype(dtype)
    small = [values.astype(np.finfo(dtype).dtype), V.conj().T.astype(dtype)]
    if is_on_device(dask_private.meta_of(U)):
        small = [backend(True).to_device(x) for x in small]
    s, Vt = (da.from_array(x, chunks=-1, asarray=False) for x in small)
    return (Vt.T, s, U.T) if is_wide else (U, s, Vt)


def _checked_budget(A: da.Array, wanted: SvdRequest) -> ClientBudget:
    """The client's budget. It raises an error if the result wouldn't fit there."""
    k, dtype = wanted.k, wanted.dtype
    client = ClientBudget.of("svd", "lower k", A, min(A.shape))
    vectors = _CLIENT_COPIES * k * double_of(dtype).itemsize / dtype.itemsize
    client.choice([MemoryUse(dtype, vectors, 0, k, k)])
    return client


def _search(
    A: da.Array, wanted: SvdRequest, client: ClientBudget
) -> tuple[np.ndarray, Any, SvdResult]:
    """Run an `SvdSearch`: on the ranks if A is in memory and fits, else on the client."""
    k, dtype, length = wanted.k, wanted.dtype, min(A.shape)
    least = basis_sizes(k, length)[-1].memory_use(k, length, dtype)
    needs = Needs(both_ways=True)
    if room_in_a_loop(A, needs._replace(dense=least.bytes(length, max(A.shape)))) >= 0:
        V, means, [found, wanted.rng.bit_generator.state] = run_loop(
            "svd", _on_rank, A, (wanted, room_of(A)), needs=needs
        )
        V, means = computed(V, means)
        return V, means, found
    A = _in_short_chunks(A, basis_sizes(k, length)[0].width * double_of(dtype).itemsize)
    space = Space(slice(0, length), length, dtype, np.random.default_rng(0))
    with Progress() as shown:
        return SvdSearch(
            A, space, client, wanted, lambda text, _: shown.show(text)
        ).run()


def _on_rank(A: Share, wanted: SvdRequest, room: float) -> tuple[Any, Any, list[Any]]:
    tall = A.T if wanted.is_wide else A
    space = Space.of(tall, wanted.dtype)
    cure = "lower k, or use more workers"
    budget = RankBudget("svd", cure, room, tall, both_ways=True)
    V, means, found = SvdSearch(A, space, budget, wanted, A.progress).run()
    context_of(A).watch.shortfall = found.doubt
    return V, means, [found, wanted.rng.bit_generator.state]


def _in_short_chunks(A: da.Array, row_bytes: int) -> da.Array:
    """Rechunk A's longer side, if the dense chunks of a product would crowd a worker."""
    axis, most = int(A.shape[0] < A.shape[1]), _CHUNK_SHARE * room_of(A) / row_bytes
    if max(A.chunks[axis]) <= most:
        return A
    lengths = split_lengths(A.chunks[axis], lambda _: max(int(most), 1))
    return as_our_matrix(A, "svd").rechunk({axis: lengths})


def _complete_basis(U: da.Array, rank: int) -> da.Array:
    """Replace U's columns of zeros, from ``rank`` on, by orthonormal vectors.

    Any vectors will do that are orthogonal to the first columns. Enough of them exist
    with nonzeros in the first k rows only.
    """
    if rank == (k := U.shape[1]):
        return U
    top = np.linalg.qr(computed(U[:k])[0][:, :rank], "complete")[0].astype(U.dtype)
    top[:, :rank] = 0
    return U.map_blocks(_plus_top_rows, top, meta=dask_private.meta_of(U))


def _plus_top_rows(chunk: Any, top: np.ndarray, block_info: Any = None) -> Any:
    own = top[tuple(slice(*span) for span in block_info[0]["array-location"])]
    if len(own):
        chunk = chunk.copy()
        chunk[: len(own)] += namespace(chunk).asarray(own)
    return chunk
