"""Edges in Parquet: a file, or a folder as Spark, Dask or Arrow writes it."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
from dask.task_spec import Task
from dask.tokenize import tokenize

from dask_distspmm.io import entries
from dask_distspmm.io.dialect import LINES_LOOKED_AT
from dask_distspmm.io.edges import EdgeOptions, named_ends
from dask_distspmm.io.entries import Entries, Source
from dask_distspmm.io.formats import PARQUET_SUFFIXES
from dask_distspmm.io.location import Location, naming_damage
from dask_distspmm.io.sizes import Shape, check_entries
from dask_distspmm.io.tables import Columns
from dask_distspmm.runtime.cluster.state import cluster_state

#: Spark's and Hadoop's rule for what isn't data. A partition's key may begin with _.
_HIDDEN = re.compile(r"(^|/)(\.|_[^=/]*(/|$))")
_UNNAMED = re.compile(r"__index_level_\d+__|__null_dask_index__")
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,19}")
#: Rows converted to pandas at a time, which bounds the temporary copies.
_ROWS_AT_A_TIME = 1 << 20


@dataclass(frozen=True)
class _Part:
    """Some row groups of a file."""

    file: Location
    #: The folders, as KEY=VALUE, that give its rows the columns that it lacks.
    folders: tuple[str, ...]
    groups: list[int]
    #: The number of the file's rows before this part, and in it.
    above: int
    length: int
    #: The name, start and step of a named ``RangeIndex``, which pandas doesn't store.
    counted: tuple[str, int, int] | None

    def frames(self, schema: Any, names: list[str]) -> Iterator[Any]:
        """Yield the columns ``names`` as pandas DataFrames, a batch of rows at a time."""
        name, start, step = self.counted or (None, 0, 1)
        stored, top = [n for n in names if n != name], self.above
        with self.file.open() as raw, naming_damage(self.file):
            partition = ds.HivePartitioning(schema).parse("/".join([*self.folders, ""]))
            fragment = _fragment(raw, partition).subset(row_group_ids=self.groups)
            table = fragment.to_table(schema=schema, columns=stored, use_threads=False)
        for batch in table.to_batches(_ROWS_AT_A_TIME):
            frame = batch.to_pandas(ignore_metadata=True, use_threads=False)
            frame.index = pd.RangeIndex(top, top := top + len(frame))
            if name in names:
                frame[name] = start + step * frame.index.to_numpy()
            yield frame


def _fragment(raw: Any, partition: Any = None) -> Any:
    options = ds.ParquetFragmentScanOptions(pre_buffer=False)
    form = ds.ParquetFileFormat(default_fragment_scan_options=options)
    return form.make_fragment(raw, partition_expression=partition)


def read_parquet(
    given: Location, shape: Shape | None, chunks: str | int, options: EdgeOptions
) -> Any:
    schema, parts = _parts(given)
    with naming_damage(given):
        keys = _partition_fields(parts, schema)
        described = (schema.pandas_metadata or {}).get("index_columns", ())
        levels = [name for name in described if name in schema.names]
        if counted := next((part.counted for part in parts if part.counted), None):
            levels = [counted[0]]
            schema = schema.append(pa.field(counted[0], pa.int64()))
        names = [name for name in schema.names if name not in levels]
        schema = pa.schema(map(_without_decimals, [*schema, *keys]))
        kinds = schema.empty_table().to_pandas().dtypes
    levels = [name for name in levels if not (keys and _UNNAMED.match(name))]
    levels += [key.name for key in keys]
    # Parquet's names are strings, also where pandas had numbered the columns.
    numbered = names == list(map(str, range(len(names))))
    columns = [(int(name) if numbered else name, kinds[name]) for name in names]
    index = [(None if _UNNAMED.match(name) else name, kinds[name]) for name in levels]

    def sample(n: int) -> Any:
        frames = (f for part in parts for f in part.frames(schema, [names[n]]))
        return next((f.iloc[:LINES_LOOKED_AT, 0].to_numpy() for f in frames), ())

    chosen = Columns.of(given, columns, index, sample, shape, options)
    wanted = [(names + levels)[position] for position in chosen.positions]
    source, target = ends = wanted[:2]
    keyed_ends = {key.name for key in keys} & set(ends)
    if keyed_ends and options.source is None and not named_ends(ends):
        raise ValueError(
            f"in {given}, it is ambiguous which way an edge leads, since the key of a "
            f"partition has no place among the columns: pass {source=}, {target=}, or the "
            "other way round"
        )
    if options.relabel and not options.bipartite:
        schema = _with_ids_alike(schema, ends, keyed_ends)
    pieces = [Task(None, _piece, part, schema, wanted, chosen) for part in parts]
    size = sum(part.length for part in parts) * entries.ENTRY_BYTES
    token = tokenize(repr(parts), str(schema.types), wanted, chosen)
    edges = Source(chosen.rules, token, pieces, is_small=size < entries.SMALL_BYTES)
    return options.matrix(edges, shape, chunks)


def _partition_fields(parts: list[_Part], schema: Any) -> list[Any]:
    """A field for each Hive partition key, of a type that keeps every value exact.

    Arrow's own choice would take 007 for the number 7.
    """
    pairs = sorted({tuple(x.split("=", 1)) for part in parts for x in part.folders})
    described = (schema.pandas_metadata or {}).get("columns", ())
    texts = {c["name"] for c in described if c["pandas_type"] == "unicode"}
    fields = []
    for key, group in itertools.groupby(pairs, operator.itemgetter(0)):
        values = [x for _, x in group if x != "__HIVE_DEFAULT_PARTITION__"] or ["0"]
        kind = pa.string()
        if key not in texts and all(map(_WHOLE.fullmatch, values)):
            least, most = min(map(int, values)), max(map(int, values))
            if least >= -(2**63) and most < 2**63:
                kind = pa.int64()
            elif least >= 0 and most < 2**64:
                kind = pa.uint64()
        fields.append(pa.field(unquote(key), kind))
    return [field for field in fields if field.name not in schema.names]


def _with_ids_alike(schema: Any, ends: list[str], keys: set[str]) -> Any:
    """If one end of the edges is text, read a partition key for the other as text too."""
    # The name of a dictionary's type holds that of its values.
    if not any("string" in str(schema.field(name).type) for name in ends):
        return schema
    return pa.schema(f.with_type(pa.string()) if f.name in keys else f for f in schema)


def _without_decimals(field: Any) -> Any:
    """Read a decimal column as floats or integers, since pandas would make objects."""
    if not pa.types.is_decimal(field.type):
        return field
    return field.with_type(pa.float64() if field.type.scale else pa.int64())


def _piece(
    part: _Part, schema: Any, names: list[str], chosen: Columns
) -> Iterator[Entries]:
    for frame in part.frames(schema, names):
        yield chosen.entries([frame[name] for name in names])


def _files(given: Location) -> dict[str, Location]:
    if given.version is not None:
        return {"": given}

    def is_parquet(name: str, file: Location) -> bool:
        if name.lower().endswith(PARQUET_SUFFIXES):
            return True
        with file.stream() as raw:
            return raw.read(4) == b"PAR1"

    files = {n: f.opened() for n, f in given.files().items() if not _HIDDEN.search(n)}
    if not (files := {n: file for n, file in files.items() if is_parquet(n, file)}):
        raise ValueError(f"{given} has only unfinished or hidden Parquet files")
    return files


def _parts(given: Location) -> tuple[Any, list[_Part]]:
    """The files' common schema, and their row groups gathered into one part per task."""
    most = entries.piece_bytes(cluster_state()) // entries.ENTRY_BYTES
    schemas, parts = [], []
    for name, file in _files(given).items():
        with file.open() as raw, naming_damage(file):
            fragment = _fragment(raw)
            schemas.append(schema := fragment.physical_schema)
            lengths = [group.num_rows for group in fragment.row_groups]
            counted = _range_index(schema, sum(lengths))
        pairs = re.findall(r"(([^/=]+)=[^/]*)/", name)
        folders = tuple(pair for pair, key in pairs if unquote(key) not in schema.names)
        check_entries(file, sum(lengths), np.inf)
        above = np.cumsum([0, *lengths])
        numbers = above[:-1] // most
        for groups in (np.flatnonzero(numbers == n) for n in np.unique(numbers)):
            top, bottom = above[[groups[0], groups[-1] + 1]].tolist()
            parts.append(
                _Part(file, folders, groups.tolist(), top, bottom - top, counted)
            )
    with naming_damage(given):
        return pa.unify_schemas(schemas, promote_options="permissive"), parts


def _range_index(schema: Any, length: int) -> tuple[str, int, int] | None:
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if not isinstance(index, dict) or index["name"] in (None, *schema.names):
            continue
        # Arrow leaves a whole table's description in each of its parts.
        if len(range(index["start"], index["stop"], index["step"])) == length:
            return str(index["name"]), index["start"], index["step"]
    return None
