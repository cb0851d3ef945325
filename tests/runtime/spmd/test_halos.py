"""A loop follows the selector's plan: its values, and its bytes beside a lazy product's."""

import operator

import dask
import numpy as np
import pytest
import scipy.sparse as sp
from distributed import wait
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_distspmm as dsp
from dask_distspmm.runtime.spmd.share import context_of
from tests.helpers import assert_close, dense, matrix, tiled
from tests.runtime.test_options import CHOICES, hubs

TOPOLOGIES = [(5,), (2, 3), (1, 3, 1), (1, 1, 1, 1, 1), (4, 1)]


def configured(client, sizes, **options):
    workers = iter(sorted(client.nthreads()))
    options["topology"] = [[next(workers) for _ in range(size)] for size in sizes]
    return dask.config.set({f"distspmm.{name}": x for name, x in options.items()})


def everything(A, X, Y):
    return A @ X, A.T @ Y, dsp.matmul(A, X, reduce="mean"), A @ (2 * X)


@settings(max_examples=25)
@given(
    st.sampled_from([(60, 60), (45, 130), (90, 7), (3, 3)]),
    st.sampled_from(["hubs", "band", "scattered"]),
    st.sampled_from(TOPOLOGIES),
    st.fixed_dictionaries({k: st.sampled_from(v) for k, v in CHOICES.items()}),
    st.sampled_from(["auto", 1, 2, 7]),
    st.booleans(),
    st.sampled_from([(), (11,)]),
    st.sampled_from([0, 40]),
)
def test_any_options(
    five_workers, shape, kind, sizes, options, steps, shared, row, cost
):
    M = matrix(*shape, 0.05) if kind == "scattered" else hubs(*shape)
    M = sp.csr_array(sp.triu(M, -3) - sp.triu(M, 20)) if kind == "band" else M
    X, Y = dense((shape[1], *row)), dense((shape[0], *row))
    options |= {"steps": steps, "shared-memory": shared}
    with configured(five_workers, sizes, **options):
        A = dsp.prepare(M, chunks=7)
        found = dsp.spmd(everything, A, tiled(X), tiled(Y), row_cost=cost)
    counts = np.maximum(np.diff(M.indptr), 1).reshape(-1, *[1] * len(row))
    expected = (M @ X, M.T @ Y, M @ X / counts, 2 * (M @ X))
    for actual, values in zip(dask.compute(*found), expected, strict=True):
        assert_close(actual, values, scale=100)
    loops = [report for report in dsp.reports(five_workers) if report.kind == "loop"]
    assert loops[-1].measured.traffic.tolist() == loops[-1].planned.traffic.tolist()


def last_figures(client, result):
    wait(result)
    report = dsp.reports(client)[-1]
    return report.planned, report.measured


@pytest.mark.parametrize("sizes", TOPOLOGIES[1:4], ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"move": "both"}, {"move": "rows", "stages": 1}, {"wire": "bfloat16"}],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_a_hop_sends_no_more_than_a_lazy_product(five_workers, sizes, options):
    M, X = hubs(600, 600).astype("f4"), dense((600, 128), "f4")
    with configured(five_workers, sizes, placement="keep", **options):
        A = dsp.prepare(M, chunks=120)
        x = dsp.spmd(lambda A, x: x, A, tiled(X))
        for loop, lazy in (operator.matmul, A), (lambda A, x: A.T @ x, A.T):
            planned, measured = last_figures(five_workers, dsp.spmd(loop, A, x))
            _, by_tasks = last_figures(five_workers, (lazy @ x).persist())
            assert 0 < measured.bytes_between_nodes <= by_tasks.bytes_between_nodes
            assert measured.traffic.tolist() == planned.traffic.tolist()
            assert {k: planned.choices[k].value for k in options} == options


def test_the_cover_and_the_second_stage_each_spare_rows(five_workers):
    M = sp.eye_array(600, format="lil")
    M[::100, :] = M[:, ::100] = 1
    A, x = dsp.prepare(M, chunks=120), tiled(dense(600))

    def sent(**options):
        with configured(five_workers, (2, 3), **options):
            result = dsp.spmd(operator.matmul, A, x)
            return last_figures(five_workers, result)[1].bytes_between_nodes

    assert sent() < sent(move="rows") < sent(move="rows", stages=1)


def test_only_spmd_rounds_and_only_float32(five_workers):
    M, X = hubs(100, 100), dense((100, 3))
    L = sp.csr_array(M @ M.T + 500 * sp.eye_array(100), dtype="f4")
    with configured(five_workers, (2, 3), wire="bfloat16"):
        single = dsp.spmd(operator.matmul, M.astype("f4"), tiled(X.astype("f4")))
        double = dsp.spmd(operator.matmul, M, tiled(X))
        solution = dsp.cg(L, X.astype("f4"), rtol=1e-5)
    errors = abs(single.compute() - M @ X) / (abs(M) @ abs(X))
    assert 1e-5 < errors.max() < 2**-7
    assert_close(double.compute(), M @ X, scale=100)
    assert np.linalg.norm(L @ solution.compute() - X) < 3e-5 * np.linalg.norm(X)


@pytest.mark.parametrize("move", ["rows", "both", "sums"])
def test_a_nan_reaches_only_the_rows_that_meet_it(backend, client, move):
    M, X = hubs(80, 80), dense((80, 2))
    X[[5, 66], 0], X[41, 1] = np.nan, np.inf
    with configured(client, (1, 1), move=move):
        found = dsp.spmd(operator.matmul, dsp.prepare(M), tiled(X))
    np.testing.assert_allclose(dsp.to_cpu(found).compute(), M @ X, atol=1e-12)


def test_a_wrong_option_is_refused(client):
    with (
        dask.config.set({"distspmm.move": "columns"}),
        pytest.raises(ValueError, match="move"),
    ):
        dsp.spmd(context_of, sp.eye_array(4))
