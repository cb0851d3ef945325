"""Sparse times sparse."""

import re
from collections import Counter
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from dask.callbacks import Callback
from dask.core import flatten
from dask.utils import key_split
from distributed import Client, wait
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_distspmm as dsp
from dask_distspmm.array import spgemm
from dask_distspmm.runtime import decision
from dask_distspmm.runtime.cluster.state import ClusterState
from dask_distspmm.runtime.operands import Operand
from tests.array.helpers import assert_same
from tests.helpers import (
    assert_same_entries,
    chunked,
    dense,
    lazily,
    matrix,
    put,
    steps,
)

M = matrix(40, 40, 0.1)
D = M.toarray()


@pytest.mark.parametrize("chunks", [-1, 2, (15, 9)])
def test_products(backend, scheduler, chunks, monkeypatch):
    monkeypatch.setattr(spgemm, "_SMALL_RESULT", 500)
    A = put(dsp.from_scipy(M, chunks))
    groups = sp.csr_array((np.ones(40), (np.arange(40) % 3, np.arange(40))))
    assert_same(A.dot(A), D @ D)
    assert_same(A.T @ A, D.T @ D)
    assert_same(groups @ A, groups @ D)


def test_other_spellings_and_other_peoples_arrays():
    X = chunked(M, (15, 9), "csr_matrix")
    assert_same(C := da.matmul(X, X), D @ D)
    assert C.chunks == X.chunks
    assert_same(C * C, (D @ D) ** 2)
    assert_same(da.tensordot(X, M, (0, 1)), D.T @ D.T)
    assert_same(dsp.matmul(M, chunked(M, 7, "COO")), D @ D)
    with pytest.raises(ValueError, match="40 columns but the right one has 5 rows"):
        X @ M[:5]


def test_a_diagonal_keeps_what_is_known():
    d, A = dense(40), dsp.from_scipy(M, 15)
    scaled = sp.diags_array(d) @ A @ sp.diags(d)
    assert_same(scaled, d[:, None] * D * d)
    assert Operand.of(scaled).known


def received(client):
    logs = client.run(lambda dask_worker: list(dask_worker.transfer_incoming_log))
    return sum(entry["total"] for log in logs.values() for entry in log)


def test_only_needed_rows_move(client):
    S = sp.diags_array(
        np.ones((41, 20_000)), offsets=range(-20, 21), shape=(20_000,) * 2
    )
    S, A = S.tocsr(), dsp.prepare(S, 10_000)
    groups = sp.csr_array(
        (np.ones(20_000), (np.arange(20_000) // 5000, np.arange(20_000)))
    )
    for ours, scipys in ((A @ A, S @ S), (groups @ A, groups @ S)):
        client.run(lambda dask_worker: dask_worker.transfer_incoming_log.clear())
        wait(ours := ours.persist())
        assert 0 < received(client) < S.data.nbytes / 8
        assert not (ours.compute() != scipys).nnz


def imagining(topology):
    """Plan for these workers, and then run in this process."""
    cluster = ClusterState.imagining(topology)
    return mock.patch.object(decision, "cluster_state", return_value=cluster)


def in_form(S, chunks, form):
    if form == "bare":
        return chunked(S, chunks)
    A = put(dsp.from_scipy(S, chunks))
    return lazily(A) if form == "lazy" else A


CUTS = st.lists(st.integers(0, 9), min_size=1, max_size=12).map(tuple)
FORMS = st.sampled_from(["known", "bare", "lazy"])


@settings(max_examples=60)
@given(
    cuts=st.tuples(CUTS, CUTS, CUTS.map(lambda lengths: lengths[:2])),
    split=st.floats(0, 1.5),
    density=st.sampled_from([0.01, 0.1, 0.6]),
    forms=st.tuples(FORMS, FORMS),
    nodes=st.lists(st.integers(1, 3), min_size=1, max_size=3),
    stages=st.sampled_from(["auto", 1, 2]),
    granularity=st.sampled_from(["auto", "fine", "coarse"]),
)
def test_any_chunks_on_any_topology(
    backend, cuts, split, density, forms, nodes, stages, granularity
):
    m, k, n = map(sum, cuts)
    L, R = matrix(m, k, density), matrix(k, n, 0.3, seed=5)
    across = (int(split * k), k - int(split * k)) if split < 1 else (k,)
    left, right = (
        in_form(L, (cuts[0], across), forms[0]),
        in_form(R, cuts[1:], forms[1]),
    )
    with imagining(dsp.Topology(len(nodes), nodes)):
        C = dsp.matmul(left, right, stages=stages, granularity=granularity)
    assert_same_entries(C.compute(scheduler="sync"), L @ R)


def band(size):
    return sp.diags_array(np.ones((3, size)), offsets=[-1, 0, 1], shape=(size,) * 2)


@pytest.mark.parametrize("stages", [1, 2])
def test_a_slice_reads_one_block_row_of_a_lazy_left_operand_on_each_worker(stages):
    S, read = band(64).tocsr(), []
    A = dsp.from_scipy(S, 4)
    L = A.map_blocks(lambda chunk: read.append(1) or chunk, meta=A._meta)
    with imagining(dsp.Topology(2, 2)):
        C = dsp.matmul(L, A, stages=stages)
    assert_same_entries(C[:4].compute(scheduler="sync"), (S @ S)[:4])
    assert 1 <= len(read) <= 4


@pytest.mark.parametrize("topology", [dsp.Topology(1, 1), dsp.Topology(2, 2)])
def test_lazy_operands_are_never_held_whole(topology, tmp_path):
    S, held = band(640).tocsr(), []
    for name, x in (("left", S), ("right", 2 * S)):
        dsp.to_zarr(dsp.from_scipy(x, 20), tmp_path / name)
    L, R = (dsp.read(tmp_path / name, chunks=20) for name in ("left", "right"))

    def count(key, result, graph, state, worker):
        held.append(sum(key_split(k) == "spgemm-check" for k in state["cache"]))

    with imagining(topology), Callback(posttask=count):
        total = (L @ R).sum().compute(scheduler="sync")
    assert total == (S @ (2 * S)).sum()
    assert 0 < max(held) < L.numblocks[0] / 2


def test_a_prepared_matrix_uses_its_kept_needs(client):
    A = dsp.prepare(S := band(4000).tocsr(), 1000)
    C = dsp.matmul(A, A, granularity="fine")
    kept = {future.key for future in Operand.of(A).known.needs.values()}
    assert len(kept) == 2
    assert C.name == dsp.matmul(A, A, granularity="fine").name
    assert kept <= set(C.dask.cull(set(flatten(C.__dask_keys__()))))
    assert steps(C).count("spmm-needs") == len(kept)
    assert steps(C).count("spgemm-rows") == 2
    assert_same_entries(C.compute(), S @ S)


def small_cluster(workers, **settings):
    settings |= {"threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    return Client(n_workers=workers, **settings)


def crossings(client):
    """The bytes that Dask has fetched from the other half of the workers, by task."""
    node = {address: n // 2 for n, address in enumerate(sorted(client.nthreads()))}
    logs = client.run(lambda dask_worker: list(dask_worker.transfer_incoming_log))
    client.run(lambda dask_worker: dask_worker.transfer_incoming_log.clear())
    sizes = Counter()
    for address, log in logs.items():
        for entry in (e for e in log if node[e["who"]] != node[address]):
            for key, size in entry["keys"].items():
                sizes[key[0].split("-")[1]] += size
    return sizes


@pytest.mark.slow
def test_a_row_crosses_to_a_node_once_and_a_lost_worker_is_made_up_for():
    # Every block row uses the same tenth of R's rows.
    L = sp.csr_array(dense((400, 400)) * (np.arange(400) % 10 == 0))
    R = matrix(400, 2000, 0.5)
    needed = R[::10].nnz * 12
    two_by_two = dask.config.set({"distspmm.topology": dsp.Topology(2, 2)})
    with small_cluster(4) as client, two_by_two:
        client.amm.stop()
        left, right = dsp.prepare(L, 50), dsp.prepare(R, 100)
        for stages, times in ((1, 2), (2, 1), ("auto", 1)):
            crossings(client)
            wait(C := dsp.matmul(left, right, stages=stages).persist())
            sent = crossings(client)
            assert times * needed <= sent["rows"] < 1.1 * times * needed
            assert not sent["check"]
            assert_same_entries(C.compute(), L @ R)
            del C
        for granularity in ("fine", "coarse"):
            C = dsp.matmul(lazily(left), lazily(right), granularity=granularity)
            assert_same_entries(C.compute(), L @ R)

        wait(C := (left @ right).persist())
        client.restart_workers([min(client.nthreads())])
        assert_same_entries(C.compute(), L @ R)


def star(size):
    return sp.csr_array(np.ones((size, 1), "f4"))


def test_a_chunk_that_cannot_fit_is_refused_and_the_advice_works():
    A = dsp.from_scipy(star(2000), -1)
    with dask.config.set({"distspmm.memory": "20MB"}):
        with pytest.raises(ValueError, match=r"doesn't fit.*30\.\d+ MiB") as raised:
            (A @ A.T).sum().compute()
        rows = int(re.search(r"rechunk\({0: (\d+)}\)", str(raised.value))[1])
        C = A.rechunk({0: rows}) @ A.T
        assert C.sum().compute() == 2000**2
        with pytest.raises(ValueError, match="has to hold"):
            C.compute()


def test_many_terms_in_few_places_are_not_refused():
    A = dsp.from_scipy(sp.csr_array(np.ones((150, 150))))
    with dask.config.set({"distspmm.memory": "4MB"}):
        assert_same(A @ A, np.full((150, 150), 150.0))


@pytest.mark.slow
def test_no_worker_is_killed():
    with small_cluster(1, memory_limit="700MB") as client:
        workers = set(client.nthreads())
        for size, rows in ((100_000, -1), (20_000, 300)):
            A = dsp.from_scipy(star(size), rows)
            with pytest.raises(ValueError, match="doesn't fit"):
                (A @ star(size).T).compute()
        assert set(client.nthreads()) == workers
