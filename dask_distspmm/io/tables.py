"""`from_edges`: a pandas or Dask table of edges as a matrix."""

from __future__ import annotations

import sys
import uuid
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.task_spec import Alias, Task, TaskRef
from dask.tokenize import tokenize

from dask_distspmm.array.creation import check_chunks
from dask_distspmm.compat.dask_private import meta_of
from dask_distspmm.io.dialect import LINES_LOOKED_AT
from dask_distspmm.io.edges import RELABEL, EdgeOptions
from dask_distspmm.io.entries import Entries, Rules, Source
from dask_distspmm.io.sizes import MOST_GIVEN, Shape, given_shape
from dask_distspmm.kernels.checks import computing_dtype
from dask_distspmm.runtime.graphs import on_top
from dask_distspmm.runtime.operands import Operand


def from_edges(
    frame: Any,
    source: Hashable | None = None,
    target: Hashable | None = None,
    weight: Hashable | None = "auto",
    *,
    shape: tuple[int, int] | None = None,
    symmetric: bool = False,
    duplicates: str = "sum",
    relabel: bool = False,
    bipartite: bool = False,
    self_loops: bool | str = True,
    dtype: Any = None,
    chunks: str | int = "auto",
) -> Any:
    """Build a sparse matrix from a table of edges: ``A[source, target] = weight``.

    A Dask table is never gathered on one machine. Its partitions are computed now, to
    find the shape and the cuts, and again with the result; persist it if it is costly
    to make.

    Parameters
    ----------
    frame : pandas or Dask DataFrame
        Ids are whole numbers that count from 0, unless they are relabelled. A named
        index counts among the columns.
    source, target : column name or number, optional
        The default is the columns with the usual names, such as "src" and "dst", or else
        the only two besides a weight. A column that looks like a weight is never guessed
        to hold ids.
    weight : column name or number, None or "auto"
        None gives every edge the weight 1. "auto" takes a column named like "weight"
        or "value", and refuses to guess about another.
    shape : (int, int), optional
        By default square, of the largest id plus one.
    symmetric : bool
        Whether to add the reverse of each edge. A self-loop is still counted once.
    duplicates : {"sum", "max"}
        What becomes of repeated edges. Use "max" to symmetrise a table that lists some
        edges both ways.
    relabel : bool
        Whether to number the ids, which may then be of any kind that sorts, from 0 in
        sorted order.
    bipartite : bool
        Whether sources and targets are different things, such as users and films, with
        ids of their own. The matrix then needn't be square.
    self_loops : {True, False, "add"}
        Whether to keep the edges from a node to itself. "add" also gives a loop of
        weight 1 to each node that has none.
    dtype : dtype, optional
        By default that of the weights, with small integers and bool widened to int64 so
        that sums fit; float64 if there are none.
    chunks : "auto", str or int
        Rows are cut by nonzeros, as in `from_scipy`; an integer is rows per block.

    Returns
    -------
    A : dask.array.Array
        The matrix, in ``csr_array`` chunks.
    ids : numpy.ndarray
        Only with ``relabel=True``: ``ids[i]`` is the id of row and column ``i``. If
        ``bipartite``, a pair of arrays, for the rows and for the columns.

    Examples
    --------
    >>> import pandas as pd
    >>> import dask_distspmm as dsp
    >>> edges = pd.DataFrame({"src": [0, 1], "dst": [1, 2], "weight": [5, 7]})
    >>> dsp.from_edges(edges, symmetric=True).compute().toarray()
    array([[0, 5, 0],
           [5, 0, 7],
           [0, 7, 0]])
    >>> seen = pd.DataFrame({"user": ["bo", "al"], "film": [862, 862]})
    >>> A, (users, films) = dsp.from_edges(seen, relabel=True, bipartite=True)
    >>> A.shape, users.tolist(), films.tolist()
    ((2, 1), ['al', 'bo'], [862])
    """
    check_chunks(chunks)
    options = EdgeOptions(
        source, target, weight, symmetric, duplicates, relabel, bipartite, self_loops
    )
    options.check_shape(shape := given_shape(shape))
    in_memory = _is_frame(frame, "pandas")
    if not in_memory and not _is_frame(frame, "dask.dataframe"):
        raise TypeError(
            f"from_edges takes a pandas or Dask DataFrame, not {type(frame).__name__}"
        )
    meta = frame if in_memory else meta_of(frame)
    columns = list(meta.dtypes.items())
    index = [meta.index[:0].get_level_values(n) for n in range(meta.index.nlevels)]
    index = [(level.name, level.dtype) for level in index]

    def sample(n: int) -> Any:
        first = frame if in_memory else frame.partitions[0]
        return first.iloc[:, [n]].head(LINES_LOOKED_AT).dropna().to_numpy().ravel()

    chosen = Columns.of("the table", columns, index, sample, shape, options, dtype)
    # Negative for a level of the index.
    places = [p if p < len(columns) else len(columns) - p - 1 for p in chosen.positions]
    if in_memory:
        piece = Task(None, list, _piece(frame, places, chosen))
        edges = Source(chosen.rules, uuid.uuid4().hex, [piece], is_small=True)
        return options.matrix(edges, shape, chunks)
    used = [p for p in places if p >= 0]
    parts = frame[[frame.columns[p] for p in used]].to_delayed()
    places = [used.index(p) if p >= 0 else p for p in places]
    name = f"edges-{tokenize([part.key for part in parts])}"
    # The aliases of `dask.dataframe.from_delayed` have wrong keys, which fusing trusts.
    tasks = {
        key: Alias(key, task.target) if isinstance(task, Alias) else task
        for key, task in parts[0].dask.items()
    }
    table = Operand(on_top(name, tasks), name, (), chosen.rules.dtype)
    pieces = [Task(None, _piece, TaskRef(part.key), places, chosen) for part in parts]
    edges = Source(chosen.rules, tokenize(name, places, chosen), pieces, [table])
    return options.matrix(edges, shape, chunks)


def _is_frame(frame: Any, module: str) -> bool:
    return isinstance(frame, getattr(sys.modules.get(module), "DataFrame", ()))


def _piece(table: Any, places: list[int], chosen: Columns) -> list[Entries]:
    def series(place: int) -> Any:
        if place >= 0:
            return table.iloc[:, place]
        return table.index.get_level_values(-1 - place).to_series(table.index)

    return [chosen.entries(list(map(series, places)))]


@dataclass(frozen=True)
class Columns:
    """The columns of a DataFrame or Parquet file that hold the edges."""

    positions: list[int]
    rules: Rules
    shape: Shape | None
    relabel: bool

    @classmethod
    def of(
        cls,
        label: object,
        columns: list[tuple[Any, Any]],
        index: list[tuple[Any, Any]],
        sample: Callable[[int], Any],
        shape: Shape | None,
        options: EdgeOptions,
        dtype: Any = None,
    ) -> Columns:
        """Choose the columns. ``columns`` and ``index`` are lists of (name, dtype)."""
        names = [name for name, _ in columns]
        index = [] if [name for name, _ in index] == [None] else index
        both = columns + index
        for n, (name, _) in enumerate(index):
            names.append(
                "" if name in names else f"level_{n}" if name is None else name
            )
        types = [_number_type(kind) for _, kind in both]
        numeric = [kind is not None for kind in types]
        try:
            positions = options.positions(names, numeric, sample, len(index))
        except ValueError as error:
            raise ValueError(f"in {label}, {error}") from None
        for position, role in zip(positions, ("ids", "ids", "weights"), strict=False):
            kind, is_id = types[position], role == "ids"
            if is_id and options.relabel:
                continue
            if kind is None or (is_id and kind.kind not in "iuf"):
                raise NotNumbers(
                    f"in {label}, the {role} in column {names[position]!r} are not numbers "
                    f"but {both[position][1]}: {RELABEL if is_id else 'convert them first'}"
                )
        if dtype is None:
            dtype = np.dtype(types[positions[2]] if len(positions) > 2 else "f8")
            dtype = "i8" if dtype.kind in "biu" and dtype.itemsize < 8 else dtype
        rules = options.rules(label, computing_dtype(np.dtype(dtype)))
        return cls(positions, rules, shape, options.relabel)

    def entries(self, columns: list[Any]) -> Entries:
        """Validate and convert a pandas Series for each of ``positions``."""
        dtype = self.rules.dtype

        def refuse(n: int, wrong: Any, cause: str) -> None:
            if wrong.any():
                at, column = int(np.argmax(wrong)), columns[n]
                raise ValueError(
                    f"in {self.rules.source}, column {column.name!r} has "
                    f"{column.iloc[at]} at index {column.index[at]}, which {cause}"
                )

        arrays = []
        for n, column in enumerate(columns):
            refuse(n, column.isna().to_numpy(), "is missing: drop or fill such rows")
            arrays.append(column.to_numpy(_number_type(column.dtype)))
        if len(arrays) == 2:
            arrays.append(np.ones(len(arrays[0]), dtype))
        with np.errstate(invalid="ignore"):
            values = arrays[2].astype(dtype, copy=False)
        if dtype.kind in "iu":
            refuse(2, values != arrays[2], f"doesn't fit the dtype {dtype}")
        if self.relabel:
            return Entries(arrays[0], arrays[1], values)
        for n, length in enumerate(self.shape or (MOST_GIVEN, MOST_GIVEN)):
            ids = arrays[n]
            if ids.dtype.kind == "f":
                refuse(n, ids != np.floor(ids), "is not a whole number")
            if len(ids) and not 0 <= ids.min().item() <= ids.max().item() < length:
                cause = f"is out of range: ids must be from 0 to {length - 1}"
                cause += "" if self.shape else f". For any ids, {RELABEL}"
                refuse(n, (ids < 0) | (ids >= length), cause)
        return Entries.of(arrays[0], arrays[1], values)


class NotNumbers(TypeError, ValueError):
    """A column isn't numeric: a `TypeError` for `from_edges`, a `ValueError` for `read`."""


def _number_type(kind: Any) -> np.dtype[Any] | None:
    """NumPy's type for a column of numbers, also a nullable or categorical one."""
    categories = getattr(kind, "categories", None)
    kind = kind if categories is None else categories.dtype
    kind = getattr(kind, "numpy_dtype", kind)
    return kind if isinstance(kind, np.dtype) and kind.kind in "biufc" else None
