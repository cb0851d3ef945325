import gc
import sys
import warnings

import dask
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_distspmm as dsp
from dask_distspmm.linalg import hierarchy, multigrid
from tests.csgraph.helpers import grid
from tests.helpers import chunked, dense, get, laplacian, with_duplicates
from tests.waiting import until

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
AMG = {"preconditioner": "amg", "rtol": 1e-9, "maxiter": 30}


def poisson(side):
    line = sp.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(side, side))
    return sp.kronsum(line, line, "csr")


def check(solver, M, B, A=None, **options):
    options = AMG | options
    X = get(solver(M if A is None else A, B, **options).compute())
    residuals = np.linalg.norm(B - M @ X, axis=0)
    assert (residuals <= 1.5 * options["rtol"] * np.linalg.norm(B, axis=0)).all()
    return X


@pytest.fixture
def builds(monkeypatch):
    """A list that grows with each hierarchy that this process builds."""
    built, build = [], hierarchy.hierarchy_of
    monkeypatch.setattr(
        hierarchy, "hierarchy_of", lambda *a: built.append(0) or build(*a)
    )
    return built


def test_few_iterations_on_any_ranks(any_ranks, monkeypatch):
    monkeypatch.setattr(multigrid, "_LEAST_SHARED", 500)
    G = grid(70, shuffled=True)
    L = sp.csr_array(sp.diags_array((G + G.T).sum(axis=1) + 1e-4) - G - G.T)
    for M in poisson(110), L:
        A, B = dsp.prepare(M), dense((M.shape[0], 3)) * [1, 0, 1e-30]
        check(dsp.cg, M, B, A)
        check(dsp.gmres, M, B[:, 0], A)
    with pytest.warns(RuntimeWarning, match="has not converged"):
        dsp.cg(A, B, **AMG | {"preconditioner": "jacobi"})


def test_on_the_backend(backend, scheduler):
    M = poisson(30)
    check(dsp.cg, M, dense((900, 2)), chunked(M, (250, -1)))
    check(dsp.gmres, M, dense(900), chunked(M, (250, -1)))


@settings(max_examples=25)
@given(
    st.sampled_from([1, 2, 100, 700]),
    st.sampled_from([1, -1, 1e100, 1e-100]),
    st.sampled_from([0, 1e-5, 1]),
    st.booleans(),
    st.integers(0, 99),
)
def test_laplacians_of_any_scale_even_singular_and_disconnected(
    size, factor, shift, is_complex, seed
):
    parts = [laplacian(size), *[laplacian(3)] * (size // 3), sp.csr_array((2, 2))]
    M = sp.block_diag(parts, "csr")
    M = sp.csr_array(M + shift * sp.eye_array(M.shape[0])) * factor
    B = M @ dense((M.shape[0], 2), "c16" if is_complex else "f8", seed) / factor
    check(dsp.cg, M, B, with_duplicates(M), maxiter=60, rtol=1e-7)


def test_other_types():
    M, b = poisson(40), dense(1600)
    assert check(dsp.cg, M.astype("f4"), b.astype("f4"), rtol=1e-4).dtype == "f4"
    check(dsp.cg, M.astype("i8"), b)
    wide = sp.csr_array((M.data, M.indices.astype("i8"), M.indptr.astype("i8")))
    check(dsp.cg, wide, b)
    turn = sp.eye_array(1600, k=1) * 0.01j
    check(dsp.cg, sp.csr_array(M + turn + turn.conj().T), b)


def test_gmres_with_convection_and_with_zeros_on_the_diagonal():
    flow = sp.eye_array(3600) - sp.eye_array(3600, k=-1)
    check(dsp.gmres, sp.csr_array(poisson(60) + 5 * flow), dense(3600))
    swap = sp.kron(sp.eye_array(200), [[0, 1.0], [2, 0]], "csr")
    check(dsp.gmres, swap, dense(400))


def test_a_hub_and_a_diagonal():
    size = 30_000
    spokes = sp.csr_array(
        (np.ones(size), (0 * np.arange(size), np.arange(size))), (size,) * 2
    )
    G = spokes + sp.eye_array(size, k=1)
    M = sp.csr_array(sp.diags_array((G + G.T).sum(axis=1) + 0.1) - G - G.T)
    check(dsp.cg, M, dense(size), rtol=1e-7)
    check(
        dsp.cg, sp.diags_array(np.arange(1.0, 500), format="csr"), dense(499), maxiter=1
    )


def test_a_prepared_matrix_keeps_its_levels_until_it_is_dropped(five_workers, builds):
    def kept():
        gc.collect()
        return [x for x in gc.get_objects() if type(x) is multigrid._Levels]

    A, b, before = dsp.prepare(M := poisson(50)), dense(2500), len(kept())
    first = check(dsp.cg, M, b, A)
    np.testing.assert_array_equal(check(dsp.cg, M, b, A), first)
    check(dsp.gmres, M, b, A)
    assert len(builds) == 1
    check(dsp.cg, 2 * M, b, dsp.update(A, M))
    check(dsp.cg, 3 * M, b, 3 * A)
    assert len(builds) == 3
    del A
    until(lambda: len(kept()) <= before)


def test_what_is_refused(builds, monkeypatch):
    M, b = poisson(100), dense(10_000)
    with dask.config.set({"distspmm.memory": "8MB"}):
        with warnings.catch_warnings(action="ignore"):
            dsp.cg(M, b, maxiter=1)
        with pytest.raises(
            ValueError, match=r'amg" doesn\'t fit.*use preconditioner="jac'
        ):
            dsp.cg(M, b, **AMG)
    with pytest.raises(ValueError, match="needs a symmetric matrix"):
        dsp.cg(sp.triu(M), b, **AMG)
    for solver in dsp.cg, dsp.gmres:
        with pytest.raises(ValueError, match="holds NaN or infinity"):
            solver(M * np.nan, b, **AMG)
        with pytest.raises(ValueError, match='must be "jacobi", "amg" or None'):
            solver(M, b, preconditioner="AMG")
    monkeypatch.setattr(hierarchy, "MOST_NONZEROS", 40_000)
    with pytest.raises(
        ValueError, match=r"at most 40,000 nonzeros, and this .* 49,600"
    ):
        dsp.cg(M, b, **AMG)
    assert not builds
    monkeypatch.setitem(sys.modules, "pyamg", None)
    with pytest.raises(ImportError, match="pip install pyamg"):
        dsp.gmres(M, b, **AMG)


def test_an_indefinite_matrix_is_never_solved_wrongly():
    M = sp.csr_array(poisson(40) - 3 * sp.eye_array(1600))
    with pytest.raises(ValueError, match="indefinite"):
        dsp.cg(M, dense(1600), preconditioner="amg")
