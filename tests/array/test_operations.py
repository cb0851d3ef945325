"""What random chains don't reach: edge values, errors, and the size of graphs."""

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import dask_distspmm as dsp
from dask_distspmm.runtime.operands import Operand
from tests.array.helpers import assert_same, values
from tests.helpers import assert_close, chunked, dense, matrix, put, tiled

M = matrix(9, 9)
D, V = M.toarray(), dense(9)


def ours(M=M, chunks=(4, 5)):
    return put(dsp.from_scipy(M, chunks))


def test_a_graph_is_normalised_on_every_scheduler(backend, scheduler):
    A = ours(sp.csr_matrix(abs(M)), 4)
    S, E = A + A.T + sp.eye(9), abs(D) + abs(D).T + np.eye(9)
    d, e = S.sum(axis=1) ** -0.5, E.sum(axis=1) ** -0.5
    N, F = d[:, None] * S * d, e[:, None] * E * e
    assert N.chunks == A.chunks
    assert_same(N, F)
    assert_same((N @ N)[da.from_array([8, 0, 3], 2)].std(0), (F @ F)[[8, 0, 3]].std(0))
    assert_close((N @ tiled(V, 4)).compute(), F @ V)


@pytest.mark.parametrize(
    "call",
    [
        lambda A: A + 1,
        np.exp,
        da.cos,
        lambda A: A == 0,
        lambda A: A < 1,
        lambda A: A**0,
        lambda A: 1 / A,
        lambda A: A / 0,
        lambda A: A * np.nan,
        lambda A: ~(A > 0),
        lambda A: A - A.mean(0),
        lambda A: A + V,
        lambda A: A >= A.T,
        lambda A: A.clip(1, 2),
        lambda A: np.maximum(A, V),
    ],
)
def test_filling_in_zeros_is_refused_when_built(call):
    with pytest.raises(ValueError, match=r"fill in.*dsp\.to_dense"):
        call(ours())
    with np.errstate(all="ignore"), dask.config.set(scheduler="sync"):
        assert_same(call(dsp.to_dense(ours())), call(D))


def test_lazy_values_that_would_fill_in_zeros_are_found_when_computed():
    assert_same(ours() > da.from_array(abs(V), 2), abs(V) < D)
    assert_same(ours().clip(-ours().std(), ours().std()), D.clip(-D.std(), D.std()))
    with pytest.raises(ValueError, match="fill in"):
        (ours() > da.from_array(V, 2)).compute()


def test_a_dense_matrix_gives_a_dense_sum_and_a_sparse_product(backend):
    X = dense((9, 9))
    assert_same(ours() + tiled(X, 2), D + X)
    assert not sp.issparse((ours() + tiled(X, 2))._meta)
    assert_same(product := X * ours(), D * X)
    assert product._meta.format == "csr"
    assert_same(product := ours() * tiled(X, 2), D * X)
    assert product.chunksize == (2, 2)  # in the sparse one's, X might not fit


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_an_absent_entry_multiplies_nothing(backend):
    A = ours(sp.csr_array([[0.0, 0], [1, 3]]))
    assert_same(A / A.sum(1, keepdims=True), [[0, 0], [0.25, 0.75]])
    assert_same(A * np.array([[np.inf], [2]]), [[0.0, 0], [2, 6]])
    assert_same(A / A.T, [[0, 0], [np.inf, 1]])
    assert_same(A / A[[1]], [[0.0, 0], [1, 1]])


def test_duplicates_add_up_first_and_inputs_stay_as_they_are(backend):
    S = sp.csr_array(([3.0, 2, -4, 0], [1, 0, 1, 0], [0, 3, 4]), shape=(2, 2))
    A, E = ours(S, -1).persist(), S.toarray()
    assert_same(A**2, E**2)
    assert_same(A.min(1), E.min(1))
    assert_same(np.count_nonzero(A, 0), np.count_nonzero(E, 0))
    assert (A > 0).compute().data.shape == (1,)
    assert A.compute().indices.shape == (4,)


def test_a_chunk_may_be_changed_in_place_without_harm_to_its_source():
    def emptied(chunk):
        chunk.data[:] = 0
        chunk.eliminate_zeros()
        return chunk

    A = ours().persist()
    for derived in (A * 2, A.real, A[1:7], A.astype("f4")):
        derived.map_blocks(emptied, meta=derived._meta).compute()
    assert_same(A, D)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["sum", "mean", "var", "min", "max"])
def test_nan_spreads_or_is_skipped(backend, name):
    E = D.copy()
    E[0, 0] = E[2] = E[:, 7] = np.nan
    E[5, 1] = np.inf
    for function in (getattr(np, name), getattr(np, "nan" + name)):
        for axis in (0, 1):
            assert_same(function(ours(sp.csr_array(E)), axis), function(E, axis))


@pytest.mark.parametrize(
    ("dtype", "mean", "error"), [("f4", 1e5, 1e-5), ("f8", 1e3, 1e-12)]
)
def test_a_small_variance_beside_a_large_mean(dtype, mean, error):
    E = (mean + dense((3000, 3))).astype(dtype)
    expected = E.astype("f8").var(0, ddof=1).astype(dtype)
    assert_same(ours(sp.csr_array(E), 200).var(0, ddof=1), expected, error)
    assert_same(ours(sp.csr_array(E.T), (2, 200)).var(1, ddof=1), expected, error)


@pytest.mark.parametrize(("dtype", "error"), [("f4", 1e-7), ("f8", 1e-15)])
def test_long_sums_lose_nothing(dtype, error):
    A = ours(sp.csr_array(np.full((300_000, 1), 0.1, dtype)), -1)
    expected = np.array([300_000 * float(np.dtype(dtype).type(0.1))], dtype)
    assert_same(A.sum(0), expected, error)
    assert_same(A.T.rechunk((1, 200_000)).sum(1), expected, error)
    if dtype == "f4":
        assert_same(A.T @ (A > 0), expected[None], error)


def test_few_entries_in_many_columns(backend):
    S = sp.random_array((40, 50_000), density=5e-5, rng=0, format="csr")
    A, E = ours(S, 2), S.toarray()
    for function in (np.sum, np.var, np.max):
        assert_same(function(A, 0), function(E, 0))
    assert_same(ours(matrix(9, 40)) @ A, matrix(9, 40) @ E)


def test_billions_of_columns_cost_nothing():
    S = sp.csr_array(([1.0, 2], [5, 3_999_999_999], [0, 1, 2]), (2, 4_000_000_000))
    A = dsp.from_scipy(S, 1)
    assert (
        np.triu(A * A + A) + sp.csr_array(np.ones((2, 2))) @ A
    ).sum().compute() == 14


def test_a_graph_of_many_blocks_has_few_tasks():
    A = dsp.from_scipy(sp.eye_array(200_000, k=3), 1000)
    d = A.sum(1)
    assert len(da.triu(d[:, None] * A * d).dask) < 10 * 200
    assert len((A + A.T).dask) < 200**2 / 4
    assert len((A @ A).dask) < 10 * 200


def test_a_recut_in_two_steps():
    S = matrix(80, 80)
    assert_same(dsp.from_scipy(S, 2).rechunk((-1, 2)), S.toarray())


def test_rechunking_by_bytes_changes_nothing():
    A = dsp.from_scipy(sp.eye_array(100_000), 60_000)
    assert A.rechunk("auto").chunks == A.rechunk({0: "1MiB"}).chunks == A.chunks


def test_a_row_a_column_and_an_entry(backend):
    A = ours()
    assert_same(A[3], D[3])
    assert_same(A[:, -1] + 1, D[:, -1] + 1)
    assert_same(A[2, 1:][::2], D[2, 1:][::2])
    assert_same(A[A[:, 1] > 0], D[D[:, 1] > 0])
    assert_same(A[1, 2], D[1, 2])
    assert_same(A @ A[0], D @ D[0])
    assert_same(A[np.ix_([7, 1], [0, 8])], D[np.ix_([7, 1], [0, 8])])
    assert_same(A[..., pd.Series(V > 0)], D[:, V > 0])
    assert_same(A[[]], D[[]])


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        ([9], "9 is out of bounds"),
        (V[:4] > 0, "mask of length 4"),
        (da.ones(4) > 0, "mask of length 4"),
        (([0], [1]), r"A\[rows\]\[:, columns\]"),
        ([0.5], "integers"),
        (None, "to_dense"),
        (D > 0, "to_dense"),
        ((0, 0, 0), "too many"),
    ],
)
def test_bad_indices(index, cause):
    with pytest.raises(IndexError, match=cause):
        ours()[index]


def test_a_lazy_index_is_checked_when_computed():
    with pytest.raises(IndexError, match="9 is out of bounds"):
        ours()[da.arange(10)].compute()


def test_unknown_sizes():
    A, E = ours()[da.from_array(V > 0, 2)], D[V > 0]
    assert_same(A * A.sum(1)[:, None] * V, E * E.sum(1)[:, None] * V)
    assert_same(A @ ours(), E @ D)
    for call in (da.triu, lambda A: A[:2], lambda A: A * E, lambda A: A.T @ A):
        with pytest.raises(ValueError, match="compute_chunk_sizes"):
            call(A)
    with pytest.raises(ValueError, match="don't line up"):
        (A + ours()[da.from_array(V < 0)]).compute()


def test_results_before_and_after_sizes_are_found_share_no_key():
    A = ours()[da.arange(9, chunks=4) >= 4]
    before = A.sum(1)
    after = A.compute_chunk_sizes().sum(1)
    assert_close(np.array(dask.compute(before, after)), np.array([D[4:].sum(1)] * 2))


@pytest.mark.parametrize(
    "call",
    [
        lambda A: A[:1],
        lambda A: A * 2,
        np.sum,
        dsp.sum,
        dsp.to_dense,
        lambda A: A.T @ A,
    ],
)
def test_chunks_that_are_not_what_a_users_function_declares(call):
    halves = ours(M.astype(int)).map_blocks(lambda chunk: chunk / 2, dtype=int)
    with pytest.raises(
        TypeError, match="holds float64, but the array's dtype is int64"
    ):
        call(halves.persist()).compute()
    with pytest.raises(ValueError, match="but the array's chunks say"):
        call(ours().map_blocks(lambda chunk: chunk[:, :2], dtype=float)).compute()


@pytest.mark.parametrize(
    "call",
    [
        lambda A: A.diagonal(1),
        lambda A: np.delete(A, V > 0, axis=0),
        lambda A: np.sum(A, 0, None, None, True),
        lambda A: np.amax(A, 0, None, True),
        lambda A: np.zeros_like(A) + 1,
        lambda A: np.full_like(A, 2),
        lambda A: A[0].dot(A[1]),
        lambda A: A @ sp.coo_array(V),
    ],
)
def test_spellings_that_dask_lacks_or_reads_otherwise(call):
    assert_same(call(ours()), call(D))


def test_shapes_that_do_not_fit():
    with pytest.raises(ValueError, match=r"broadcast.*\(9, 9\) \(4,\)"):
        ours() * V[:4]
    with pytest.raises(ValueError, match="can't be joined"):
        np.concatenate([ours(), ours()[:, :3]])
    with pytest.raises(TypeError, match="masked"):
        ours() * np.ma.masked_less(V, 0)


def test_map_entries(backend):
    A = dsp.map_entries(ours().T, lambda v, i, j: v * i + j)
    rows, columns = np.indices(D.shape)
    assert_same(A, (D.T * rows + columns) * (D.T != 0))
    assert Operand.of(dsp.map_entries(ours(), lambda v, i, j: 1.0).persist()).known


def test_map_entries_with_a_bad_function():
    with pytest.raises(ValueError, match="pass dtype="):
        dsp.map_entries(M, lambda v, i, j: v * v[1])
    with pytest.raises(ValueError, match="one value for each"):
        dsp.map_entries(M, lambda v, i, j: v[:1]).compute()


def test_asarray_and_to_dense():
    hidden = da.from_delayed(dask.delayed(sp.coo_matrix)(D), D.shape, float)
    sliced = da.from_array(sp.coo_matrix(M), 4, asarray=False)
    for X in (M, D, da.from_array(D, 4), hidden, sliced, chunked(M, 4, "GCXS")):
        assert_same(A := dsp.asarray(X), D)
        assert A.compute().nnz == M.nnz
        assert dsp.asarray(A) is A
    for X in (M, hidden, sliced, da.from_array(D)):
        assert_close(dsp.to_dense(X).compute(), D)
    assert type(dsp.asarray(M, kind=sp.csr_matrix).compute()) is sp.csr_matrix
    with pytest.raises(ValueError, match="kind must be"):
        dsp.asarray(M, kind="csr")


def test_a_data_frame_is_a_dense_operand():
    frame = pd.DataFrame(
        {"a": V, "b": pd.array(range(9), "Int64")}, index=range(9)[::-1]
    )
    expected = D @ np.column_stack([V, range(9)])
    for product in (ours() @ frame, ours().dot(frame), dsp.matmul(M, frame)):
        assert_close(values(product), expected)
    assert_close(values(ours() @ frame["a"]), D @ V)
    assert_same(ours() * frame["a"], D * V)
    with pytest.raises(TypeError, match=r"\['name'\] don't hold numbers"):
        ours() @ frame.assign(name="x")
