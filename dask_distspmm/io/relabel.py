"""Number ids of any kind from 0, in sorted order.

The edges are not shuffled. Each piece finds its distinct ids, and a tree of tasks merges
them into one table. Each piece then looks its ids up in its worker's copy of that table.
"""

from __future__ import annotations

import dataclasses
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
from dask.task_spec import DataNode, Task, TaskRef
from dask.tokenize import tokenize
from dask.typing import Key

from dask_distspmm.array.blockwise import tree
from dask_distspmm.io.entries import Entries, Source
from dask_distspmm.runtime.graphs import Result, on_top
from dask_distspmm.runtime.operands import Operand

#: Up to this many ids are embedded in the array's graph. More would bloat it, so they are
#: found again whenever the matrix is computed.
MOST_IN_GRAPH = 1 << 18
#: An integer, also as NumPy and R write one (1e+05). With a leading zero, an id is text.
_WHOLE = re.compile(r"-?(0|[1-9]\d{0,38})(\.0*)?|-?\d(\.\d+)?e\+\d\d", re.ASCII)
#: A pandas index builds its hash table on first use, which isn't thread-safe.
_hashing = threading.Lock()

#: The distinct ids, in one array, or in one for the rows and one for the columns.
_Sides = list[np.ndarray]
#: For each side: an index of the ids as spelled, sorted; the number of each spelling, or
#: None if that is its position; and the ids in the order of their numbers.
_Numbering = list[tuple[Any, np.ndarray | None, np.ndarray]]


def relabelled(
    source: Source, bipartite: bool, is_text: bool, chunks: str | int
) -> tuple[da.Array, _Sides]:
    """The matrix, and the ids of its rows and columns."""
    token, inputs = tokenize(source.token, bipartite), list(source.inputs)
    how = (source.rules.source, is_text)
    parts: Sequence[Any] = source.pieces or [()]
    distinct = [Task(None, _distinct, part, bipartite, is_text) for part in parts]
    known: Any
    if source.is_small:
        numbering = known = _numbering([task() for task in distinct], *how)
    else:
        name = f"read-ids-{token}"
        layer: dict[Any, Task] = {}

        def added(key: Key, *call: Any) -> TaskRef:
            layer[key] = Task(key, *call)
            return TaskRef(key)

        own = [added((name, n), t.func, *t.args) for n, t in enumerate(distinct)]
        last = tree(own, lambda ids, key: added(key, _merged, ids, is_text), (name,))
        added(name, _numbering, last, *how)
        graph = on_top(name, layer, *inputs)
        # Persisted only for the first pass, since the array mustn't depend on a future.
        held = Result(name, graph).persist()
        numbering = held.compute()
        if sum(len(found) for found, *_ in numbering) <= MOST_IN_GRAPH:
            name = f"read-known-ids-{token}"
            graph = on_top(name, {name: DataNode(name, numbering)})
        known = TaskRef(name)
        inputs.append(Operand(graph, name, (), np.dtype(object)))
    sides = [ids.copy() for *_, ids in numbering]
    if not len(sides[0]):
        raise ValueError(f"{source.rules.source} has no entries, and so no ids")
    pieces = [Task(None, _renumber_piece, piece, known) for piece in source.pieces]
    numbered = dataclasses.replace(source, token=token, pieces=pieces, inputs=inputs)
    return numbered.array((len(sides[0]), len(sides[-1])), chunks), sides


def _distinct(piece: Iterable[Entries], bipartite: bool, is_text: bool) -> _Sides:
    found = [[pd.unique(batch.rows), pd.unique(batch.columns)] for batch in piece]
    found = found or [[np.empty(0, "i8")] * 2]
    sides = found if bipartite else [[ids] for pair in found for ids in pair]
    return _merged(sides, is_text)


def _merged(parts: Sequence[_Sides], is_text: bool) -> _Sides:
    sides = []
    for side in zip(*parts, strict=True):
        arrays = [ids for ids in side if len(ids)] or side[:1]
        kinds = {ids.dtype.kind for ids in arrays}
        if len(kinds) > 1:  # NumPy would join int64 and uint64 as rounded floats
            arrays = [_as_objects(ids, is_text) for ids in arrays]
        sides.append(pd.unique(np.concatenate(arrays)))
    return sides


def _as_objects(ids: np.ndarray, is_text: bool) -> np.ndarray:
    if ids.dtype != object and is_text:
        ids = ids.astype(str)
    return ids.astype(object, copy=False)


def _numbering(parts: Sequence[_Sides], label: str, is_text: bool) -> _Numbering:
    numbering: _Numbering = []
    for found in _merged(parts, is_text):
        try:
            found = np.sort(found)
        except TypeError as error:
            raise TypeError(
                f"the ids in {label} are of kinds that can't be sorted together "
                f"({error}): convert them to strings, or pass bipartite=True if sources "
                "and targets are different things"
            ) from None
        ids, numbers = found, None
        if is_text and found.dtype == object and all(map(_is_whole, found)):
            whole = np.array([int(Decimal(x)) for x in found], object)
            ids, numbers = np.unique(whole, return_inverse=True)
            ids = ids.astype("i8") if -(2**63) <= ids[0] <= ids[-1] < 2**63 else ids
        index = pd.Index(found, found.dtype, tupleize_cols=False)
        numbering.append((index, numbers, ids))
    return numbering


def _is_whole(spelled: str) -> bool:
    return bool(_WHOLE.fullmatch(spelled)) and Decimal(spelled) == int(Decimal(spelled))


def _renumber_piece(
    piece: Iterable[Entries], numbering: _Numbering
) -> Iterator[Entries]:
    for batch in piece:
        rows, columns = (_look_up(batch[n], *numbering[-n][:2]) for n in (0, 1))
        yield Entries.of(rows, columns, batch.values)


def _look_up(ids: np.ndarray, found: Any, numbers: Any) -> np.ndarray:
    if found.dtype == object:
        ids = _as_objects(ids, isinstance(found[0], str))
    with _hashing:
        places = found.get_indexer(pd.Index(ids, ids.dtype, tupleize_cols=False))
    if (places < 0).any():
        raise ValueError("the edges have changed since their ids were numbered")
    return places if numbers is None else numbers[places]
