"""Bad input gets an error that names the cause, and no worker crashes on it."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
import sparse

import dask_distspmm as dsp
from tests.helpers import FORMATS, chunked, dense, from_blocks, matrix

M, X = matrix(8, 6, 0.6), dense((6, 3))


def hidden(chunk, shape, dtype="f8"):
    """A lazy one-chunk array whose meta says nothing of the chunk."""
    return da.from_delayed(dask.delayed(lambda: chunk, pure=False)(), shape, dtype)


@pytest.mark.parametrize("call", [da.matmul, da.dot, dsp.matmul])
@pytest.mark.parametrize("rows", [1, 5])  # Dask itself would broadcast the 1
def test_shapes_that_dont_fit(call, rows):
    with pytest.raises(
        ValueError, match=f"6 columns but the right one has {rows} rows"
    ):
        call(chunked(M, 3), da.ones((rows, 3), chunks=2))
    with pytest.raises(ValueError, match="3 columns but the right one has 8 rows"):
        call(X, chunked(M, 3))


def test_scalars_and_axes():
    with pytest.raises(ValueError, match="scalars"):
        dsp.matmul(M, 2.0)
    with pytest.raises(ValueError, match="axis 2 is out of bounds"):
        da.tensordot(chunked(M, 3), X, axes=(2, 0))


def test_unknown_options():
    A = chunked(M, 3)
    with pytest.raises(TypeError, match="unknown option 'granularty'"):
        dsp.matmul(A, X, granularty="fine")
    with pytest.raises(ValueError, match=r"granularity must be one of .* not 'finest'"):
        dsp.matmul(A, X, granularity="finest")
    for name in ("granularity", "granularty", "rewrite"):
        with (
            dask.config.set({f"distspmm.{name}": "x"}),
            pytest.raises(ValueError, match=name),
        ):
            A @ X


def test_masked_operands(scheduler):
    A, masked = chunked(M, 3), np.ma.masked_less(X, 0)
    for operand in (masked, da.ma.masked_less(da.from_array(X), 0)):
        with pytest.raises(TypeError, match=r"da\.ma\.filled"):
            da.matmul(A, operand)
    with pytest.raises(TypeError, match=r"da\.ma\.filled"):
        (A @ hidden(masked, X.shape)).compute()


def test_fill_values(scheduler):
    S = sparse.COO.from_numpy(M.toarray()) + 1
    for build in (
        lambda: da.from_array(S, chunks=3) @ X,
        lambda: dsp.from_scipy(S),
        lambda: dsp.prepare(da.from_array(S)),
        lambda: dsp.matmul(hidden(S, S.shape), X).compute(),
    ):
        with pytest.raises(ValueError, match=r"fill value 1\.0"):
            build()


def with_index(form, value):
    chunk = FORMATS[form](M.copy())
    index = chunk.indices if hasattr(chunk, "indices") else chunk.coords[1]
    index[-1] = value
    return chunk


@pytest.mark.parametrize("value", [8, -1, 2**30])
@pytest.mark.parametrize(
    "form", ["csr_array", "csc_matrix", "coo_array", "COO", "GCXS"]
)
def test_an_index_outside_the_matrix(scheduler, form, value):
    bad = with_index(form, value)
    A = from_blocks({(0, 0): bad, (1, 0): FORMATS[form](M)}, ((8, 8), (6,)), bad)
    for run in (
        lambda: (A @ da.from_array(X, chunks=3)).compute(),
        lambda: (A.T @ np.ones(16)).compute(),
        lambda: dsp.prepare(A),
        lambda: dsp.from_scipy(bad),
    ):
        with pytest.raises(ValueError, match=f"index {value}, which is outside"):
            run()


def test_from_array_does_not_drop_a_bad_index(scheduler):
    A = da.from_array(with_index("csr_array", 6), chunks=3)
    with pytest.raises(ValueError, match="index 6, which is outside its 6 columns"):
        (A @ X).compute()


@pytest.mark.parametrize(
    ("position", "value"), [(0, 1), (3, 10**6), (-1, 10**6), (2, -4)]
)
def test_a_damaged_index_pointer(scheduler, position, value):
    bad = M.copy()
    bad.indptr[position] = value
    with pytest.raises(ValueError, match="index pointer is damaged"):
        dsp.matmul(hidden(bad, M.shape), X).compute()


def test_chunks_that_are_not_what_their_array_says(scheduler):
    A = chunked(M, (4, -1))
    for C, error, message in [
        (dsp.matmul(hidden(matrix(8, 9), M.shape), X), ValueError, r"shape \(8, 9\)"),
        (A @ hidden(X[:4], X.shape), ValueError, r"shape \(4, 3\)"),
        (A @ hidden(X[:4], (np.nan, 3)), ValueError, "6 columns but .* 4 rows"),
        (A @ hidden(X * 1j, X.shape), TypeError, "holds complex128"),
        (dsp.matmul(hidden("text", M.shape), X), TypeError, "chunk of type str"),
        (A @ hidden(sp.csr_array(X), X.shape), TypeError, "sparse meta"),
    ]:
        with pytest.raises(error, match=message):
            C.compute()


def test_a_chunk_changed_after_its_columns_were_noted():
    A = dsp.from_scipy(sp.eye_array(2, 6))
    A.dask[A.name, 0, 0].indices[1] = 5
    with pytest.raises(ValueError, match="has changed"):
        (A @ da.from_array(X, chunks=3)).compute()


def test_unknown_sizes_that_cannot_be_paired():
    B = da.from_array(X, chunks=2)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        chunked(M, 3) @ B[B[:, 0] < 99]


@pytest.mark.parametrize("dtype", [object, "m8[s]", "U3"])
def test_unsupported_dtypes(dtype):
    with pytest.raises(TypeError, match="astype"):
        chunked(M, 3) @ da.zeros((6, 3), dtype=dtype, chunks=-1)


@pytest.mark.parametrize("function", [dsp.from_scipy, dsp.prepare, dsp.optimize])
def test_the_wrong_kind_of_argument(function):
    with pytest.raises(TypeError, match="not ndarray"):
        function(X)


@pytest.mark.parametrize("chunks", [0, -2, "0B", "lots", (2, 2, 2), ((3, 3), -1), 2.5])
def test_bad_chunks(chunks):
    with pytest.raises(ValueError, match=r"(?i)chunk|lots"):
        dsp.from_scipy(M, chunks)
