"""Moving arrays to and from a GPU, and what a product there does and doesn't move."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp

import dask_distspmm as dsp
from dask_distspmm.kernels.backends import is_on_device
from dask_distspmm.kernels.blocks import checked_block
from tests.helpers import (
    FORMATS,
    assert_close,
    assert_product,
    chunked,
    dense,
    from_blocks,
    get,
    matrix,
    placed,
    put,
    reported_steps,
    steps,
    tiled,
)

pytestmark = [pytest.mark.device_only, pytest.mark.usefixtures("backend")]

M, X = matrix(23, 17), dense((17, 6))


def hidden(chunk):
    return da.from_delayed(dask.delayed(lambda: chunk)(), chunk.shape, chunk.dtype)


@pytest.mark.parametrize("form", FORMATS)
def test_sparse_arrays_go_there_and_back(form):
    S = FORMATS[form](M)
    kind = sp.csr_matrix if isinstance(S, sp.spmatrix) else sp.csr_array
    for given, expected in [
        (S, M),
        (put(S), M),
        (da.from_array(S, chunks=9), M),
        (chunked(M, 9, form), M),
        (chunked(M, 9, form).T, M.T),
    ]:
        there = dsp.to_gpu(given)
        back = dsp.to_cpu(there)
        assert dsp.to_gpu(there) is there
        assert dsp.to_cpu(back) is back
        assert type(back._meta) is type(back.compute()) is kind
        assert_close(back.compute().toarray(), expected.toarray())
        assert_product(there.T @ np.ones(there.shape[0]), expected.sum(0))


@pytest.mark.parametrize("kind", [sp.csr_array, sp.csr_matrix])
def test_a_sparse_array_on_a_gpu_computes_to_one_matrix(kind):
    A = dsp.to_gpu(chunked(M, (9, 9), kind.__name__))
    whole = A.compute()
    assert is_on_device(whole)
    assert type(whole) is type(A._meta)
    assert_close(get(whole).toarray(), M.toarray())


@pytest.mark.parametrize("form", ["csr_array", "csc_matrix", "coo_array"])
def test_checking_a_chunk_waits_for_the_device_once(copies, form):
    from cupy._streams import waits

    chunk = put(FORMATS[form](M))
    waits.clear()
    checked_block(chunk)
    assert waits == ["get"]


@pytest.mark.parametrize("Y", [X, X.astype(">f4"), X[0, 0, ...], X[:0], X.T, X > 0])
def test_dense_arrays_go_there_and_back(Y):
    there = dsp.to_gpu(da.from_array(Y, chunks=4))
    assert is_on_device(there._meta)
    assert is_on_device(there.compute())
    assert type(dsp.to_cpu(there)._meta) is np.ndarray
    np.testing.assert_array_equal(dsp.to_cpu(there).compute(), Y)


def test_moves_are_lazy_and_keep_what_is_known_of_a_matrix():
    made = []
    B = da.from_array(X, chunks=(6, -1)).map_blocks(
        lambda tile: made.append(len(tile)) or tile, meta=X
    )
    S = sp.eye_array(3, 17, k=13)
    C = dsp.to_gpu(dsp.from_scipy(S)) @ dsp.to_gpu(B)
    assert made == []
    assert_product(C, S @ X)
    assert made == [5]


def test_a_moved_matrix_stays_prepared(client):
    B = placed(client, da.from_array(X, chunks=(9, -1)), [0, 1])
    C = dsp.to_gpu(dsp.prepare(M)) @ dsp.to_gpu(B)
    assert "spmm-check" not in steps(C)
    assert_product(C, M @ X)


@pytest.fixture
def copies(backend):
    """The bytes of each copy to the device, and from it, in a warm process."""
    if backend != "double":
        pytest.skip("only the double notes its copies")
    from cupy import _array

    (dsp.to_gpu(M) @ X).compute()
    return _array._uploads, _array._downloads


def test_a_host_operand_moves_once(copies):
    S, Y = matrix(400, 300), dense((300, 50))
    A, B = dsp.from_scipy(S, (100, -1)), da.from_array(Y, chunks=(100, 25))
    sparse_bytes = 12 * S.nnz + 4 * 404
    for C, moved in [
        (A @ dsp.to_gpu(B).persist(), sparse_bytes),
        (dsp.to_gpu(A).persist() @ B, Y.nbytes),
    ]:
        C.compute()  # which checks this variant of the kernel
        for sizes in copies:
            sizes.clear()
        result = C.compute()
        assert moved <= sum(copies[0]) < moved + 2000  # the rest is tiles' addresses
        assert set(copies[1]) <= {5 * 4}  # what the check of a block has found
        assert_close(result, S @ Y)


def test_products_with_a_prepared_matrix_move_no_values(copies):
    from distributed import Client

    S, Y = matrix(600, 600, 0.02), dense((600, 8))
    options = {"processes": False, "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=2, threads_per_worker=1, **options) as client:
        A, B = dsp.prepare(put(S)), placed(client, tiled(Y, (300, -1)), [0, 1])
        for _ in range(2):
            for sizes in copies:
                sizes.clear()
            C = dsp.matmul(A, B, granularity="fine")
            result = C.compute()
        assert "pack" in reported_steps(client)
        assert max(copies[0]) <= 80  # a bit for each row of B
        assert not copies[1]
    assert_close(result, S @ Y)


def test_types_that_a_gpu_cannot_take():
    with pytest.raises(TypeError, match=r"can't hold int64: .*astype"):
        dsp.to_gpu(matrix(3, 3, dtype="i8"))
    with pytest.raises(TypeError, match=r"can't hold object: .*astype"):
        dsp.to_gpu(da.zeros(3, dtype=object, chunks=-1))
    with pytest.raises(TypeError, match=r"can't multiply in bool: .*astype"):
        dsp.to_gpu(M > 0) @ (X > 0)
    with pytest.raises(TypeError, match=r"da\.ma\.filled"):
        dsp.to_gpu(np.ma.masked_less(X, 0))
    with pytest.raises(ValueError, match="two dimensions"):
        dsp.to_gpu(from_blocks({(0,): M[0]}, ((17,),), M[0]))
    with pytest.raises(TypeError, match="not list"):
        dsp.to_gpu([1.0])


def test_chunks_that_are_not_where_their_meta_says():
    for C in (dsp.matmul(hidden(put(M)), X), dsp.from_scipy(M) @ hidden(put(X))):
        with pytest.raises(TypeError, match="has chunks on a GPU, but its meta"):
            C.compute()
    with pytest.raises(TypeError, match="sparse meta"):
        dsp.to_gpu(hidden(M)).compute()


@pytest.mark.parametrize("value", [23, -1])
@pytest.mark.parametrize(
    ("form", "field"),
    [("csr_matrix", "indices"), ("csc_matrix", "indices"), ("coo_matrix", "row")],
)
def test_an_index_outside_the_matrix(form, field, value):
    bad = put(FORMATS[form](M))
    getattr(bad, field)[-1] = value
    A = from_blocks({(0, 0): bad}, ((23,), (17,)), FORMATS[form](M))
    for run in (lambda: (A @ X).compute(), lambda: dsp.prepare(A)):
        with pytest.raises(ValueError, match=f"index {value}, which is outside"):
            run()


def test_a_damaged_index_pointer():
    bad = put(M)
    bad.indptr[3] = 10**6
    with pytest.raises(ValueError, match="index pointer is damaged"):
        (from_blocks({(0, 0): bad}, ((23,), (17,)), M) @ X).compute()
