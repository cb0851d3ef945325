"""The options of a chain, its plan, and what it costs to write and to run."""

import sys
import warnings

import dask
import numpy as np
import pytest
import scipy.sparse as sp

import dask_distspmm as dsp
from dask_distspmm.array.fusion import recomputing
from tests.array.fusion.helpers import M, X, assert_all_close, hops, operands, walk
from tests.helpers import dense, matrix, placed, tiled
from tests.waiting import until


def configured(**options):
    return dask.config.set({f"distspmm.{k}": v for k, v in options.items()})


def chosen(plan):
    return [plan.choices[name].value for name in ("fuse", "copies", "order")]


def test_a_long_chain_fuses_unasked(workers, loops):
    workers(3)
    with configured(fuse="auto"):
        y = walk(*operands(), hops=50)[-1]
    assert (dsp.plan(y).hops, chosen(dsp.plan(y))) == (50, [True, 1, "keep"])
    assert_all_close([y], walk(M, X, 50)[-1:])
    assert hops(loops) == [50]


def test_options_are_those_that_it_was_written_with(loops):
    fused = walk(*operands())[-1]
    with configured(fuse=False):
        unfused = walk(*operands())[-1]
        assert_all_close([fused], walk(M, X)[-1:])
    assert_all_close([unfused], walk(M, X)[-1:])
    assert hops(loops) == [4]
    assert dsp.plan(unfused).choices["fuse"].value is False


@pytest.mark.parametrize(("fuse", "expected"), [(True, [2]), (False, [])])
def test_options_as_keywords(loops, fuse, expected):
    A, x = operands()
    with configured(fuse=not fuse):
        y = dsp.matmul(A, dsp.matmul(A, x, fuse=fuse) + 1, fuse=fuse)
    assert_all_close([y], [M @ (M @ X + 1)])
    assert hops(loops) == expected


@pytest.mark.parametrize(
    "option",
    [{"fuse": "yes"}, {"copies": 0}, {"copies": 1.5}, {"order": "best"}],
    ids=str,
)
def test_bad_options(option):
    with pytest.raises((TypeError, ValueError), match=min(option)):
        dsp.matmul(*operands(), **option)


def moved_between_nodes(client):
    def last():
        report = dsp.reports(client)[-1]
        return report.state == "finished" and [report.measured.bytes_between_nodes]

    return until(last)[0]


@pytest.mark.parametrize("nodes", [(2, 2), (1, 2, 1)], ids=str)
def test_with_copies_no_row_crosses_between_hops(backend, workers, loops, nodes):
    client, moved = workers(4), {}
    for copies in (1, len(nodes)):
        with configured(topology=dsp.Topology(len(nodes), nodes), copies=copies):
            A, x = operands(M, X[:, :5])
            for count in (2, 6):
                y = walk(A, x, count)[-1]
                assert_all_close([y], walk(M, X[:, :5], count)[-1:])
                assert loops[-1].choices["copies"].value == copies
                moved[copies > 1, count] = moved_between_nodes(client)
    assert moved[True, 2] == moved[True, 6]
    assert moved[False, 2] < moved[False, 6]


def test_in_another_order_fewer_rows_cross(backend, workers, loops):
    pytest.importorskip("pymetis")
    client, moved = workers(4), {}
    shuffled = np.random.default_rng(0).permutation(400)
    path = sp.csr_array(sp.eye_array(400, k=1) + sp.eye_array(400, k=-1)) / 2
    path, start = path[shuffled][:, shuffled], dense((400, 3))
    for order in ("keep", "metis"):
        with configured(topology=dsp.Topology(2, 2), order=order, copies=1):
            y = walk(dsp.prepare(operands(path)[0]), tiled(start, (100, -1)), 30)[-1]
        assert chosen(dsp.plan(y)) == [True, 1, order]
        assert_all_close([y], walk(path, start, 30)[-1:])
        moved[order] = moved_between_nodes(client)
    assert moved["metis"] < moved["keep"] / 4


def test_a_single_product_may_move_the_matrix(workers, loops):
    client = workers(4)
    square, wide = matrix(200, 200, 0.1), dense((200, 64))
    with configured(topology=dsp.Topology(2, 2), fuse="auto"):
        A, B = dsp.prepare(square), placed(client, tiled(wide, -1), [0])
        assert dsp.plan(A, B, copies=2).choices["copies"].value == 2
        assert_all_close([dsp.matmul(A, B, copies=2)], [square @ wide])
        assert_all_close([dsp.matmul(A, B, copies=1)], [square @ wide])
    assert [(plan.hops, plan.choices["copies"].value) for plan in loops] == [(1, 2)]


@pytest.mark.parametrize("count", [0, 1])
def test_a_chain_that_does_not_fit_streams(workers, loops, count):
    workers(count)
    wide = dense((40, 2000))
    A, x = operands(M, wide, (20, 250))
    with configured(memory="500kB"):
        y = walk(A, x, 2)[-1]
    assert "left for loops" in dsp.plan(y).choices["fuse"].reason
    assert_all_close([y], walk(M, wide, 2)[-1:])
    assert not loops


def test_the_tasks_do_not_grow_with_the_hops(workers):
    def log(dask_scheduler):
        return {t.key for t in dask_scheduler.transition_log if t.finish == "memory"}

    client, counts = workers(3), []
    A, x = operands()
    x = x.persist()
    for count in (2, 3, 60):
        before = client.run_on_scheduler(log)
        walk(A, x, count)[-1].compute()
        counts.append(len(client.run_on_scheduler(log) - before))
    assert 0 < counts[2] <= counts[1] + 3 <= 3 * 8


def calls_of(function):
    """Those in this package. Dask's own culling goes by layers times wanted keys."""
    count = 0

    def counting(frame, *_):
        nonlocal count
        count += frame.f_globals.get("__name__", "").startswith("dask_distspmm")

    before = sys.getprofile()
    sys.setprofile(counting)
    try:
        function()
    finally:
        sys.setprofile(before)
    return count


@pytest.mark.parametrize("wanted", ["last", "all", "norms", "backwards"])
def test_the_work_of_building_grows_linearly(wanted):
    A, x = operands()

    def run(count):
        steps = walk(A, x, count)
        arrays = {"last": steps[-1:], "all": steps, "norms": [y.max() for y in steps]}
        arrays["backwards"] = steps[::-1]
        dask.compute(*arrays[wanted], scheduler="sync")

    run(3)
    few, more, most = (calls_of(lambda n=n: run(n)) for n in (20, 100, 260))
    assert most - more < 2.3 * (more - few)


def test_many_inputs(loops):
    def steps(A, x):
        for n in range(50):
            yield (x := A @ x / 2 + X * n)

    assert_all_close([*steps(*operands())][::7], [*steps(M, X)][::7])
    assert hops(loops) == [49]


def test_the_layers_do_not_grow_with_the_hops():
    A, x = operands()
    assert len({len(walk(A, x, n)[-1].dask.layers) for n in (3, 2000)}) == 1


def test_a_chain_may_be_longer_than_the_stack(loops):
    assert_all_close(walk(*operands(), hops=3000)[-1:], walk(M, X, 3000)[-1:])
    assert hops(loops) == [3000]


class TestComputingInALoop:
    @pytest.fixture(autouse=True)
    def caught(self, monkeypatch):
        monkeypatch.setattr(recomputing._Last, "products", frozenset())
        monkeypatch.setattr(recomputing._Last, "streak", 0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RuntimeWarning)
            yield lambda: [x for x in caught if x.category is RuntimeWarning]

    @pytest.mark.parametrize(("count", "fuse"), [(0, True), (0, False), (1, True)])
    @pytest.mark.parametrize(
        "look", [lambda y: y.compute(), dask.compute, lambda y: float(y.sum())]
    )
    def test_one_warning(self, workers, caught, count, fuse, look):
        workers(count)
        A, x = operands(chunks=(-1, -1))
        with configured(fuse=fuse):
            for _ in range(11):
                look(x := A @ x)
        (warning,) = caught()
        assert "persist" in str(warning.message)
        assert "spmd" in str(warning.message)
        assert warning.filename == __file__

    @pytest.mark.parametrize("count", [0, 1])
    def test_none_if_each_step_is_persisted(self, workers, caught, count):
        workers(count)
        A, x = operands()
        for _ in range(11):
            (x := (A @ (A @ x)).persist()).sum().compute()
        assert not caught()

    def test_none_for_chains_that_do_not_grow(self, caught):
        A, x = operands()
        for n in range(11):
            walk(A, x)[-1].compute()
            walk(A, x + n, n + 1)[-1].compute()
        assert not caught()
