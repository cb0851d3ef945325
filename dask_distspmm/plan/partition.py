"""Divide a graph among nodes and then workers, with METIS, cutting few edges."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy
import scipy.sparse as sp

#: The imbalance that each bisection may leave, in thousandths.
_SLACK = 2
#: The peak memory of `partition`, for each nonzero.
BYTES_PER_NONZERO = 100


def partition(M: Any, sizes: Sequence[int]) -> np.ndarray:
    """A worker for each row of square CSR ``M``, for nodes with ``sizes`` workers."""
    try:
        metis = importlib.import_module("pymetis")
    except ImportError:
        raise ImportError(
            "reorder needs METIS: install pymetis, which is the 'reorder' extra"
        ) from None
    count = M.shape[0]
    pattern = sp.csr_array((np.ones(M.nnz, bool), M.indices, M.indptr), M.shape)
    upper = sp.triu(pattern + pattern.T, 1, "csr")
    graph, weights = upper + upper.T, np.diff(M.indptr)
    # Each row's present worker, supposing that the rows are shared out evenly.
    homes = np.arange(count) * sum(sizes) // max(count, 1)
    node_homes = np.arange(len(sizes)).repeat(sizes)[homes]

    nodes = _split(metis, graph, weights, sizes, node_homes)
    parts, first = np.empty(count, int), 0
    for node, size in enumerate(sizes):
        mine = np.flatnonzero(nodes == node)
        inside = (graph[mine][:, mine], weights[mine], [1] * size, homes[mine] - first)
        parts[mine] = first + _split(
            metis, *inside, keep_order=len(sizes) == 1 and size > 16
        )
        first += size
    return parts


def _split(
    metis: Any,
    graph: Any,
    weights: np.ndarray,
    shares: Sequence[int],
    homes: np.ndarray,
    keep_order: bool = False,
) -> np.ndarray:
    """A part for each vertex, numbered so that most vertices keep their ``homes``."""
    count, fractions = len(shares), np.array(shares) / sum(shares)
    if count == 1:
        return np.zeros(len(weights), int)
    # METIS would put isolated vertices anywhere, perhaps all in one part.
    busy = np.flatnonzero((weights > 0) | (np.diff(graph.indptr) > 0))
    position = (np.arange(len(weights)) + 0.5) / max(len(weights), 1)
    parts = fractions.cumsum().searchsorted(position).clip(max=count - 1)
    if len(busy) < 2 * count or not weights.any():
        return np.asarray(parts)
    core = graph[busy][:, busy]
    found = metis.part_graph(
        count,
        metis.CSRAdjacency(core.indptr.astype("i8"), core.indices.astype("i8")),
        vweights=weights[busy].astype("i8"),
        tpwgts=None if len(set(shares)) == 1 else _summing_to_one(fractions),
        recursive=True,
        options=metis.Options(seed=0, ufactor=_SLACK),
    )
    labels = np.asarray(found[1])
    if not keep_order:
        near = (homes[busy] >= 0) & (homes[busy] < count)
        staying = np.zeros((count, count))
        np.add.at(staying, (labels[near], homes[busy][near]), 1)
        staying[np.not_equal.outer(shares, shares)] = -np.inf
        labels = scipy.optimize.linear_sum_assignment(staying, maximize=True)[1][labels]
    parts[busy] = labels
    return np.asarray(parts)


def _summing_to_one(fractions: np.ndarray) -> list[float]:
    """Round fractions to multiples of ``2**-20``, so that they sum to exactly 1."""
    bounds = np.round(fractions.cumsum() * 2**20)
    return list((np.diff(bounds, prepend=0) / 2**20).tolist())
