"""The ``dask distspmm`` command, with ``multiply``, ``info`` and ``plan``."""

from __future__ import annotations

import contextlib
import json
import logging
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
import dask.array as da
import dask.config
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster, progress

import dask_distspmm as dsp
from dask_distspmm.array.blockwise import block_nonzeros
from dask_distspmm.io.dense import on_disk, read_dense, storing
from dask_distspmm.io.destination import check_free, replacing
from dask_distspmm.io.formats import NAMED, identify
from dask_distspmm.io.location import Location
from dask_distspmm.runtime.operands import Operand

_COUNT = click.IntRange(min=1)
#: The seconds to wait for a cluster's first worker. A batch queue can take minutes.
_WORKER_TIMEOUT_SECONDS = 600
#: The keywords of `read`, as its error messages spell them.
_KEYWORDS = re.compile(
    r"(?<= )(key|shape|source|target|weight|format|delimiter|decimal|header|comments|"
    r"absent_chunks)="
)


class _OneLineErrors(click.Group):
    """A group of commands that shows an error as one line, except with ``--traceback``."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except click.UsageError as error:
            raise click.UsageError(error.format_message()) from error
        except Exception as error:
            if ctx.params["traceback"]:
                raise
            message = " ".join(str(error).split())
            if not isinstance(error, ValueError | TypeError | OSError | ImportError):
                message = f"{type(error).__name__}: {message}"
            # The readers speak of keywords, which are options here.
            message = re.sub(r"\b(relabel|bipartite)=True", r"--\1", message)
            message = _KEYWORDS.sub(lambda m: f"--{m[1].replace('_', '-')}=", message)
            raise click.ClickException(message) from error


@click.group(cls=_OneLineErrors)
@click.option("--traceback", is_flag=True, help="Show where an error came from.")
def distspmm(traceback: bool) -> None:
    """Multiply sparse matrices by dense ones."""


def _column(ctx: click.Context, option: click.Parameter, value: str | None) -> Any:
    """Parse an option that names a column: a number, a name, or "none"."""
    if value is not None and value.isdecimal():
        return int(value)
    return None if value in ("none", "None") else value


def _sparse_argument(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the argument A, and an option for each keyword of `read`."""
    column = {"metavar": "COLUMN", "callback": _column}
    duplicates = {"type": click.Choice(["sum", "max"]), "default": "sum"}
    loops = {"type": click.Choice(["true", "false", "add"], False), "default": "true"}
    options: list[tuple[str, str, dict[str, Any]]] = [
        ("key", "Which matrix of an AnnData file to read, such as raw/X.", {}),
        (
            "shape",
            "A's shape, if the file lacks it.",
            {"type": (int, int), "metavar": "M N"},
        ),
        ("source", "An edge list's source column: a name, or a number from 0.", column),
        ("target", "An edge list's target column.", column),
        (
            "weight",
            "An edge list's weight column, or none.",
            {**column, "default": "auto"},
        ),
        ("symmetric", "Add the reverse of each edge.", {"is_flag": True}),
        ("duplicates", "How the weights of repeated edges are combined.", duplicates),
        ("relabel", "Number ids of any kind in sorted order.", {"is_flag": True}),
        ("bipartite", "Sources and targets have ids of their own.", {"is_flag": True}),
        ("self-loops", "Keep self-loops, drop them, or add the missing ones.", loops),
        (
            "format",
            "The format of a text file, if it can't be detected.",
            {"type": click.Choice([*NAMED])},
        ),
        ("delimiter", "The field separator of a text file.", {}),
        (
            "decimal",
            "The decimal mark of a text file.",
            {"type": click.Choice([".", ","])},
        ),
        ("header", "Whether the first line names the columns.", {"type": bool}),
        ("comments", "Whether # and % begin comments.", {"type": bool}),
        (
            "absent-chunks",
            "Refuse chunks that an AnnData zarr store lacks, or read them as zeros.",
            {"type": click.Choice(["refuse", "zeros"]), "default": "refuse"},
        ),
    ]
    for name, text, how in reversed(options):
        command = click.option(f"--{name}", help=text, **how)(command)
    return click.argument("a", metavar="A")(command)


def _read(a: str, reading: dict[str, Any]) -> tuple[da.Array, dict[str, Any]]:
    """Read A. Also returns the ids from ``--relabel``, as a dict for JSON."""
    loops = {"true": True, "false": False}.get(reading["self_loops"], "add")
    result = dsp.read(a, **{**reading, "self_loops": loops})
    if not reading["relabel"]:
        return result, {}
    A, ids = result
    if isinstance(ids, tuple):
        return A, {"row_ids": ids[0].tolist(), "column_ids": ids[1].tolist()}
    return A, {"ids": ids.tolist()}


_as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@distspmm.command()
@_sparse_argument
@click.argument("b", metavar="B")
@click.option(
    "-o", "--output", required=True, metavar="C", help="A .npy or .zarr path."
)
@click.option("--overwrite", is_flag=True, help="Replace C if it exists.")
@click.option("--transpose", is_flag=True, help="Multiply by the transpose of A.")
@click.option("--scheduler", metavar="ADDRESS", help="Use this running cluster.")
@click.option(
    "--workers", type=_COUNT, help="Workers of a local cluster.  [default: by cores]"
)
@click.option(
    "--progress/--no-progress",
    "show_progress",
    default=None,
    help="Show a progress bar.  [default: on a terminal]",
)
def multiply(
    a: str,
    b: str,
    output: str,
    overwrite: bool,
    transpose: bool,
    scheduler: str | None,
    workers: int | None,
    show_progress: bool | None,
    **reading: Any,
) -> None:
    """Write C = A @ B, for a sparse A and a .npy file or zarr array B."""
    path, suffix = on_disk(output), Path(output).suffix.lower()
    if suffix not in (".npy", ".zarr"):
        raise ValueError(f"the output {output} must end in .npy or .zarr")
    if scheduler and workers:
        raise ValueError(
            "--workers is for a local cluster: leave it or --scheduler out"
        )
    # Check the paths and the files now, before waiting for a cluster.
    _check_keeps_inputs(path, Location.of(a), on_disk(b))
    check_free(path, overwrite, "--overwrite")
    identify(a, named=reading["format"])
    read_dense(b)
    with _client(scheduler, workers) as client:
        A, _ = _read(a, reading)
        B = read_dense(b, len(client.nthreads()))
        C = dsp.matmul(A.T if transpose else A, B)
        with replacing(path, overwrite) as scratch:
            stored = storing(C, Path(scratch.path, "new"), suffix == ".npy").persist()
            if sys.stderr.isatty() if show_progress is None else show_progress:
                with contextlib.redirect_stdout(sys.stderr):
                    progress(stored, notebook=False)
            stored.compute()
    click.echo(f"Wrote {output}: {' x '.join(map(str, C.shape))}, {C.dtype}")


def _check_keeps_inputs(output: Location, a: Location, b: Location) -> None:
    """Refuse an output that would replace A, or a folder that contains A or B.

    C may replace B itself, as in a loop.
    """
    top, dense = (Path(place.address()) for place in (output, b))
    for name, place in (("A", Path(a.address())), ("B", dense.parent)):
        if place.is_relative_to(top):
            raise ValueError(
                f"the output {output} would replace the input {name}: choose another path"
            )


@contextlib.contextmanager
def _client(address: str | None, workers: int | None) -> Iterator[Client]:
    """A client of the cluster at ``address``, or of a new local one, with a worker."""
    with contextlib.ExitStack() as stack:
        # A small file is read here and sent, which is no cause for a warning.
        limit = {"distributed.admin.large-graph-warning-threshold": "1GB"}
        stack.enter_context(dask.config.set(limit))
        cluster = address or stack.enter_context(
            LocalCluster(
                n_workers=workers,
                threads_per_worker=workers and max(1, CPU_COUNT // workers),
                dashboard_address="127.0.0.1:0",
                silence_logs=logging.CRITICAL,
            )
        )
        client = stack.enter_context(Client(cluster))
        if not client.nthreads():
            click.echo("Waiting for the cluster to get a worker...", err=True)
            client.wait_for_workers(1, _WORKER_TIMEOUT_SECONDS)
        yield client


@distspmm.command()
@_sparse_argument
@_as_json
def info(a: str, as_json: bool, **reading: Any) -> None:
    """Describe a sparse matrix.

    The whole file is read, and so checked, unless it is a store that to_zarr wrote.
    """
    A, ids = _read(a, reading)
    counts = block_nonzeros(Operand.of(A))
    rows, columns = A.shape
    facts = {
        "format": identify(a, named=reading["format"]).kind,
        "shape": [rows, columns],
        "dtype": str(A.dtype),
        "nonzeros": sum(counts),
        "density": sum(counts) / max(rows * columns, 1),
        "blocks": list(A.numblocks),
        "most_nonzeros_in_a_block": max(counts),
    }
    if as_json:
        click.echo(json.dumps(facts | ids, default=str))
        return
    for name, value in facts.items():
        if isinstance(value, list):
            value = " x ".join(f"{length:,}" for length in value)
        spelling = {int: ",", float: ".3g"}.get(type(value), "")
        click.echo(f"{name.replace('_', ' '):<26}{value:{spelling}}")


@distspmm.command()
@_sparse_argument
@click.option("--columns", type=_COUNT, required=True, help="B's number of columns.")
@click.option("--nodes", type=_COUNT, default=1, show_default=True)
@click.option("--workers-per-node", type=_COUNT, help="[default: 1, or the preset's]")
@click.option("--preset", help="The hardware: dgx-h100 or sxm-a800.")
@click.option(
    "--dtype",
    type=click.Choice(["float32", "float64", "complex64", "complex128"]),
    default="float32",
    show_default=True,
    help="B's dtype.",
)
@_as_json
def plan(
    a: str,
    columns: int,
    nodes: int,
    workers_per_node: int | None,
    preset: str | None,
    dtype: str,
    as_json: bool,
    **reading: Any,
) -> None:
    """Predict what A @ B would move and take on a cluster, without one."""
    if preset and workers_per_node:
        raise ValueError("a preset has its own workers: leave --workers-per-node out")
    if preset:
        topology = dsp.Topology.preset(preset, nodes)
    else:
        topology = dsp.Topology(nodes, workers_per_node or 1)
    A, _ = _read(a, reading)
    # In one chunk, so that the planner cuts it as `place` would.
    B = da.empty((A.shape[1], columns), dtype=dtype, chunks=-1)
    result = dsp.plan(A, B, topology)
    click.echo(json.dumps(result.to_dict()) if as_json else str(result))
