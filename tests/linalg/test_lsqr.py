import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_distspmm as dsp
from dask_distspmm.kernels.backends import is_on_device
from tests.helpers import chunked, dense, get, laplacian, matrix, on_device, tiled
from tests.linalg.test_budget import limited, peak

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
M, B = matrix(90, 30), dense((90, 3))


def best(A, B, damp=0.0):
    """The shortest solution, in double precision."""
    D = np.vstack([A.toarray(), damp * np.eye(A.shape[1])])
    return np.linalg.lstsq(
        D, np.concatenate([B, np.zeros((A.shape[1], *B.shape[1:]))])
    )[0]


def error(X, expected):
    return np.linalg.norm(get(X.compute()) - expected) / np.linalg.norm(expected)


def conditioned(number):
    U, V = np.linalg.qr(dense((60, 20)))[0], np.linalg.qr(dense((20, 20), seed=1))[0]
    return sp.csr_array(U * np.geomspace(1, 1 / number, 20) @ V)


@settings(max_examples=25)
@given(
    st.tuples(*[st.integers(1, 30)] * 3),
    st.sampled_from([0, 0.01, 3]),
    st.integers(0, 9),
)
def test_any_shape_rank_and_damping(sizes, damp, seed):
    rows, rank, columns = sizes
    A = sp.csr_array(
        dense((rows, rank), seed=seed) @ dense((rank, columns), seed=seed + 1)
    )
    sides = dense((rows, 2), seed=seed + 2)
    X = dsp.lsqr(A, sides, damp, rtol=1e-11)
    assert X.shape == (columns, 2)
    assert error(X, best(A, sides, damp)) < 1e-7


@pytest.mark.parametrize("shape", [(90, 30), (30, 90), (50, 50)])
def test_damping_pulls_towards_zero_from_any_start(client, backend, shape):
    A, sides = matrix(*shape), dense((shape[0], 2))
    x0 = tiled(dense((shape[1], 2), seed=3), 7)
    X = dsp.lsqr(chunked(A, (20, 25)), tiled(sides, 11), 0.5, x0=x0, rtol=1e-11)
    assert is_on_device(X._meta) == on_device()
    assert error(X, best(A, sides, 0.5)) < 1e-9


def test_sides_of_any_size_with_a_zero_one(scheduler):
    units = np.array([1e-200, 0, 1e200])
    X = dsp.lsqr(M * 1e-90, da.from_array(B * units, (50, 2)), rtol=1e-12).compute()
    assert not X[:, 1].any()
    np.testing.assert_allclose(X[:, ::2] / units[::2] / 1e90, best(M, B)[:, ::2], 1e-8)


@pytest.mark.parametrize("shape", [(1, 1), (1, 4), (4, 1)])
def test_workers_with_no_rows_or_no_columns(client, shape):
    A, b = sp.csr_array(dense(shape)), dense(shape[0], seed=1)
    assert error(dsp.lsqr(A, b), best(A, b)) < 1e-12


def test_a_transpose_and_a_renumbered_copy(client):
    assert error(dsp.lsqr(dsp.prepare(M).T, B[:30]), best(M.T, B[:30])) < 1e-6
    pytest.importorskip("pymetis")
    A = matrix(90, 90, 0.03)
    with dask.config.set(
        {"distspmm.topology": dsp.Topology(2, 1), "distspmm.order": "metis"}
    ):
        assert error(dsp.lsqr(dsp.prepare(A), B, 1, x0=B), best(A, B, 1)) < 1e-6
    assert dsp.reports(client)[-1].planned.choices["order"].value == "metis"


def test_column_norms_are_summed_over_the_workers(client, backend):
    from dask_distspmm.linalg.magnitudes import column_squares

    found = dsp.spmd(column_squares, chunked(M, (20, 25)), 2.0)
    np.testing.assert_allclose(get(found.compute()), (M * M).sum(axis=0) / 4)


@pytest.mark.parametrize(
    ("of_A", "of_B", "result"),
    [("f4", "f4", "f4"), ("c16", "f8", "c16"), ("?", "i4", "f8")],
)
def test_other_types(backend, of_A, of_B, result):
    A, sides = matrix(40, 12, dtype=of_A), dense((40, 2), of_B)
    X = dsp.lsqr(chunked(A, 25), sides, 0.1)
    assert X.dtype == result
    assert error(X, best(A, sides, 0.1)) < (1e-4 if result == "f4" else 1e-7)


def test_a_first_guess_gives_the_nearest_solution():
    A, b, x0 = M.T, B[:30, 0], B[:, 1]
    x = dsp.lsqr(A, b, x0=x0, rtol=1e-12)
    assert error(x, x0 + best(A, b - A @ x0)) < 1e-10
    dsp.lsqr(A, b, x0=x, maxiter=1)


def test_ill_conditioning_is_not_taken_for_convergence():
    A, b = conditioned(1e7), dense(60, seed=2)
    assert error(dsp.lsqr(A, b, rtol=1e-6), best(A, b)) < 1e-2
    A, x = conditioned(1e5), dense(20)
    assert error(dsp.lsqr(A, A @ x), x) < 1e-3
    scales = np.r_[1e9, np.ones(29)]
    assert error(dsp.lsqr(M * scales, B) * scales[:, None], best(M, B)) < 1e-6


def test_a_residual_near_rounding_needs_no_warning():
    A, x = M.astype("f4"), dense(30, "f4")
    b = A @ x + dense(90, "f4", seed=1) / 1000
    assert error(dsp.lsqr(A, b), best(A, b)) < 1e-5


def test_warnings_name_the_cure():
    with pytest.warns(
        RuntimeWarning, match="in 2 iterations, for 3 .* raise maxiter"
    ) as w:
        dsp.lsqr(M, B, maxiter=2)
    assert w[0].filename == __file__
    L = laplacian(90)  # going on past rounding would run away along its null space
    with pytest.warns(RuntimeWarning, match="rounding in float64"):
        assert error(dsp.lsqr(L, B, rtol=0), best(L, B)) < 1e-11
    dsp.lsqr(M, B, maxiter=1, atol=100)


def test_batches_fit_the_memory():
    values = np.linspace(1, 2, 5000)
    A = sp.vstack([sp.diags_array(values)] * 2, "csr")
    sides = da.ones((10_000, 1)) * np.arange(16)

    def solve():
        return dsp.lsqr(A, sides, 1).compute()

    with dask.config.set(scheduler="sync"):
        with limited(9_000_000):
            X, most = peak(solve)
        assert most < min(9e6, 0.9 * peak(solve)[1])
        with limited(5_500_000), pytest.raises(ValueError, match="use fewer"):
            solve()
    expected = np.outer(2 * values / (2 * values**2 + 1), np.arange(16))
    np.testing.assert_allclose(X, expected, 1e-6)


def test_bad_input():
    for message, arguments, keywords in [
        ("matrix that holds NaN", (M * np.nan, B), {}),
        ("B or x0 holds NaN", (M, B * np.nan), {}),
        ("B or x0 holds NaN", (M, B), {"x0": B[:30] * np.nan}),
        ("90 rows", (M, B[:30]), {}),
        (r"solution has \(30, 3\)", (M, B), {"x0": B}),
        ("damp must be", (M, B, -1), {}),
        ("damp must be", (M, B, np.nan), {}),
        ("rtol and atol", (M, B), {"rtol": -1}),
    ]:
        with pytest.raises(ValueError, match=message):
            dsp.lsqr(*arguments, **keywords)
    with pytest.raises(TypeError, match="must be dense"):
        dsp.lsqr(M, M)


def test_a_huge_column_does_not_hide_the_others_in_a_consistent_system():
    A = sp.csr_array(dense((100, 8)) * [1e9, *[1] * 7])
    np.testing.assert_allclose(dsp.lsqr(A, A @ np.ones(8)).compute(), 1, 1e-4)


def test_duplicates_that_cancel_do_not_count_in_a_columns_norm():
    D, b = np.round(8 * dense((60, 6))), dense(60)
    both = sp.csr_array(np.hstack([D + 2.0**30, np.full(D.shape, -(2.0**30))]))
    A = sp.csr_array((both.data, both.indices % 6, both.indptr), D.shape)
    x = dsp.lsqr(A, b, rtol=1e-5).compute()
    np.testing.assert_allclose(x, np.linalg.lstsq(D, b)[0], atol=1e-4)


@pytest.mark.parametrize(("dtype", "size"), [("f4", 1e-12), ("f8", 1e-30)])
def test_a_negligible_column_does_not_make_it_chase_rounding(dtype, size):
    A = (matrix(300, 300, 0.01) + 8 * sp.eye_array(300)) * np.r_[size, np.ones(299)]
    A = sp.csr_array(A, dtype=dtype)
    x = dsp.lsqr(A, A @ np.ones(300, dtype), maxiter=100).compute()
    np.testing.assert_allclose(x, np.r_[0, np.ones(299)], atol=1e-4)


def test_a_huge_column_leaves_the_others_as_accurate_as_rounding_allows():
    A = sp.random_array((200, 200), density=0.02, rng=0) + 4 * sp.eye_array(200)
    A = sp.csr_array(A * np.r_[1e4, np.ones(199)], dtype="f4")
    b = A @ np.ones(200, "f4")
    exact = np.linalg.solve(A.toarray().astype("f8"), b)
    np.testing.assert_allclose(dsp.lsqr(A, b), exact, atol=1e-3)
