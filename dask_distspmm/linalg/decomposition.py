"""`svd`, by `lanczos` on the shorter side of the matrix.

For a tall A, the operator is ``A' A``, and a wide random block makes the most of each pass
over A. A matrix in memory is decomposed under `spmd`. A lazy one may not fit, so each pass
is then a Dask computation, of which only a small result reaches the client.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from dask_distspmm import _dask
from dask_distspmm.arrays.blockwise import as_matrix, check_sizes
from dask_distspmm.kernels.backends import backend, is_on_device
from dask_distspmm.kernels.checks import computing_dtype
from dask_distspmm.linalg.centring import Centred, CentredShare, on_host
from dask_distspmm.linalg.lanczos import Lanczos
from dask_distspmm.linalg.reductions import floating
from dask_distspmm.linalg.spaces import Space, precise
from dask_distspmm.ops.looping import run_loop, suits_a_loop
from dask_distspmm.run.loop.progress import Progress
from dask_distspmm.run.loop.share import Share

_LEAST_SPARE, _WIDTH_STEP = 8, 16
#: The basis holds up to so many blocks, and is then cut down to its best vectors.
_MOST_BLOCKS, _KEPT_BLOCKS = 8, 3


class _Wanted(NamedTuple):
    k: int
    tol: float
    max_passes: int
    #: Each rank draws the whole start from its own copy, so their number doesn't matter.
    rng: np.random.Generator
    dtype: np.dtype[Any]
    #: Of the matrix before any transposing.
    height: int
    is_wide: bool


def svd(
    A: Any,
    k: int,
    center: bool = False,
    *,
    seed: int | np.random.Generator | None = 0,
    tol: float = 1e-3,
    max_passes: int = 100,
) -> tuple[da.Array, da.Array, da.Array]:
    """The ``k`` largest singular values of a sparse matrix, and their vectors.

    It iterates now, with a pass over A each time, so `prepare` A first if it fits the
    cluster's memory. It takes about ``12 * (k + 16)`` vectors as long as A's shorter
    side: on the workers, or for a lazy A on the client. Those of the longer side stay lazy.

    Parameters
    ----------
    A : Dask array of sparse chunks, or a sparse matrix in memory
    k : int
        From 1 to the length of A's shorter side.
    center : bool
        Whether to decompose A less each column's mean, as PCA does. A stays sparse.
    seed : int, numpy.random.Generator or None
        Of the random start. None draws another at each call.
    tol : float
        It stops once ``|A' u - s v| <= tol * s`` for each triplet, or rounding allows no
        better. The values are then usually right to about ``tol ** 2``.
    max_passes : int
        After this many it gives what it has, with a warning.

    Returns
    -------
    U, s, Vt : dask.array.Array
        With ``s`` falling, and ``(U * s) @ Vt`` nearest to A. Each vector of the shorter
        side has its largest entry positive. Where a value is 0, so is the longer vector.

    Examples
    --------
    >>> import scipy.sparse
    >>> import dask_distspmm as dsp
    >>> A = scipy.sparse.csr_array([[0, 4.0], [3, 0], [0, 3]])
    >>> U, s, Vt = dsp.svd(A, 2)
    >>> s.compute().round(6)
    array([5., 3.])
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
    rng, dtype, is_wide = np.random.default_rng(seed), floating(A.dtype), height < width
    wanted = _Wanted(k, tol, max_passes, rng, computing_dtype(dtype), height, is_wide)
    if suits_a_loop(A):
        V, means, [gram, converged, drawn] = run_loop(
            "svd", _on_rank, A, (center, wanted)
        )
        V, means = on_host(V, means)
        matrix, rng.bit_generator.state = Centred(A, means), drawn
    else:
        matrix, length = Centred.of(A, center), min(height, width)
        space = Space(slice(0, length), length, wanted.dtype, np.random.default_rng(0))
        with Progress() as progress:
            V, gram, converged = _leading_vectors(
                matrix, space, wanted, lambda text, _: progress.show(text)
            )
    if not converged:
        warnings.warn(
            f"svd has not converged to tol={tol} in {max_passes} passes: raise "
            "max_passes, or tol",
            RuntimeWarning,
            stacklevel=2,
        )
    values, V = _refined(V, gram)
    inverses = np.divide(1, values, out=np.zeros(k), where=values > 0)
    U = (matrix.T if is_wide else matrix).times((V * inverses).astype(dtype))
    small = [values.astype(np.finfo(dtype).dtype), V.conj().T.astype(dtype)]
    if is_on_device(_dask.meta_of(U)):
        small = [backend(True).to_device(x) for x in small]
    s, Vt = (da.from_array(x, chunks=-1, asarray=False) for x in small)
    return (Vt.T, s, U.T) if is_wide else (U, s, Vt)


def _on_rank(A: Share, center: bool, wanted: _Wanted) -> tuple[Any, Any, list[Any]]:
    matrix = CentredShare.of(A, center)
    space = Space.of(A.T if wanted.is_wide else A, wanted.dtype)
    V, gram, converged = _leading_vectors(matrix, space, wanted, A.progress)
    return V, matrix.means, [gram, converged, wanted.rng.bit_generator.state]


def _leading_vectors(
    matrix: Centred | CentredShare,
    space: Space,
    wanted: _Wanted,
    show: Callable[[str, float], None],
) -> tuple[Any, np.ndarray, bool]:
    """Of ``A' A``, for the tall A. Then the Gram matrix of ``A V``, and if it converged."""
    k, length, tall = wanted.k, space.length, matrix.T if wanted.is_wide else matrix
    width = min(-(-(k + _LEAST_SPARE) // _WIDTH_STEP) * _WIDTH_STEP, length)
    shift = 0.0  # the norm of what centring takes away
    if matrix.means is not None:
        shift = (wanted.height * space.gram(matrix.means[None]).real.item()) ** 0.5
    start = [wanted.rng.standard_normal(length)[space.own].copy() for _ in range(width)]
    lanczos = Lanczos(
        space, tall.normal, space.put(np.array(start)), _MOST_BLOCKS * width
    )
    for turn in range(1, wanted.max_passes + 1):
        if not lanczos.extend():
            raise ValueError(
                "the matrix holds NaN or infinity, or values whose squares overflow "
                f"{space.dtype}, so it has no SVD"
            )
        squares, mixes, errors = (x[::-1] for x in lanczos.ritz())
        largest = max(squares[0], 0) ** 0.5
        noise = 4 * np.finfo(space.dtype).eps * (largest + shift)
        limits = wanted.tol * squares[:k].clip(0) + noise * (largest + noise)
        met = errors[:k] <= limits
        residual = errors[:k].max() / squares[0] if largest else 0.0
        found = f"{met.sum()} of {k} found"
        show(f"svd: pass {turn}, {found}, residual {residual:.1e}", residual)
        if met.all() or turn == wanted.max_passes:
            break
        if lanczos.is_full:
            kept = _KEPT_BLOCKS * width
            lanczos.restart(squares[:kept], mixes[:kept])
    V = space.put(lanczos.vectors(mixes[:k]).T)
    return V, tall.gram(V), bool(met.all())


def _refined(V: np.ndarray, gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The singular values and right vectors of A within the span of V.

    Squaring A has cost the small values half of their digits. They are restored from
    ``A V``, whose columns are nearly orthogonal, so that its Gram matrix loses none.
    """
    norms = np.sqrt(gram.diagonal().real)
    units = np.where(norms > 0, norms, 1)
    weights, axes = np.linalg.eigh(gram / np.outer(units, units))
    factor = np.sqrt(weights.clip(0))[:, None] * axes.conj().T * norms
    _, values, turn = np.linalg.svd(factor)
    values[values <= 4 * np.finfo(V.dtype).eps * values[0]] = 0
    V = V.astype(precise(V.dtype)) @ turn.conj().T
    largest = V[np.abs(V).argmax(axis=0), np.arange(len(values))]
    return values, V * (np.abs(largest) / largest)
