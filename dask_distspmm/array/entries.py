"""A matrix as a list of entries (`argwhere`, `to_edges`), and `diags`."""

from __future__ import annotations

from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import Task, TaskRef
from dask.tokenize import tokenize

from dask_distspmm.array.blockwise import (
    Form,
    Slices,
    as_our_matrix,
    check_dense,
    check_sizes,
    dense,
    entry_coordinates,
    map_chunks,
    slices_of,
)
from dask_distspmm.array.rechunk import in_whole_rows
from dask_distspmm.compat import dask_private
from dask_distspmm.kernels import algebra
from dask_distspmm.kernels.backends import namespace
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.runtime.losses import check_held
from dask_distspmm.runtime.matrix import is_ours

#: The start of the name of an array that `diags` made.
_DIAGONAL = "diags-"


def argwhere(a: da.Array) -> da.Array:
    """The indices of the nonzeros, row by row. Stored zeros are left out, as in SciPy."""
    check_sizes(a)
    form, A = Form.of(a), in_whole_rows(a)
    name, graph = map_chunks("argwhere", partial(_places, form), A, slices_of(A))
    meta = form._replace(dtype=np.dtype(np.intp)).dense_meta(2)
    return da.Array(graph, name, ((np.nan,) * A.numblocks[0], (2,)), meta=meta)


def flatnonzero(a: da.Array) -> da.Array:
    places = argwhere(a)
    return places[:, 0] * a.shape[1] + places[:, 1]


def _places(form: Form, chunk: Any, where: Slices) -> Any:
    block = form.block(chunk)
    xp = namespace(block.data)
    kept = xp.flatnonzero(block.data != 0)
    places = xp.empty((len(kept), 2), np.intp)
    places[:, 0], places[:, 1] = block.entry_rows()[kept], block.indices[kept]
    places[:, 0] += where[0].start
    return places


def to_edges(A: Any) -> Any:
    """List a matrix's stored entries in a table, lazily. `from_edges` does the reverse.

    Parameters
    ----------
    A : Dask array of sparse chunks, or a sparse matrix in memory

    Returns
    -------
    dask.dataframe.DataFrame
        It has a row for each ``A[source, target] = weight``, and a partition for each
        chunk of A. Duplicates are added up, and a stored zero is an edge. As in
        `dask.dataframe.read_csv`, each partition's index counts from 0.

    Examples
    --------
    >>> import scipy.sparse
    >>> import dask_distspmm as dsp
    >>> dsp.to_edges(scipy.sparse.csr_array([[0, 2], [3, 0]])).compute()
       source  target  weight
    0       0       1       2
    1       1       0       3
    """
    import dask.dataframe as dd  # which takes long to import

    A = as_our_matrix(A, "to_edges")
    check_held(A.dask.layers.values())
    form = Form.of(A)._replace(on_device=False)
    name, graph = map_chunks("to-edges", partial(_table, form), A, slices_of(A))
    keys = [(name, *index) for index in np.ndindex(A.numblocks)]
    meta = _table(form, form.meta, (slice(0, 0), slice(0, 0)))
    tasks = dask_private.convert_legacy_graph(graph.cull(set(keys)))
    return dd.from_graph(tasks, meta, (None,) * (len(keys) + 1), keys, "edges")


def _table(form: Form, chunk: Any, where: Slices) -> Any:
    import pandas

    block = form.block(chunk)
    source, target = entry_coordinates(block, where)
    return pandas.DataFrame({"source": source, "target": target, "weight": block.data})


def diags(v: Any) -> da.Array:
    """Make a sparse square matrix with a vector on its diagonal, lazily.

    Parameters
    ----------
    v : Dask or NumPy vector
        Its zeros aren't stored, as in ``scipy.sparse.diags_array(v).tocsr()``.

    Returns
    -------
    dask.array.Array
        A matrix in blocks of whole rows, which are as long as ``v``'s chunks.

    Examples
    --------
    >>> import scipy.sparse
    >>> import dask_distspmm as dsp
    >>> A = dsp.from_scipy(scipy.sparse.csr_array([[0, 2], [3, 0]]))
    >>> (dsp.diags(A.sum(axis=1)) - A).compute().toarray()
    array([[ 2, -2],
           [-3,  3]])
    """
    if np.ndim(v) != 1:
        raise ValueError(
            f"diags takes a vector, but this has shape {np.shape(v)}: use .ravel() for "
            "a column, or .diagonal() for a matrix's diagonal"
        )
    v = dense(v) if is_ours(v) else v
    check_dense(v := v if hasattr(v, "dtype") else np.asarray(v), "the diagonal")
    v = da.asanyarray(v)
    form, name = Form.of(v), f"{_DIAGONAL}{tokenize(v.name)}"
    layer = {}
    for n, top in enumerate(np.cumsum([0, *v.chunks[0][:-1]]).tolist()):
        call = (_diagonal_rows, form, TaskRef((v.name, n)), top, len(v))
        layer[name, n, 0] = Task((name, n, 0), *call)
    return form.array(name, layer, (v.chunks[0], v.shape), v)


def is_from_diags(x: Any) -> bool:
    """Whether `diags` made ``x``. If so, its chunks are a poor guide for other matrices."""
    return isinstance(x, da.Array) and x.name.startswith(_DIAGONAL)


def _diagonal_rows(form: Form, values: Any, top: int, width: int) -> Any:
    rows = namespace(values).arange(len(values) + 1)
    block = Block.of(rows, rows[:-1] + top, values, (len(values), width))
    return form.chunk(algebra.selected(block, values != 0), is_canonical=True)
