"""On hard matrices, each answer is within its tolerance of a dense reference, or warned of.

A warning is allowed only where a test says so, and those are the cases that rounding in
the matrix's own precision can stop. ``SOLVER_EXAMPLES=1000`` tries more of them.
"""

import os
import warnings

import dask
import numpy as np
import scipy.linalg
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_distspmm as dsp
from tests.helpers import dense, laplacian, matrix

examples = settings(
    max_examples=int(os.environ.get("SOLVER_EXAMPLES", 30)),
)
seeds, dtypes = st.integers(0, 999), st.sampled_from(["f4", "f8"])
kinds = st.sampled_from(["scaled", "clustered", "singular"])


def outcome(function, *args, **kwargs):
    with (
        warnings.catch_warnings(record=True) as seen,
        dask.config.set(scheduler="sync"),
    ):
        warnings.simplefilter("always")
        (result,) = dask.compute(function(*args, **kwargs))
    assert all(function.__name__ in str(warning.message) for warning in seen)
    return result, any(warning.category is RuntimeWarning for warning in seen)


def clusters(size, rng):
    """A few positive levels, each repeated exactly or nearly."""
    levels = rng.choice(rng.uniform(1, 3, rng.integers(2, 9)), size)
    levels[: rng.integers(3)] = levels.max() * rng.choice([1.003, 1.02, 1.2])
    return levels * (1 + rng.choice([0, 1e-9, 1e-5, 1e-2]) * rng.random(size))


def turned(values, height, rng):
    """With these singular values; symmetric, with these eigenvalues, if it is square."""
    left = right = np.linalg.qr(rng.normal(size=(len(values),) * 2))[0]
    if height > len(values):
        left = np.linalg.qr(rng.normal(size=(height, len(values))))[0]
    D = left * values @ right.T
    return D if height > len(values) else (D + D.T) / 2


def symmetric(kind, size, power, rng):
    """Positive semidefinite."""
    if kind == "clustered":
        return turned(clusters(size, rng), size, rng)
    if kind == "singular":
        parts = np.array_split(np.arange(size), rng.integers(1, 5))
        graphs = [(laplacian(len(part)).toarray() < 0) * 1.0 for part in parts]
        return scipy.linalg.block_diag(*(np.diag(G.sum(axis=1)) - G for G in graphs))
    D = laplacian(size).toarray() + np.eye(size) / 100
    rows = rng.choice(size, rng.choice([1, 2, size // 3]), replace=False)
    D[rows, rows] += 10.0**power * rng.choice([1, 3], len(rows))
    return D


def singular_values(D):
    """Small ones too are right, where only the rows or the columns are badly scaled."""
    D = D.T if D.shape[0] < D.shape[1] else D
    D = D[np.argsort(-abs(D).max(axis=1))]
    R = scipy.linalg.qr(D, pivoting=True, mode="economic")[1]
    return scipy.linalg.svd(R, compute_uv=False, lapack_driver="gesvd")


@examples
@given(
    kinds,
    dtypes,
    st.integers(12, 120),
    st.integers(0, 24),
    st.integers(1, 8),
    st.sampled_from(["LM", "SM", "LA", "SA", "BE"]),
    st.sampled_from([0, 1e-6, 1e-2]),
    seeds,
)
def test_eigsh(kind, dtype, size, power, k, which, tol, seed):
    D = symmetric(kind, size, power, np.random.default_rng(seed)).astype(dtype)
    every = np.linalg.eigvalsh(D.astype("f8"))
    if kind == "scaled":  # the small values are the inverse's large ones
        inverse = scipy.linalg.cho_solve(
            scipy.linalg.cho_factor(D.astype("f8")), np.eye(size)
        )
        inverses = np.linalg.eigvalsh(inverse)[::-1]
        is_small = inverses > (inverses[0] / every[-1]) ** 0.5
        is_small &= inverses > 1e-8 * inverses[0]
        every[is_small] = 1 / inverses[is_small]
    low = {"SM": k, "SA": k, "BE": k // 2}.get(which, 0)
    expected = np.r_[every[:low], every[size - k + low :]]
    sign = -1 if which in ("LM", "SM") and seed % 2 else 1
    (values, V), warned = outcome(
        dsp.eigsh, sp.csr_array(sign * D), k, which, tol=tol, seed=seed
    )
    assert not warned
    assert values.dtype == V.dtype == dtype
    rounding = 1e-4 if dtype == "f4" else 1e-9
    np.testing.assert_allclose(
        np.sort(sign * values), expected, 2 * tol + rounding, rounding / 100
    )
    np.testing.assert_allclose(V.T @ V, np.eye(k), atol=rounding)


@examples
@given(
    kinds,
    dtypes,
    st.integers(8, 150),
    st.integers(0, 24),
    st.integers(1, 8),
    st.booleans(),
    st.booleans(),
    seeds,
)
def test_svd(kind, dtype, size, power, k, center, wide, seed):
    rng, height = np.random.default_rng(seed), size + 30
    if kind == "clustered":
        D = turned(clusters(size, rng), height, rng)
    elif kind == "singular":
        rank = rng.integers(6)
        D = rng.integers(-2, 3, (height, rank)) @ rng.integers(-2, 3, (rank, size))
    else:
        D = matrix(height, size, seed=seed).toarray()
        columns = rng.choice(size, rng.integers(1, 4), replace=False)
        D[:, columns] = rng.random((height, len(columns))) * 10.0**power
        D[:, columns[1:]] *= 10.0 ** -rng.integers(power + 1)
    D = (D.T if wide else D).astype(dtype)
    (U, s, Vt), warned = outcome(dsp.svd, sp.csr_array(D), k, center, seed=seed)
    if warned:
        assert kind == "scaled"
        assert power > 10
        return
    assert U.dtype == s.dtype == Vt.dtype == dtype
    expected = singular_values(D - center * D.mean(axis=0, dtype="f8"))[:k]
    # Centring a huge row spreads it over all rows, and rounds the reference itself.
    rounding = 1e-14 * expected[0] if center and wide else 0
    np.testing.assert_allclose(s, expected, 1e-3, 1e-10 + rounding)
    for vectors in (U, Vt.T):
        np.testing.assert_allclose(vectors.T @ vectors, np.eye(k), atol=2e-3)


@examples
@given(
    kinds,
    dtypes,
    st.integers(12, 120),
    st.integers(0, 24),
    st.sampled_from(["penalty", "rows and columns"]),
    seeds,
)
def test_cg(kind, dtype, size, power, scaling, seed):
    rng = np.random.default_rng(seed)
    D = symmetric(kind, size, power * (scaling == "penalty"), rng)
    x = dense((size, 2), seed=seed)
    if kind == "scaled" and scaling != "penalty":
        factors = 10.0 ** (rng.choice([0, 0, 0.2, 0.5], (size, 1)) * power)
        D, x = D * factors * factors.T, x / factors
    D = D.astype(dtype)
    B, rtol = (D @ x).astype(dtype), 1e-5 if dtype == "f4" else 1e-9
    X, warned = outcome(dsp.cg, sp.csr_array(D), B, rtol=rtol)
    if warned:
        assert (kind, dtype) == ("scaled", "f4")
        return
    R, sizes = B - D @ X.astype("f8"), D.diagonal().astype("f8")[:, None]
    for scales, slack in (1, 1.1), (1 / np.where(sizes, sizes, 1), 110):
        errors, norms = (
            np.linalg.norm(y.astype("f8") * scales, axis=0) for y in (R, B)
        )
        assert (errors <= slack * rtol * norms).all()
