"""``svd(scale=True)``, and the route through the Gram matrix."""

import collections
from fractions import Fraction

import dask
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_distspmm as dsp
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.gram import gram_and_sums
from dask_distspmm.linalg.columns import ColumnMoments
from dask_distspmm.linalg.gram import Gram, is_narrow
from tests.helpers import chunked, dense, get, lazily, matrix

#: The first takes the Gram matrix, and the others a search.
SHAPES = {"narrow": (400, 24), "tall": (60, 24), "wide": (24, 60)}


def counts(shape, dtype="f8", seed=0):
    """With an empty column, and one that is constant."""
    rng = np.random.default_rng(seed)
    D = rng.poisson(rng.gamma(1, 0.2, shape[1]), shape) * rng.integers(1, 9, shape[1])
    D = D.astype(dtype)
    D[:, 1], D[:, 2] = 0, 0.1 if D.dtype.kind == "f" else 3
    return D


def standardised(D, center):
    D = D.astype(np.result_type(D.dtype, "f8"))
    shifted = D - D[0]
    deviations = shifted.std(axis=0, ddof=1)
    D = shifted - shifted.mean(axis=0) if center else D
    return D / np.where(deviations, deviations, 1)


def assert_scaled_svd(result, D, center, rtol=1e-5):
    U, s, Vt = map(get, dask.compute(*result))
    assert U.dtype == Vt.dtype == (D.dtype if D.dtype.kind in "fc" else "f8")
    Z, k = standardised(D, center), len(s)
    np.testing.assert_allclose(s, np.linalg.svd(Z, compute_uv=False)[:k], rtol)
    for vectors in (U, Vt.T):
        np.testing.assert_allclose(
            vectors.conj().T @ vectors, np.eye(k), atol=10 * rtol
        )
    for residual in (Z @ Vt.conj().T - U * s, Z.conj().T @ U - Vt.conj().T * s):
        if D.dtype == "f4" and len(D) < D.shape[1]:
            # The search's rounding, about eps * s[0]**2 / s, shows along the first vector.
            first = U[:, :1] if len(residual) == len(U) else Vt[:1].T
            along = first.T @ residual[:, 1:]
            assert (abs(along) <= 1e-3 * s[1:] + 1e-6 * s[0] ** 2 / s[1:]).all()
            residual[:, 1:] -= first @ along
        allowed = (1e-3 + rtol) * s + np.finfo(s.dtype).eps * s[0]
        assert (np.linalg.norm(residual, axis=0) <= allowed).all()


@pytest.fixture(autouse=True)
def without_threads(request):
    with dask.config.set(
        {} if "client" in request.fixturenames else {"scheduler": "sync"}
    ):
        yield


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("form", [dsp.prepare, lazily])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_route(shape, form, center):
    D = counts(SHAPES[shape], "f4")
    A = form(chunked(sp.csr_array(D), (len(D) // 3, -1)))
    assert_scaled_svd(dsp.svd(A, 3, center, scale=True), D, center)


@pytest.mark.usefixtures("backend", "client")
@pytest.mark.parametrize("shape", SHAPES)
def test_on_workers(shape):
    D = counts(SHAPES[shape])
    A = chunked(sp.csr_array(D), (len(D) // 2, -1))
    assert_scaled_svd(dsp.svd(A, 3, True, scale=True), D, True)


@settings(max_examples=25)
@given(
    st.sampled_from([*SHAPES.values()]),
    st.sampled_from(["f4", "f8", "i8", "c16"]),
    st.sampled_from([(-1, -1), (23, -1), (-1, 13)]),
    st.sampled_from([0, 1e3, 1e6]),
    st.sampled_from([1e-30, 1, 1e30]),
    st.booleans(),
    st.booleans(),
    st.integers(0, 99),
)
def test_large_means_and_any_units(
    shape, dtype, chunks, mean, unit, center, lazy, seed
):
    D = counts(shape, dtype, seed)
    D[:, 3] += D.dtype.type(mean)
    D[0, 3] += 1
    D[:, 4] *= {"i": 1, "c": 1j * unit}.get(D.dtype.kind, unit)
    A = chunked(sp.csr_array(D), chunks, "csc_array" if seed % 2 else "csr_array")
    result = dsp.svd(lazily(A) if lazy else A, 3, center, scale=True, seed=seed)
    assert_scaled_svd(result, D, center, 1e-3 if dtype == "f4" else 1e-5)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("find", [ColumnMoments.of, lambda A: Gram.of(A).columns(A)])
def test_deviations_keep_their_digits(find):
    D = np.full((30_001, 5), [0.1, 1e9 / 7, 1e15, 1 / 3, 7.7])
    D[:, 2] += np.arange(len(D)) % 3
    D[5, 3], D[5, 4] = np.nextafter(1 / 3, 1), 0
    exact = []
    for column in D.T:
        tally = {Fraction(x): n for x, n in collections.Counter(column).items()}
        mean = sum(x * n for x, n in tally.items()) / len(D)
        exact.append(sum((x - mean) ** 2 * n for x, n in tally.items()) / (len(D) - 1))
    found = find(chunked(sp.csr_array(D), (7001, -1)))
    np.testing.assert_allclose(found.deviations**2, np.array(exact, "f8"), 1e-11)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("value", [np.True_, np.int8(100)])
def test_duplicates_are_scaled_as_they_are_multiplied(shape, value):
    D = np.random.default_rng(0).poisson(0.7, SHAPES[shape])
    D[:, 0], D[0, 0] = 200, 201  # which takes the second pass
    places = tuple(x.repeat(D[D > 0]) for x in D.nonzero())
    A = sp.coo_array((np.full(D.sum(), value), places), D.shape)
    assert_scaled_svd(dsp.svd(A, 3, True, scale=True), D, True)


def test_the_gram_route_keeps_residuals_beside_a_large_first_value():
    D = counts(SHAPES["narrow"], "f4") + np.float32(100)
    assert_scaled_svd(dsp.svd(sp.csr_array(D), 3, scale=True), D, False)


def test_nothing_is_left_of_constant_columns():
    for shape in (1, 3), (40, 3):
        A = sp.csr_array(np.full(shape, 0.1))
        assert dsp.svd(A, 1, True, scale=True)[1].compute() == 0
        np.testing.assert_allclose(dsp.svd(A, 1, scale=True)[1], 0.1 * A.nnz**0.5)


@pytest.mark.parametrize("shape", ["narrow", "tall"])
def test_scaling_takes_no_pass_of_its_own(shape):
    D, reads = matrix(*SHAPES[shape]), []

    def passes(**options):
        def read(chunk):
            reads.append(None)
            return chunk

        A = chunked(D, (D.shape[0] // 2, -1))
        A = A.map_blocks(read, meta=A._meta)
        reads.clear()
        dsp.svd(A, 16, center=True, **options)
        return len(reads) / 2

    assert passes(scale=True) == passes() == (1 if shape == "narrow" else 3)


@pytest.mark.parametrize("shape", ["narrow", "tall"])
def test_what_cannot_be_scaled(shape):
    D = counts(SHAPES[shape])
    with pytest.raises(TypeError, match=r"True or False.*dsp\.scale"):
        dsp.svd(sp.csr_array(D), 2, scale=np.ones(24))
    for value in np.nan, np.inf, 1e200, 1e-200:
        D[0, 1] = value
        with pytest.raises(ValueError, match="variance of column 1"):
            dsp.svd(sp.csr_array(D), 2, scale=True)


@pytest.mark.parametrize(
    ("threads", "chunks", "fits"), [(1, 16, True), (16, 1, True), (16, 16, False)]
)
def test_each_thread_needs_room_for_its_gram_matrix(threads, chunks, fits):
    A = dsp.from_scipy(matrix(6400, 100), (6400 // chunks, -1))
    options = {"num_workers": threads, "distspmm.memory": 20 * 8 * 100**2}
    with dask.config.set(options, scheduler="threads"):
        assert is_narrow(A, 3, np.inf) == fits


@pytest.mark.parametrize("density", [0.15, 0.6])
def test_the_gram_matrix_of_many_batches_with_duplicates(density):
    M = matrix(12_000, 90, density * np.linspace(0, 2, 90), "f4")
    twice = sp.hstack([M, M], "csr")
    blocks = [Block.of(twice.indptr, twice.indices % 90, twice.data, M.shape)]
    blocks += map(Block.of_valid_csr, [M[:0], sp.vstack([M, M * 0, M], "csr")])
    found, D = gram_and_sums(blocks), M.toarray().astype("f8")
    np.testing.assert_allclose(np.triu(found[:-1]), np.triu(6 * D.T @ D), atol=1e-8)
    np.testing.assert_allclose(found[-1], 4 * D.sum(axis=0), atol=1e-9)


@pytest.mark.parametrize(
    ("dtype", "unit", "mean", "rtol"),
    [
        ("f4", 1, 300, 1e-5),
        ("f4", 1e-36, 0, 1e-5),
        ("f8", 1, 1e7, 1e-6),
        ("f8", 1e-160, 0, 1e-6),
        ("f8", 1e200, 0, 1e-6),
    ],
)
def test_what_the_gram_matrix_would_round_away(dtype, unit, mean, rtol):
    D = ((dense((200, 6)) + mean) * unit).astype(dtype)
    U, s, _ = dask.compute(*dsp.svd(sp.csr_array(D), 3, center=True))
    Z = D.astype("f8") / unit
    expected = np.linalg.svd(Z - Z.mean(axis=0), compute_uv=False)[:3]
    np.testing.assert_allclose(s / unit, expected, rtol)
    np.testing.assert_allclose(U.T @ U, np.eye(3), atol=1e-4)


def test_the_passes_over_a_lazy_matrix_agree_on_its_tasks(client, monkeypatch):
    """Otherwise the scheduler warns of deadlocks, if it still has the earlier pass's."""
    held = []

    def holding(*arrays):
        held.extend(persisted := dask.persist(*arrays))
        return dask.compute(*persisted)

    monkeypatch.setattr("dask_distspmm.linalg.columns.computed", holding)
    D = counts(SHAPES["wide"])
    A = dsp.from_scipy(sp.csr_array(D), (-1, D.shape[1] // 3)) * 2
    assert_scaled_svd(dsp.svd(A, 3, True, scale=True), 2 * D, True)
    events = [message for _, message in client.get_events(client.id)]
    collisions = [e["metrics"]["key_collisions"] for e in events if "metrics" in e]
    assert held
    assert set(collisions) == {0}
