import itertools
import uuid

import dask.array as da
import numpy as np
import scipy.sparse as sp
import sparse
from dask.array.core import normalize_chunks
from dask.utils import key_split
from distributed import wait

FORMATS = {
    "csr_array": sp.csr_array,
    "csc_array": sp.csc_array,
    "coo_array": sp.coo_array,
    "csr_matrix": sp.csr_matrix,
    "csc_matrix": sp.csc_matrix,
    "coo_matrix": sp.coo_matrix,
    "COO": sparse.COO.from_scipy_sparse,
    "GCXS": lambda m: sparse.GCXS.from_scipy_sparse(sp.csr_array(m)),
    "GCXS-columns": lambda m: sparse.GCXS.from_scipy_sparse(sp.csc_array(m)),
}


def dense(shape, dtype="f8", seed=0):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind in "iu":  # the whole range, so that sums wrap around
        limits = np.iinfo(dtype)
        return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    values = rng.standard_normal(shape)
    if dtype.kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return np.asarray(values).astype(dtype)


def matrix(rows, columns, density=0.3, dtype="f8", seed=1):
    keep = np.random.default_rng(seed).random((rows, columns)) < density
    return sp.csr_array(dense((rows, columns), dtype, seed + 1) * keep)


def from_blocks(blocks, chunks, meta):
    """An array of the given chunks, of which the package knows nothing beforehand."""
    name = f"given-{uuid.uuid4().hex}"
    layer = {(name, *index): block for index, block in blocks.items()}
    return da.Array(layer, name, chunks, meta=meta)


def chunked(M, chunks, form="csr_array"):
    chunks = normalize_chunks(chunks, M.shape)
    rows, columns = (list(itertools.pairwise(np.cumsum([0, *c]))) for c in chunks)
    blocks = {
        (i, j): FORMATS[form](sp.csr_array(M[r0:r1, c0:c1]))
        for i, (r0, r1) in enumerate(rows)
        for j, (c0, c1) in enumerate(columns)
    }
    return from_blocks(blocks, chunks, blocks[0, 0])


def unknown_rows(array):
    chunks = ((np.nan,) * array.numblocks[0], *array.chunks[1:])
    blocks = {i: array.dask[array.name, *i] for i in np.ndindex(array.numblocks)}
    return from_blocks(blocks, chunks, array._meta)


def placed(client, array, workers):
    """Persist an array with its chunks, in order, on the workers of those numbers."""
    addresses = sorted(client.nthreads())
    futures = {
        index: client.submit(
            lambda x: x,
            array.blocks[index].to_delayed().item().compute(scheduler="sync"),
            workers=[addresses[worker]],
            allow_other_workers=False,
            pure=False,
        )
        for index, worker in zip(np.ndindex(array.numblocks), workers, strict=True)
    }
    wait(list(futures.values()))
    return from_blocks(futures, array.chunks, array._meta)


def steps(array):
    """The kinds of task in an array's graph, one entry for each task."""
    return [key_split(key) for key in array.dask]


def assert_close(actual, expected, scale=None):
    """Exact for integers; else within the documented error of the largest entry."""
    assert isinstance(actual, np.ndarray | np.generic)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
        return
    if scale is None:
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    tolerance = {16: 2e-3, 32: 1e-5, 64: 1e-13}[np.finfo(expected.dtype).bits]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def assert_product(array, expected):
    """The array is ours, and its values, meta and chunks all tell the truth."""
    assert any(step.startswith("spmm-") for step in steps(array))
    assert type(array._meta) is np.ndarray
    assert (array.dtype, array.ndim) == (expected.dtype, expected.ndim)
    if not np.isnan(array.shape).any() and array.ndim:
        array = array.map_blocks(_as_declared, meta=array._meta, dtype=array.dtype)
    assert_close(array.compute(), expected)


def _as_declared(chunk, block_info=None):
    assert type(chunk) is np.ndarray
    declared = block_info[None]
    assert (chunk.shape, chunk.dtype) == (declared["chunk-shape"], declared["dtype"])
    return chunk
