"""SciPy's methods, which our arrays have and other people's Dask arrays don't.

`adopt` changes an array's class to one with these methods, once it is known to be ours.
"""

from __future__ import annotations

import copyreg
import functools
import math
import sys
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.utils import format_bytes

from dask_distspmm.array import cures, elementwise, for_scanpy, reductions
from dask_distspmm.array.blockwise import (
    Form,
    checked,
    dense,
    for_each_block,
    mapped,
    refusal,
    revalued,
)
from dask_distspmm.array.rechunk import in_form
from dask_distspmm.compat import dask_private
from dask_distspmm.kernels import algebra
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.runtime.matrix import is_ours, with_grids_of
from dask_distspmm.runtime.operands import Operand
from dask_distspmm.runtime.resources import is_on


class SparseMethods(da.Array):
    """A Dask array of sparse chunks, which also has SciPy's common methods."""

    __slots__ = ()

    @property
    def shape(self) -> tuple[Any, ...]:
        cures.check_reader(sys._getframe(1))
        return super().shape

    @property
    def nnz(self) -> int:
        """The number of stored entries. Unless it is known, the array is read for it."""
        if (known := _known_nonzeros(self)) is not None:
            return known
        if self.ndim == 1:
            return int(self.compute().nnz)
        # The count doesn't need a transpose.
        plain = Operand.of(self).untransposed()[0]
        counts = for_each_block(plain, "nonzeros", _Count.of, True)
        vars(self)["_counted"] = {self.name: counts}
        return sum(count.nnz for count in counts)

    @property
    def nbytes(self) -> float:
        """The bytes that the chunks take in memory. It is NaN until `nnz` is known."""
        if (count := _known_nonzeros(self)) is None or math.isnan(sum(self.shape)):
            return math.nan
        axis = int(dask_private.meta_of(self).format == "csc")
        pointers = self.shape[axis] * self.numblocks[1 - axis] + self.npartitions
        sizes = (x.index_size for x in _known_counts(self))
        index = max(sizes) if max(self.chunksize) < 2**31 else 8
        return int(count * (self.dtype.itemsize + index) + pointers * index)

    def toarray(self) -> da.Array:
        """The same values in dense chunks, lazily, as `to_dense` gives them."""
        return with_grids_of(self, dense(checked(self)))

    todense = toarray

    def tocsr(self, copy: bool = False) -> da.Array:
        """The same values in CSR chunks, lazily. ``compute`` then gives SciPy's CSR."""
        if self.ndim == 1:
            raise ValueError("a row or column isn't a matrix: take A[[i]] or A[:, [j]]")
        return with_grids_of(self, in_form(checked(self), Form.of(self)).copy())

    def multiply(self, other: Any) -> da.Array:
        """The elementwise product: ``A * other``."""
        A = dense(self) if self.ndim == 1 else checked(self)
        return (
            A * other if A.ndim == 1 else elementwise.elementwise(np.multiply, A, other)
        )

    def power(self, n: Any, dtype: Any = None) -> da.Array:
        """Raise each stored value to the power ``n``, which may be negative."""
        if not np.isscalar(n) or n == 0:
            raise ValueError(f"power takes a number other than zero, not {n!r}")
        A = _as_matrix(self, "power")
        A = A if dtype is None else elementwise.astype(A, dtype)
        form = Form.of(A, dtype=(np.ones(1, A.dtype) ** n).dtype)
        values = functools.partial(_raised, n)
        return with_grids_of(A, revalued("power", values, form, A, dtype=A.dtype))

    def eliminate_zeros(self) -> da.Array:
        """Drop the stored zeros, lazily and in place, as SciPy does. Returns this array."""
        A = _as_matrix(self, "eliminate_zeros")
        call = functools.partial(_without_zeros, form := Form.of(A))
        result = with_grids_of(A, mapped("eliminate-zeros", call, form.meta, A))
        dask_private.assign(self, result)
        return self

    def diagonal(
        self, k: int = 0, axis1: int = 0, axis2: int = 1, *, offset: int = 0
    ) -> da.Array:
        """The ``k``-th diagonal, as a dense vector. NumPy calls ``k`` the ``offset``."""
        return reductions.diagonal(
            _as_matrix(self, "diagonal"), k + offset, axis1, axis2
        )

    @property
    def A(self) -> Any:
        """Refused: Dask's ``A`` is the array itself, but SciPy's users expect it dense."""
        raise cures.missing("A")

    # Dask's versions of these two may return ``self``. They must return a copy, since
    # `eliminate_zeros` changes an array in place.
    def __pos__(self) -> da.Array:
        return self.copy()

    def transpose(self, *axes: Any) -> da.Array:
        result = super().transpose(*axes)
        return self.copy() if result is self else result

    def __matmul__(self, other: Any) -> Any:
        # `lobpcg` multiplies without asking for the shape.
        cures.check_reader(sys._getframe(1), "scipy.sparse.linalg._eigen")
        return super().__matmul__(other)

    def __isub__(self, other: Any) -> Any:  # type: ignore[misc]
        is_centring = for_scanpy.is_scaling()
        return (for_scanpy.in_small_dense_chunks(self) if is_centring else self) - other

    def __setitem__(self, key: Any, value: Any) -> None:
        if for_scanpy.is_scaling():
            dask_private.assign(self, for_scanpy.with_rows(self, key[0], value))
        elif is_ours(self) and is_on("rewrite"):
            raise TypeError(refusal("Assignment", cure=cures.UPDATE))
        else:
            super().__setitem__(key, value)

    def __getattr__(self, name: str) -> Any:
        raise cures.missing(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in cures.READ_ONLY:
            raise AttributeError(cures.READ_ONLY[name])
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        text = super().__repr__()
        if (count := _known_nonzeros(self)) is None:
            return text
        return f"{text[:-1]}, nnz={count}, size={_size(self)}>"

    def _repr_html_(self) -> str:
        count = _known_nonzeros(self)
        rows = {"Nonzeros": "unknown: .nnz counts them"}
        if count is not None:
            rows = {"Nonzeros": f"{count:,}", "Bytes": _size(self)}
        cells = (
            f'<tr><th> {x} </th><td colspan="2"> {y} </td></tr>'
            for x, y in rows.items()
        )
        page = dask_private.html_of(super())
        return page.replace("<tbody>", f"<tbody>{''.join(cells)}", 1)


class _EqualToBase(type):
    """A metaclass that makes a class equal to its last base, for lookups by ``type(x)``.

    AnnData saves only the types in its table, and xarray refuses to mix two types of
    chunked array.
    """

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__bases__[-1]

    def __hash__(cls) -> int:
        return hash(cls.__bases__[-1])

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, cls.__bases__[-1])


@functools.cache
def _with_methods(kind: type) -> type:
    """A subclass of ``kind`` that has `SparseMethods`.

    ``kind`` is Dask's `Array`, or another library's subclass of it, such as an AnnData
    view.
    """
    names = {"__slots__": (), "__module__": kind.__module__}
    return _EqualToBase(kind.__name__, (SparseMethods, kind), names)


def _pickled(kind: type) -> Any:
    return _with_methods, (kind.__bases__[-1],)


copyreg.pickle(_EqualToBase, _pickled)


def adopt(array: da.Array) -> None:
    """Give an array SciPy's methods, by changing its class in place."""
    if not isinstance(array, SparseMethods):
        kind: type = type(array)
        array.__class__ = _with_methods(kind)


class _Count(NamedTuple):
    """A block's number of stored entries, and the item size of its indices."""

    nnz: int
    index_size: int

    @classmethod
    def of(cls, block: Block) -> _Count:
        return cls(block.nnz, block.indices.itemsize)


def _known_counts(A: da.Array) -> list[_Count]:
    """The count of each block, or an empty list if they aren't known exactly."""
    plain = Operand.of(A).untransposed()[0]
    if plain.known and plain.known.counts_only in (None, plain.name):
        return [_Count(x.nnz, x.index_size) for x in plain.known.footprints.values()]
    counted: dict[str, list[_Count]] = vars(A).get("_counted", {})
    return counted.get(A.name, [])


def _known_nonzeros(A: da.Array) -> int | None:
    counts = _known_counts(A)
    return sum(count.nnz for count in counts) if counts else None


def _size(A: da.Array) -> str:
    return "unknown" if math.isnan(A.nbytes) else format_bytes(int(A.nbytes))


def _as_matrix(A: da.Array, method: str) -> da.Array:
    if A.ndim == 1:
        raise ValueError(
            f"{method} takes a matrix: take A[[i]] or A[:, [j]] for one line"
        )
    return checked(A)


def _raised(n: Any, block: Any) -> Any:
    return block.data**n


def _without_zeros(form: Form, chunk: Any) -> Any:
    block = form.block(chunk)
    return form.chunk(algebra.selected(block, block.data != 0), is_canonical=True)
