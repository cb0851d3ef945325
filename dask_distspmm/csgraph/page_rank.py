"""`pagerank`: the power method, with one product ``A.T @ x`` in each step."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import dask.array as da
import numpy as np

from dask_distspmm.array.blockwise import square
from dask_distspmm.array.loop_memory import Needs
from dask_distspmm.array.spmd import dense_argument, run_loop
from dask_distspmm.csgraph import previous as earlier
from dask_distspmm.csgraph.graph import adjacency, check_real, check_weights
from dask_distspmm.kernels import algebra, cpu
from dask_distspmm.kernels.backends import mover, namespace, on_host
from dask_distspmm.kernels.checks import is_pandas
from dask_distspmm.runtime.spmd.share import Share, context_of, kept_by_all

_NAME, _VECTORS = "pagerank", 6
#: The limit on a vertex's sum of weights, and its inverse: beyond it, the vertex's
#: PageRank divided by the sum would lose digits.
_HUGE = 1e280


def pagerank(
    A: Any,
    alpha: float = 0.85,
    personalization: Any = None,
    tol: float = 1e-6,
    *,
    previous: Any = None,
) -> da.Array:
    """Compute each vertex's PageRank, as networkx defines it.

    That is the fraction of its time that a random walk spends at the vertex. This call is
    not lazy: it iterates on the workers, and returns when they are done.

    Parameters
    ----------
    A : Dask array of sparse or dense chunks, or a sparse matrix in memory
        The square matrix of weights. The walk goes from i to j with a probability in
        proportion to ``A[i, j]``. In a dense chunk the edges are the finite nonzeros.
    alpha : float
        The probability that the walk follows an edge, from 0 to less than 1. Otherwise it
        jumps to a random vertex, as it always does from a vertex with no outgoing edge.
    personalization : vector, or dict or Series by vertex, optional
        Weights for where a jump lands. By default all vertices are equally likely.
    tol : float
        A bound on the sum of all vertices' errors. That is stricter than networkx, which
        allows an average change of ``tol`` for each vertex.
    previous : (matrix, result), optional
        A matrix that A was `update`d from, and its PageRank, from which to start.

    Returns
    -------
    dask.array.Array
        The PageRank of each vertex, persisted and in float64. The values sum to 1.

    Examples
    --------
    >>> import scipy.sparse
    >>> import dask_distspmm as dsp
    >>> A = scipy.sparse.csr_array([[0, 1, 1], [0, 0, 1], [1, 0, 0]])
    >>> dsp.csgraph.pagerank(A).compute().round(3)
    array([0.388, 0.215, 0.397])
    """
    A, start, guess = square(A, _NAME), None, None
    check_real(A, _NAME)
    if not (isinstance(alpha, Real) and 0 <= alpha < 1):
        raise ValueError(f"alpha must be at least 0 and less than 1, not {alpha!r}")
    if not (isinstance(tol, Real) and 0 < tol < 1):
        raise ValueError(f"tol must be more than 0 and less than 1, not {tol!r}")
    jumps, size = personalization, A.shape[0]
    if isinstance(jumps, Mapping) or (is_pandas(jumps) and jumps.ndim == 1):
        jumps = _by_vertex([*jumps.items()], size)
    elif jumps is not None:
        jumps = _vector(jumps, "personalization", size)
    if previous is not None:
        old, result = earlier.pair(previous)
        if (start := earlier.start_from(old, result, A, _NAME, (size,))) is None:
            guess = _vector(result, "the result in previous", size)
    needs = Needs(True, 8, 8 * _VECTORS * size, routes="rows", cure="use more workers")
    args = (float(alpha), float(tol), jumps, guess, start)
    ranks = run_loop(_NAME, _iterate, adjacency(A), args, needs=needs, ndims=[1])
    return earlier.remember(ranks, A, _NAME, ranks)


def _vector(x: Any, name: str, size: int) -> da.Array:
    x = dense_argument(x, name)
    if x.shape != (size,) or x.dtype.kind == "c":
        raise ValueError(
            f"{name} must have a real number for each of {size} vertices, but it has "
            f"{x.dtype} values of shape {x.shape}"
        )
    return x


def _by_vertex(
    pairs: list[tuple[Any, Any]], size: int
) -> tuple[np.ndarray, np.ndarray]:
    vertices, values = ([pair[n] for pair in pairs] for n in (0, 1))
    for vertex in vertices:
        if not (isinstance(vertex, Integral) and 0 <= int(vertex) < size):
            raise ValueError(
                f"personalization has the key {vertex!r}, but the graph has {size} "
                "vertices, numbered from 0"
            )
    return np.array(vertices, "i8"), np.array(values, "f8")


def _iterate(
    A: Share, alpha: float, tol: float, jumps: Any, x: Any, start: earlier.Start | None
) -> Any:
    put, size = mover(context_of(A).local.on_device), A.shape[1]
    shares = put(
        alpha * kept_by_all(A, _InverseOutWeights, lambda: _InverseOutWeights(A)).values
    )
    if jumps is None:
        jumps = 1 / max(size, 1)
    else:
        jumps = put(_distribution(A, jumps, "personalization"))
    if parts := earlier.own_parts(start, A):
        x = put(on_host(parts[0])).copy()
    elif x is not None:
        x = put(_distribution(A, x, "the result in previous"))
    else:
        x = namespace(shares).zeros(len(shares)) + jumps
    # Each step leaves at most alpha of the error, which starts at 2 or less.
    steps = math.log(tol / 2) / math.log(alpha) if alpha else 0
    scaled = namespace(x).empty(len(x))
    for step in range(1, math.ceil(steps) + 2):
        y = A.T @ np.multiply(x, shares, out=scaled)
        y += max(1 - A.allreduce(float(y.sum())), 0) * jumps
        x -= y
        error = A.allreduce(float(np.abs(x, out=x).sum())) * alpha / (1 - alpha)
        A.progress(f"{_NAME}: step {step}, error below {error:.1e}", error)
        x = y
        if error <= tol:
            break
    return x


class _InverseOutWeights:
    """One over each vertex's sum of outgoing weights, cached with a prepared matrix."""

    def __init__(self, A: Share) -> None:
        sums = []
        for block in context_of(A).blocks:
            block = algebra.canonical(algebra.cast(block.to_host(), np.dtype("f8")))
            cure = "use abs(A), or A != 0 for equal chances"
            check_weights(block.data.min(initial=0), _NAME, cure)
            sums.append(cpu.line_sums(block, 1))
        totals = np.concatenate(sums)
        if (is_odd := (totals > _HUGE) | ((totals > 0) & (totals < 1 / _HUGE))).any():
            raise ValueError(
                f"the weights out of vertex {A.rows.start + is_odd.argmax()} add up to "
                f"{totals[is_odd][0]}, which {_NAME} can't divide by: scale A's rows"
            )
        #: For each of this rank's vertices. It is 0 for a vertex with no outgoing weight.
        self.values = np.divide(1, totals, out=totals, where=totals > 0)
        self.nbytes = self.values.nbytes


def _distribution(A: Share, x: Any, name: str) -> np.ndarray:
    """This rank's part of ``x``, scaled to sum to 1 over all ranks. A collective.

    ``x`` is a vector, or the pair of arrays that `_by_vertex` returns.
    """
    if isinstance(x, tuple):
        (vertices, values), x = x, np.zeros(A.shape[0])
        own = (A.rows.start <= vertices) & (vertices < A.rows.stop)
        np.add.at(x, vertices[own] - A.rows.start, values[own])
    x = on_host(x).astype("f8")
    largest = A.allreduce(x.max(initial=0), "max")
    if A.shape[1] and not (x.min(initial=0) >= 0 and 0 < largest < np.inf):
        raise ValueError(f"{name} must be finite, with none negative and some positive")
    x /= largest or 1
    return x / (A.allreduce(x.sum()) or 1)
