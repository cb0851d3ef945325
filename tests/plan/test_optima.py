"""HSDMA and the vertex cover, against brute force."""

import itertools

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from benchmarks.matrices import counts, rmat
from dask_distspmm.plan.hsdma import hsdma
from dask_distspmm.plan.network import Network
from dask_distspmm.plan.vertex_cover import cheap_cover, columns_to_send, exact_cover


def balanced(owners, workers):
    held = np.bincount(owners, minlength=workers)
    return held.max() - held.min() <= 1


@given(
    st.sampled_from([(2,), (3,), (1, 1), (2, 1), (2, 2)]), st.integers(1, 6), st.data()
)
def test_hsdma_is_the_best_for_nodes_and_then_for_workers(sizes, tiles, data):
    network, every = Network(sizes), np.arange(tiles)
    uses = data.draw(arrays(bool, (network.workers, tiles, 5)))
    by_worker, by_node = uses.sum(2), (network.by_node(uses.astype(int)) > 0).sum(2)
    choices = np.array(
        [
            owners
            for owners in itertools.product(range(network.workers), repeat=tiles)
            if balanced(owners, network.workers)
        ]
    )
    found = hsdma(by_worker, by_node, network)
    assert balanced(found, network.workers)
    nodes = network.node_of[found]
    assert (
        by_node[nodes, every].sum()
        == by_node[network.node_of[choices], every].sum(1).max()
    )
    alike = choices[(network.node_of[choices] == nodes).all(1)]
    assert by_worker[found, every].sum() == by_worker[alike, every].sum(1).max()


def test_very_many_tiles_are_placed_in_runs():
    demand = np.zeros((2, 3000))
    demand[1, :1500] = demand[0, 1500:] = 1
    owners = hsdma(demand, demand.sum(0, keepdims=True), Network((2,)))
    assert owners.tolist() == [1] * 1500 + [0] * 1500


def size(pattern, sent):
    """The size of the cover whose columns are ``sent``."""
    return int(sent.sum() + (pattern @ ~sent > 0).sum())


@given(arrays(bool, st.tuples(st.integers(1, 7), st.integers(1, 7))))
def test_the_cover_is_a_minimum(entries):
    pattern = sp.csr_array(entries.astype("f4"))
    sent = np.zeros(entries.shape[1], bool)
    sent[columns_to_send(pattern.indptr, pattern.indices)] = True
    subsets = itertools.product([False, True], repeat=len(sent))
    assert size(pattern, sent) == min(size(pattern, np.array(s)) for s in subsets)


@pytest.mark.parametrize(
    "M", [rmat(11, 4), counts(300, 2000, 20)], ids=["rmat", "counts"]
)
def test_the_cheap_cover_is_near_the_minimum(M):
    M = M[np.diff(M.indptr) > 0][:, np.unique(M.indices)]
    M.data[:] = 1
    least = size(M, exact_cover(M))
    assert least <= size(M, cheap_cover(M)) <= min(1.03 * least, *M.shape)
