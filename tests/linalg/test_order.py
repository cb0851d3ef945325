"""The solvers in METIS's order: fewer bytes between nodes, and nothing else shows."""

import dask
import numpy as np
import pytest
import scipy.sparse as sp
from distributed import default_client
from scipy.sparse.linalg import eigsh, spsolve

import dask_distspmm as dsp
from dask_distspmm.array import arranged
from tests.helpers import dense, get, put, tiled

pytest.importorskip("pymetis")


def mesh(side, shuffled=True):
    """Positive definite, with a diagonal that only the right Jacobi weights even out."""
    path = sp.diags_array([-1, 2.1, -1], offsets=[-1, 0, 1], shape=(side, side))
    rng = np.random.default_rng(0)
    scales = sp.diags_array(rng.uniform(1, 30, side**2))
    order = rng.permutation(side**2) if shuffled else np.arange(side**2)
    return sp.csr_array(scales @ sp.kronsum(path, path) @ scales)[order][:, order]


M = mesh(60)
N = M.shape[0]


@pytest.fixture(autouse=True)
def two_nodes():
    with dask.config.set({"distspmm.topology": dsp.Topology(2, 1)}):
        yield


def run(order, function, *args, **kwargs):
    with dask.config.set({"distspmm.order": order}):
        return function(*args, **kwargs), dsp.reports(default_client())[-1]


def order_of(report):
    return report.planned.choices["order"]


@pytest.mark.parametrize("shape", [(N,), (N, 3)])
def test_cg(client, backend, shape):
    A, B = dsp.prepare(put(dsp.from_scipy(M))), dense(shape)
    how = (dsp.cg, A, tiled(B, 700), dense(shape, "f4", seed=1) / 1000)
    (usual, kept), (X, report) = (run(x, *how, rtol=1e-11) for x in ("keep", "metis"))
    assert (order_of(kept), order_of(report).value) == (("keep", "As asked."), "metis")
    assert X.chunks == usual.chunks
    np.testing.assert_allclose(get(X.compute()), spsolve(M, B), atol=1e-9)
    assert abs(report.hops[-1].last - kept.hops[-1].last) <= 2
    assert report.measured.bytes_between_nodes < kept.measured.bytes_between_nodes / 10
    assert "reorder" not in report.diagnosis


@pytest.mark.filterwarnings("ignore:.* has not converged")
def test_unconverged_results_are_the_same_too(client, backend):
    """So the first guess, the weights and the random start all went to their rows."""
    A, b, x0 = dsp.prepare(put(dsp.from_scipy(M))), dense(N), dense(N, seed=1)
    found = []
    for order in ("keep", "metis"):
        x, _ = run(order, dsp.cg, A, b, x0, maxiter=1)
        (values, V), report = run(order, dsp.eigsh, A, 2, "SA", maxiter=1, seed=7)
        assert order_of(report).value == order
        found.append([get(x.compute()), values, abs(get(V.compute()))])
    for usual, renumbered in zip(*found, strict=True):
        np.testing.assert_allclose(renumbered, usual, atol=1e-9)


def test_eigsh(client, backend):
    A = dsp.prepare(put(dsp.from_scipy(M)))
    (_, usual), kept = run("keep", dsp.eigsh, A, 3)
    (values, vectors), report = run("metis", dsp.eigsh, A, 3)
    V = get(vectors.compute())
    assert vectors.chunks == usual.chunks
    np.testing.assert_allclose(values, eigsh(M, 3)[0])
    np.testing.assert_allclose(M @ V, V * values, atol=1e-8)
    assert report.measured.bytes_between_nodes < kept.measured.bytes_between_nodes / 5
    alone, _ = run("metis", dsp.eigsh, A, 3, return_eigenvectors=False)
    np.testing.assert_allclose(alone, values)


@pytest.mark.filterwarnings("ignore:.* has not converged")
def test_auto_renumbers_only_where_it_pays(client):
    A, banded = dsp.prepare(M), dsp.prepare(mesh(60, shuffled=False))
    B = dense((N, 8))
    assert order_of(run("auto", dsp.cg, A, B, maxiter=1)[1]).value == "keep"
    for how in [(dsp.cg, B), (dsp.eigsh, 2)]:
        assert order_of(run("auto", how[0], A, how[1])[1]).value == "metis"
        assert order_of(run("auto", how[0], banded, how[1])[1]).value == "keep"


def test_chains_and_solvers_share_one_copy(client, monkeypatch):
    A, b = dsp.prepare(M), dense(N)
    run("metis", lambda: (A @ (A @ tiled(b))).compute())
    monkeypatch.setattr(arranged, "partition", None)
    monkeypatch.setattr(arranged, "_made", None)
    assert order_of(run("metis", dsp.cg, A, b)[1]).value == "metis"


@pytest.mark.parametrize(("side", "columns"), [(1, 1), (2, 0), (5, 2)])
def test_tiny_matrices_that_are_not_prepared(client, side, columns):
    S, B = mesh(side), dense((side**2, columns), "c16")
    X, _ = run("metis", dsp.cg, S, B, rtol=1e-12)
    np.testing.assert_allclose(S @ X.compute(), B, atol=1e-9)
    (values, V), _ = run("metis", dsp.eigsh, S, side**2)
    np.testing.assert_allclose(S @ V.compute(), V.compute() * values, atol=1e-8)


@pytest.mark.parametrize("lacks", ["pymetis", "fit"])
def test_no_copy_is_made_if_it_cannot_be(client, monkeypatch, lacks):
    A, B = dsp.prepare(M), dense((N, 32))
    monkeypatch.setattr(arranged, "order_of", None)
    monkeypatch.setattr(arranged, "_has_metis", lambda: lacks != "pymetis")
    with dask.config.set({"distspmm.memory": "5MB" if lacks == "fit" else "auto"}):
        X, report = run("metis", dsp.cg, A, B, rtol=1e-11)
    assert order_of(report).value == "keep"
    assert lacks in order_of(report).reason
    np.testing.assert_allclose(X.compute(), spsolve(M, B), atol=1e-9)


def test_a_users_function_keeps_its_rows(client):
    def numbers(A):
        return np.arange(A.rows.start, A.rows.stop)

    rows, report = run("metis", dsp.spmd, numbers, dsp.prepare(M))
    assert rows.compute().tolist() == list(range(N))
    assert "order" not in report.planned.choices


def test_one_rank_keeps_its_order(monkeypatch):
    monkeypatch.setattr(arranged, "order_of", None)
    with dask.config.set({"distspmm.order": "metis", "distspmm.topology": None}):
        x = dsp.cg(M, dense(N), rtol=1e-11)
    np.testing.assert_allclose(x.compute(), spsolve(M, dense(N)), atol=1e-9)
