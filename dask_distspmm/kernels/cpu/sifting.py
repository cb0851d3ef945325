"""Pick out the few nonzeros of a block that one step of a stream has rows for.

A wave passes over a block dozens of times. Comparing columns with a few ranges is
vectorized, and so several times cheaper than looking each of them up.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from numba.core import types

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cpu import vectors as simd
from dask_distspmm.kernels.cpu.compiling import compile_variant, vector_of
from dask_distspmm.kernels.rowsets import Span

LEAST_NONZEROS = 1 << 16
_MOST_RANGES, _MOST_SHARE, _SAMPLES = 8, 0.125, 256
_BATCH = 4096


def sifted(block: Block, offset: int, spans: Sequence[Span]) -> Block:
    """The block, or a copy without some nonzeros whose rows of B lie in no span."""
    if block.nnz < LEAST_NONZEROS or not spans:
        return block
    edges = (np.array(spans).ravel() - offset).clip(0, block.shape[1])
    # Only the widest gaps between spans are kept.
    gaps = edges[2::2] - edges[1:-1:2]
    kept = np.sort(np.argsort(-gaps)[: min(np.count_nonzero(gaps), _MOST_RANGES - 1)])
    edges = edges[[0, *np.add.outer(2 * kept, [1, 2]).ravel(), -1]]
    sample = block.indices[:: block.nnz // _SAMPLES]
    if (edges.searchsorted(sample, "right") % 2).mean() > _MOST_SHARE:
        return block
    positions = np.empty(int(2 * _MOST_SHARE * block.nnz) + _BATCH, "i8")
    indptr = np.empty_like(block.indptr)
    arrays = (block.indptr, block.indices, edges.astype(block.indices.dtype))
    count = _finder(block.indices.dtype)(*arrays, positions, indptr)
    if count < 0:
        return block
    chosen = positions[:count]
    return Block(indptr, block.indices[chosen], block.data[chosen], block.shape)


@functools.cache
def _finder(index: np.dtype[Any]) -> Any:
    """It gives -1 if the sample has misled, and the positions don't fit."""

    def find(indptr: Any, indices: Any, edges: Any, positions: Any, kept: Any) -> int:
        marks = np.empty(_BATCH, np.uint8)
        words, one = marks.view(np.uint64), np.uint64(1)
        count = row = 0
        for start in range(0, len(indices), _BATCH):
            if count + _BATCH > len(positions):
                return -1
            columns = indices[start : start + _BATCH]
            marks[:] = 0
            for r in range(0, len(edges), 2):
                low, high = edges[r], edges[r + 1]
                for q in range(len(columns)):
                    marks[q] |= (columns[q] >= low) & (columns[q] < high)
            for w in range(len(words)):
                word = words[w]
                while word:
                    byte = np.int64(simd.count_bits((word - one) & ~word)) >> 3
                    positions[count] = start + 8 * w + byte
                    count += 1
                    word &= word - one
        for n in range(count):
            while indptr[row] <= positions[n]:
                kept[row] = n
                row += 1
        kept[row:] = count
        return count

    inputs, own = (vector_of(index),) * 3, numba.from_dtype(index)[::1]
    signature = types.int64(*inputs, types.int64[::1], own)
    return compile_variant(numba.njit, find, signature, str(index), nogil=True)
