"""The levels of classical algebraic multigrid for a whole matrix, built with PyAMG.

PyAMG finds each level's strong connections, splits its rows as Ruge and Stüben do, and
interpolates. It is called a level at a time, so that a level which would fill in is caught
before it is made.
"""

from __future__ import annotations

import importlib.util
import itertools
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from dask_distspmm.plan.room import check_fits

#: The peak memory of the setup, in copies of A in double precision.
_COPIES = 15
#: PyAMG's indices have 32 bits.
MOST_NONZEROS = 2**31 - 1
#: A level of at most this many rows is inverted. A row interpolates from at most this
#: many coarse rows, which limits fill-in.
_COARSEST, _WIDEST = 150, 4
#: An entry is a strong connection if it is this fraction of its row's largest
#: off-diagonal entry. This is the usual threshold.
_STRONG = 0.25
#: Ruge and Stüben's second pass is used up to this many strong connections a row, where
#: it is vital. With more it gains little, and its time grows with their square.
_THIN = 12
#: The limit on the operator complexity: all levels' nonzeros divided by A's.
_MOST_COMPLEXITY = 5
#: The smoother's weight, which is divided by the sum of a row's magnitudes. Any weight
#: below 2 converges for a definite matrix.
_DAMPING = 1.5
#: A sum counts as zero if it is below this many ``eps`` of its terms.
_NOISE = 50
_CURE = 'use preconditioner="jacobi"'


class Level(NamedTuple):
    A: Any
    #: The smoother is ``x += weights * (b - A @ x)``.
    weights: np.ndarray
    #: Interpolates from the next level, whose rows are those that `is_coarse` marks.
    P: Any
    is_coarse: np.ndarray


class Hierarchy(NamedTuple):
    levels: list[Level]
    #: An approximate inverse of the coarsest matrix, which is below the last level.
    bottom: Any


def check_installed() -> None:
    if importlib.util.find_spec("pyamg") is None:
        raise ImportError(
            "preconditioner=\"amg\" needs PyAMG, which is the 'amg' extra: run "
            "`pip install pyamg`, on the workers too"
        )


def check_size(nnz: int, rows: int, dtype: np.dtype[Any], room: float) -> None:
    if max(nnz, rows) > MOST_NONZEROS:
        raise ValueError(
            f'preconditioner="amg" takes at most {MOST_NONZEROS:,} nonzeros, and this '
            f"matrix has {nnz:,}: {_CURE}"
        )
    size = _COPIES * (nnz + rows) * (4 + np.result_type(dtype, "f8").itemsize)
    check_fits(
        'preconditioner="amg"', "the whole of A and its levels", size, room, _CURE
    )


def hierarchy_of(A: Any, eps: float) -> Hierarchy:
    """Coarsen A, a CSR matrix in double precision whose entries are good to ``eps``."""
    levels, sizes, spare = list[Level](), abs(A.diagonal()), _MOST_COMPLEXITY * A.nnz
    # `sizes` is the diagonal as it would be if no terms cancelled. A singular component
    # that has shrunk to one row has a diagonal entry of mere rounding beside that.
    while A.shape[0] > _COARSEST:
        diagonal, spare = A.diagonal(), spare - A.nnz
        weights = _weights(A, diagonal, _NOISE * eps * sizes)
        P, is_coarse = _interpolation(A, diagonal)
        goes_on = 0 < P.shape[1] < P.shape[0] and spare > 0
        coarse = _galerkin(A, P, min(spare, MOST_NONZEROS)) if goes_on else None
        if coarse is None:
            return Hierarchy(levels, sp.diags_array(weights, format="csr"))
        levels.append(Level(A, weights, P, is_coarse))
        A, sizes = coarse, _with_values(P, P.data**2).T @ sizes
    return Hierarchy(levels, _inverse(A.toarray(), sizes, _NOISE * eps))


def _with_values(A: Any, values: np.ndarray) -> Any:
    return sp.csr_array((values, A.indices, A.indptr), A.shape)


def _weights(A: Any, diagonal: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """The weights of Baker et al.'s l1-Jacobi smoother."""
    totals = _with_values(A, abs(A.data)) @ np.ones(A.shape[1])
    divisors = np.maximum(totals / _DAMPING, abs(diagonal))
    divisors[totals <= noise] = np.inf
    return np.sign(np.where(diagonal, diagonal, 1)).conj() / divisors


def _interpolation(A: Any, diagonal: np.ndarray) -> tuple[Any, np.ndarray]:
    """The interpolation matrix P, and a mask of the coarse rows."""
    from pyamg.classical import interpolate, split
    from pyamg.strength import classical_strength_of_connection

    if A.dtype.kind == "c" or (diagonal < 0).any():  # PyAMG expects neither
        signs = np.sign(np.where(diagonal, diagonal, 1)).conj()
        A = _with_values(A, (A.data * signs.repeat(np.diff(A.indptr))).real.copy())
    strong = classical_strength_of_connection(A, _STRONG)
    counts = np.diff(strong.indptr).astype("f8")
    splitting = split.RS(strong, second_pass=counts @ counts <= _THIN * counts.sum())
    P = interpolate.direct_interpolation(A, strong, splitting)
    P.data[~np.isfinite(P.data)] = 0  # where the diagonal is zero
    return _truncated(P), splitting.astype(bool)


def _truncated(P: Any) -> Any:
    """Keep each row's `_WIDEST` largest entries, rescaled to the same absolute sum."""
    counts = np.diff(P.indptr)
    if not len(wide := np.flatnonzero(counts > _WIDEST)):
        return P
    entries = np.flatnonzero((counts > _WIDEST).repeat(counts))
    rows, sizes = np.arange(len(wide)).repeat(counts[wide]), abs(P.data[entries])
    order = np.lexsort((-sizes, rows))
    is_kept = np.empty(len(rows), bool)
    is_kept[order] = entries - P.indptr[wide][rows] < _WIDEST
    total, kept = np.bincount(rows, sizes), np.bincount(rows, sizes * is_kept)
    P.data[entries] *= is_kept * (total / np.where(kept, kept, 1))[rows]
    P.eliminate_zeros()
    return P


def _galerkin(A: Any, P: Any, most: int) -> Any:
    """The next level's matrix; None if it would have over ``most`` nonzeros."""
    if A.nnz * _WIDEST > most and np.diff(P.indptr)[A.indices].sum() > 2 * most:
        return None
    R, AP = P.T.tocsr(), A @ P
    terms = np.diff(P.indptr).astype("i8") @ np.diff(AP.indptr)
    if terms <= most:
        return R @ AP
    # The terms only bound the nonzeros, so multiply a slab of rows at a time and count.
    slabs, cuts = [], np.linspace(0, R.shape[0], 2 + 2 * terms // most).astype(int)
    for start, stop in itertools.pairwise(cuts):
        slabs.append(R[start:stop] @ AP)
        if sum(slab.nnz for slab in slabs) > most:
            return None
    return sp.vstack(slabs, "csr")


def _inverse(A: np.ndarray, sizes: np.ndarray, noise: float) -> Any:
    """The pseudo-inverse of the coarsest matrix, after scaling it by ``sizes``."""
    scales = 1 / np.sqrt(np.where(sizes, sizes, sizes.max(initial=0) or 1))
    U, s, Vt = np.linalg.svd(scales[:, None] * A * scales)
    kept = s > noise
    inverse = (Vt[kept].conj().T / s[kept]) @ U[:, kept].conj().T
    return sp.csr_array(scales[:, None] * inverse * scales)
