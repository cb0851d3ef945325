"""Helpers that the operations on sparse Dask arrays share.

`as_matrix`, `as_our_matrix` and `checked` validate an argument. `map_chunks`, `mapped` and
`revalued` apply a function to every chunk. `Form` converts between a chunk, which may be
in any sparse format, and the `Block` that kernels take.
"""

from __future__ import annotations

import math
import operator
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import scipy.sparse
from dask.blockwise import blockwise
from dask.highlevelgraph import HighLevelGraph
from dask.layers import ArrayChunkShapeDep, ArraySliceDep
from dask.task_spec import List, Task, TaskRef
from dask.tokenize import tokenize
from dask.typing import Key

from dask_distspmm.array import cures
from dask_distspmm.array.creation import from_scipy
from dask_distspmm.compat import dask_private
from dask_distspmm.kernels import algebra
from dask_distspmm.kernels.backends import backend, is_on_device
from dask_distspmm.kernels.blocks import Block, checked_block, chunk_of
from dask_distspmm.kernels.checks import (
    check_chunk,
    check_values,
    computing_dtype,
    is_matrix,
    is_sparse,
)
from dask_distspmm.runtime.cluster.names import CHAINED
from dask_distspmm.runtime.graphs import on_top, run_all
from dask_distspmm.runtime.matrix import is_checked, is_ours, ours
from dask_distspmm.runtime.operands import Operand
from dask_distspmm.runtime.resources import keep_freed_memory

#: The most results that one task of a `tree` combines, and so has in memory at once.
FAN_IN = 8
#: A chunk's rows and columns in the whole matrix.
Slices = tuple[slice, slice]


class Form(NamedTuple):
    """The type of an array's CSR chunks: their dtype, their class and their device."""

    dtype: np.dtype[Any]
    #: Whether chunks are ``csr_matrix`` rather than ``csr_array``.
    as_matrix: bool = False
    on_device: bool = False

    @classmethod
    def of(cls, *arrays: da.Array, dtype: Any = None) -> Form:
        """The form of a result: the first array's class, and on GPUs if any array is."""
        metas = [dask_private.meta_of(array) for array in arrays]
        dtype = np.result_type(*(x.dtype for x in arrays)) if dtype is None else dtype
        on_device = any(map(is_on_device, metas))
        return cls(computing_dtype(np.dtype(dtype)), is_matrix(metas[0]), on_device)

    @property
    def meta(self) -> Any:
        empty = scipy.sparse.csr_array((0, 0), dtype=self.dtype)
        return self.chunk(Block.of_valid_csr(empty))

    def dense_meta(self, ndim: int) -> Any:
        empty = np.empty((0,) * ndim, self.dtype)
        return backend(True).to_device(empty) if self.on_device else empty

    def block(self, chunk: Any, dtype: np.dtype[Any] | None = None) -> Block:
        """A chunk as a canonical `Block` in this form, or in another ``dtype``."""
        keep_freed_memory()
        block = algebra.cast(algebra.canonical(chunk), dtype or self.dtype)
        return backend(True).to_block(block) if self.on_device else block.to_host()

    def chunk(self, block: Block, is_canonical: bool = False) -> Any:
        """A `Block` as a chunk of this form."""
        block = algebra.cast(block, self.dtype)
        chunk = chunk_of(block, self.as_matrix, self.on_device)
        if is_canonical and not self.on_device:
            chunk.has_canonical_format = True  # which spares the next step a pass
        return chunk

    def array(self, name: str, layer: Any, chunks: Any, *sources: Any) -> da.Array:
        """One of our arrays, from a ``layer`` of tasks that read the ``sources``."""
        operands = (Operand.of(x) if isinstance(x, da.Array) else x for x in sources)
        graph = on_top(name, layer, *operands)
        return ours(da.Array(graph, name, chunks, meta=self.meta))


def refusal(
    what: str, why: str = "isn't available for sparse arrays", cure: str | None = None
) -> str:
    """The message of an error: what was refused, why, and what to do instead."""
    return f"{what} {why}: {cure or cures.DENSE}"


def holds_sparse(x: Any) -> bool:
    """Whether ``x`` is a sparse array, or a Dask array of sparse chunks."""
    if not isinstance(x, da.Array):
        return is_sparse(x)
    if x.name.startswith(CHAINED):
        return False  # without making a chain's graph
    return is_sparse(dask_private.meta_of(x)) or Operand.of(x).shows_sparse_chunks()


def check_sizes(A: da.Array, axes: tuple[int, ...] = (0, 1)) -> None:
    if any(math.isnan(A.shape[axis]) for axis in axes):
        raise ValueError(
            f"the matrix has shape {A.shape}, and its sizes must be known: "
            "call .compute_chunk_sizes() or prepare first"
        )


def check_dense(x: Any, name: str) -> None:
    """Raise an error unless argument ``name`` is dense, numeric and of known shape."""
    if holds_sparse(x):
        raise TypeError(f"{name} must be dense: make it with dsp.to_dense")
    check_values(meta_or_self(x))
    computing_dtype(x.dtype)
    if math.isnan(sum(x.shape)):
        raise ValueError(f"{name} has unknown sizes: call .compute_chunk_sizes() first")


def meta_or_self(x: Any) -> Any:
    """A Dask array's meta, or else the array itself."""
    return dask_private.meta_of(x) if isinstance(x, da.Array) else x


def as_our_matrix(A: Any, function: str) -> da.Array:
    """The matrix argument of the public ``function``, as one of our arrays, checked."""
    A = as_matrix(A, function)
    return checked(A) if is_ours(A) else converted(A)


def checked(A: da.Array) -> da.Array:
    """One of our arrays, with a check that each chunk has the declared shape and dtype."""
    if is_checked(A):
        return A
    call, shapes = partial(_as_declared, A.dtype), ArrayChunkShapeDep(A.chunks)
    return mapped("check", call, dask_private.meta_of(A), A, shapes)


def _as_declared(dtype: np.dtype[Any], chunk: Any, shape: tuple[float, ...]) -> Any:
    if hasattr(chunk, "dtype"):
        check_chunk(chunk, shape, dtype, "sparse")
    return chunk


def converted(A: da.Array) -> da.Array:
    """Any Dask matrix as one of our arrays, in CSR. A dense chunk keeps its nonzeros."""
    operand, meta = Operand.of(A), dask_private.meta_of(A)
    as_matrix = operand.chunk_type().endswith("_matrix") or is_matrix(meta)
    form = Form(computing_dtype(A.dtype), as_matrix, operand.on_device)
    name = f"asarray-{tokenize(A.name, form)}"
    source, transposed, stored = _stored_chunks(operand)
    layer = {
        (name, *index): Task((name, *index), _converted, chunk, shape, transposed, form)
        for index, (chunk, shape) in stored.items()
    }
    return form.array(name, layer, A.chunks, source)


def _converted(
    chunk: Any, shape: tuple[float, ...], transposed: bool, form: Form
) -> Any:
    block = algebra.canonical(_as_declared(form.dtype, chunk, shape), transposed)
    return form.chunk(algebra.copied(block, block.data), is_canonical=True)


def map_chunks(
    step: str, function: Callable[..., Any], A: da.Array, *others: Any, out: str = "ij"
) -> tuple[str, HighLevelGraph]:
    """Add a layer that calls ``function`` on each chunk of A. Returns its name and graph.

    ``function`` also gets the matching chunk of each of ``others``. Each of those is
    `slices_of`, or a Dask array that is chunked like A or broadcasts to it. If one has
    several chunks along an axis on which A has one, they come as a list. A's chunk comes
    in a list too if ``out`` lacks one of the axes ``i`` and ``j``. Dask fuses such
    layers, so a series of them makes one task for each chunk.
    """
    arrays: list[Any] = [A, *(x for x in others if isinstance(x, da.Array))]
    name = f"{step}-{tokenize(function, out, *(x.name for x in arrays))}"
    pairs: list[Any] = []
    for place, x in enumerate((A, *others)):
        letters = list("ij"[2 - getattr(x, "ndim", 2) :])
        for n in range(-len(letters), 0):
            letters[n] += str(place) * (x.numblocks[n] > A.numblocks[n])
        pairs += (x.name if isinstance(x, da.Array) else x, tuple(letters))
    numblocks = {x.name: x.numblocks for x in arrays}
    layer = blockwise(function, name, out, *pairs, numblocks=numblocks)
    return name, HighLevelGraph.from_collections(name, layer, arrays)


def mapped(
    step: str, function: Callable[..., Any], meta: Any, A: da.Array, *others: Any
) -> da.Array:
    """`map_chunks`, as a Dask array with A's chunks."""
    name, graph = map_chunks(step, function, A, *others)
    return ours(da.Array(graph, name, A.chunks, meta=meta), is_sparse(meta))


def revalued(
    step: str,
    values: Callable[..., Any],
    form: Form,
    A: da.Array,
    *others: Any,
    dtype: np.dtype[Any] | None = None,
) -> da.Array:
    """A with new values, which ``values(block, *others)`` gives for each block.

    The result has A's pattern, and so keeps its statistics. ``values`` gets canonical
    blocks in ``dtype``, which by default is the result's.
    """
    return mapped(step, _Revaluing(values, form, dtype), form.meta, A, *others)


@dataclass(frozen=True, eq=False)
class _Revaluing:
    """The task of `revalued`. `dask_layers.rescaled_from` looks for ``keeps_pattern``."""

    values: Callable[..., Any]
    form: Form
    dtype: np.dtype[Any] | None
    keeps_pattern = True

    def __call__(self, chunk: Any, *others: Any) -> Any:
        block = self.form.block(chunk, self.dtype)
        block = algebra.copied(block, self.values(block, *others))
        return self.form.chunk(block, is_canonical=True)


def oriented(axis: int, along: Any, across: Any) -> tuple[Any, Any]:
    """A (row, column) pair that has ``along`` at ``axis``, and ``across`` beside it."""
    return (across, along) if axis else (along, across)


def slices_of(A: da.Array) -> ArraySliceDep:
    """An argument for `map_chunks` that gives each chunk's row and column slices."""
    check_sizes(A)
    return ArraySliceDep(A.chunks)


def entry_coordinates(block: Block, where: Slices) -> tuple[Any, Any]:
    """The row and the column of each of a block's entries, in the whole matrix."""
    rows, columns = block.entry_rows().astype("i8"), block.indices.astype("i8")
    return rows + where[0].start, columns + where[1].start


def tree(
    terms: Sequence[Any],
    combine: Callable[[List, Key], TaskRef],
    prefix: tuple[Any, ...],
    fan_in: int = FAN_IN,
) -> List:
    """Combine ``terms`` in a tree of tasks, until at most ``fan_in`` are left.

    ``combine(group, key)`` adds the task for a group, and returns a reference to it. Keys
    start with ``prefix``.
    """
    level = 0
    while len(terms) > fan_in:
        groups = [terms[n : n + fan_in] for n in range(0, len(terms), fan_in)]
        terms = [combine(List(*g), (*prefix, level, n)) for n, g in enumerate(groups)]
        level += 1
    return List(*terms)


def dense(A: da.Array) -> da.Array:
    """One of our matrices or vectors, in dense chunks."""
    form = Form.of(A)
    if A.ndim == 1:
        return A.map_blocks(_dense_vector, form, meta=form.dense_meta(1))
    return mapped("to-dense", partial(_dense, form), form.dense_meta(2), A)


def _dense(form: Form, chunk: Any) -> Any:
    return algebra.to_array(form.block(chunk))


def _dense_vector(chunk: Any, form: Form) -> Any:
    return _dense(form, chunk)[0]


def as_matrix(A: Any, function: str) -> da.Array:
    """The matrix argument of the public ``function``, as a two-dimensional Dask array."""
    if is_sparse(A) and A.ndim == 2:
        return from_scipy(A)
    if not isinstance(A, da.Array) and not is_sparse(A):
        cure = ": pass scipy.sparse.csr_array(A)" * isinstance(A, np.ndarray)
        raise TypeError(
            f"{function} takes a sparse matrix, not {type(A).__name__}{cure}"
        )
    if A.ndim != 2:
        raise ValueError(f"{function} takes a matrix, but this has shape {A.shape}")
    check_values(dask_private.meta_of(A))
    return A


def square(A: Any, function: str) -> da.Array:
    """`as_matrix`, for a function that needs a square matrix of known size."""
    A = as_matrix(A, function)
    check_sizes(A)
    if A.shape[0] != A.shape[1]:
        raise ValueError(
            f"{function} takes a square matrix, but this has shape {A.shape}"
        )
    return A


def checked_blocks(
    A: Operand, dense_too: bool = False, dense_zeros: bool = True
) -> tuple[Operand, dict[tuple[int, int], Task]]:
    """Inline tasks that give each chunk as a checked `Block`.

    Returns the operand that the tasks read, and the tasks by chunk index. With
    ``dense_too`` a chunk may be dense, and with ``dense_zeros`` its zeros become stored
    entries.
    """
    plain, transposed, stored = _stored_chunks(A)
    how = (plain.dtype, transposed, dense_too, dense_zeros)
    return plain, {
        index: Task(None, _checked, *own, *how) for index, own in stored.items()
    }


def for_each_block(
    A: Operand, step: str, function: Callable[[Block], Any], dense_too: bool = False
) -> list[Any]:
    """Compute ``function(block)`` for each block now. Returns a row-major list."""
    source, blocks = checked_blocks(A, dense_too)
    tasks = [Task(None, function, block) for block in blocks.values()]
    return run_all(f"{step}-{uuid.uuid4().hex}", tasks, source)


def block_nonzeros(A: Operand, dense_too: bool = False) -> list[int]:
    """The nonzero count of each block. Unless the counts are known, A is read."""
    if A.known:
        return [footprint.nnz for footprint in A.known.footprints.values()]
    return for_each_block(A, "nonzeros", operator.attrgetter("nnz"), dense_too)


def _stored_chunks(A: Operand) -> tuple[Operand, bool, dict[tuple[int, int], Any]]:
    """The array under any ``.T``, whether A is its transpose, and its chunks.

    The chunks are keyed by their index in A. Each is a reference and a shape.
    """
    plain, transposed = A.untransposed()
    plain, stored = plain.safely_cut(), {}
    for i, j in np.ndindex(*map(len, A.chunks)):
        row, column = (j, i) if transposed else (i, j)
        shape = (plain.chunks[0][row], plain.chunks[1][column])
        stored[i, j] = TaskRef((plain.name, row, column)), shape
    return plain, transposed, stored


def _checked(
    chunk: Any,
    shape: tuple[float, float],
    dtype: np.dtype[Any],
    transposed: bool,
    dense_too: bool,
    dense_zeros: bool,
) -> Block:
    if not is_sparse(chunk) and not dense_too:
        raise TypeError(
            f"this takes a sparse matrix, but a chunk is of type {type(chunk).__name__}: "
            "use Dask's own functions for a dense array"
        )
    read = checked_block if dense_zeros or is_sparse(chunk) else algebra.canonical
    return read(_as_declared(dtype, chunk, shape), transposed)
