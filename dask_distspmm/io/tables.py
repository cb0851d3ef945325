"""`from_edges`: a pandas or Dask table of edges as a matrix. Parquet files come here."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef
from dask.tokenize import tokenize

from dask_distspmm.creation import check_chunks
from dask_distspmm.io.columns import EdgeOptions
from dask_distspmm.io.entries import Entries, Piece, Rules, Source
from dask_distspmm.io.optional import require
from dask_distspmm.io.sizes import MOST_GIVEN, Shape, given_shape
from dask_distspmm.kernels.checks import computing_dtype
from dask_distspmm.run.operands import Operand


def from_edges(
    frame: Any,
    source: Hashable | None = None,
    target: Hashable | None = None,
    weight: Hashable | None = "auto",
    *,
    shape: tuple[int, int] | None = None,
    symmetric: bool = False,
    duplicates: str = "sum",
    dtype: Any = None,
    chunks: str | int = "auto",
) -> da.Array:
    """The matrix of a table of edges: ``A[source, target] = weight``.

    A Dask table is never gathered on one machine. Its partitions are computed once now,
    to find the shape and the cuts, and again with the result; persist it if it is
    costly to make.

    Parameters
    ----------
    frame : pandas or Dask DataFrame
        Ids are whole numbers that count from 0.
    source, target : column name or number, optional
        By default those with the usual names, such as "src" and "dst", or else the
        first two.
    weight : column name or number, None or "auto"
        None gives every edge the weight 1. "auto" takes a column named like "weight"
        or "value", and refuses to guess about another.
    shape : (int, int), optional
        By default square, of the largest id plus one.
    symmetric : bool
        Whether each edge also leads back. A loop is still counted once.
    duplicates : {"sum", "max"}
        What becomes of repeated edges. Use "max" to symmetrise a table that lists some
        edges both ways.
    dtype : dtype, optional
        By default that of the weights, with small integers and bool widened to int64 so
        that sums fit; float64 if there are none.
    chunks : "auto", str or int
        Rows are cut by nonzeros, as in `from_scipy`; an integer is rows per block.

    Returns
    -------
    dask.array.Array
        Of ``csr_array`` chunks.

    Examples
    --------
    >>> import pandas as pd
    >>> import dask_distspmm as dsp
    >>> edges = pd.DataFrame({"src": [0, 1], "dst": [1, 2], "weight": [5, 7]})
    >>> dsp.from_edges(edges, symmetric=True).compute().toarray()
    array([[0, 5, 0],
           [5, 0, 7],
           [0, 7, 0]])
    """
    check_chunks(chunks)
    options = EdgeOptions(source, target, weight, symmetric, duplicates)
    return _matrix(frame, "the table", given_shape(shape), chunks, options, dtype)


def read_parquet(
    path: Path, shape: Shape | None, chunks: str | int, options: EdgeOptions
) -> da.Array:
    for module in ("pandas", "pyarrow"):
        require(module, "reading Parquet")
    import dask.dataframe as dd

    try:
        frame = dd.read_parquet(str(path))
    except (ValueError, OSError) as error:
        cause = str(error).rpartition("Original Message: ")[2]
        raise ValueError(f"{path} is truncated or is not Parquet: {cause}") from error
    return _matrix(frame, str(path), shape, chunks, options, None)


def _is_frame(frame: Any, module: str) -> bool:
    return isinstance(frame, getattr(sys.modules.get(module), "DataFrame", ()))


def _matrix(
    frame: Any,
    label: str,
    shape: Shape | None,
    chunks: str | int,
    options: EdgeOptions,
    dtype: Any,
) -> da.Array:
    in_memory = _is_frame(frame, "pandas")
    if not in_memory and not _is_frame(frame, "dask.dataframe"):
        raise TypeError(
            f"from_edges takes a pandas or Dask DataFrame, not {type(frame).__name__}"
        )
    options.check_shape(shape)
    types = [_number_type(kind) for kind in frame.dtypes]
    try:
        positions = options.positions(
            frame.columns.tolist(), [kind is not None for kind in types]
        )
    except ValueError as error:
        raise ValueError(f"in {label}, {error}") from None
    for position, role in zip(positions, ("ids", "ids", "weights"), strict=False):
        kind = types[position]
        if kind is None or (role == "ids" and kind.kind not in "iuf"):
            raise TypeError(
                f"in {label}, the {role} in column {frame.columns[position]!r} are not "
                f"numbers but {frame.dtypes.iloc[position]}: convert them first"
                + (", for example with pandas.factorize" if role == "ids" else "")
            )
    if dtype is None:
        dtype = np.dtype(types[positions[2]] if len(positions) > 2 else "f8")
        dtype = "i8" if dtype.kind in "biu" and dtype.itemsize < 8 else dtype
    rules = Rules(label, computing_dtype(np.dtype(dtype)), options.duplicates)
    arguments = (shape, options.symmetry, rules)
    if in_memory:
        piece = Task(None, _piece, frame.iloc[:, positions], *arguments)
        source = Source(rules, tokenize(piece), [piece], is_small=True)
        return source.array(shape, chunks)
    parts = frame[[frame.columns[position] for position in positions]].to_delayed()
    name = f"edges-{tokenize([part.key for part in parts])}"
    graph = HighLevelGraph({name: dict(parts[0].dask)}, {name: set()})
    pieces = [Task(None, _piece, TaskRef(part.key), *arguments) for part in parts]
    table = Operand(graph, name, (), rules.dtype)
    return Source(rules, tokenize(name, arguments), pieces, [table]).array(
        shape, chunks
    )


def _number_type(kind: Any) -> np.dtype[Any] | None:
    """NumPy's type for a column of numbers, also a nullable or categorical one."""
    categories = getattr(kind, "categories", None)
    kind = kind if categories is None else categories.dtype
    kind = getattr(kind, "numpy_dtype", kind)
    return kind if isinstance(kind, np.dtype) and kind.kind in "biufc" else None


def _piece(table: Any, shape: Shape | None, symmetry: str, rules: Rules) -> Piece:
    def refuse(n: int, wrong: Any, cause: str) -> None:
        if wrong.any():
            at = int(np.argmax(wrong))
            raise ValueError(
                f"in {rules.source}, column {table.columns[n]!r} has "
                f"{table.iloc[at, n]} at index {table.index[at]}, which {cause}"
            )

    arrays = []
    for n in range(table.shape[1]):
        column = table.iloc[:, n]
        refuse(n, column.isna().to_numpy(), "is missing: drop or fill such rows")
        arrays.append(column.to_numpy(_number_type(column.dtype)))
    for n, length in enumerate(shape or (MOST_GIVEN, MOST_GIVEN)):
        ids = arrays[n]
        if ids.dtype.kind == "f":
            refuse(n, ids != np.floor(ids), "is not a whole number")
        if len(ids) and not 0 <= ids.min().item() <= ids.max().item() < length:
            cause = f"is out of range: ids must be from 0 to {length - 1}"
            refuse(n, (ids < 0) | (ids >= length), cause)
    if len(arrays) == 2:
        arrays.append(np.ones(len(table), rules.dtype))
    with np.errstate(invalid="ignore"):
        values = arrays[2].astype(rules.dtype, copy=False)
    if rules.dtype.kind in "iu":
        refuse(2, values != arrays[2], f"doesn't fit the dtype {rules.dtype}")
    return Piece(Entries.of(arrays[0], arrays[1], values).mirrored(symmetry))
