"""Every form of product against SciPy, on every scheduler and backend."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
import sparse
from dask.array import matmul as matmul_by_name

import dask_distspmm as dsp
from tests.helpers import (
    FORMATS,
    assert_close,
    assert_product,
    chunked,
    dense,
    from_blocks,
    get,
    matrix,
    on_device,
    put,
    tiled,
    unknown_rows,
)

pytestmark = pytest.mark.usefixtures("scheduler", "backend")

M, X = matrix(23, 17), dense((17, 6))
CHUNKINGS = {
    "single": ((-1, -1), (-1, -1)),
    "rows": ((5, -1), (4, -1)),
    "columns": ((-1, 3), (3, -1)),
    "grid": ((8, 6), (6, 4)),
    "mismatched": ((8, 7), (5, 4)),
    "empty-chunks": (((0, 9, 0, 14), (8, 0, 9)), ((0, 12, 5, 0), (6, 0))),
}
CALLS = {
    "da.matmul": da.matmul,
    "imported-by-name": matmul_by_name,
    "@": lambda a, b: a @ b,
    "np.matmul": np.matmul,
    "da.dot": da.dot,
    "np.dot": np.dot,
    ".dot": lambda a, b: a.dot(b),
    "tensordot": lambda a, b: da.tensordot(a, b, axes=1),
    "dsp.matmul": dsp.matmul,
}


@pytest.mark.parametrize("chunking", CHUNKINGS)
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.slow
def test_formats_and_chunkings(form, chunking):
    a_chunks, b_chunks = CHUNKINGS[chunking]
    A, B = chunked(M, a_chunks, form), tiled(X, chunks=b_chunks)
    C = da.matmul(A, B)
    assert C.chunks == (A.chunks[0], B.chunks[1])
    assert_product(C, M @ X)


@pytest.mark.parametrize("call", CALLS)
def test_calls_on_square_blocks_where_stock_dot_is_elementwise(call):
    S, Y = matrix(8, 8), dense((8, 8))
    A, B = chunked(S, -1), tiled(Y)
    assert_product(CALLS[call](A, B), S @ Y)
    assert_product(CALLS[call](B, A), Y @ S)


@pytest.mark.parametrize("form", FORMATS)
def test_transposes(form):
    A, Y = chunked(M, (5, 9), form), dense((23, 6))
    B = tiled(Y, chunks=(7, 4))
    assert_product(A.T @ B, M.T @ Y)
    assert_product(B.T @ A, Y.T @ M)
    assert_product(da.matmul(put(X).T, A.T), X.T @ M.T)
    assert_product(A.T.swapaxes(0, 1) @ put(X), M @ X)


@pytest.mark.parametrize("call", ["@", "da.dot"])
def test_dense_vectors(call):
    A, x, y = chunked(M, (5, 9)), dense(17), dense(23)
    assert_product(CALLS[call](A, tiled(x, chunks=4)), M @ x)
    assert_product(CALLS[call](tiled(y, chunks=4), A), y @ M)


@pytest.mark.parametrize("kind", [sp.coo_array, sp.csr_array, sparse.COO, sparse.GCXS])
def test_sparse_vectors(kind):
    v = M.toarray()[0]
    make = getattr(kind, "from_numpy", kind)
    V = from_blocks({(0,): make(v[:9]), (1,): make(v[9:])}, ((9, 8),), make(v))
    B = tiled(X, chunks=4)
    assert_product(V @ B, v @ X)
    assert_product(B.T @ V, X.T @ v)
    assert_product(V @ B[:, 0], v @ X[:, 0])
    assert_product(da.matmul(make(v), B), v @ X)


@pytest.mark.parametrize("call", ["@", "da.dot"])
@pytest.mark.parametrize("form", ["csr_array", "COO"])
@pytest.mark.slow
def test_nd_dense_operands(call, form):
    A, reference = chunked(M, (9, 8), form), {"@": np.matmul, "da.dot": np.dot}[call]
    right, left = dense((2, 3, 17, 4)), dense((3, 4, 23))
    C = CALLS[call](A, tiled(right, chunks=(1, 2, 10, 3)))
    assert_product(C, reference(M.toarray(), right))
    C = CALLS[call](tiled(left, chunks=(2, 3, 10)), A)
    assert_product(C, reference(left, M.toarray()))


@pytest.mark.parametrize("axes", [(0, 0), (1, 2), ([-1], [-1]), ((-2,), (0,))])
@pytest.mark.slow
def test_tensordot_along_any_axis(axes):
    Y = dense((23, 3, 17))
    A, B = chunked(M, (9, 8)), tiled(Y, chunks=(12, 2, 9))
    assert_product(da.tensordot(A, B, axes), np.tensordot(M.toarray(), Y, axes))
    back = axes[::-1]
    assert_product(da.tensordot(B, A, back), np.tensordot(Y, M.toarray(), back))


@pytest.mark.parametrize("form", FORMATS)
def test_in_memory_operands(form):
    S, A, B = FORMATS[form](M), chunked(M, 8, form), tiled(X, chunks=4)
    assert_product(A @ put(X), M @ X)
    assert_product(da.matmul(put(X).T, A.T), X.T @ M.T)
    assert_product(da.matmul(S, B), M @ X)
    assert_product(da.matmul(put(S), B), M @ X)
    assert_product(da.dot(S, B), M @ X)
    assert_product(B.T @ S.T, X.T @ M.T)
    assert_product(
        dsp.matmul(put(dsp.from_scipy(S)) if on_device() else S, X.tolist()), M @ X
    )


@pytest.mark.parametrize("form", FORMATS)
def test_from_array(form):
    A = da.from_array(put(FORMATS[form](M)), chunks=(9, 8))
    assert_product(A @ put(X), M @ X)
    assert_product(da.matmul(put(X).T, A.T), X.T @ M.T)


def test_map_blocks_to_coo_matrix_whose_meta_is_dense():
    A = da.from_array(M.toarray(), chunks=9).map_blocks(sp.coo_matrix)
    assert_product(A @ put(X), M @ X)
    assert_product(da.dot(put(X).T, A.T).T, M @ X)


@pytest.mark.parametrize("make", [chunked, dsp.from_scipy])
def test_chains(make):
    S = matrix(17, 17)
    A, B = make(S, (4, -1)), tiled(X, chunks=(6, 4))
    assert_product(A @ (A @ (A @ B)), S @ (S @ (S @ X)))
    assert_product(A.T @ da.maximum(A @ B, 0), S.T @ np.maximum(S @ X, 0))
    assert_product(B.T @ A @ A, X.T @ S @ S)


@pytest.mark.parametrize(
    "types",
    ["f4 f4", "f4 f8", "f8 f4", "c8 c8", "c16 f4", "f8 c8", "i8 i8", "i1 u1", "u8 i4",
     "? ?", "? f4", "i4 ?", "i1 f2"],
)  # fmt: skip
@pytest.mark.slow
def test_dtypes(types):
    a, b = types.split()
    S, Y = matrix(23, 17, dtype=a), dense((17, 5), b)
    dtype = np.result_type(a, b)
    if on_device() and dtype.kind not in "fc":
        with pytest.raises(TypeError, match=f"a GPU can't multiply in {dtype}"):
            chunked(S, -1) @ tiled(Y)
        return
    wide = "f4" if dtype == "f2" else dtype
    expected = (S.astype(wide) @ Y.astype(wide)).astype(dtype)
    assert_product(chunked(S, (12, 9)) @ tiled(Y, chunks=(6, -1)), expected)


@pytest.mark.parametrize("index", ["i4", "i8"])
@pytest.mark.parametrize("form", ["csr", "csc", "coo"])
@pytest.mark.parametrize(
    "data", [[1.5, 2, 3, 4, 5], np.array([100, 100, 100, 1, 1], "i1")]
)
def test_unsorted_and_duplicate_entries_add_up_and_stay(form, index, data):
    minor, pointers = np.array([2, 0, 2, 1, 1], index), np.array([0, 3, 3, 5], index)
    if form == "coo":
        S = sp.coo_array(
            (data, (np.array([2, 0, 2, 1, 1], index), minor)), shape=(3, 3)
        )
    else:
        S = getattr(sp, f"{form}_array")((data, minor, pointers), shape=(3, 3))
    before, Y = S.copy(), dense((3, 2))
    A = from_blocks({(0, 0): S}, ((3,), (3,)), S)
    for operand in (A, dsp.from_scipy(S, chunks=(2, 2)), dsp.prepare(A)):
        assert_product(operand @ tiled(Y, chunks=2), before @ Y)
    np.testing.assert_array_equal(S.data, before.data)


@pytest.mark.parametrize(
    "shape", [(0, 5, 3), (4, 0, 3), (4, 5, 0), (0, 0, 0), (1, 1, 1)]
)
@pytest.mark.parametrize("form", ["csr_array", "coo_array", "COO"])
def test_zero_length_axes(shape, form):
    S, Y = matrix(*shape[:2], density=1), dense(shape[1:])
    A, B = chunked(S, 2, form), tiled(Y, chunks=3)
    assert_product(A @ B, S @ Y)
    assert_product(B.T @ A.T, (S @ Y).T)


@pytest.mark.parametrize("make", [chunked, dsp.from_scipy])
def test_no_nonzeros(make):
    assert_product(make(sp.csr_array((23, 17)), (5, 9)) @ put(X), np.zeros((23, 6)))


def test_nan_reaches_only_rows_that_store_an_entry_for_it():
    S = sp.csr_array(([1.0, 0.0, 2.0], [0, 1, 2], [0, 1, 2, 2, 3]), shape=(4, 4))
    Y = np.array([[1, 2], [np.nan, 3], [np.inf, 4], [np.nan, np.nan]])
    expected = np.array([[1, 2], [np.nan, 0], [0, 0], [np.inf, 8]])
    A = dsp.from_scipy(S, chunks=2)
    assert_product(A @ tiled(Y, chunks=(1, -1)), expected)
    assert_product(A @ put(Y)[:, 0], expected[:, 0])


@pytest.mark.parametrize("columns", [-1, 9])
def test_unknown_row_counts(columns):
    A, Y = unknown_rows(chunked(M, (5, columns))), dense((23, 6))
    C = A @ tiled(X, chunks=4)
    assert np.isnan(C.chunks[0]).all()
    assert_product(C, M @ X)
    assert_product(A.T @ unknown_rows(tiled(Y, chunks=(5, 4))), M.T @ Y)
    assert_product(A.T @ C, M.T @ (M @ X))


def test_unknown_dense_sizes():
    B = unknown_rows(tiled(X, chunks=4))
    assert_product(chunked(M, (5, -1)) @ B, M @ X)
    Y = dense((10, 23))
    left = unknown_rows(tiled(Y, chunks=(4, 7)))
    assert_product(left @ chunked(M, (5, 9)), Y @ M)
    assert_product(left @ dsp.from_scipy(sp.csr_array(M.shape), 5), np.zeros((10, 17)))


@pytest.mark.parametrize("form", ["csr_array", "coo_matrix", "GCXS"])
def test_sparse_chunks_under_a_dense_meta(form):
    parts = [FORMATS[form](M[:10]), FORMATS[form](M[10:])]
    A = da.concatenate(
        [
            da.from_delayed(dask.delayed(lambda p=p: p)(), p.shape, p.dtype)
            for p in parts
        ]
    )
    assert type(A._meta) is np.ndarray
    assert_product(dsp.matmul(A, tiled(X, chunks=4)), M @ X)
    Y = da.random.default_rng(0).random((4, 23), chunks=7) + 1
    assert_product(dsp.matmul(put(Y), A), Y.compute() @ M)
    hidden = da.from_delayed(dask.delayed(dense)(X.shape), X.shape, X.dtype)
    assert_product(dsp.matmul(A, put(hidden)), M @ X)


@pytest.mark.parametrize(
    "change",
    [
        np.asfortranarray,
        lambda x: x.astype(">f8"),
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.broadcast_to(x[0], x.shape),
        lambda x: np.frombuffer(b"." + x.tobytes(), offset=1).reshape(x.shape),
    ],
    ids=["fortran", "big-endian", "strided", "reversed", "broadcast", "misaligned"],
)
def test_dense_chunks_in_any_memory_layout(change):
    B = da.from_array(X, chunks=(9, -1)).map_blocks(change, dtype="f8")
    expected = M @ np.concatenate([change(X[:9]), change(X[9:])]).astype("f8")
    assert_product(chunked(M, (12, -1)) @ B, expected)
    held = B.persist()
    held.compute()
    assert_product(chunked(M, (12, -1)) @ held, expected)


@pytest.mark.parametrize("granularity", ["auto", "coarse", "fine"])
@pytest.mark.parametrize("lazy", [False, True])
def test_many_blocks_and_tiles(granularity, lazy):
    S, Y = matrix(60, 80, 0.1), dense((80, 3))
    B = tiled(Y, chunks=(2, -1))
    for chunks in [(4, -1), (-1, 2)]:
        A = dsp.from_scipy(S, chunks)
        A = A.map_blocks(sp.csr_array) if lazy else A
        assert_product(dsp.matmul(A, B, granularity=granularity), S @ Y)


def test_the_same_bits_every_time():
    S, Y = matrix(200, 300, dtype="f4"), dense((300, 5), "f4")
    A, B = chunked(S, (50, 70)), tiled(Y, chunks=(40, -1))
    results = [get((A @ B).compute()) for _ in range(4)]
    assert_close(results[0], S @ Y)
    assert len({result.tobytes() for result in results}) == 1
