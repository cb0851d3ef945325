"""Elementwise operations: operators, ufuncs, casts, `map_entries`, `triu` and `tril`.

A function is applied to the entries that any sparse operand stores, and must give zero
for all the others. That is tested when the operation is built, so ``A + 1`` is refused.
There is one exception: an absent entry multiplies nothing. So ``A / A.sum(1,
keepdims=True)`` keeps an empty row empty, where NumPy would fill it with NaN. `patterns`
says which zeros a result stores.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.utils import funcname

from dask_distspmm.array import cures
from dask_distspmm.array.blockwise import (
    FAN_IN,
    Form,
    Slices,
    as_our_matrix,
    dense,
    entry_coordinates,
    holds_sparse,
    mapped,
    meta_or_self,
    refusal,
    revalued,
    slices_of,
)
from dask_distspmm.array.creation import from_scipy
from dask_distspmm.array.entries import diags, is_from_diags
from dask_distspmm.array.patterns import SUMS, Pattern
from dask_distspmm.array.rechunk import rechunked, same_chunks
from dask_distspmm.array.shares import note_parts
from dask_distspmm.compat import dask_private
from dask_distspmm.compat.dask_layers import OVER, TIMES, diagonal_of
from dask_distspmm.kernels import algebra
from dask_distspmm.kernels.backends import is_on_device, namespace
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import (
    check_values,
    computing_dtype,
    is_pandas,
    is_sparse,
)
from dask_distspmm.runtime.matrix import grids_reader, is_ours, with_grids_of
from dask_distspmm.runtime.operands import Operand

#: The start of the name of a ``zeros_like(A)``, by which `_is_zeros` recognizes one.
_ZEROS = "sparse-zeros-"
_FILLS = "would fill in the zeros of a sparse array"


def elementwise(
    op: Callable[..., Any],
    *args: Any,
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
    name: str | None = None,
    **kwargs: Any,
) -> da.Array:
    """Replaces Dask's ``elemwise``, which all operators and ufuncs call.

    The result is sparse, unless a dense operand of the full shape makes it dense, as in
    ``A + X``.
    """
    step = funcname(op).strip("_")
    if where is not True:
        raise TypeError(refusal(f"{step} with where="))
    if dtype is not None and isinstance(op, np.ufunc):
        kwargs["dtype"] = dtype
    function = partial(op, **kwargs) if kwargs else op
    operands = [_operand(x) for x in args]
    if op in SUMS and len({getattr(x, "shape", ()) for x in operands}) == 1:
        # As in ``da.diag(d) - A``.
        operands = [x if (v := diagonal_of(x)) is None else diags(v) for x in operands]
    if op in TIMES + OVER and (plain := _under_transpose(operands)) is not None:
        # As in ``0.85 * A.T``: scale A and then transpose, to keep A's statistics.
        untransposed_operands = [plain if _is_array(x) else x for x in operands]
        return dask_private.handle_out(
            out, elementwise(op, *untransposed_operands, **kwargs).T
        )
    shapes = [x.shape for x in operands if _is_array(x)]
    shape = _broadcast(shapes)
    if any(holds_sparse(x) and x.shape == shape for x in operands):
        operands = [x.dtype.type(0) if _is_zeros(x) else x for x in operands]
    full = [x for x in operands if _is_array(x) and _has_full_shape(x, shape)]
    sparse = [x for x in full if holds_sparse(x)]
    if len(shape) != 2 or not full:
        raise ValueError(refusal(f"broadcasting {shapes} to {shape}"))

    has_array = sum(map(_is_array, operands)) > 1
    matrices = [x if any(x is y for y in sparse) else None for x in operands]
    is_numerator = op in OVER and matrices[0] is not None
    multiplies = has_array and (op in TIMES or is_numerator)
    picks = op is np.where and all(
        matrix is not None or (np.isscalar(x) and x == 0)
        for x, matrix in zip(operands[1:], matrices[1:], strict=True)
    )
    if len(sparse) < len(full) and not (sparse and (multiplies or picks)):
        # The result is no larger than the dense operand.
        like = next(da.asarray(x) for x in full if not holds_sparse(x))
        arrays = [_densified(x, like) if holds_sparse(x) else x for x in operands]
        result = _with_grids(full, dask_private.elemwise(function, *arrays))
        return dask_private.handle_out(out, result)
    pattern = Pattern.of(op, matrices, _result_dtype(function, operands))
    keeps = pattern is Pattern.UNION and len({id(x) for x in sparse}) == 1
    checks = not (multiplies or picks)
    result = apply(step, function, operands, shape, keeps, checks, pattern)
    return dask_private.handle_out(out, result)


def _under_transpose(operands: Sequence[Any]) -> da.Array | None:
    """A, if the only array operand is ``A.T`` and A's statistics are known; else None."""
    x, *others = filter(_is_array, operands)
    if others or not isinstance(x, da.Array):
        return None
    plain, transposed = Operand.of(x).untransposed()
    if not (transposed and plain.known):
        return None
    meta = dask_private.meta_of(x).T
    array = dask_private.array_of(plain.graph, plain.name, plain.chunks, meta)
    return array if is_ours(array) else None


def apply(
    step: str,
    function: Callable[..., Any],
    operands: Sequence[Any],
    shape: tuple[float, ...],
    keeps_pattern: bool,
    checks: bool,
    pattern: Pattern = Pattern.UNION,
) -> da.Array:
    """Apply ``function`` to the stored entries, for a sparse result.

    The operands are numbers and arrays, of which at least one is sparse and has the full
    ``shape``. ``step`` names the layer. ``keeps_pattern`` promises that the result has
    the entries of the only sparse operand, and so its statistics. With ``checks``, the
    function is refused unless it gives zero for absent entries.
    """
    is_whole = [holds_sparse(x) and _has_full_shape(x, shape) for x in operands]
    whole = [
        x
        for x, is_full_matrix in zip(operands, is_whole, strict=True)
        if is_full_matrix
    ]
    # The result takes the chunks of a Dask operand, preferably of one in whole rows.
    lazy = [x for x in whole if isinstance(x, da.Array)] or whole
    lazy = [x for x in lazy if not is_from_diags(x)] or lazy
    lead = as_our_matrix(
        min(lazy, key=lambda x: getattr(x, "numblocks", (1, 1))[1]), step
    )
    for x in operands:
        is_dense = isinstance(x, da.Array) and not holds_sparse(x)
        if is_dense and x.ndim == 2 and 1 not in x.shape:
            # In the sparse operand's chunks, the dense one might not fit in memory.
            lead = rechunked(lead, x.chunks)
    tried = itertools.product(*map(_values_at_zeros, operands, is_whole))
    if checks and all(_fills_zeros(step, function, samples) for samples in tried):
        cure = cures.TEST if step in ("lt", "le", "less", "less_equal") else None
        raise ValueError(refusal(f"this {step}", _FILLS, cure))
    dtype = _result_dtype(function, operands)

    arrays, arguments, sources = {lead.name: lead}, [], []
    for given, is_full_matrix in zip(operands, is_whole, strict=True):
        if _is_array(x := given):
            x = _cut_like(lead, x, step) if is_full_matrix else _broadcast_to(lead, x)
            sources += [given if isinstance(given, da.Array) else x] * is_full_matrix
            arrays.setdefault(x.name, x)
            x = _Chunk(list(arrays).index(x.name))
        arguments.append(x)
    matrices = [x for x in arrays.values() if holds_sparse(x)]
    form = Form.of(*matrices, dtype=dtype)
    dtypes = tuple(x.dtype if holds_sparse(x) else None for x in arrays.values())
    call = _Call(
        step, function, tuple(arguments), dtypes, form, keeps_pattern, checks, pattern
    )
    full = [x for x in operands if _is_array(x) and _has_full_shape(x, shape)]
    note_parts(result := mapped(step, call, form.meta, *arrays.values()), sources)
    return _with_grids(full, result)


def _with_grids(operands: Sequence[Any], result: da.Array) -> da.Array:
    """The result, with the grids of any operand that is a matrix of regridding weights."""
    known = (x for x in operands if isinstance(x, da.Array) and grids_reader(x))
    return with_grids_of(next(known, None), result)


@dataclass(frozen=True)
class _Chunk:
    """Stands for an array argument of a `_Call`: its position among the task's chunks."""

    number: int


@dataclass(frozen=True, eq=False)
class _Call:
    """The task of `apply`. It aligns the sparse chunks, and calls NumPy on their values."""

    step: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    #: The dtype of each sparse chunk, and None for each dense one.
    dtypes: tuple[np.dtype[Any] | None, ...]
    form: Form
    keeps_pattern: bool
    checks: bool
    pattern: Pattern

    def __call__(self, *chunks: Any) -> Any:
        sparse = [n for n, dtype in enumerate(self.dtypes) if dtype is not None]
        blocks = [self.form.block(chunks[n], self.dtypes[n]) for n in sparse]
        others = {
            n: algebra.beside(blocks[0], _joined(chunk))
            for n, chunk in enumerate(chunks)
            if n not in sparse
        }
        _check_shapes(blocks, list(others.values()))
        blocks, masks = algebra.overlaid(blocks)
        union = blocks[0]
        if self.checks and others:
            xp = namespace(union.data)
            zeros = {n: xp.zeros(1, self.dtypes[n]) for n in sparse}
            if _fills_zeros(self.step, self.function, self._filled(zeros | others)):
                raise ValueError(refusal(f"this {self.step}", _FILLS))
        values = {n: block.data for n, block in zip(sparse, blocks, strict=True)}
        values |= {n: _at_entries(union, chunk) for n, chunk in others.items()}
        result = self.function(*self._filled(values))
        numbers = [x.number for x in self.arguments if isinstance(x, _Chunk)]
        own = [sparse.index(n) for n in numbers if n in sparse]
        stored = [masks[n] for n in own] if masks else []
        kept = self.pattern.kept(result, [blocks[n].data for n in own], stored)
        if kept is None:
            block = algebra.copied(union, result)
        else:
            block = algebra.selected(algebra.with_values(union, result), kept)
        return self.form.chunk(block, is_canonical=True)

    def _filled(self, values: dict[int, Any]) -> list[Any]:
        """The function's arguments, with each `_Chunk` replaced by its ``values``."""
        return [
            values[x.number] if isinstance(x, _Chunk) else x for x in self.arguments
        ]


def _operand(x: Any) -> Any:
    """Normalize an operand to a number, None, or a NumPy, sparse or Dask array."""
    if isinstance(x, list | tuple) or is_pandas(x):
        x = np.asarray(x)
    check_values(meta_or_self(x))
    if is_sparse(x) and x.ndim == 1:
        return x.todense()
    if isinstance(x, np.ndarray):
        return np.asarray(x) if x.ndim else x[()]
    if _is_array(x) or x is None or np.isscalar(x):
        return x
    raise TypeError(f"a sparse array can't be combined with a {type(x).__name__}")


def _broadcast(shapes: Sequence[tuple[float, ...]]) -> tuple[float, ...]:
    try:
        return dask_private.broadcast_shapes(*shapes)
    except ValueError as error:
        if not np.isnan(np.concatenate(shapes)).any():
            raise
        raise ValueError(f"{error}: call .compute_chunk_sizes() first") from None


def _is_zeros(x: Any) -> bool:
    """Whether ``x`` is a ``zeros_like`` of one of our arrays, and so can be a plain 0.

    xarray's ``sum`` needs this: it sums ``where(isnan(A), zeros_like(A), A)``.
    """
    return isinstance(x, da.Array) and x.name.startswith(_ZEROS)


def _is_array(x: Any) -> bool:
    return isinstance(x, da.Array | np.ndarray) or is_sparse(x) or is_on_device(x)


def _has_full_shape(x: Any, shape: tuple[float, ...]) -> bool:
    """Whether an array has the result's shape without being broadcast."""
    own = (1,) * (len(shape) - x.ndim) + x.shape
    stretches = any(m == 1 and n != 1 for m, n in zip(own, shape, strict=True))
    return bool(x.ndim) and not stretches


def _values_at_zeros(x: Any, is_whole: bool) -> list[Any]:
    """Values of an operand where the sparse operands are zero, to test a function on.

    A lazy operand's values aren't known yet, so they are guessed.
    """
    if not _is_array(x) or isinstance(x, np.ndarray):
        return [x]
    guesses = [0] if is_whole else [1, -1] if x.dtype.kind in "if" else [1]
    return [np.full(1, guess, x.dtype) for guess in guesses]


def _result_dtype(
    function: Callable[..., Any], operands: Sequence[Any]
) -> np.dtype[Any]:
    ones = (np.ones(1, x.dtype) if _is_array(x) else x for x in operands)
    with np.errstate(all="ignore"):
        return np.asarray(function(*ones)).dtype


def _fills_zeros(
    step: str, function: Callable[..., Any], arguments: Sequence[Any]
) -> bool:
    """Whether ``function`` gives a nonzero where the sparse ``arguments`` are zero."""
    shapes = [getattr(x, "shape", ()) for x in arguments]
    if sum(length > 1 for length in np.broadcast_shapes(*shapes)) > 1:
        raise ValueError(refusal(f"{step} with both a row and a column"))
    # Integers have no negative powers, so a guess may fail.
    with np.errstate(all="ignore"), contextlib.suppress(ValueError):
        return bool((function(*arguments) != 0).any())
    return False


def _joined(chunk: Any) -> Any:
    if not isinstance(chunk, list):
        return chunk
    return namespace(chunk[0]).concatenate(chunk, axis=-1)


def _check_shapes(blocks: Sequence[Block], others: Sequence[Any]) -> None:
    """Raise an error unless the chunks broadcast. Unknown chunk sizes may have differed."""
    shape = blocks[0].shape
    fits = [x.shape == shape for x in blocks] + [
        all(m in (1, n) for m, n in zip(x.shape[::-1], shape[::-1], strict=False))
        for x in others
    ]
    if not all(fits):
        raise ValueError(
            f"chunks of shapes {[x.shape for x in (*blocks, *others)]} don't line up: "
            "call .compute_chunk_sizes() on the arrays first"
        )


def _at_entries(block: Block, chunk: Any) -> Any:
    """A dense chunk's value at each of a block's entries."""
    height, width = (1, 1, *chunk.shape)[-2:]
    if height == width == 1:
        return chunk.reshape(())
    if 1 in (height, width):
        return algebra.by_entry(block, int(width == 1), chunk.ravel())
    return chunk[block.entry_rows(), block.indices]


def _cut_like(lead: da.Array, x: Any, step: str) -> da.Array:
    """A sparse operand as one of our arrays, in the chunks of ``lead``."""
    if is_sparse(x) and not np.isnan(lead.shape).any():
        return from_scipy(x, lead.chunks)
    x = as_our_matrix(x, step)
    _check_can_align(lead.chunks, x.chunks)
    return rechunked(x, lead.chunks)


def _broadcast_to(lead: da.Array, x: Any) -> da.Array:
    """An operand as a dense Dask array, chunked like ``lead`` on the axes it has."""
    x = dense(as_our_matrix(x, "broadcasting")) if holds_sparse(x) else x
    chunks = tuple(
        (1,) if length == 1 else lengths
        for length, lengths in zip(x.shape, lead.chunks[2 - x.ndim :], strict=True)
    )
    if not isinstance(x, da.Array):
        _check_can_align(chunks, tuple((length,) for length in x.shape))
        own = tuple(-1 if len(lengths) == 1 else lengths for lengths in chunks)
        return da.from_array(x, own, asarray=False)
    _check_can_align(chunks, x.chunks)
    changes = {
        axis: -1 if len(lengths) == 1 else lengths
        for axis, lengths in enumerate(chunks)
        if not same_chunks(lengths, x.chunks[axis])
    }
    # If a row vector has few chunks, each task joins them, which saves a rechunk step.
    is_row = x.ndim > 0 and 1 < x.size == x.shape[-1]
    is_joined = is_row and changes == {x.ndim - 1: -1} and x.npartitions <= FAN_IN
    if not changes or is_joined:
        return x
    return x.rechunk(changes, method="tasks")


def _check_can_align(wanted: Any, given: Any) -> None:
    """Raise an error if chunks differ and can't be recut, because sizes are unknown."""
    for a, b in zip(wanted, given, strict=True):
        if not same_chunks(a, b) and np.isnan(sum(a) + sum(b)):
            raise ValueError(
                f"chunks {a} and {b} can't be lined up, since some sizes are unknown: "
                "call .compute_chunk_sizes() first"
            )


def _densified(x: Any, like: da.Array) -> da.Array:
    """A sparse operand made dense in the chunks of ``like``. Its own may be too large."""
    x = as_our_matrix(x, "to_dense")
    return dense(rechunked(x, like.chunks) if x.shape == like.shape else x)


def astype(a: da.Array, dtype: Any, casting: Any = "unsafe", **_: Any) -> da.Array:
    dtype = np.dtype(dtype)
    if dtype == a.dtype:
        return a
    if not np.can_cast(a.dtype, dtype, casting):
        raise TypeError(f"can't cast {a.dtype} to {dtype} by the rule {casting!r}")
    if computing_dtype(dtype).itemsize != dtype.itemsize:
        raise TypeError(f"SciPy's sparse arrays can't hold {dtype}: use float32")
    cast = operator.methodcaller("astype", dtype)
    return apply("astype", cast, [a], a.shape, keeps_pattern=True, checks=False)


def round(a: da.Array, decimals: int = 0) -> da.Array:
    return elementwise(np.round, a, decimals=decimals)


def filled_like(name: str, a: da.Array, *args: Any, **options: Any) -> da.Array:
    """``zeros_like``, ``ones_like``, ``full_like`` or ``empty_like``, as a dense array.

    An array of zeros gets a name that `_is_zeros` recognizes.
    """
    result = getattr(da, name)(dense(a), *args, **options)
    fill = args[0] if args else options.get("fill_value")
    fills_zero = name == "full_like" and np.isscalar(fill) and not fill
    is_zero = name == "zeros_like" or fills_zero
    if not is_zero or result.shape != a.shape or np.isnan(a.shape).any():
        return result
    how = {"name": f"{_ZEROS}{result.name}", "meta": dask_private.meta_of(result)}
    return da.zeros(a.shape, dtype=result.dtype, chunks=result.chunks, **how)


def map_entries(A: da.Array, f: Callable[..., Any], dtype: Any) -> da.Array:
    form = Form.of(A, dtype=dtype)
    values = partial(_mapped_values, f, form.dtype)
    return revalued("map-entries", values, form, A, slices_of(A), dtype=A.dtype)


def _mapped_values(
    f: Callable[..., Any], dtype: np.dtype[Any], block: Block, where: Slices
) -> Any:
    xp = namespace(block.data)
    values = xp.zeros(block.nnz, dtype)
    if block.nnz:
        given = xp.asarray(f(block.data.copy(), *entry_coordinates(block, where)))
        if given.shape not in ((), values.shape):
            raise ValueError(
                f"map_entries' function gave shape {given.shape} for {block.nnz} "
                "entries: it must give one value for each"
            )
        if not np.can_cast(given.dtype, dtype, "same_kind"):
            raise TypeError(
                f"map_entries' function gave {given.dtype} where {dtype} was "
                "expected: pass dtype="
            )
        values[:] = given
    return values


def triangle(compare: Callable[..., Any], m: da.Array, k: int = 0) -> da.Array:
    """``triu`` or ``tril``: the entries for which ``compare(column - row, k)`` holds."""
    form = Form.of(m)
    call = partial(_triangle, compare, operator.index(k), form)
    return with_grids_of(m, mapped("triangle", call, form.meta, m, slices_of(m)))


def _triangle(
    compare: Callable[..., Any], k: int, form: Form, chunk: Any, where: Any
) -> Any:
    block = form.block(chunk)
    rows, columns = entry_coordinates(block, where)
    kept = algebra.selected(block, compare(columns - rows, k))
    return form.chunk(kept, is_canonical=True)
