"""What the functions take, and what they refuse."""

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import dask_distspmm as dsp
from dask_distspmm.csgraph import connected_components, pagerank, shortest_path
from dask_distspmm.kernels import cpu
from tests.csgraph.helpers import by_networkx, by_scipy, graph, grid
from tests.helpers import chunked, lazily, with_duplicates

M = graph(30, 3)
EACH = pytest.mark.parametrize("f", [connected_components, shortest_path, pagerank])


@pytest.mark.parametrize(
    "indices", [None, 3, [3], (), range(2), np.uint8(4), [-30, 29]]
)
def test_sources_give_scipys_shapes(indices):
    expected = by_scipy(M, "dijkstra")[
        slice(None) if indices is None else np.intp(indices)
    ]
    found = shortest_path(M, indices=indices)
    np.testing.assert_array_equal(found.compute(), expected, strict=True)
    assert found.shape == expected.shape


def test_any_chunks_with_duplicates_and_transposes(scheduler):
    whole = sp.csr_array(M.ceil())
    for A, plain in [
        (lazily(chunked(M, (7, 11), "coo_matrix")), M),
        (dsp.prepare(with_duplicates(whole)), with_duplicates(whole)),
        (dsp.prepare(M).T, M.T),
        (da.from_array(M.toarray(), 11), sp.csr_array(M.toarray())),
        (2 * dsp.prepare(M), 2 * M),
    ]:
        expected = by_scipy(plain, "dijkstra", indices=1)
        np.testing.assert_array_equal(shortest_path(A, 1).compute(), expected)
        assert (
            connected_components(A, directed=False)[0]
            == by_scipy(plain, "connected_components")[0]
        )
        assert abs(pagerank(A).compute() - by_networkx(plain)).sum() <= 1e-6


def test_weights_of_very_different_sizes_and_infinite_ones(client):
    G = grid(60, shuffled=True)
    G.data = np.where(G.data > 0.9, np.inf, 10 ** (30 * G.data))
    expected = by_scipy(G, "dijkstra", indices=5)
    np.testing.assert_array_equal(shortest_path(G, 5).compute(), expected)


def test_few_cut_edges_take_few_rounds(client):
    """The longest path has about 600 edges."""
    found = shortest_path(G := grid(300), 0, unweighted=True)
    expected = by_scipy(G, "dijkstra", indices=0, unweighted=True)
    np.testing.assert_array_equal(found.compute(), expected)
    assert 1 < dsp.reports(client)[-1].hops[-1].last < 40


def test_a_graph_without_vertices(scheduler):
    none = sp.csr_array((0, 0))
    count, labels = connected_components(none)
    assert (count, labels.compute().shape) == (0, (0,))
    assert shortest_path(none).compute().shape == (0, 0)
    assert pagerank(none).compute().shape == (0,)


def test_personalization_in_any_form(scheduler):
    weights = np.arange(30) % 4
    expected = by_networkx(M, personalization=dict(enumerate(weights)))
    huge, backwards = (
        da.from_array(1e308 / 3 * weights, 7),
        pd.concat([pd.Series(weights)[::-1], pd.Series(0, range(9))]),
    )
    for given in weights, huge, backwards, weights.tolist():
        assert (
            abs(pagerank(M, personalization=given).compute() - expected).sum() <= 1e-6
        )


def test_a_tolerance_below_rounding_ends():
    assert abs(pagerank(M, tol=1e-300).compute() - by_networkx(M)).sum() < 1e-11


@EACH
def test_only_square_sparse_matrices(f):
    with pytest.raises(ValueError, match=rf"{f.__name__} takes a square .* \(30, 9\)"):
        f(M[:, :9])
    with pytest.raises(TypeError, match="takes a sparse matrix, not ndarray"):
        f(M.toarray())


@pytest.mark.parametrize("weight", [-2.0, np.nan])
def test_negative_weights(scheduler, weight):
    A = dsp.prepare(
        bad := sp.csr_array(M + sp.coo_array(([weight], ([29], [0])), M.shape))
    )
    for f in (shortest_path, pagerank) * 2:
        with pytest.raises(ValueError, match=f"negative weights or NaN.* {weight}"):
            f(A)
    expected = by_scipy(abs(bad).sign(), "dijkstra", indices=29, unweighted=True)
    np.testing.assert_array_equal(shortest_path(A, 29, unweighted=True), expected)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (
            lambda: shortest_path(M, 30),
            ValueError,
            "source 30 is out of range: .* 30 v",
        ),
        (lambda: shortest_path(M, [0, -31]), ValueError, "source -31 is out of range"),
        (lambda: shortest_path(M, 1.0), TypeError, "not float64 values"),
        (lambda: shortest_path(M, [[1]]), TypeError, r"of shape \(1, 1\)"),
        (lambda: shortest_path(M, True), TypeError, "not bool values"),
        (lambda: shortest_path(M * 1j, 0), TypeError, "needs real weights"),
        (lambda: pagerank(M * 1j), TypeError, "needs real weights"),
        (lambda: pagerank(M + np.inf * (M > 1)), ValueError, "add up to inf"),
        (lambda: pagerank(M, alpha=1), ValueError, "alpha must be"),
        (lambda: connected_components(M, True, "strong"), ValueError, "only weak"),
        (lambda: pagerank(M, 0.85, None, 100), ValueError, "tol must be"),
        (lambda: pagerank(M, tol=0), ValueError, "tol must be"),
        (lambda: pagerank(M, 0.5, {30: 1}), ValueError, "has the key 30"),
        (lambda: pagerank(M, 0.5, {}), ValueError, "some positive"),
        (lambda: pagerank(M, 0.5, np.arange(-1, 29)), ValueError, "none negative"),
        (lambda: pagerank(M, 0.5, np.ones(3)), ValueError, "for each of 30 vertices"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_what_does_not_fit_is_refused_with_a_cure():
    G = sp.eye_array(20_000, format="csr")
    with dask.config.set({"distspmm.memory": "50MB"}):
        with pytest.raises(
            ValueError, match=r"doesn't fit.*give fewer sources in indices"
        ):
            shortest_path(G)
        assert shortest_path(G, 0)[0].compute() == 0


@pytest.mark.parametrize("any_ranks", ["alone", "three nodes"], indirect=True)
def test_a_hub_that_is_undercut_again_and_again(any_ranks, monkeypatch):
    """Each step of a chain, which goes from rank to rank, brings the hub nearer."""
    steps, leaves, far = 200, 200_000, 1000
    size = steps + leaves + far + 1
    order = np.random.default_rng(0).permutation(size)
    chain, (hub,), ends, others = np.split(order, np.cumsum([steps, 1, leaves]))
    parts = [
        (chain[:-1], chain[1:], 1),
        (chain[::2], hub, 1e6 - 10 * np.arange(steps // 2)),
        (hub, ends, 1),
        (chain[0], others, 1e7 + np.arange(far)),
    ]
    *places, weights = np.concatenate([np.broadcast_arrays(*x) for x in parts], axis=1)
    G = sp.csr_array((weights, np.array(places, int)), (size, size))
    work, settle = [], cpu.settle
    monkeypatch.setattr(cpu, "settle", lambda *a: work.append(x := settle(*a)) or x)
    expected = by_scipy(G, "dijkstra", indices=chain[0])
    np.testing.assert_array_equal(shortest_path(G, chain[0]).compute(), expected)
    assert max(queued for _, queued, *_ in work) < 3 * size
    assert sum(spent for _, _, spent, _ in work) < 8 * (G.nnz + cpu.VERTEX_COST * size)


def test_pagerank_adds_small_integers_without_wrapping():
    G = sp.csr_array((np.full(5, 200, "u1"), [1, 1, 2, 2, 0], [0, 3, 4, 5]))
    expected = by_networkx(sp.csr_array([[0, 2, 1], [0, 0, 1], [1, 0, 0]]))
    assert abs(pagerank(G).compute() - expected).sum() <= 1e-6


def test_a_series_counts_by_its_labels():
    labels = pd.CategoricalIndex([1, 0, 1], categories=range(5))
    found = pagerank(M, personalization=pd.Series([1.0, 1, 2], labels)).compute()
    assert abs(found - by_networkx(M, personalization={0: 1, 1: 3})).sum() <= 1e-6
    for labels in pd.Index([0, None], "Int64"), pd.MultiIndex.from_arrays([[0, 1]] * 2):
        with pytest.raises(ValueError, match="personalization has the key"):
            pagerank(M, personalization=pd.Series([1.0, 2], labels))
    with pytest.raises(ValueError, match="must be finite"):
        pagerank(M, personalization=pd.Series([1, np.nan], [0, 0]))
