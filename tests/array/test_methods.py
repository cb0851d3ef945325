"""SciPy's spellings work on our arrays alone, or their errors give ours."""

import pickle
import re
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csgraph, linalg

import dask_distspmm as dsp
from benchmarks.manual import table_of
from tests.array.helpers import assert_same
from tests.helpers import matrix, put

M = sp.csr_array(abs(matrix(9, 9, 0.4)) + 3 * sp.eye_array(9), dtype="f8")
D = M.toarray()
ROWS = table_of(Path(__file__).parents[2] / "docs/arrays.md", "With SciPy")
#: Unsorted, with a duplicate and a stored zero.
UNTIDY = sp.csr_array(([1.0, 2, 3, 0], [2, 0, 2, 1], [0, 3, 4]), (2, 3))


def plain(x):
    (x,) = dask.compute(x)
    if isinstance(x, tuple):
        return np.array([plain(each) for each in x])
    return x.toarray() if sp.issparse(x) else np.asarray(x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row[0])
def test_each_row_of_the_manuals_table(row):
    """A statement is judged by what becomes of A."""
    theirs, ours = (re.findall("`(.+?)`", cell) for cell in row[:2])
    for pair in zip(theirs, ours or theirs, strict=True):
        results = []
        for code, make in zip(pair, (sp.csr_array.copy, dsp.from_scipy), strict=True):
            names = {"A": make(M), "B": make(M.T.tocsr()), "v": D[0] + 1, "np": np}
            names |= {"sparse": sp, "linalg": linalg, "csgraph": csgraph, "dsp": dsp}
            result = exec(code, names) if " = " in code else eval(code, names)
            results.append(plain(names["A"] if result is None else result))
        np.testing.assert_allclose(results[1], results[0], 1e-6, 1e-12, err_msg=code)


def test_other_arrays_get_none_of_it():
    A = dsp.from_scipy(M, 4)
    stock = da.from_array(M, 4, asarray=False)
    for x in (da.Array, stock, stock * 2, A @ D, A.toarray(), A.sum(0)):
        assert not any(hasattr(x, name) for name in ("nnz", "toarray", "diagonal"))
    assert stock.nbytes == D.nbytes


def test_xarray_takes_it_beside_dense_arrays():
    both = xr.Dataset({"A": (("i", "j"), dsp.from_scipy(M, 4)), "d": ("i", da.ones(9))})
    assert both.persist()["A"].data.nnz == M.nnz
    assert "Size" in repr(both * 2)


def test_what_is_known_is_shown_without_reading(tmp_path):
    dsp.to_zarr(M, tmp_path / "a.zarr")
    A = dsp.from_scipy(M, (4, 5))
    known = [A, A.T, 2 * A.T, A.power(-1), A.persist(), dsp.prepare(M)]
    wide = sp.csr_array((M.data, M.indices.astype("i8"), M.indptr.astype("i8")))
    known += [dsp.from_scipy(wide, 4), 2 * dsp.prepare(wide).T]
    for x in [*known, dsp.read(tmp_path / "a.zarr")]:
        chunks = dask.compute(*x.to_delayed().ravel())
        size = sum(c.data.nbytes + c.indices.nbytes + c.indptr.nbytes for c in chunks)
        with dask.config.set(scheduler=lambda *args, **kwargs: pytest.fail("it read")):
            assert (x.nnz, type(x.nnz), x.nbytes) == (M.nnz, int, size)
            assert f"nnz={M.nnz}, size={size} B" in repr(x)
            assert re.search(rf"Nonzeros.*> {M.nnz} <.*> {size} B <", x._repr_html_())


def test_what_is_not_known_is_counted(scheduler, backend):
    A = put(dsp.from_scipy(M, 4)) > 0.5
    assert np.isnan(A.nbytes)
    assert "nnz" not in repr(A)
    assert "unknown" in A._repr_html_()
    assert A.nnz == A.T.nnz == (D > 0.5).sum()
    assert f"nnz={A.nnz}" in repr(A)


def test_counting_finds_the_size_of_the_indices():
    wide = sp.csr_array((M.data, M.indices.astype("i8"), M.indptr.astype("i8")))
    A = dsp.from_scipy(wide, -1)[:5]
    assert (A.nnz, A.nbytes) == (M[:5].nnz, 16 * M[:5].nnz + 8 * 6)


def test_duplicates_are_counted_while_they_are_stored(tmp_path):
    dsp.to_zarr(UNTIDY, tmp_path / "a.zarr")
    for A in (
        dsp.from_scipy(UNTIDY),
        dsp.prepare(UNTIDY),
        dsp.read(tmp_path / "a.zarr"),
    ):
        for x in (A, A.T, 2 * A, (2 * A).persist(), A.power(2), A[A.sum(1) > 0], A[0]):
            assert x.nnz == x.compute().nnz
    assert (2 * dsp.from_scipy(UNTIDY)).nnz == 3


def test_stored_zeros(backend):
    A = put(dsp.from_scipy(UNTIDY, (1, 2)))
    before = A.copy()
    assert dsp.to_edges(A).compute().values.tolist() == [
        [0, 0, 2],
        [0, 2, 4],
        [1, 1, 0],
    ]
    for found, expected in zip(A.nonzero(), ([0, 0], [0, 2]), strict=True):
        assert_same(found, expected)
    assert A.eliminate_zeros() is A
    assert (A.nnz, before.nnz) == (2, 4)
    assert_same(A.T.tocsr(), UNTIDY.toarray().T)
    assert A.T.tocsr()._meta.format == "csr"


@pytest.mark.parametrize(
    "code",
    [
        *("A[:]", "A[:, :]", "A[...]", "+A", "A.astype(float)", "A.rechunk(A.chunks)"),
        *("A.tocsr()", "A.copy()", "A.transpose(0, 1)", "A.swapaxes(0, 0)", "A.T.T"),
        *("A.real", "A.conj()", "A.round(9)", "np.roll(A, 0, 0)", "np.vstack([A])"),
        *(
            "A * 1",
            "dsp.scale(A)",
            "dsp.update(A, sp.csr_array(A.shape))",
        ),
    ],
)
def test_eliminating_zeros_changes_no_other_array(code):
    A = dsp.from_scipy(sp.csr_array(([1.0, 0], [0, 1], [0, 1, 2])), 1)
    for source in (A, dsp.prepare(A)):
        assert (
            eval(code, {"A": source, "np": np, "sp": sp, "dsp": dsp})
            .eliminate_zeros()
            .nnz
            == 1
        )
        assert source.compute().nnz == 2


def test_dasks_own_protocols_hold():
    A = dsp.from_scipy(M, 4)
    operator = linalg.LinearOperator(A.shape, A.__matmul__, dtype=float)
    np.testing.assert_allclose(operator @ D[0], D @ D[0])
    assert pickle.loads(pickle.dumps(type(A))) is type(A)
    assert_same(A.diagonal(1, axis1=1, axis2=0), D.diagonal(1, axis1=1, axis2=0))


def test_edges_go_there_and_back(scheduler):
    edges = dsp.to_edges(dsp.from_scipy(M, (4, 5)).T)
    assert_same(dsp.from_edges(edges, shape=M.shape), D.T)
    delayed = dd.from_delayed(edges.to_delayed(), edges.head(0), verify_meta=False)
    assert_same(dsp.from_edges(delayed, shape=M.shape), D.T)


def test_diagonals_stay_sparse(backend):
    n = 200_000
    A = put(dsp.from_scipy(sp.eye_array(n, k=1), n // 4))
    d = A.sum(axis=1).rechunk(-1) + 1
    for L in (dsp.diags(d) - A, -A + da.diag(d)):
        assert (L.chunks, L.nnz) == (A.chunks, 2 * n - 1)
    assert (dsp.diags(d) @ A).chunks == A.chunks
    assert_same((dsp.diags(d) - A).sum(axis=1), np.ones(n))
    with pytest.raises(ValueError, match=r"dsp\.diags"):
        da.diag(da.ones(n)) @ A


@pytest.mark.parametrize(
    ("lazy", "expected", "is_sparse"),
    [
        (da.diag(da.arange(9.0, chunks=4)), np.diag(np.arange(9.0)), True),
        (da.diag(D[0]), np.diag(D[0]), True),
        (da.eye(9, chunks=4), np.eye(9), True),
        (0.1 * da.eye(9, chunks=4).T, 0.1 * np.eye(9), True),
        (-da.diag(da.arange(9, chunks=4)) / 2, np.diag(np.arange(9)) / -2, True),
        (da.diag(9 * D[0]).astype("i2") * 2, np.diag(9 * D[0]).astype("i2") * 2, True),
        (da.eye(9) * np.nan, np.eye(9) * np.nan, False),
        (da.eye(9) + 1, np.eye(9) + 1, False),
        (da.eye(9, chunks=4).persist(), np.eye(9), False),
        (da.eye(9, chunks=4, k=4), np.eye(9, k=4), False),
        (da.diag(D[0, 1:], 1), np.diag(D[0, 1:], 1), False),
        (da.diag(da.ones(8), -1), np.eye(9, k=-1), False),
    ],
)
def test_dasks_diagonals_in_sums(lazy, expected, is_sparse):
    assert_same(difference := lazy - dsp.from_scipy(M, 5), expected - D)
    assert hasattr(difference, "nnz") == is_sparse


def test_a_diagonal_whose_sizes_were_found_later():
    x = da.arange(12.0, chunks=5)
    v = x[x > 2].compute_chunk_sizes()
    assert_same(da.diag(v) - dsp.from_scipy(M), np.diag(np.arange(3.0, 12)) - D)


def test_a_diagonal_plus_a_row_is_dense():
    assert_same(da.eye(9) + dsp.from_scipy(M)[[0]], np.eye(9) + D[0])


def test_diags_takes_only_vectors():
    assert_same(dsp.diags([1, 0, 2]), np.diag([1, 0, 2]))
    assert dsp.diags([1, 0, 2]).nnz == 2
    assert_same(dsp.diags(dsp.from_scipy(M)[0]), np.diag(D[0]))
    with pytest.raises(ValueError, match="ravel"):
        dsp.diags(da.ones((3, 1)))
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        dsp.diags(da.ones(3)[da.ones(3) > 0])


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 8), st.integers(0, 8), st.integers(-1, 2))))
def test_update_sets_entries(changes):
    rows, columns, values = np.array(changes, int).reshape(-1, 3).T
    delta = sp.coo_array((values, (rows, columns)), M.shape)
    expected = D.copy()
    expected[rows, columns] = delta.toarray()[rows, columns]
    for each in (delta, dsp.from_scipy(delta, (2, 5))):
        changed = dsp.update(dsp.prepare(M, chunks=4), each, how="set")
        assert_same(changed, expected)
        assert changed.nnz == np.count_nonzero(expected)


def assign(A, index):
    A[index] = 0


def fit(A):
    from sklearn.preprocessing import normalize

    normalize(A)


@pytest.mark.parametrize(
    ("call", "cure"),
    [
        (fit, "A.compute()"),
        (csgraph.connected_components, "A.compute()"),
        (lambda A: sp.lil_array(D.shape).__setitem__(slice(None), A), "A.compute()"),
        (lambda A: sp.vstack([A, A]), "np.vstack"),
        (lambda A: linalg.cg(A, D[0]), "aslinearoperator"),
        (lambda A: linalg.eigsh(A, 1), "aslinearoperator"),
        (lambda A: linalg.expm_multiply(A, D[0]), "aslinearoperator"),
        (lambda A: assign(A, (0, 0)), 'how="set"'),
        (lambda A: assign(A, A > 1), "A * (A > 2)"),
        (lambda A: setattr(A, "data", 1), "map_entries"),
        (lambda A: A.data, "map_entries"),
        (lambda A: A.A, "A.toarray()"),
        (lambda A: A.tocsc(), "A.compute().tocsc()"),
        (lambda A: A[A > 1], "A * (A > 2)"),
        (lambda A: A[A.nonzero()], "to_edges"),
        (lambda A: linalg.lobpcg(A, D[:, :1]), "aslinearoperator"),
        (lambda A: A.getnnz(), "A.nnz"),
        (lambda A: A.power(0), "other than zero"),
        (lambda A: dsp.update(A, M, how="put"), '"set"'),
    ],
)
def test_each_refusal_gives_the_cure_that_fits(call, cure):
    with pytest.raises((TypeError, ValueError, AttributeError, IndexError)) as caught:
        call(dsp.from_scipy(M, 4))
    assert cure in str(caught.value)
    assert "to_dense" not in str(caught.value)


@pytest.mark.parametrize(
    ("call", "cure"),
    [
        (lambda A: A < 0.5, "A * (abs(A) >= t)"),
        (lambda A: np.argpartition(A, 2), "argtopk"),
        (lambda A: pd.DataFrame(D).dot(A), "dsp.matmul(frame, A)"),
    ],
)
def test_a_sparse_cure_comes_before_the_dense_one(call, cure):
    with pytest.raises((TypeError, ValueError), match=f"{re.escape(cure)}.*to_dense"):
        call(dsp.from_scipy(M, 4))


def test_every_name_of_scipys_works_or_is_spelled_out():
    A = dsp.from_scipy(M)
    for name in {*dir(sp.csr_matrix(M)), *dir(M), *dir(M.tocoo())}:
        if not name.startswith("_") and not hasattr(A, name):
            with pytest.raises(AttributeError, match=f"no {name}: "):
                getattr(A, name)
