"""Edges in Parquet: a file, or a folder as Spark, Dask or Arrow writes it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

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
from dask_distspmm.run.cluster.state import cluster_state

#: Spark's and Hadoop's rule for what isn't data. A partition's key may begin with _.
_HIDDEN = re.compile(r"(^|/)(\.|_[^=/]*(/|$))")
_UNNAMED = re.compile(r"__index_level_\d+__|__null_dask_index__")
_ROWS_AT_A_TIME = 1 << 20


@dataclass(frozen=True)
class _Part:
    """Some row groups of a file."""

    file: Location
    #: What the names of its folders say of its rows.
    partition: Any
    groups: list[int]
    #: The rows above it in the file, and its own.
    above: int
    length: int
    #: An index that pandas described and didn't store: its name, start and step.
    counted: tuple[str, int, int] | None

    def frames(self, schema: Any, names: list[str]) -> Iterator[Any]:
        name, start, step = self.counted or (None, 0, 1)
        stored, top = [n for n in names if n != name], self.above
        with self.file.open() as raw, naming_damage(self.file):
            fragment = _fragment(raw, self.partition).subset(row_group_ids=self.groups)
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
    schema, keys, parts = _parts(given)
    with naming_damage(given):
        described = (schema.pandas_metadata or {}).get("index_columns", ())
        levels = [name for name in described if name in schema.names]
        if counted := next((part.counted for part in parts if part.counted), None):
            levels = [counted[0]]
            schema = schema.append(pa.field(counted[0], pa.int64()))
        keys = [key for key in keys if key.name not in schema.names]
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
    if (
        options.source is None
        and not named_ends(wanted[:2])
        and ({key.name for key in keys} & set(wanted[:2]))
    ):
        source, target = wanted[:2]
        raise ValueError(
            f"in {given}, it is ambiguous which way an edge leads, since the key of a "
            f"partition has no place among the columns: pass {source=}, {target=}, or the "
            "other way round"
        )
    pieces = [Task(None, _piece, part, schema, wanted, chosen) for part in parts]
    is_small = (
        sum(part.length for part in parts) * entries.ENTRY_BYTES < entries.SMALL_BYTES
    )
    token = tokenize(repr(parts), wanted, chosen)
    edges = Source(chosen.rules, token, pieces, is_small=is_small)
    return options.matrix(edges, shape, chunks)


def _without_decimals(field: Any) -> Any:
    """pandas would make objects of them."""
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


def _parts(given: Location) -> tuple[Any, Any, list[_Part]]:
    files = _files(given)
    pairs = {pair for name in files for pair in re.findall(r"([^/=]+)=([^/]*)/", name)}
    # Arrow would take 007 for the number 7.
    texts = {
        key for key, x in pairs if not re.fullmatch(r"0|-?[1-9]\d{0,17}|__HIVE_\w+", x)
    }
    keys = pa.schema(
        (key, pa.string() if key in texts else pa.int64())
        for key in sorted(dict(pairs))
    )
    most = entries.piece_bytes(cluster_state()) // entries.ENTRY_BYTES
    partitioning, schemas, parts = ds.HivePartitioning(keys), [], []
    for name, file in files.items():
        with file.open() as raw, naming_damage(file):
            fragment = _fragment(raw)
            schemas.append(schema := fragment.physical_schema)
            lengths = [group.num_rows for group in fragment.row_groups]
            counted = _counted(schema, sum(lengths))
            partition = partitioning.parse(f"/{name}")
        check_entries(file, sum(lengths), np.inf)
        above = np.cumsum([0, *lengths])
        numbers = above[:-1] // most
        for groups in (np.flatnonzero(numbers == n) for n in np.unique(numbers)):
            top, bottom = above[[groups[0], groups[-1] + 1]].tolist()
            parts.append(
                _Part(file, partition, groups.tolist(), top, bottom - top, counted)
            )
    with naming_damage(given):
        return pa.unify_schemas(schemas, promote_options="permissive"), keys, parts


def _counted(schema: Any, length: int) -> tuple[str, int, int] | None:
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if not isinstance(index, dict) or index["name"] in (None, *schema.names):
            continue
        # Arrow leaves a whole table's description in each of its parts.
        if len(range(index["start"], index["stop"], index["step"])) == length:
            return str(index["name"]), index["start"], index["step"]
    return None
