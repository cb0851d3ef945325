"""The input steps of a chain: the matrices and dense arrays that it reads.

A user's loop may make the same input again in every iteration, each time with a copy of
its data. The chain would keep all the copies alive, so equal inputs are mapped to one
step.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Hashable
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from distributed import Future

from dask_distspmm.array.creation import csr_kind, from_scipy
from dask_distspmm.array.fusion import operations
from dask_distspmm.array.fusion.graphs import ChainGraph, ChainLayer
from dask_distspmm.array.fusion.steps import Outline, Place, Step
from dask_distspmm.compat import dask_private
from dask_distspmm.kernels.blocks import host_block
from dask_distspmm.runtime.layer import ProductLayer
from dask_distspmm.runtime.operands import Operand

_Steps = weakref.WeakValueDictionary[Hashable, Step]
#: The input steps of live chains. Each is keyed by its graph's id and its name, and also by
#: the key that `_deduplicated` finds equal arrays with.
_matrices, _dense = _Steps(), _Steps()
#: The inputs that were given as NumPy or SciPy arrays, by a cheap fingerprint.
_in_memory_inputs = _Steps()
#: Layer names that are hashes, so that equal names mean equal values. The first pattern is
#: for layers with dependencies, and the second for layers of data.
_HASHED = re.compile(r".*-[0-9a-f]{32}")
_OF_DATA = re.compile(r"(array|from-scipy)-[0-9a-f]{32}")


def any_chain_is_alive() -> bool:
    return bool(_matrices)


def known_matrix(A: da.Array) -> Step | None:
    """The step of this very array, if a live chain multiplies by it."""
    return _matrices.get((id(A.dask), A.name))


def matrix(A: da.Array) -> Step:
    """The input step of a sparse matrix. For ``A.T``, it is A's."""
    if step := known_matrix(A):
        return step
    plain: Any = Operand.of(A).untransposed()[0]
    meta = dask_private.meta_of(A)
    outline = Outline(plain.chunks, plain.shape, meta, plain.on_device, Place.ANY)
    step = Step(plain.name, outline, plain.graph)
    step.products = {}
    step = _deduplicated(_matrices, A, step)
    if A.name.startswith("from-scipy-") and A.npartitions == 1 and plain.known:
        _in_memory_inputs[A.shape, plain.known.footprints[0, 0].nnz] = step
    return step


def dense(x: Any) -> Any:
    """The input step of a dense array, or None if a loop can't take the array."""
    if type(x) is np.ndarray:
        return _of_numpy(x)
    if not isinstance(x, da.Array):
        return None
    if step := _dense.get((id(x.dask), x.name)):
        return step
    outline, operand = operations.outline_if_plain(x, Place.ANY), Operand.of(x)
    if not outline or outline.on_device != operand.on_device:
        return None
    if operand.shows_sparse_chunks():
        return None
    graph = operand.graph.copy() if type(x.dask) is ChainGraph else operand.graph
    return _deduplicated(_dense, x, Step(x.name, outline, graph))


def _deduplicated(known: _Steps, x: da.Array, new: Step) -> Step:
    """An earlier step whose array equals ``x``, or else the ``new`` step."""
    graph = new.graph
    assert graph is not None
    step = known.setdefault((x.name, x.chunks, x.dtype, _special_layers(graph)), new)
    if step is not new:
        known.pop((id(step.twin), x.name), None)
        step.twin = graph
    known[id(graph), x.name] = step
    return step


def _special_layers(graph: HighLevelGraph) -> frozenset[int]:
    """The ids of the layers that may differ from other layers of the same name.

    Persisted layers do, for example, and so do layers that a user has named.
    """

    def is_special(name: Any, layer: Layer) -> bool:
        if not (_HASHED if graph.dependencies[name] else _OF_DATA).fullmatch(str(name)):
            return True
        tasks = layer.mapping.values() if isinstance(layer, MaterializedLayer) else ()
        is_persisted = isinstance(next(iter(tasks), None), Future)
        is_planned = isinstance(layer, ProductLayer | ChainLayer)
        return is_persisted or is_planned or bool(layer.annotations)

    return frozenset(id(x) for name, x in graph.layers.items() if is_special(name, x))


def _of_numpy(x: np.ndarray) -> Step | None:
    """The input step of a NumPy array.

    The array is compared with the last one like it, which is far quicker than hashing it.
    """
    if x.dtype.kind not in "biufc":
        return None
    key = (x.shape, x.dtype, x.flat[:: x.size // 64 + 1].tobytes())
    if (step := _in_memory_inputs.get(key)) and _have_equal_bits(x, _first_chunk(step)):
        return step
    if step := dense(da.asanyarray(x)):
        _in_memory_inputs[key] = step
    return step


def of_scipy(M: Any) -> da.Array:
    """A sparse matrix as a Dask array of one chunk.

    If a live chain has an equal matrix, that one's array is returned.
    """
    step = _in_memory_inputs.get((M.shape, M.nnz)) if scipy.sparse.issparse(M) else None
    if step and type(chunk := _first_chunk(step)) is csr_kind(M):
        block, names = host_block(M), ("indptr", "indices", "data")
        if all(_have_equal_bits(getattr(block, x), getattr(chunk, x)) for x in names):
            return step.array()
    return from_scipy(M, chunks=-1)


def _first_chunk(step: Step) -> Any:
    operand = Operand.of(step.array())
    return operand.peek(next(operand.keys()))


def _have_equal_bits(a: np.ndarray, b: Any) -> bool:
    if not isinstance(b, np.ndarray) or (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    bits = f"u{np.gcd(a.itemsize, 8)}"
    return np.array_equal(np.ravel(a).view(bits), np.ravel(b).view(bits))
