import itertools
import uuid

import dask
import dask.array as da
import numpy as np
import scipy.sparse as sp
import scipy.special
import sparse
from dask.array.core import normalize_chunks, slices_from_chunks
from dask.sizeof import sizeof
from dask.utils import key_split
from distributed import wait

import dask_distspmm as dsp
from dask_distspmm.kernels.backends import is_on_device
from dask_distspmm.runtime.cluster.pins import pin_of
from tests import backends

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


def laplacian(size):
    """Of a connected graph: a path, and some random edges."""
    edges = sp.eye_array(size, k=1) + abs(matrix(size, size, 2 / size, seed=size))
    edges = edges + edges.T
    return sp.csr_array(sp.diags_array(edges.sum(axis=1)) - edges)


def lazily(array):
    """The same chunks, as the results of tasks."""
    return array.map_blocks(lambda chunk: chunk, meta=array._meta)


def routes(plan):
    """Its choices, but for the kernel's."""
    return {name: choice for name, choice in plan.choices.items() if name != "form"}


def on_device():
    return backends.current != "cpu"


def put(x):
    """A chunk or a Dask array on the backend. What cupyx can't hold stays on the host."""
    if not on_device():
        return x
    import cupy
    import cupyx.scipy.sparse

    if isinstance(x, da.Array):
        return dsp.to_gpu(x)
    if type(x) is np.ndarray:
        return cupy.asarray(x)
    kind = sp.issparse(x) and getattr(cupyx.scipy.sparse, type(x).__name__, None)
    if not (kind and x.ndim == 2 and x.dtype.char in "?fdFD"):
        return x
    # From its arrays, since a conversion might add duplicates up.
    if x.format == "coo":
        return kind((put(x.data), (put(x.row), put(x.col))), shape=x.shape)
    return kind((put(x.data), put(x.indices), put(x.indptr)), shape=x.shape)


def get(x):
    return x.get() if is_on_device(x) else x


def tiled(X, chunks="auto"):
    """`da.from_array`, on the backend."""
    array = da.from_array(X, chunks=chunks)
    if not on_device():
        return array
    whole, slices = put(X), slices_from_chunks(array.chunks)
    views = {
        i: whole[s] for i, s in zip(np.ndindex(array.numblocks), slices, strict=True)
    }
    return from_blocks(views, array.chunks, whole)


def from_blocks(blocks, chunks, meta):
    """An array of the given chunks, of which the package knows nothing beforehand."""
    name = f"given-{uuid.uuid4().hex}"
    layer = {(name, *index): put(block) for index, block in blocks.items()}
    return da.Array(layer, name, chunks, meta=put(meta))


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


def placed(client, array, workers, restricted=True):
    """Persist an array with its chunks, in order, on the workers of those numbers."""
    addresses = sorted(client.nthreads())
    futures = {
        index: client.submit(
            lambda x: x,
            array.blocks[index].to_delayed().item().compute(scheduler="sync"),
            workers=[addresses[worker]],
            allow_other_workers=not restricted,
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
    """Exact for integers; else each entry within the documented error of its own size.

    That is the sum of its terms' sizes, which ``scale`` may give. Without it, it is the
    entry itself and one term of `dense`'s size, which is less than the truth.
    """
    actual = get(actual)
    assert isinstance(actual, np.ndarray | np.generic)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
        return
    actual, expected = np.asarray(actual), np.asarray(expected)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    scale = np.broadcast_to(abs(expected) + 1 if scale is None else scale, finite.shape)
    tolerance = {16: 2e-3, 32: 1e-5, 64: 1e-13}[np.finfo(expected.dtype).bits]
    errors, bounds = abs(actual[finite] - expected[finite]), tolerance * scale[finite]
    wrong = ~(errors <= bounds)
    assert not wrong.any(), f"errors of {errors[wrong]} exceed {bounds[wrong]}"


def uneven(M, seed=0):
    """With rows that differ in size by up to twenty powers of ten."""
    factors = 10.0 ** np.random.default_rng(seed).integers(-10, 11, M.shape[0])
    return sp.csr_array(sp.diags_array(factors) @ M, dtype=M.dtype)


def assert_product(array, expected, scale=None):
    """The array is ours, and its values, meta and chunks all tell the truth."""
    assert any(step.startswith("spmm-") for step in steps(array))
    assert type(array._meta) is type(put(np.empty(0)))
    assert (array.dtype, array.ndim) == (expected.dtype, expected.ndim)
    if not np.isnan(array.shape).any() and array.ndim:
        declared = {"meta": array._meta, "dtype": array.dtype}
        array = array.map_blocks(_as_declared, kind=type(array._meta), **declared)
    assert_close(array.compute(), expected, scale)


def _as_declared(chunk, kind, block_info=None):
    assert type(chunk) is kind
    declared = block_info[None]
    assert (chunk.shape, chunk.dtype) == (declared["chunk-shape"], declared["dtype"])
    return chunk


def reported_steps(client):
    """What the workers did for the last product, transfers too."""
    return [span.step for span in dsp.reports(client)[-1].spans]


def exchanges(array):
    """Whether an array's graph has workers exchange rows among themselves."""
    return any(pin.far for task in array.dask.values() if (pin := pin_of(task)))


def reduced(M, X, reduce, combine="multiply", initial=None):
    """`matmul` with these keywords, a row at a time."""
    term = {"multiply": np.multiply, "add": np.add, "second": lambda a, b: b}[combine]
    start = {} if initial is None else {"initial": initial}
    (M := sp.csr_array(M, copy=True)).sum_duplicates()
    dtype = np.result_type(M.dtype, X.dtype)
    dtype = np.dtype("f8") if reduce == "mean" and dtype.kind in "biu" else dtype
    out = np.full((M.shape[0], *X.shape[1:]), initial or 0, dtype)
    for i, entries in enumerate(itertools.starmap(slice, itertools.pairwise(M.indptr))):
        if len(values := M.data[entries].astype(dtype)):
            with np.errstate(invalid="ignore"):
                terms = term(values, X[M.indices[entries]].astype(dtype).T).T
                out[i] = getattr(terms, reduce)(axis=0, **start)
    return out


def sampled(M, X, Y):
    """`sddmm`, from the dense product."""
    (M := sp.csr_array(M, copy=True)).sum_duplicates()
    dtype = np.result_type(M.dtype, X.dtype, Y.dtype)
    dots = (X.astype(dtype) @ Y.astype(dtype).T)[M.tocoo().coords]
    return sp.csr_array((M.data * dots, M.indices, M.indptr), M.shape)


def softened(M):
    """`softmax`, by SciPy's of each row."""
    (M := sp.csr_array(M, copy=True)).sum_duplicates()
    rows = [
        scipy.special.softmax(x) for x in np.split(M.data, M.indptr[1:-1]) if len(x)
    ]
    return sp.csr_array(
        (np.concatenate([M.data[:0], *rows]), M.indices, M.indptr), M.shape
    )


def assert_same_entries(actual, expected, scale=None):
    """The same pattern, stored zeros too, and close values."""
    actual, expected = (
        sp.csr_array(get(x)).sorted_indices() for x in (actual, expected)
    )
    assert actual.shape == expected.shape
    np.testing.assert_array_equal(actual.indptr, expected.indptr)
    np.testing.assert_array_equal(actual.indices, expected.indices)
    assert_close(actual.data, expected.data, scale)


def with_duplicates(M):
    """The same matrix, with each entry as two that are far apart, and unsorted."""
    both = sp.hstack([M * 3, M * -2], "csr")
    return sp.csr_array((both.data, both.indices % M.shape[1], both.indptr), M.shape)


def fitting(limit, *arrays):
    """A memory limit, raised if need be: one that a chunk nearly fills is refused."""
    chunks = (c for x in arrays for c in x.to_delayed().ravel())
    sizes = map(sizeof, dask.compute(*chunks, scheduler="sync"))
    return limit and max(limit, 4 * max(sizes))
