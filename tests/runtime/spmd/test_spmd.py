import contextlib
import operator
from collections import namedtuple

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from distributed import Client, futures_of
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_distspmm as dsp
from dask_distspmm.runtime.spmd import progress
from dask_distspmm.runtime.spmd.share import context_of
from tests.helpers import assert_close, chunked, dense, matrix, tiled, unknown_rows

M, X = matrix(30, 30), dense((30, 3))
Pair = namedtuple("Pair", "first second")


def both_ways(A, X, Y):
    return A @ X, A.T @ Y, A.T @ (A @ X)


def assert_both_ways(A, M, row=(3,)):
    X, Y = dense((M.shape[1], *row)), dense((M.shape[0], *row))
    found = dask.compute(*dsp.spmd(both_ways, A, tiled(X, 7), tiled(Y, 4)))
    for actual, expected in zip(found, (M @ X, M.T @ Y, M.T @ (M @ X)), strict=True):
        assert_close(actual, expected, scale=100)


@pytest.mark.parametrize("shape", [(30, 30), (45, 12), (1, 9)], ids=str)
def test_products(backend, scheduler, shape):
    M = matrix(*shape)
    assert_both_ways(chunked(M, (8, -1)), M)


@pytest.mark.parametrize("form", ["grid", "transposed", "unknown", "scaled"])
def test_matrices_as_they_come(client, form):
    A = {
        "grid": lambda: chunked(M, (8, 9), "coo_array"),
        "transposed": lambda: dsp.prepare(M.T).T,
        "unknown": lambda: unknown_rows(chunked(M, (8, -1))),
        "scaled": lambda: dsp.prepare(M / 2) * 2,
    }[form]()
    assert_both_ways(A, M, ())


@pytest.mark.parametrize("workers", [0, 1])
def test_a_matrix_that_dask_has_cut(workers):
    local = {"n_workers": 1, "processes": False, "dashboard_address": "127.0.0.1:0"}
    with Client(**local) if workers else contextlib.nullcontext():
        A = da.from_array(M, chunks=(8, -1), asarray=False)
        assert_both_ways(A, M)
        assert_both_ways(da.from_array(M, chunks=(-1, 8), asarray=False).T, M.T)


@settings(max_examples=12)
@given(
    st.sampled_from([(3, 3), (40, 40), (33, 7), (2, 60), (300, 300)]),
    st.sampled_from([0, 0.002, 0.2]),
    st.sampled_from([(5,), (2, 3), (1, 3, 1), (1, 1, 1, 1, 1)]),
    st.sampled_from([(), (12,)]),
)
def test_any_nodes(five_workers, shape, density, sizes, row):
    workers = iter(five_workers.nthreads())
    nodes = [[next(workers) for _ in range(size)] for size in sizes]
    M = matrix(*shape, density)
    with dask.config.set({"distspmm.topology": nodes}):
        assert_both_ways(M, M, row)


def test_a_row_crosses_once_for_each_node(five_workers):
    workers = list(five_workers.nthreads())
    with dask.config.set({"distspmm.topology": [workers[:2], workers[2:]]}):
        dsp.spmd(operator.matmul, sp.csr_array(np.ones((10, 10))), da.ones(10))
    measured = dsp.reports(five_workers)[-1].measured
    assert sorted(measured.topology.sizes) == [2, 3]
    assert 0 < measured.bytes_between_nodes <= 10 * 8


@pytest.mark.parametrize("way", ["shared", "nodes", "off", "unmappable"])
def test_many_hops_of_growing_width(client, way):
    """The buffer is replaced on the way, and no result or operand is overwritten."""

    def hops(A, X):
        kept = []
        for width in (3, 3, 3, 12, 9000, 9000, 3):
            wide = np.tile(X, width // 3)
            kept.append(A @ wide)
            wide[:] = np.nan
            X = kept[-1][:, :3]
        return np.hstack([Y[:, -3:] for Y in kept]), 1 if context_of(
            A
        ).comm.window else 2

    def set_up(way):
        from dask_distspmm.kernels.shared_memory import Loan

        dask.config.set({"distspmm.shared-memory": way != "off"})
        Loan.open = vars(Loan).get("real_open", Loan.open)
        if way == "unmappable":
            Loan.real_open, Loan.open = Loan.open, lambda *_: open("/absent")  # noqa: SIM115

    client.run(set_up, way)
    try:
        topology = dsp.Topology(2, 1) if way == "nodes" else None
        with dask.config.set({"distspmm.topology": topology}):
            Y, nodes = dsp.spmd(hops, M / 4, tiled(X))
    finally:
        client.run(set_up, "shared")
    assert nodes == (1 if way == "shared" else 2)
    powers = [np.linalg.matrix_power(M.toarray() / 4, n) @ X for n in range(1, 8)]
    assert_close(Y.compute(), np.hstack(powers), scale=10)


@pytest.mark.parametrize("nodes", [1, 5])
def test_allreduce_gives_every_rank_the_same_bits(five_workers, nodes):
    own = [np.random.default_rng(n).normal(size=50) * 10.0 ** (4 * n) for n in range(5)]

    def reduce(A):
        numbers = [A.allreduce(A.rank, op) for op in ("sum", "max", "min")]
        totals = np.tile(A.allreduce(own[A.rank]), (A.shape[0], 1))
        return totals, [*numbers, A.allreduce(A.rank > 1)]

    with dask.config.set({"distspmm.topology": dsp.Topology(nodes, 5 // nodes)}):
        totals, numbers = dask.compute(*dsp.spmd(reduce, M))
    assert totals.shape == (30, 50)
    assert {row.tobytes() for row in totals} == {sum(own).tobytes()}
    assert numbers == [10, 4, 0, 3]


def test_arguments_and_results(scheduler):
    def function(A, X, whole, word):
        X += 1
        np.testing.assert_array_equal(X, whole[A.columns] + 1)
        assert A.shape == (A.rows.stop - A.rows.start, 30)
        return X, [np.arange(3)], word + str(A.rank), np.float64(2), X[:, :0]

    given = tiled(X.copy(), 15).persist()
    Y, listed, word, number, none = dsp.spmd(function, M, given, X, "rank ")
    assert_close(given.compute(), X)
    assert_close(Y.compute(), X + 1)
    assert (listed[0].tolist(), word, number) == ([0, 1, 2], "rank 0", 2)
    assert none.compute().shape == (30, 0)
    assert len(futures_of(Y)) == (2 if scheduler == "distributed" else 0)
    assert dsp.spmd(lambda A: None, M) is None
    pair = dsp.spmd(lambda A: Pair(np.ones(A.shape[0]), 5), M)
    assert (pair.first.shape, pair.second) == ((30,), 5)


def test_keywords_are_cut_as_arguments_are(scheduler):
    def function(A, first, *, X, whole, name, row_cost=None):
        whole += 1
        return A @ X + first, [whole.shape, name, row_cost]

    keywords = {"name": "n", "X": tiled(X, 7), "whole": (whole := X.copy())}
    Y, others = dsp.spmd(function, M, tiled(X), row_cost=1, **keywords)
    assert_close(Y.compute(), M @ X + X, scale=100)
    assert others == [(30, 3), "n", None]
    assert_close(whole, X)
    with pytest.raises(ValueError, match=r"argument 'X' .* shape \(29,\)"):
        dsp.spmd(function, M, 0, X=da.ones(29))


def test_dtypes_and_layouts():
    counts, cube = (
        sp.csr_array(M != 0, dtype="i8"),
        np.asfortranarray(dense((30, 3, 4))),
    )
    Y = dsp.spmd(lambda A, X: A @ X, counts, tiled(cube)).compute()
    assert_close(Y, np.tensordot(counts.toarray(), cube, 1), scale=30)


def test_bad_input(client):
    ones = da.ones(30)
    for error, message, function, *args in [
        (TypeError, "function first", None),
        (ValueError, r"argument 2 .* shape \(29,\)", print, ones, ones[1:]),
        (ValueError, "unknown sizes", print, ones[ones > 0]),
        (TypeError, "only A may be", print, dsp.from_scipy(M)),
        (ValueError, r"takes rows .* shape \(30, 3\)", lambda A: A @ X),
        (TypeError, "not Array", lambda A, x: A @ x[0], [ones]),
        (ValueError, "op must be", lambda A: A.allreduce(1, "mean")),
        (TypeError, "takes numbers", lambda A: A.allreduce("one")),
        (ValueError, "can't be joined", lambda A: np.ones((2, 1 + A.rank))),
        (ValueError, "rank 1 returned no", lambda A: None if A.rank else np.ones(2)),
    ]:
        with pytest.raises(error, match=message):
            dsp.spmd(function, dsp.prepare(M), *args)


@pytest.mark.parametrize("where", ["here", "on workers"])
def test_a_long_call_shows_its_progress(request, monkeypatch, capsys, where):
    def slow(A):
        import time

        for _ in range(8):
            A.progress("half\x1b way")
            time.sleep(0.1)

    if where == "on workers":
        request.getfixturevalue("client")
    monkeypatch.setattr(progress, "QUIET", 0)
    with dask.config.set({"distspmm.progress": False}):
        dsp.spmd(slow, M)
    assert "half" not in capsys.readouterr().err
    dsp.spmd(slow, M)
    assert capsys.readouterr().err.count(" s] half  way\n") == 1


def test_costly_rows_are_shared_out_too(client):
    def rows(A):
        return A.allreduce(A.rows.stop, "min")

    hubs = sp.vstack([matrix(20, 400, 1), matrix(380, 400, 0.005)], "csr")
    assert dsp.spmd(rows, hubs) < 20
    assert 150 < dsp.spmd(rows, hubs, row_cost=1000) < 200
    with pytest.raises(ValueError, match="row_cost must be a number from 0 up"):
        dsp.spmd(rows, hubs, row_cost=-1)
