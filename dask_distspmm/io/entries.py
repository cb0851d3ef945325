"""Sort entries that come in any order into CSR blocks of about equal nonzeros.

A `Source` is a list of *pieces*, each a task that yields entries a batch at a time. A
first pass makes a `Summary` of each piece, from which the blocks' rows are chosen. The
second pass splits each piece into *shares*, one for each block that it touches::

    piece 0 - split -+-- block 0
                     X
    piece 1 - split -+-- block 1

A summary says which rows its piece covers, so a source in row order streams, block by
block. A source in any other order has to be held until it is all read: in memory if it
fits, and otherwise on disk, by Dask's shuffle.
"""

from __future__ import annotations

import itertools
import operator
import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import dask.array as da
import dask.config
import numpy as np
import scipy.sparse
from dask.system import CPU_COUNT
from dask.task_spec import List, Task, TaskRef
from dask.tokenize import tokenize
from distributed.system import MEMORY_LIMIT

from dask_distspmm.array.blockwise import Form
from dask_distspmm.array.creation import (
    TALLEST_BLOCK,
    Profile,
    block_lengths,
    from_scipy,
)
from dask_distspmm.io.sizes import Shape, check_rows, settled_shape
from dask_distspmm.kernels.checks import index_dtype
from dask_distspmm.plan.cuts import spans
from dask_distspmm.plan.room import usable
from dask_distspmm.runtime.cluster.pins import pinned_task
from dask_distspmm.runtime.cluster.state import ClusterState, cluster_state
from dask_distspmm.runtime.graphs import on_top, run_all
from dask_distspmm.runtime.operands import Operand

#: A source of fewer bytes is read at once on the client, so its errors come at once.
SMALL_BYTES = 4 << 20
#: The most bytes that one task reads, which is Dask's default size for a chunk.
LARGEST_PIECE = 128 << 20
#: The assumed size of an entry in a binary file: two indices and a value.
ENTRY_BYTES = 16
#: Each share is a task, so an unordered source with more of them goes through the
#: shuffle.
MOST_SHARES = 1 << 13
#: The row indices that a `Summary` keeps as its sample of a piece.
_SAMPLES = 1 << 12
#: For up to so many blocks, a pass over a batch for each is quicker than sorting it.
_FEW_BLOCKS = 8

#: The lines read, and how many of them lay below and above the diagonal.
LineCounts = tuple[int, int, int]


class Entries(NamedTuple):
    """A batch of entries in COO form. Indices count from 0, and are not negative."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, columns: np.ndarray, values: np.ndarray) -> Entries:
        index = index_dtype(int(max(rows.max(initial=0), columns.max(initial=0))) + 1)
        return cls(
            rows.astype(index, copy=False), columns.astype(index, copy=False), values
        )

    def take(self, positions: np.ndarray) -> Entries:
        taken = Entries(*(pooled(len(positions), array.dtype) for array in self))
        for array, out in zip(self, taken, strict=True):
            array.take(positions, out=out, mode="clip")
        return taken


def pooled(length: int, dtype: np.dtype[Any]) -> np.ndarray:
    """An empty array from Arrow's allocator.

    On Dask's workers, malloc maps each array of a batch's size anew, in small pages, and
    their faults would take a third as long as parsing.
    """
    import pyarrow as pa

    return np.frombuffer(pa.allocate_buffer(length * dtype.itemsize), dtype)


@dataclass(frozen=True)
class Rules:
    """How to interpret a source's entries, and how many its header says there are."""

    source: str
    dtype: np.dtype[Any]
    #: What becomes of entries with the same row and column: "sum", "max", or "refuse".
    duplicates: str = "sum"
    symmetry: str = "general"
    #: Whether a symmetry means that only one triangle is listed.
    one_triangle: bool = False
    self_loops: bool | str = True
    #: The number of entries that a header claims, and the header's line number.
    promise: tuple[int, int] | None = None
    #: Set if the claim is only a comment's: advice on how to ignore it, for the error.
    #: More entries than claimed are then allowed.
    overruling: str = ""

    def applied(self, batch: Entries) -> tuple[list[Entries], LineCounts]:
        """Drop self-loops and add mirrored entries as needed, and count the lines."""
        rows, columns, _ = batch
        below = above = 0
        if self.one_triangle:
            below, above = int((rows > columns).sum()), int((rows < columns).sum())
        batches, line_counts = [batch], (len(rows), below, above)
        if self.self_loops and self.symmetry == "general":
            return batches, line_counts
        rows, columns, values = off = batch.take(np.flatnonzero(rows != columns))
        batches = batches if self.self_loops else [off]
        if self.symmetry != "general":
            if self.symmetry != "symmetric":
                values = values.conj() if self.symmetry == "hermitian" else -values
            batches.append(Entries(columns, rows, values))
        return batches, line_counts

    def check_counts(self, all_line_counts: Iterable[LineCounts]) -> str:
        """Check the lines read against the header, and return the rule for duplicates.

        The rule is "refuse" if a file that should list one triangle has entries in both.
        """
        lines, below, above = _sum_line_counts(all_line_counts)
        promised, header = self.promise or (lines, 0)
        said = f"line {header} promises {promised:,}"
        if lines < promised:
            cause = f"{said} entries, but only {lines:,} follow{self.overruling}"
            raise ValueError(f"{self.source} is truncated: {cause}")
        if lines > promised and not self.overruling:
            cause = f"{said}, but {lines:,} follow"
            raise ValueError(f"{self.source} has too many entries: {cause}")
        return "refuse" if below and above else self.duplicates


def _sum_line_counts(all_line_counts: Iterable[LineCounts]) -> LineCounts:
    lines, below, above = map(sum, zip((0, 0, 0), *all_line_counts, strict=True))
    return lines, below, above


@dataclass(frozen=True)
class Summary:
    """What the first pass learns of one piece."""

    #: The row indices of a random sample of the piece's ``count`` entries.
    sample: np.ndarray
    count: int
    #: The least row, and one past the greatest row and column; None if not known.
    extent: tuple[int, int, int] | None = None
    line_counts: LineCounts = (0, 0, 0)

    @classmethod
    def of(cls, piece: Iterable[Entries], rules: Rules) -> Summary:
        rng, all_line_counts = np.random.default_rng(0), []
        samples, counts, low, high, wide = [], [], np.inf, 0, 0
        for listed in piece:
            batches, line_counts = rules.applied(listed)
            all_line_counts.append(line_counts)
            # A node that has only a loop is still there when the loop is dropped.
            for rows, columns, _ in (listed, *batches[1:]) if line_counts[0] else ():
                low = min(low, rows.min(initial=listed.rows[0]))
                high = max(high, int(rows.max(initial=0)) + 1)
                wide = max(wide, int(columns.max(initial=0)) + 1)
            for rows in (batch.rows for batch in batches if len(batch.rows)):
                samples.append(rows[rng.integers(len(rows), size=_SAMPLES)])
                counts.append(len(rows))
        sample = np.empty(0, "i8")
        if counts:
            which = rng.choice(len(counts), _SAMPLES, p=np.divide(counts, sum(counts)))
            sample = np.stack(samples)[which, np.arange(_SAMPLES)]
        extent = (int(min(low, high)), high, wide)
        return cls(sample, sum(counts), extent, _sum_line_counts(all_line_counts))


@dataclass(frozen=True)
class Source:
    """Entries that have yet to be read, in pieces."""

    rules: Rules
    #: Identifies the pieces' contents in task keys.
    token: str
    #: Each gives an iterable of `Entries`, and may read the chunks of ``inputs``.
    pieces: Sequence[Task]
    inputs: Sequence[Operand] = ()
    #: Whether to read it now and here, so that errors come at once.
    is_small: bool = False
    #: Estimated summaries that replace the first pass. They need the shape to be known.
    guesses: Sequence[Summary] | None = None

    def array(
        self,
        shape: Shape | None,
        chunks: str | int,
        *,
        square: bool = True,
        least: Shape = (0, 0),
        cure: str = "",
    ) -> da.Array:
        """The entries as a Dask array of CSR blocks.

        With no ``shape``, it is the smallest that holds the entries and is at least
        ``least``. ``cure`` is advice for the error if that shape is implausibly large.
        """
        rules = self.rules
        if self.is_small:
            pieces = [list(task()) for task in self.pieces]
            summaries: Sequence[Summary] = [Summary.of(p, rules) for p in pieces]
        elif self.guesses is None:
            tasks = [Task(None, Summary.of, piece, rules) for piece in self.pieces]
            name = f"read-extent-{tokenize(self.token, rules)}"
            summaries = run_all(name, tasks, *self.inputs)
        else:
            summaries = self.guesses
        duplicates_rule = None
        if all(summary.extent for summary in summaries):
            duplicates_rule = rules.check_counts(
                summary.line_counts for summary in summaries
            )
            shape = shape or self._implied_shape(summaries, square, least, cure)
        assert shape is not None
        if self.is_small and shape[0] <= TALLEST_BLOCK:
            (share,) = _split(itertools.chain(*pieces), np.array([0, shape[0]]), rules)
            return from_scipy(_block([share], 0, shape, rules, duplicates_rule), chunks)
        profile, cluster = _profile(summaries, shape[0]), cluster_state()
        itemsize = rules.dtype.itemsize
        # Smaller blocks, since each is then built beside copies of its shares.
        if chunks == "auto" and not fits(int(profile[1][-1]), rules.dtype, cluster):
            itemsize += 2 * (8 + itemsize)
        lengths = block_lengths(profile, itemsize, chunks, cluster)
        return self._in_blocks(summaries, lengths, shape[1], duplicates_rule, cluster)

    def _implied_shape(
        self, summaries: Sequence[Summary], square: bool, least: Shape, cure: str
    ) -> Shape:
        extents = [summary.extent for summary in summaries]
        _, rows, columns = map(max, zip((0, *least), *extents, strict=True))
        if not rows:
            raise ValueError(
                f"{self.rules.source} has no entries: pass shape= for an empty matrix"
            )
        claimed = (max(rows, columns),) * 2 if square else (rows, columns)
        source = f"{self.rules.source}, by its largest id,"
        check_rows(source, claimed[0], sum(s.line_counts[0] for s in summaries), cure)
        return settled_shape(source, claimed, None, cure)

    def _in_blocks(
        self,
        summaries: Sequence[Summary],
        lengths: tuple[int, ...],
        width: int,
        duplicates_rule: str | None,
        cluster: ClusterState,
    ) -> da.Array:
        """Build the graph that splits the pieces into blocks of ``lengths`` rows."""
        token = tokenize(self.token, self.rules, lengths, width, duplicates_rule)
        name, tops = f"read-block-{token}", np.cumsum([0, *lengths])
        touched = {}
        for p, summary in enumerate(summaries):
            if summary.count or not summary.extent:
                low, high, _ = summary.extent or (0, tops[-1], 0)
                first = min(int(tops.searchsorted(low, "right")), len(lengths)) - 1
                touched[p] = range(first, max(int(tops.searchsorted(high)), first + 1))
        splits = {
            p: (_split, self.pieces[p], tops[own.start : own.stop + 1], self.rules)
            for p, own in touched.items()
        }
        count = sum(map(len, touched.values()))
        streams = duplicates_rule is not None and count <= len(touched) * 2 + len(
            lengths
        )
        entries = sum(summary.count for summary in summaries)
        can_wait = count <= MOST_SHARES and fits(entries, self.rules.dtype, cluster)
        layer: dict[Any, Any] = {}
        shares: list[Any]
        if not (streams or can_wait):
            layer, shares = self._shuffled(token, splits, touched, len(lengths))
        else:
            shares = [[] for _ in lengths]
            for p, blocks in touched.items():
                key: Any = (f"read-split-{token}", p)
                # If every block needs every piece, Dask spreads the pieces unevenly.
                worker = p * len(cluster.addresses) // len(self.pieces)
                pin = None if streams else cluster.pin(worker)
                call = splits[p]
                layer[key] = pinned_task(key, pin, *call) if pin else Task(key, *call)
                for n, i in enumerate(blocks):
                    part = (f"read-share-{token}", p, i)
                    layer[part] = Task(part, operator.getitem, TaskRef(key), n)
                    shares[i].append(TaskRef(part))
            shares = [List(*parts) for parts in shares]
        for i, (top, bottom) in enumerate(spans(lengths)):
            arguments = (top, (bottom - top, width), self.rules, duplicates_rule)
            layer[name, i, 0] = Task((name, i, 0), _block, shares[i], *arguments)
        chunks = (lengths, (width,))
        return Form(self.rules.dtype).array(name, layer, chunks, *self.inputs)

    def _shuffled(
        self, token: str, splits: dict[int, Any], touched: dict[int, range], count: int
    ) -> tuple[dict[Any, Any], list[Task]]:
        """A graph that shuffles the shares, and a task that fetches each block's.

        Each row of the shuffled table is a whole pickled share. Dask moves that three
        times as fast as a table with a row for each entry.
        """
        import dask.dataframe as dd

        name = f"read-split-{token}"
        layer = {
            (name, p): Task(
                (name, p), _shares_to_table, Task(None, *call), p, touched[p]
            )
            for p, call in splits.items()
        }
        graph = dict(on_top(name, layer, *self.inputs))
        meta, unknown = _shares_to_table([], 0, range(0)), (None,) * (len(layer) + 1)
        with dask.config.set({"dataframe.convert-string": False}):
            table = dd.from_graph(graph, meta, unknown, list(layer), "read-shares")
            table = table.set_index("block", divisions=[*range(count), count - 1])
            parts = table.to_delayed()
        shares = [Task(None, _shares_from_table, TaskRef(part.key)) for part in parts]
        return dict(parts[0].dask), shares


def _room(cluster: ClusterState) -> float:
    """The memory of a worker, or else of this process, that data may take."""
    return usable(min(cluster.limits()[0], MEMORY_LIMIT))


def fits(entries: int, dtype: np.dtype[Any], cluster: ClusterState) -> bool:
    """Whether this many entries fit in the cluster's memory beside their blocks."""
    room = _room(cluster) * cluster.ranks
    return entries * (8 + dtype.itemsize) < room / 3


def piece_bytes(cluster: ClusterState) -> int:
    """The bytes of a file that one task reads: a sixteenth of a thread's memory.

    Entries may be larger than their text, and a shuffle holds a few copies of them.
    """
    threads = cluster.threads_per_worker if cluster.addresses else CPU_COUNT
    return int(min(max(_room(cluster) / threads / 16, SMALL_BYTES), LARGEST_PIECE))


def _profile(summaries: Sequence[Summary], height: int) -> Profile:
    """Estimate the number of entries above each sampled row."""
    rows = np.concatenate([np.empty(0, "i8"), *(s.sample for s in summaries)])
    weights = np.repeat(
        [s.count / max(len(s.sample), 1) for s in summaries],
        [len(s.sample) for s in summaries],
    )
    order = rows.argsort()
    bounds = np.unique(np.concatenate([[0, height], rows, rows + 1]))
    above = np.concatenate([[0], weights[order].cumsum()]).round().astype("i8")
    return bounds, above[rows[order].searchsorted(bounds)]


#: A piece's entries in one block, and the line counts of the whole piece.
_Share = tuple[list[Entries], LineCounts]


def _split(piece: Iterable[Entries], bounds: np.ndarray, rules: Rules) -> list[_Share]:
    """A piece's share of each block between ``bounds``."""
    shares: list[list[Entries]] = [[] for _ in bounds[1:]]
    all_line_counts = []
    for listed in piece:
        batches, line_counts = rules.applied(listed)
        all_line_counts.append(line_counts)
        for batch in batches:
            for i, part in _split_batch(batch, bounds, rules.source):
                shares[i].append(part)
    total = _sum_line_counts(all_line_counts)
    return [(share, total) for share in shares]


def _split_batch(batch: Entries, bounds: np.ndarray, source: str) -> Iterator[Any]:
    """Yield a block's number and its entries, for the blocks that a batch touches."""
    if not len(rows := batch.rows):
        return
    first, last = bounds.searchsorted([rows.min(), rows.max()], "right") - 1
    if first < 0 or last >= len(bounds) - 1:
        raise ValueError(f"{source} has changed since it was opened: read it again")
    cuts = bounds[first + 1 : last + 1].astype(rows.dtype)
    if first == last:
        yield first, batch
    elif len(cuts) < _FEW_BLOCKS:
        blocks, mask = (pooled(len(rows), np.dtype(kind)) for kind in "B?")
        blocks[:] = 0
        for cut in cuts:
            blocks += np.greater_equal(rows, cut, out=mask).view("u1")
        for i in range(len(cuts) + 1):
            yield first + i, batch.take(np.flatnonzero(np.equal(blocks, i, out=mask)))
    else:
        blocks = cuts.searchsorted(rows, "right")
        # NumPy sorts numbers of up to 16 bits by counting.
        order = blocks.astype(np.min_scalar_type(len(cuts))).argsort(kind="stable")
        for i, (a, b) in enumerate(spans(np.bincount(blocks).tolist())):
            if a < b:
                yield first + i, batch.take(order[a:b])


def _shares_to_table(shares: list[_Share], piece: int, blocks: range) -> Any:
    import pandas as pd

    packed = pd.Series([pickle.dumps(share) for share in shares], dtype=object)
    return pd.DataFrame({"block": np.array(blocks, "i8"), "piece": piece, "x": packed})


def _shares_from_table(table: Any) -> list[_Share]:
    """A block's shares in the source's order, so that duplicates always sum alike."""
    return [pickle.loads(share) for share in table.sort_values("piece").x]


def _block(
    shares: Sequence[_Share],
    top: int,
    shape: Shape,
    rules: Rules,
    duplicates_rule: str | None,
) -> Any:
    """Assemble the CSR block whose first row is ``top`` from its shares.

    ``duplicates_rule`` is None if there was no first pass. Every piece then has a share
    here, so the line counts are checked here.
    """
    duplicates_rule = duplicates_rule or rules.check_counts(
        line_counts for _, line_counts in shares
    )
    batches = [batch for share, _ in shares for batch in share]
    if rules.self_loops == "add":
        looped = (batch.rows[batch.rows == batch.columns] for batch in batches)
        nodes = np.setdiff1d(top + np.arange(shape[0]), np.concatenate([[], *looped]))
        batches.append(Entries(nodes, nodes, np.ones(len(nodes), rules.dtype)))
    index = index_dtype(max(top + shape[0], shape[1]))
    rows, columns, values = (
        np.concatenate([np.empty(0, kind), *(b[n] for b in batches)], dtype=kind)
        for n, kind in enumerate((index, index, rules.dtype))
    )
    rows -= top
    block = scipy.sparse.coo_array((values, (rows, columns)), shape).tocsr()
    if duplicates_rule == "sum" or block.nnz == len(values):
        return block
    order = np.lexsort((columns, rows))
    rows, columns = rows[order], columns[order]
    is_first = np.append(True, (np.diff(rows) != 0) | (np.diff(columns) != 0))
    if duplicates_rule == "refuse":
        n = is_first.argmin()
        raise ValueError(
            f"{rules.source} is ambiguous: it has a symmetry, so it should list one "
            f"triangle, but it lists both and gives row {top + rows[n] + 1}, column "
            f"{columns[n] + 1} twice. If it is the whole matrix, make its first line "
            "say 'general'"
        )
    block.data = np.maximum.reduceat(values[order], np.flatnonzero(is_first))
    return block
