"""Measure a matrix's entries, rows and columns, for the solvers' scaling and tests.

Beside one huge entry, every other value of a matrix looks like rounding. So a value
counts as zero only if it is also far below the *low decile* of the matrix's numbers: the
size that a tenth of them don't exceed.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from numpy.typing import DTypeLike

from dask_distspmm.array.blockwise import for_each_block
from dask_distspmm.comm.exchange import Exchange
from dask_distspmm.kernels import algebra
from dask_distspmm.kernels.backends import backend, mover
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.runtime.operands import Operand
from dask_distspmm.runtime.spmd.share import Share, context_of

#: The binary exponents of float64 lie within this of 0.
_EXPONENTS = 1075
#: Entries that are looked at together, which bounds the temporary arrays.
_BATCH = 1 << 18


class Magnitudes(NamedTuple):
    """The low decile and the largest of some nonzero numbers, as powers of two.

    Both are 0 if there are no nonzero numbers.
    """

    low_decile: float
    largest: float

    @classmethod
    def of_counts(cls, counts: np.ndarray) -> Magnitudes:
        if not (total := counts.sum()):
            return cls(0.0, 0.0)
        places = counts.cumsum().searchsorted([total / 10, total])
        return cls(*np.ldexp(0.5, places - _EXPONENTS).tolist())

    @classmethod
    def of(cls, A: da.Array | Share) -> Magnitudes:
        """Measure A's entries in one pass. For a `Share`, this is a collective."""
        if isinstance(A, Share):
            counts = A.allreduce(sum(map(_counts_in, context_of(A).blocks)))
        else:
            counts = sum(for_each_block(Operand.of(A), "magnitudes", _counts_in, True))
        return cls.of_counts(counts)

    @classmethod
    def of_numbers(cls, A: Share | None, numbers: np.ndarray) -> Magnitudes:
        """Measure ``numbers``. With a `Share`, this is a collective over all ranks."""
        counts = _counts(numbers)
        return cls.of_counts(counts if A is None else A.allreduce(counts))


def diagonal(A: Share, dtype: DTypeLike = "f8") -> np.ndarray:
    """This rank's part of A's diagonal: the real part, unless ``dtype`` is complex."""
    parts, top = [np.zeros(0)], A.rows.start
    for block in context_of(A).blocks:
        parts += [block.to_scipy().diagonal(top)] if block.shape[0] else []
        top += block.shape[0]
    whole = np.concatenate(parts)
    return (whole if np.dtype(dtype).kind == "c" else whole.real).astype(
        dtype, copy=False
    )


def column_squares(A: Share, unit: float) -> Any:
    """The squared norm of each of this rank's columns of ``A / unit``. A collective.

    The result is on A's device. Partial sums travel as those of ``A.T @ Y`` do.
    """
    context, sums = context_of(A), np.zeros(A.shape[1])
    local = context.local
    for block in map(Block.to_host, context.blocks):
        block = algebra.cast(block, np.result_type(block.data.dtype, "f4"))
        block = algebra.canonical(block)
        backend(False).add_column_squares(block.indices, block.data, 1 / unit, sums)
    put = mover(local.on_device)
    own = put(sums[A.columns].copy())

    def make_terms(terms: Any) -> None:
        terms[...] = put(sums[local.gather.needed])

    if A.ranks > 1:
        how = ((), sums.dtype, local.on_device, False, 0)
        exchange = Exchange(context.comm, local.transposed, "is at column norms", *how)
        exchange.begin(None, make_terms)
        exchange.end()
        exchange.add_sums(own)
    return own


def row_sizes(A: Share) -> np.ndarray:
    """The sum of the entries' magnitudes in each of this rank's rows."""
    return np.concatenate([_row_sizes(x.to_host()) for x in context_of(A).blocks])


def _row_sizes(block: Block) -> np.ndarray:
    sums = np.zeros(block.shape[0])
    for start in range(0, block.nnz, _BATCH):
        stop = min(start + _BATCH, block.nnz)
        entries = np.arange(start, stop, dtype=block.indptr.dtype)
        rows = block.indptr.searchsorted(entries, "right") - 1
        sizes = np.bincount(rows - rows[0], _sizes(block.data[start:stop]))
        sums[rows[0] : rows[-1] + 1] += sizes
    return sums


def _sizes(numbers: np.ndarray) -> np.ndarray:
    return abs(numbers.astype(np.result_type(numbers.dtype, "f8")))


def _counts_in(block: Block) -> np.ndarray:
    return _counts(block.to_host().data)


def _counts(numbers: np.ndarray) -> np.ndarray:
    """A histogram of the binary exponents of the nonzero numbers."""
    counts = np.zeros(2 * _EXPONENTS, "i8")
    for start in range(0, len(numbers), _BATCH):
        sizes = _sizes(numbers[start : start + _BATCH])
        exponents = np.frexp(sizes[sizes > 0])[1] + _EXPONENTS
        counts += np.bincount(exponents, minlength=len(counts))
    return counts
