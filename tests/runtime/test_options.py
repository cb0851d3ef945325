"""Every way to run a product gives SciPy's result, and moves what its plan says."""

import itertools
import time

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from distributed import Client, futures_of, wait
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_distspmm as dsp
from dask_distspmm.array.matmul import contraction_of
from dask_distspmm.kernels.reductions import Semiring
from dask_distspmm.runtime.cluster.census import Census
from dask_distspmm.runtime.cluster.holds import RouteCache
from dask_distspmm.runtime.cluster.state import ClusterState
from dask_distspmm.runtime.decision import assess
from dask_distspmm.runtime.lazy.graph import Builder
from dask_distspmm.runtime.options import Options
from tests.array.test_properties import lengths
from tests.helpers import (
    assert_close,
    chunked,
    dense,
    get,
    matrix,
    placed,
    tiled,
    uneven,
)
from tests.waiting import task_count, until

pytestmark = pytest.mark.filterwarnings("ignore:placement=.hsdma. needs")

CHOICES = {
    "placement": ["auto", "keep", "hsdma"],
    "granularity": ["auto", "coarse", "fine"],
    "stages": ["auto", 1, 2],
    "move": ["auto", "rows", "sums", "both"],
}


def hubs(rows, columns, seed=0):
    """Sparse, but for a few full rows and columns: a cover takes some of each."""
    M = matrix(rows, columns, 0.04, seed=seed).tolil()
    M[::11, :] = 0.5
    M[:, ::13] = -2
    return sp.csr_array(M)


def imagined(a, b, topology, reduce="sum", combine="multiply", initial=None, **options):
    """The graph for a cluster that isn't there, which any scheduler can run."""
    semiring = Semiring.of(reduce, combine, initial)
    product, chosen = contraction_of(a, b, semiring), Options.resolve(options)
    cluster = ClusterState.imagining(topology)
    return Builder(product, *assess(product, chosen, cluster), chosen).array()


@pytest.mark.parametrize("move", CHOICES["move"])
@pytest.mark.parametrize("stages", CHOICES["stages"])
def test_every_combination(backend, stages, move):
    M, X = hubs(50, 70), dense((70, 4))
    A, B = dsp.from_scipy(M, 9), tiled(X, chunks=(8, -1))
    for placement, granularity in itertools.product(*list(CHOICES.values())[:2]):
        options = {"placement": placement, "granularity": granularity}
        C = imagined(A, B, dsp.Topology(2, [3, 2]), stages=stages, move=move, **options)
        assert_close(C.compute(scheduler="sync"), M @ X)


@st.composite
def cases(draw):
    rows, inner = draw(st.integers(1, 40)), draw(st.integers(1, 150))
    M = draw(st.sampled_from([hubs, matrix]))(rows, inner, seed=draw(st.integers(0, 9)))
    if draw(st.booleans()):  # so that some workers need nothing of some others
        M = sp.csr_array(sp.triu(M, -3) - sp.triu(M, 20))
    M, X = uneven(M), dense((inner, 4))
    options = {name: draw(st.sampled_from(values)) for name, values in CHOICES.items()}
    options["steps"] = draw(st.sampled_from(["auto", 1, 2, 3, 7]))
    row_chunks = draw(st.sampled_from([1, 4, 9]) | lengths(rows))
    a_chunks = (row_chunks, draw(st.just(-1) | lengths(inner)))
    b_chunks = (
        draw(st.integers(7, 30) | lengths(inner)),
        draw(st.sampled_from([2, 4])),
    )
    kind = draw(st.sampled_from(["known", "unknown", "lazy", "transposed"]))

    def operands():
        if kind == "transposed":
            A = dsp.from_scipy(M.T, a_chunks[::-1]).T
        else:
            A = (dsp.from_scipy if kind == "known" else chunked)(M, a_chunks)
        A = A.map_blocks(lambda x: x, meta=A._meta) if kind == "lazy" else A
        return A, tiled(X, chunks=b_chunks)

    return operands, options, (M @ X, abs(M) @ abs(X))


@given(cases(), st.lists(st.integers(1, 3), min_size=1, max_size=4))
@settings(max_examples=60)
def test_any_options_on_any_topology(backend, case, sizes):
    operands, options, expected = case
    C = imagined(*operands(), dsp.Topology(len(sizes), sizes), **options)
    first, second = (get(C.compute(scheduler=name)) for name in ("sync", "threads"))
    assert_close(first, *expected)
    assert first.tobytes() == second.tobytes()


@pytest.fixture(scope="module")
def five_workers():
    settings = {"threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=5, set_as_default=False, **settings) as client:
        client.amm.stop()  # on its timer it drops copies, which changes bytes moved
        yield client


@pytest.fixture
def nodes(five_workers):
    """Five worker processes, said to be nodes of three and two."""
    with (
        Client(five_workers.scheduler.address) as client,
        dask.config.set({"distspmm.topology": dsp.Topology(2, [3, 2])}),
    ):
        yield client


def run(client, array):
    """The result, and the report of its product."""
    array = array.persist()
    wait(array)
    report = dsp.reports(client)[-1]
    assert (report.name, report.state, report.progress) == (array.name, "finished", 1)
    return array.compute(), report


@given(cases())
@settings(max_examples=12)
def test_any_options_on_worker_processes(nodes, backend, case):
    operands, options, expected = case
    assert_close(dsp.matmul(*operands(), **options).compute(), *expected)


@pytest.mark.parametrize("granularity", ["coarse", "fine"])
@pytest.mark.parametrize("move", ["rows", "sums", "both"])
@pytest.mark.parametrize("stages", [1, 2])
def test_what_moves_is_what_was_planned(nodes, stages, move, granularity):
    M, X = hubs(100, 100), dense((100, 4))
    A = dsp.prepare(M)
    B = placed(nodes, da.from_array(X, chunks=(10, -1)), [0, 1, 2, 3, 4] * 2)
    options = {"stages": stages, "move": move, "granularity": granularity, "steps": 3}
    plan = dsp.plan(A, B, **options)
    result, report = run(nodes, dsp.matmul(A, B, **options))
    assert_close(result, M @ X)
    assert plan.bytes_between_nodes > 0
    assert report.measured.bytes_between_nodes == plan.bytes_between_nodes
    assert report.measured.bytes_within_nodes == plan.bytes_within_nodes
    if move == "rows":
        np.testing.assert_array_equal(report.planned.traffic, plan.traffic)


@pytest.mark.parametrize("stages", [1, 2])
def test_a_transposed_product_moves_only_partial_rows(nodes, stages):
    M, Y = sp.csr_array(sp.triu(matrix(100, 100, 0.02))), dense((100, 4))
    A = dsp.prepare(M)
    B = da.from_array(Y, chunks=(A.chunks[0], -1))
    plan = dsp.plan(A.T, B, stages=stages)
    nodes.run(lambda dask_worker: dask_worker.transfer_incoming_log.clear())
    result, report = run(nodes, dsp.matmul(A.T, B, stages=stages))
    assert_close(result, M.T @ Y)
    np.testing.assert_array_equal(report.measured.traffic, plan.traffic)
    np.testing.assert_array_equal(report.planned.traffic, plan.traffic)
    logs = nodes.run(lambda dask_worker: list(dask_worker.transfer_incoming_log))
    kinds = {
        dask.utils.key_split(key)
        for log in logs.values()
        for entry in log
        for key in entry["keys"]
    }
    assert kinds <= {"spmm-multiply", "spmm-add"}
    beyond = M[sum(A.chunks[0][:3]) :]  # the second node's rows
    if stages == 2:
        assert plan.bytes_between_nodes == len(set(beyond.indices)) * Y[0].nbytes


@pytest.mark.parametrize("move", ["rows", "both"])
@pytest.mark.parametrize("granularity", ["coarse", "fine"])
@pytest.mark.parametrize("stages", [1, 2])
def test_bfloat16_halves_the_bytes_between_nodes(nodes, stages, granularity, move):
    M, X = hubs(100, 100).astype("f4"), dense((100, 4), "f4")
    X[[3, 98], 0], X[[4, 97], 1] = np.nan, np.inf
    A, B = dsp.prepare(M), placed(nodes, da.from_array(X, chunks=(20, -1)), range(5))
    options = {"stages": stages, "move": move, "granularity": granularity}
    options["placement"] = "keep"
    exact = dsp.plan(A, B, **options)
    result, report = run(nodes, dsp.matmul(A, B, wire="bfloat16", **options))
    assert 2 * report.measured.bytes_between_nodes == exact.bytes_between_nodes
    expected, bound = M @ X, 2.0**-8 * (abs(M) @ abs(X))
    finite = np.isfinite(expected)
    assert result.dtype == "f4"
    np.testing.assert_array_equal(result[~finite], expected[~finite])
    errors = np.abs(result[finite] - expected[finite])
    assert (errors <= bound[finite] * 1.01).all()
    assert errors.max() > 1e-4


def test_bfloat16_of_partial_results(nodes, backend):
    M, Y = matrix(100, 30, dtype="f4"), dense((100, 4), "f4")
    A = dsp.prepare(M)
    B = tiled(Y, chunks=(A.chunks[0], -1))
    result, report = run(nodes, dsp.matmul(A.T, B, wire="bfloat16"))
    assert report.measured.bytes_between_nodes == 30 * 4 * 2
    assert (np.abs(get(result) - M.T @ Y) <= 2.0**-8 * (abs(M.T) @ abs(Y))).all()


def test_routes_without_nonzeros_do_not_push_out_those_with_them(nodes):
    M, X = hubs(100, 100), dense((100, 4))
    A = dsp.prepare(M)

    def steps_of(A, rows, **options):
        C = dsp.matmul(A, da.from_array(X, (rows, -1)), granularity="fine", **options)
        return {span.step for span in run(nodes, C)[1].spans}

    assert "routes" in steps_of(A, 20, move="both")
    relayed = [
        steps_of(A, rows, move="rows", stages=2, placement="keep")
        for rows in (100, 50, 34, 25, 20, 10)
    ]
    assert sum("routes" in steps for steps in relayed) >= 4
    time.sleep(0.3)  # for the scheduler to drop any that are too many
    assert "routes" not in steps_of(A, 20, move="both")


def test_nonzeros_move_once_and_their_routes_go_with_the_matrix(nodes):
    M, X = hubs(100, 100), dense((100, 4))
    A = dsp.prepare(M)

    def steps_of(Y):
        B = da.from_array(Y, chunks=(20, -1))
        result, report = run(nodes, dsp.matmul(A, B, move="both"))
        assert_close(result, M @ Y)
        return {span.step for span in report.spans}

    assert {"cut", "cover", "routes", "partial"} <= steps_of(X)
    assert not {"cut", "cover", "routes", "needs"} & steps_of(2 * X)
    A = None
    until(lambda: not task_count(nodes))
    assert not nodes.run_on_scheduler(
        lambda dask_scheduler: RouteCache.of(dask_scheduler).kept
    )


def test_place_moves_b_once_to_where_it_is_needed(nodes):
    M, X = sp.csr_array(np.eye(160)[::-1]), dense((160, 4))
    A = dsp.prepare(M)
    B = placed(nodes, da.from_array(X, chunks=(32, -1)), range(5))
    assert dsp.plan(A, B).choices["placement"].value == "keep"
    for operand in (B, da.from_array(X, chunks=(4, -1)), X):
        moved = dsp.place(operand, A)
        np.testing.assert_array_equal(moved.compute(), X)
        result, report = run(nodes, A @ moved)
        assert_close(result, M @ X)
        assert report.planned.traffic.sum() == 0
    assert run(nodes, A @ dsp.place(B, A))[1].measured.traffic.sum() == 0


def test_tiles_whose_owners_lost_their_copies_are_counted_where_they_lie(nodes):
    M, X = sp.csr_array(np.eye(160)[::-1]), dense((160, 4))
    A = dsp.prepare(M)
    B = dsp.place(placed(nodes, da.from_array(X, chunks=(32, -1)), range(5)), A)
    wait(B)
    keeper, *others = sorted(nodes.nthreads())
    wait(nodes.submit(len, futures_of(B), workers=[keeper], pure=False))

    def drop(keys, dask_scheduler):
        """As the active memory manager may, once another worker has copies."""
        for worker in others:
            held = {task.key for task in dask_scheduler.workers[worker].has_what}
            dask_scheduler.request_remove_replicas(
                worker, [*held & keys], stimulus_id=""
            )

    until(lambda: all(keeper in at for at in nodes.who_has(futures_of(B)).values()))
    nodes.run_on_scheduler(drop, {future.key for future in futures_of(B)})
    until(lambda: {*map(len, nodes.who_has(futures_of(B)).values())} == {1})
    result, report = run(nodes, A @ B)
    assert_close(result, M @ X)
    assert report.measured.traffic.sum() == report.planned.traffic.sum() > 0


def test_a_lazy_b_is_made_on_its_owners(nodes):
    M = sp.csr_array(np.eye(160)[::-1])
    B = da.random.default_rng(0).random((160, 4), chunks=(16, -1))
    result, report = run(nodes, dsp.prepare(M) @ B)
    assert_close(result, M @ B.compute())
    assert report.planned.choices["placement"].value == "hsdma"
    assert report.measured.traffic.sum() == 0


def test_forced_hsdma_counts_the_tiles_that_it_moves(nodes):
    A, X = dsp.prepare(sp.csr_array(np.eye(100)[::-1])), dense((100, 4))
    B = placed(nodes, da.from_array(X, chunks=(20, -1)), range(5))
    result, report = run(nodes, dsp.matmul(A, B, placement="hsdma"))
    assert_close(result, X[::-1])
    assert report.measured.traffic.sum() == report.planned.traffic.sum() == 80 * 32


@pytest.mark.slow
def test_calibration_is_remembered_for_every_client(nodes, five_workers):
    before = dsp.Topology.from_client(nodes)
    try:
        after = dsp.calibrate(nodes)
        assert after.workers_per_node == (3, 2)
        assert after.bandwidth_between_nodes != before.bandwidth_between_nodes
        assert all(0 < value < 1e13 for value in after.speeds)
        assert dsp.Topology.from_client(five_workers) == after
    finally:
        nodes.run_on_scheduler(
            lambda dask_scheduler: Census.of(dask_scheduler).known.clear()
        )
