"""Pick out the few nonzeros of a block whose rows of B are at hand in one step.

An out-of-core product streams B past a block in dozens of steps. Comparing columns with a
few ranges is vectorized, and so several times cheaper than a `lookup` of every column.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cpu.codegen import Array, Code, Variable, Word
from dask_distspmm.kernels.cpu.native import compiled
from dask_distspmm.kernels.memory import address
from dask_distspmm.kernels.rowsets import Span

#: A smaller block doesn't repay the filter's setup.
LEAST_NONZEROS = 1 << 16
#: Each range of columns costs a pass, so spans are merged into at most this many.
_MOST_RANGES = 8
#: If a larger share of the nonzeros would be kept, copying them gains too little.
_MOST_SHARE = 0.125
#: The nonzeros sampled to estimate that share.
_SAMPLES = 256
#: The nonzeros that are compared at a time, so that they stay in cache between passes.
_BATCH = 4096


def filtered(block: Block, offset: int, spans: Sequence[Span]) -> Block:
    """Drop nonzeros whose rows of B lie outside ``spans``, if few enough would remain.

    The result may still have some such nonzeros, and may be ``block`` itself.
    """
    if block.nnz < LEAST_NONZEROS or not spans:
        return block
    if spans[0][0] <= offset and offset + block.shape[1] <= spans[0][1]:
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
    edges, marks = edges.astype(indptr.dtype), np.empty(_BATCH, "u1")
    given = (block.indptr, block.indices, edges, positions)
    lengths = (word for x in given for word in (address(x), len(x)))
    find = compiled(_find, 10, indptr.itemsize)
    count = find(*lengths, address(marks), address(indptr))
    if count < 0:
        return block
    chosen = positions[:count]
    return Block(indptr, block.indices[chosen], block.data[chosen], block.shape)


def _find(size: int, code: Code, *words: Word) -> Word:
    """Emit the search for the nonzeros whose columns lie in the ranges of ``edges``.

    It writes their ``positions`` and their index pointer ``kept``, and returns their
    number. It returns -1 if the sample was misleading and the positions don't fit.
    """
    indptr, height, indices, nnz, edges, ends, positions, room, marks, kept = words
    builder, found = code.builder, Array(positions)
    count, start = Variable(code, 0), Variable(code, 0)
    with code.repeat(lambda: (start < nnz) & (count + _BATCH < room)):
        columns = Array(indices, size).after(start)
        length = code.least(nnz - start, _BATCH)
        with code.count(0, _BATCH // 8, vectorized=True) as w:
            Array(marks)[w] = 0
        with code.count(0, ends, 2) as r:
            low, high = (Array(edges, size).raw(r + n) for n in (0, 1))
            with code.count(0, length, vectorized=True) as q:
                beyond = builder.sub(columns.raw(q), low)
                inside = builder.icmp_unsigned("<", beyond, builder.sub(high, low))
                Array(marks, 1)[q] |= code.flag(Word(code, inside))
        with code.count(0, _BATCH // 8) as w:
            word = Variable(code, Array(marks)[w])
            with code.repeat(lambda: word > 0):
                found[count] = (
                    start + 8 * w + ((word - 1 & (word ^ -1)).popcount() >> 3)
                )
                count.set(count + 1)
                word.set(word & word - 1)
        start.set(start + _BATCH)
    n, found[count] = Variable(code, 0), nnz
    with code.count(0, height) as row:
        with code.repeat(lambda: found[n] < Array(indptr, size)[row]):
            n.set(n + 1)
        Array(kept, size)[row] = n
    return code.select(start < nnz, -1, count)
