"""``previous=`` gives the right answer, saves work, and keeps nothing alive."""

import time

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from distributed import Client

import dask_distspmm as dsp
from dask_distspmm.csgraph import connected_components, pagerank, shortest_path
from dask_distspmm.kernels import cpu
from dask_distspmm.runtime import ancestry
from tests.csgraph.helpers import by_networkx, by_scipy, grid, updated
from tests.helpers import chunked, lazily
from tests.linalg.test_budget import peak
from tests.waiting import task_count, until

M = grid(30)
EACH = pytest.mark.parametrize("f", [connected_components, shortest_path, pagerank])


def entries(places, value=0.0, shape=M.shape):
    return sp.coo_array(([value] * len(places), tuple(np.transpose(places))), shape)


FAR_CORNER = entries([(869, 899), (898, 899), (899, 869), (899, 898)])


def check_paths(A, previous, source=0):
    found = shortest_path(A, source, previous=previous)
    np.testing.assert_array_equal(
        found.compute(), by_scipy(A, "dijkstra", indices=source)
    )
    return found


@pytest.fixture
def settled(monkeypatch):
    """Gives about how many vertices of M this process has settled since it was asked."""
    counts, settle = [], cpu.settle

    def counting(*args):
        counts.append((result := settle(*args))[2] / (cpu.VERTEX_COST + 3.8))
        return result

    monkeypatch.setattr(cpu, "settle", counting)
    return lambda: sum(counts.pop() for _ in list(counts))


@pytest.mark.parametrize("any_ranks", ["alone", "three nodes"], indirect=True)
def test_only_what_depended_on_a_change_is_searched(any_ranks, settled):
    A = dsp.prepare(M)
    before = shortest_path(A, 0)
    assert settled() >= 900
    for B in (
        dsp.update(A, FAR_CORNER, how="set"),
        dsp.update(A, lazily(dsp.from_scipy(FAR_CORNER, 200)), how="set"),
        dsp.update(dsp.update(A, FAR_CORNER, how="set"), entries([(868, 899)], 0.5)),
        dsp.prepare(dsp.update(A, FAR_CORNER, how="set")).persist(),
        A,
    ):
        check_paths(B, (A, before.persist()))
        assert settled() < 10


def test_the_matrix_may_be_scipys_or_a_transpose(settled):
    B = dsp.update(M, FAR_CORNER, how="set")
    before, _ = shortest_path(M, 0), settled()
    check_paths(B, (M, before))
    assert settled() < 10
    C = dsp.update(B, entries([(899, 868)], 0.5))
    before, _ = shortest_path(B.T, 0), settled()
    check_paths(C.T, (B.T, before))
    assert 0 < settled() < 10


def test_components_that_lost_no_edge_are_not_searched(monkeypatch):
    A = dsp.prepare(sp.block_diag([M, M, M], "csr"))
    before, rows, join = connected_components(A), [], cpu.join_rows
    monkeypatch.setattr(
        cpu, "join_rows", lambda *a: rows.append(a[2].sum()) or join(*a)
    )
    FAR = sp.coo_array((FAR_CORNER.data, FAR_CORNER.coords), A.shape)
    B = dsp.update(dsp.update(A, FAR, how="set"), entries([(900, 1800)], 1.0, A.shape))
    count, labels = connected_components(B, previous=(A, before))
    assert (count, rows) == (3, [900])
    np.testing.assert_array_equal(
        labels.compute(), by_scipy(B, "connected_components")[1]
    )


def test_pagerank_takes_fewer_steps(client):
    A = dsp.prepare(M)
    before, B = pagerank(A), dsp.update(A, entries([(5, 6)], 1e-3))
    afresh = dsp.reports(client)[-1].hops[-1].last
    for result in before, before.compute():
        found = pagerank(B, previous=(A, result))
        assert dsp.reports(client)[-1].hops[-1].last < afresh / 2
        assert abs(found.compute() - by_networkx(B)).sum() <= 1e-6


def test_what_is_not_remembered_is_searched_afresh(monkeypatch, settled):
    monkeypatch.setattr(ancestry, "MOST_CHANGES", 6)
    monkeypatch.setattr(ancestry, "_MOST_ANCESTORS", 4)
    A = B = dsp.prepare(M)
    before = shortest_path(A, 0)
    for n in range(6):
        B, _ = (
            dsp.update(B, entries([(898 - n, 899 - n)] * 2 + [(3, 3), (4, 4)], 9.0)),
            settled(),
        )
        check_paths(B, (A, before))
        assert (settled() >= 900) == (n >= 2)


def test_duplicates_that_cancel_are_an_edge_until_an_update_tidies_them():
    A = dsp.prepare(sp.csr_array(([1.0, -1, 5], [1, 1, 2], [0, 3, 3, 3]), (3, 3)))
    before = shortest_path(A, 0)
    after = check_paths(dsp.update(A, entries([(2, 2)], 1.0, A.shape)), (A, before))
    assert (before.compute()[1], after.compute()[1]) == (0, np.inf)


def test_a_copy_of_the_result_is_not_trusted():
    A = dsp.prepare(M)
    B, before = dsp.update(A, FAR_CORNER, how="set"), shortest_path(A, 0)
    changed = before.persist()
    changed[5] = 0
    for result in np.zeros(900), before.compute(), before * 0, changed:
        with pytest.warns(RuntimeWarning, match="starts afresh.*the Dask array"):
            check_paths(B, (A, result))


@EACH
def test_a_previous_that_the_matrix_did_not_come_from(f):
    A = dsp.prepare(M[:60, :60])
    B, sibling = (dsp.update(A, sp.eye_array(60, k=k)) for k in (5, 7))
    for old, new in (sibling, B), (B, A), (dsp.prepare(A), B), (A, 2 * B), (A, B.T):
        with pytest.raises(
            ValueError, match="A didn't come from the matrix in previous"
        ):
            f(new, previous=(old, f(old)))
    with pytest.raises(ValueError, match="is for another matrix"):
        f(B, previous=(A, f(sibling)))
    with pytest.raises(ValueError, match=r"must be an array of shape .* not \(3,\)"):
        f(B, previous=(A, np.ones(3)))
    for previous in f(A), (A,), (None, f(A)):
        with pytest.raises(TypeError, match="previous must be a pair"):
            f(B, previous=previous)


def test_a_result_for_other_arguments():
    A = dsp.prepare(M)
    for result in (
        shortest_path(A, 1),
        shortest_path(A, 0, directed=False),
        shortest_path(A, 0, unweighted=True),
        pagerank(A),
    ):
        with pytest.raises(
            ValueError, match="another function, or for other arguments"
        ):
            shortest_path(A, 0, previous=(A, result))


def test_a_stream_leaves_nothing_on_the_scheduler(client):
    A, rng = dsp.prepare(M), np.random.default_rng(0)
    paths, ranks = shortest_path(A, 0), pagerank(A)
    for step in range(12):
        old, A = A, updated(A, rng)
        paths, ranks = check_paths(A, (old, paths)), pagerank(A, previous=(old, ranks))
        if step == 2:
            most = task_count(client) + 10
    until(lambda: task_count(client) <= most)


def test_workers_that_come_and_go():
    options = {"processes": False, "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=3, threads_per_worker=1, **options) as client:
        A = dsp.prepare(M)
        before, B = shortest_path(A, 0), dsp.update(A, FAR_CORNER, how="set")
        after = check_paths(B, (A, before))
        del before
        client.sync(client.cluster.workers[0].close)
        np.testing.assert_array_equal(
            after.compute(), by_scipy(B, "dijkstra", indices=0)
        )
        check_paths(dsp.update(B, entries([(0, 450)], 0.5)), (B, after))


def test_a_change_at_the_root_takes_no_more_memory_than_a_new_search():
    G = sp.random_array((20_000, 20_000), density=0.002, format="csr", rng=0)
    A = dsp.prepare(sp.vstack([sp.eye_array(1, 20_000, k=1), G[1:]]))
    B, before = dsp.update(A, entries([(0, 1)], 1.0, A.shape)), shortest_path(A, 0)
    check_paths(B, (A, before))
    afresh = peak(lambda: shortest_path(B, 0))[1]
    assert peak(lambda: shortest_path(B, 0, previous=(A, before)))[1] < 1.5 * afresh


def test_an_old_matrix_with_a_dense_meta():
    for A in (
        da.from_array(M[:60, :60].toarray()),
        lazily(chunked(M, 300, "coo_matrix")),
    ):
        B = dsp.update(A, entries([(0, 9)], 0.5, A.shape))
        check_paths(B, (A, shortest_path(A, 0)))


@pytest.mark.usefixtures("any_ranks")
def test_the_zeros_of_a_dense_array_never_become_edges():
    D = np.diag([1.0, 0, 2, 4], 1)
    A = da.from_array(D, chunks=(2, 3))
    delta = np.zeros_like(D)
    delta[0, 3] = 8
    before = shortest_path(A, 0)
    for B, previous, expected in [
        (dsp.prepare(A), None, D),
        (dsp.update(A, sp.coo_array(delta)), (A, before), D + delta),
        (dsp.update(A, da.from_array(delta)), (A, before), D + delta),
        (dsp.update(A, da.from_array(delta), how="set"), (A, before), D + delta),
    ]:
        assert B.nnz == np.count_nonzero(expected)
        distances = shortest_path(B, 0, previous=previous).compute()
        assert distances.tolist() == sp.csgraph.shortest_path(expected)[0].tolist()
        count = sp.csgraph.connected_components(expected)[0]
        assert connected_components(B)[0] == count


def test_a_dense_chunk_has_scipys_edges_whatever_the_meta():
    D = np.diag([1.0, 0, 2, 4], 1)
    X = da.from_array(D, chunks=(2, -1))
    mixed = da.concatenate([X[:2].map_blocks(sp.csr_array), X[2:]])
    assert dsp.prepare(mixed).nnz == 3
    marked = np.where(D, D, np.where(np.tri(5), np.nan, np.inf))
    for A in (
        mixed,
        X.map_blocks(np.copy, meta=sp.csr_array((0, 0))),
        da.asarray(marked),
    ):
        assert connected_components(A)[0] == 2
        found = shortest_path(A, 0, unweighted=True).compute()
        assert found.tolist() == [0, 1, np.inf, np.inf, np.inf]


def test_an_update_of_a_dense_array_makes_edges_of_its_infinities():
    A = da.asarray([[0, np.inf, 0], [0, 0, 0], [0, 0, 0]])
    B, before = dsp.update(A, entries([(1, 2)], 1.0, A.shape)), connected_components(A)
    assert (before[0], connected_components(B, previous=(A, before))[0]) == (3, 1)


def test_transposes_with_a_dense_meta():
    A = lazily(chunked(M, 300, "coo_matrix"))
    B = dsp.update(A, entries([(9, 0)], 0.5, A.shape))
    check_paths(B.T, (A.T, shortest_path(A.T, 0)))


def test_a_matrix_that_turns_out_sparse_while_it_is_searched(client):
    def slowly(chunk):
        time.sleep(0.3)
        return sp.coo_matrix(chunk)

    A = da.from_array(M[:60, :60].toarray(), 30)
    A = A.map_blocks(slowly, meta=np.empty((0, 0))).persist()
    before = shortest_path(A, 0)
    check_paths(dsp.update(A, entries([(0, 9)], 0.5, A.shape)), (A, before))
