"""Against SciPy and networkx: afresh, and after each of several random updates."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_distspmm import csgraph
from tests.csgraph.helpers import (
    by_networkx,
    by_scipy,
    graphs,
    grid,
    prepared,
    updated,
)
from tests.helpers import get

seeds = st.integers(0, 1000)


def versions(M, seed, function, count=3, **options):
    """Each matrix with its result. Some results are two updates after their previous."""
    rng, A = np.random.default_rng(seed), prepared(M)
    yield A, (result := function(A, **options))
    for _ in range(count):
        old, A = A, updated(A, rng)
        A = updated(A, rng) if rng.random() < 0.3 else A
        yield A, (result := function(A, **options, previous=(old, result)))


def check_paths(M, seed, **options):
    for A, found in versions(M, seed, csgraph.shortest_path, **options):
        expected = by_scipy(A, "dijkstra", **options)
        np.testing.assert_array_equal(get(found.compute()), expected, strict=True)


def check_components(M, seed):
    for A, (count, labels) in versions(M, seed, csgraph.connected_components):
        expected = by_scipy(A, "connected_components", connection="weak")
        assert (count, type(count)) == (expected[0], int)
        np.testing.assert_array_equal(get(labels.compute()), expected[1], strict=True)


def check_ranks(M, seed, tol=1e-9, **options):
    for A, found in versions(M, seed, csgraph.pagerank, 2, tol=tol, **options):
        assert abs(get(found.compute()) - by_networkx(A, **options)).sum() <= tol


@settings(max_examples=8)
@given(
    graphs, seeds, st.booleans(), st.booleans(), st.sampled_from([0, -1, [0, -1, 0]])
)
def test_shortest_paths(any_ranks, M, seed, directed, unweighted, indices):
    check_paths(M, seed, indices=indices, directed=directed, unweighted=unweighted)


@settings(max_examples=6)
@given(graphs, seeds)
def test_components(any_ranks, M, seed):
    check_components(M, seed)


@settings(max_examples=4)
@given(graphs, seeds, st.sampled_from([0.85, 0.3, 0]), st.sampled_from([None, {0: 2}]))
def test_pagerank(any_ranks, M, seed, alpha, personalization):
    check_ranks(M, seed, alpha=alpha, personalization=personalization)


@pytest.mark.slow
@settings(max_examples=60)
@given(graphs, seeds, st.booleans())
def test_many_updates_on_one_rank(M, seed, directed):
    check_paths(M, seed, indices=0, directed=directed)
    check_components(M, seed)


def test_long_paths_that_take_many_rounds(any_ranks):
    check_paths(grid(90, shuffled=True), 0, indices=7)
    check_paths(grid(90), 1, indices=[7, 8000], directed=False)


def test_chunks_on_the_backend(backend, scheduler):
    M = grid(6)
    check_paths(M, 0, indices=[0, 5], directed=False)
    check_components(M, 1)
    check_ranks(M, 2, personalization={3: 1, 30: 2})
