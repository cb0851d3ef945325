"""What `loops` and `chains` share: the test bed, a random walk, and timing a Dask loop."""

from __future__ import annotations

import argparse
import contextlib
import time
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import scipy.sparse as sp
from distributed import get_client

import dask_distspmm as dsp
from benchmarks import bed, command
from benchmarks.products import two_workers
from benchmarks.timing import check, in_memory

WIDTHS = (1, 16, 128)
PLAIN, CALL = "plain Dask", "spmd"
#: The multiply-adds that a timed loop aims at, with no fewer than 2 hops and at most 200.
_WORK = 3e8
_MEGABITS = 1000


def arguments(
    parser: argparse.ArgumentParser, repeats: int = 5
) -> tuple[argparse.Namespace, dict[str, sp.csr_array]]:
    """The arguments and the square matrices. Two nodes start the program again."""
    parser.add_argument("--columns", type=int, nargs="+", default=WIDTHS)
    parser.add_argument("--nodes", type=int, choices=[1, 2], default=1)
    if parser.parse_known_args()[0].nodes == 2:
        bed.enter()
    args, matrices = command.start(parser, scale=17, repeats=repeats)
    if args.matrices:
        del matrices[f"rmat{args.scale}"]
    square = {name: M for name, M in matrices.items() if M.shape[0] == M.shape[1]}
    if not square:
        parser.error("none of these matrices is square")
    return args, square


@contextlib.contextmanager
def cluster(nodes: int) -> Iterator[bed.Bed | None]:
    """Two workers, and the network between them if each has a node of its own."""
    network = bed.Bed(nodes) if nodes > 1 else None
    with network.cluster(1) if network else two_workers():
        if network:
            network.limit(_MEGABITS)
        yield network


def first_rows(start: int, stop: int, columns: int) -> np.ndarray:
    """Some rows of the start: the array that every loop begins with, or the vector."""
    first = np.arange(start, stop, dtype="f8") % 7
    return first if columns == 1 else first[:, None] + np.arange(columns)


def last_column(rows: int, columns: int) -> np.ndarray:
    """The start's last column. Columns are independent, so SciPy follows only this."""
    return first_rows(0, rows, 1) + (columns - 1)


def fresh_start(A: da.Array, columns: int) -> da.Array:
    """The start, persisted beside A's blocks, under a name that no result has used."""
    bounds = np.cumsum([0, *A.chunks[0]]).tolist()

    def tile(block: Any, block_id: tuple[int, ...]) -> np.ndarray:
        return first_rows(bounds[block_id[0]], bounds[block_id[0] + 1], columns)

    meta = first_rows(0, 0, columns)
    start = A.map_blocks(
        tile,
        name=f"start-{uuid.uuid4().hex}",
        chunks=(A.chunks[0], *meta.shape[1:]),
        drop_axis=[1] if columns == 1 else [],
        meta=meta,
    )
    return in_memory(start)


def timed(
    loop: Callable[[da.Array], da.Array],
    A: da.Array,
    columns: int,
    inspect: Callable[[da.Array], None],
) -> float:
    """Seconds to build ``loop(start)``, persist it and wait for it.

    ``inspect`` is given the result, untimed, and then the workers forget it.
    """
    start = fresh_start(A, columns)
    began = time.perf_counter()
    result = in_memory(loop(start))
    seconds = time.perf_counter() - began
    inspect(result)
    del start, result
    time.sleep(0.03)  # since the client releases keys in batches
    get_client().run(int)
    return seconds


def _hop(A: Any, x: Any, hops: int) -> Any:
    for _ in range(hops):
        x = A @ x
    return x


class Walk(NamedTuple):
    """``x = A @ x``, for about the same work whatever the matrix and the width."""

    A: da.Array
    columns: int
    hops: int
    #: The result's last column, by SciPy.
    expected: np.ndarray

    @classmethod
    def of(cls, M: sp.csr_array, A: da.Array, columns: int) -> Walk:
        hops = int(np.clip(_WORK / M.nnz / max(columns, 4), 2, 200))
        return cls(A, columns, hops, _hop(M, last_column(M.shape[0], columns), hops))

    def seconds(self) -> float:
        """The time of the whole loop in plain Dask, building included."""
        return timed(self._chain, self.A, self.columns, self._check)

    def seconds_under_spmd(self) -> float:
        """The time of the same loop as one whole call of `spmd`."""
        call = partial(dsp.spmd, _hop, self.A, hops=self.hops)
        return timed(call, self.A, self.columns, self._check)

    def choices(self) -> str:
        """What the selector chooses for the loop."""
        chosen = dsp.plan(self._chain(fresh_start(self.A, self.columns))).choices
        return " ".join(
            f"{k}={chosen[k].value}" for k in ("fuse", "copies", "order") if k in chosen
        )

    def _chain(self, start: da.Array) -> da.Array:
        return _hop(self.A, start, self.hops)

    def _check(self, x: da.Array) -> None:
        check("the loop", x if x.ndim == 1 else x[:, -1], self.expected)
