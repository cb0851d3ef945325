import networkx as nx
import numpy as np
import scipy.sparse as sp
from hypothesis import strategies as st

import dask_distspmm as dsp
from tests.helpers import chunked, get


def graph(size, degree, seed=0, dtype="f8"):
    """Directed, with loops, stored zeros and ties. A third of it is cut off."""
    rng = np.random.default_rng(seed)
    tails, heads = np.unique(rng.integers(size, size=(2, int(degree * size))), axis=1)
    kept = (tails % 3 == 0) == (heads % 3 == 0)
    weights = rng.choice([0, 0, 1, 1, 2, 0.1, 0.3, 7.7], kept.sum()).astype(dtype)
    return sp.csr_array((weights, (tails[kept], heads[kept])), (size, size))


def grid(side, seed=0, shuffled=False):
    """Like roads: long paths. Shuffled, they cross between ranks at every other step."""
    rng, line = np.random.default_rng(seed), sp.eye_array(side, k=1)
    M = sp.coo_array(sp.kronsum(line + line.T, line + line.T))
    order = rng.permutation(side**2) if shuffled else np.arange(side**2)
    return sp.csr_array((rng.random(M.nnz), (order[M.row], order[M.col])), M.shape)


graphs = st.builds(
    graph,
    st.sampled_from([1, 2, 9, 40, 150]),
    st.sampled_from([0, 0.8, 2, 6]),
    st.integers(0, 1000),
    st.sampled_from(["f8", "f4", "i8", "?"]),
)


def prepared(M):
    """On the backend, in several blocks."""
    return dsp.prepare(chunked(M, (max(M.shape[0] // 3, 1), -1)))


def updated(A, rng, count=4):
    """With some edges removed, some added, and some given another weight."""
    M = sp.coo_array(get(A.compute()))
    old = rng.permutation(M.nnz)[: 2 * rng.integers(count + 1)]
    new = rng.integers(M.shape[0], size=(2, rng.integers(count + 1)))
    places = np.concatenate([np.array(M.coords)[:, old], new], axis=1)
    values = rng.choice([0, 0, 0.2, 1, 3], places.shape[1]).astype(M.dtype)
    delta = sp.coo_array((values, tuple(places)), M.shape)
    return dsp.update(A, delta, how=rng.choice(["set", "set", "add"]))


def by_scipy(A, function, **options):
    """In float64, where a stored zero stays stored."""
    M = sp.csr_array(A if sp.issparse(A) else get(A.compute()), copy=True)
    M.sum_duplicates()
    M.data = M.data.astype("f8")
    return getattr(sp.csgraph, function)(M, **options)


def by_networkx(A, **options):
    M = sp.csr_array(A if sp.issparse(A) else get(A.compute())).astype("f8")
    G = nx.from_scipy_sparse_array(M, create_using=nx.DiGraph)
    ranks = nx.pagerank(G, tol=1e-14, max_iter=10_000, **options)
    return np.array([ranks[n] for n in range(len(ranks))])
