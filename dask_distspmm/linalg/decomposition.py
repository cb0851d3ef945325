"""`svd`, by randomized block Krylov iteration on the shorter side of the matrix.

For a tall A, a random block of vectors is multiplied by ``A' A``: one pass over A, of
which only a small result reaches the client. The best vectors in the span of all blocks
so far are found there, and what they still get wrong is the next block. That takes far
fewer passes than repeating the power iteration, and says when to stop.
"""

from __future__ import annotations

import operator
import warnings
from typing import Any

import dask.array as da
import numpy as np

from dask_distspmm import _dask
from dask_distspmm.kernels.backends import backend, is_on_device
from dask_distspmm.linalg.centring import Centred, on_host, precise

_LEAST_SPARE, _WIDTH_STEP = 8, 16
#: The basis holds up to so many blocks, and is then cut down to its best vectors.
_MOST_BLOCKS, _KEPT_BLOCKS = 8, 3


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
    cluster's memory. The client holds about ``20 * (k + 16)`` vectors as long as A's
    shorter side. Those of the longer side stay lazy.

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
    matrix, k = Centred.of(A, center, "svd"), operator.index(k)
    height, width = matrix.shape
    if not 1 <= k <= min(height, width):
        raise ValueError(
            f"k must be from 1 to {min(height, width)} for a matrix of shape "
            f"{height, width}, not {k}"
        )
    if not tol >= 0 or max_passes < 1:
        raise ValueError("tol must be at least 0, and max_passes at least 1")
    tall = matrix if height >= width else matrix.transposed()
    V = _leading_vectors(tall, k, np.random.default_rng(seed), tol, max_passes)
    values, V = _refined(tall, V)
    inverses = np.divide(1, values, out=np.zeros(k), where=values > 0)
    U = tall.times((V * inverses).astype(tall.dtype))
    small = [values.astype(np.finfo(tall.dtype).dtype), V.conj().T.astype(tall.dtype)]
    if is_on_device(_dask.meta_of(U)):
        small = [backend(True).to_device(x) for x in small]
    s, Vt = (da.from_array(x, chunks=-1, asarray=False) for x in small)
    return (U, s, Vt) if tall is matrix else (Vt.T, s, U.T)


def _leading_vectors(
    tall: Centred, k: int, rng: np.random.Generator, tol: float, max_passes: int
) -> np.ndarray:
    """The leading eigenvectors of ``A' A``."""
    height, length = tall.shape
    width = min(-(-(k + _LEAST_SPARE) // _WIDTH_STEP) * _WIDTH_STEP, length)
    shift = 0.0  # the norm of what centring takes away
    if tall.means is not None:
        rows = length if tall.is_transposed else height
        shift = float(np.linalg.norm(tall.means)) * rows**0.5
    room = min(_MOST_BLOCKS * width, length)
    # Vectors are rows here, so that the filled part of each array is contiguous.
    basis, images = np.empty((2, room, length), tall.dtype)
    projected = np.zeros((room, room), precise(tall.dtype))
    block, size = rng.standard_normal((width, length)), 0
    for _ in range(max_passes):
        block = _orthonormal(block[: length - size], basis[:size], rng)
        new = slice(size, size := size + len(block))
        basis[new] = block
        images[new] = tall.adjoint_times(tall.times(block.T.astype(tall.dtype, "C"))).T
        if not np.isfinite(images[new]).all():
            raise ValueError(
                "the matrix holds NaN or infinity, or values whose squares overflow "
                f"{tall.dtype}, so it has no SVD"
            )
        projected[:size, new] = basis[:size].conj() @ images[new].T
        squares, mixes = np.linalg.eigh(projected[:size, :size], "U")
        squares, mixes = squares[::-1].clip(0), mixes[:, ::-1].T.astype(tall.dtype, "C")
        best = mixes[:width] @ basis[:size]
        block = (
            mixes[:width] @ images[:size]
            - squares[:width, None].astype(best.dtype) * best
        )
        noise = 4 * np.finfo(tall.dtype).eps * (squares[0] ** 0.5 + shift)
        floor = noise * (squares[0] ** 0.5 + noise)
        errors = np.linalg.norm(block[:k].astype(projected.dtype), axis=1)
        if size == length or (errors <= tol * squares[:k] + floor).all():
            break
        if size + width > room and room < length:
            kept = _KEPT_BLOCKS * width
            for array in (basis, images):
                array[:kept] = mixes[:kept] @ array[:size]
            projected[:kept, :kept], size = np.diag(squares[:kept]), kept
    else:
        warnings.warn(
            f"svd has not converged to tol={tol} in {max_passes} passes: raise "
            "max_passes, or tol",
            RuntimeWarning,
            stacklevel=3,
        )
    return best[:k].T.astype(projected.dtype)


def _orthonormal(
    block: np.ndarray, basis: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """As many rows, orthonormal, that add to ``basis`` what ``block`` would."""
    # A trace of noise stands in for rows that are zero, or repeat each other.
    largest = np.abs(block).max(axis=1, keepdims=True)
    noise = 1e-6 * (rng.random(block.shape, np.float32) - 0.5)
    block = block / np.where(largest > 0, largest, 1) + noise
    # Through the Gram matrix, which is many times faster than QR. Each round takes out
    # the rounding of the one before, and the last finds nothing left to do.
    for turn in range(5):
        block = block.astype(basis.dtype, copy=False)
        block = (block - (block @ basis.conj().T) @ basis).astype(precise(basis.dtype))
        weights, axes = np.linalg.eigh(block @ block.conj().T)
        block = (axes / np.sqrt(weights.clip(1e-15 * weights[-1]))).conj().T @ block
        if turn and weights[0] > 0.5:
            break
    return block


def _refined(tall: Centred, V: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The singular values and right vectors of A within the span of V.

    Squaring A has cost the small values half of their digits. They are restored from
    ``A V``, whose columns are nearly orthogonal, so that its Gram matrix loses none.
    """
    Y = tall.times(V.astype(tall.dtype, "C"))
    k, meta = V.shape[1], _dask.meta_of(Y).astype(V.dtype)[None]
    grams = Y.map_blocks(_gram, chunks=(1, k, k), new_axis=2, meta=meta)
    (gram,) = on_host(grams.sum(axis=0))
    norms = np.sqrt(gram.diagonal().real)
    units = np.where(norms > 0, norms, 1)
    weights, axes = np.linalg.eigh(gram / np.outer(units, units))
    factor = np.sqrt(weights.clip(0))[:, None] * axes.conj().T * norms
    _, values, turn = np.linalg.svd(factor)
    values[values <= 4 * np.finfo(tall.dtype).eps * values[0]] = 0
    V = V @ turn.conj().T
    largest = V[np.abs(V).argmax(axis=0), np.arange(k)]
    return values, V * (np.abs(largest) / largest)


def _gram(chunk: Any) -> Any:
    chunk = chunk.astype(precise(chunk.dtype), copy=False)
    return ((np.conj(chunk) if chunk.dtype.kind == "c" else chunk).T @ chunk)[None]
