"""Gram-Schmidt for several right-hand sides, each against a basis of its own.

``bases[n, i]`` is vector i of the basis for column n of W. ``counts[n]`` of those vectors
take part, and a count of -1 leaves the column out. A stretch of a column stays in cache
while four vectors at a time stream past it, so each function reads a basis once.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from dask_distspmm.kernels.cpu.numba_jit import kernel

#: The rows of W that are taken at a time, so that they stay in the cache.
_STRETCH = 2048


def basis_dots(bases: np.ndarray, counts: np.ndarray, W: np.ndarray) -> np.ndarray:
    """The inner products of each basis vector with two vectors.

    ``result[0, n, i]`` is that of ``bases[n, i]`` with column n of W, and ``result[1, n,
    i]`` is that with the last vector of the same basis.
    """
    dots = np.zeros((2, len(counts), counts.max() + 3), np.result_type(W.dtype, "f8"))
    _basis_dots(bases, counts, W, dots)
    return dots[:, :, :-3]


def extend_bases(
    bases: np.ndarray,
    counts: np.ndarray,
    W: np.ndarray,
    scales: np.ndarray,
    parts: np.ndarray,
) -> np.ndarray:
    """Orthogonalize each column of W in place, and append it to its basis.

    A column becomes ``scale * column - parts @ basis``, or zeros if it is left out.
    Returns each new column's sum of squares.
    """
    padded = np.zeros((len(counts), parts.shape[1] + 3), W.dtype)
    for n, count in enumerate(counts.clip(0).tolist()):
        padded[n, :count] = parts[n, :count]
    squares = np.zeros(len(counts))
    _extend_bases(bases, counts, W, scales, padded, squares)
    return squares


@kernel(fastmath={"reassoc", "contract"})
def _basis_dots(bases: Any, counts: Any, W: Any, dots: Any) -> None:
    room = np.empty(_STRETCH, W.dtype)
    for start in range(0, len(W), _STRETCH):
        stretch = slice(start, start + _STRETCH)
        rows = W[stretch]
        w = room[: len(rows)]
        for n in range(len(counts)):
            basis, last = bases[n], counts[n] - 1
            if last < 0:
                continue
            for r in range(len(w)):
                w[r] = rows[r, n]
            v = basis[last][stretch]
            for i in range(0, last + 1, 4):  # past the end, the last is taken again
                a, b = basis[i][stretch], basis[min(i + 1, last)][stretch]
                c, d = (
                    basis[min(i + 2, last)][stretch],
                    basis[min(i + 3, last)][stretch],
                )
                aw = bw = cw = dw = av = bv = cv = dv = W.dtype.type(0)
                for r in range(len(w)):
                    ar, br = a[r].conjugate(), b[r].conjugate()
                    cr, dr = c[r].conjugate(), d[r].conjugate()
                    aw, av = aw + ar * w[r], av + ar * v[r]
                    bw, bv = bw + br * w[r], bv + br * v[r]
                    cw, cv = cw + cr * w[r], cv + cr * v[r]
                    dw, dv = dw + dr * w[r], dv + dr * v[r]
                for k, (with_w, with_v) in enumerate(
                    ((aw, av), (bw, bv), (cw, cv), (dw, dv))
                ):
                    dots[0, n, i + k] += with_w
                    dots[1, n, i + k] += with_v


@kernel(fastmath={"reassoc", "contract"})
def _extend_bases(
    bases: Any, counts: Any, W: Any, scales: Any, parts: Any, squares: Any
) -> None:
    # Backwards, since the end of what `_basis_dots` has just read is still in the cache.
    for start in range((len(W) - 1) // _STRETCH * _STRETCH, -1, -_STRETCH):
        stretch = slice(start, start + _STRETCH)
        rows = W[stretch]
        for n in range(len(counts)):
            basis, last, scale = bases[n], counts[n] - 1, scales[n]
            if counts[n] < 0:
                rows[:, n] = 0
                continue
            w = basis[last + 1][stretch]
            for r in range(len(w)):
                w[r] = scale * rows[r, n]
            for i in range(0, last + 1, 4):  # past the end, the parts are zeros
                a, b = basis[i][stretch], basis[min(i + 1, last)][stretch]
                c, d = (
                    basis[min(i + 2, last)][stretch],
                    basis[min(i + 3, last)][stretch],
                )
                pa, pb = parts[n, i], parts[n, i + 1]
                pc, pd = parts[n, i + 2], parts[n, i + 3]
                for r in range(len(w)):
                    w[r] -= pa * a[r] + pb * b[r] + pc * c[r] + pd * d[r]
            total = 0.0
            for r in range(len(w)):
                real, imag = np.float64(w[r].real), np.float64(w[r].imag)
                total += real * real + imag * imag
            squares[n] += total
            for r in range(len(w)):
                rows[r, n] = w[r]
