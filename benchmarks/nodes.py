"""Products on two nodes of two workers, joined by a limited link. Needs Linux."""

from __future__ import annotations

import argparse
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
import scipy.sparse as sp
from distributed import Client, Variable, futures_of, wait

import dask_distspmm as dsp
from benchmarks import bed, command, kernel
from benchmarks.matrices import walk
from benchmarks.products import (
    BEST,
    COLUMNS,
    persisted,
    row_chunks,
    settle,
    stock_forms,
    with_best_stock,
)
from benchmarks.timing import (
    Contenders,
    Expected,
    Times,
    by_scipy,
    check,
    once,
    operand,
    race,
    report,
    side_by_side,
)
from dask_distspmm.kernels.blocks import to_block

NODES, WORKERS_PER_NODE, GIGABIT, HOPS = 2, 2, 1000, 10
WORKERS = NODES * WORKERS_PER_NODE
FIRST = "Its first product with a newly prepared A"


class Track:
    """Times products on the limited network.

    Operands are loaded, contenders warmed up and results checked with the limit lifted.
    """

    def __init__(self, network: bed.Bed, client: Client, repeats: int) -> None:
        self.bed, self.client, self.repeats = network, client, repeats

    def cut(
        self, x: Any, convert: Callable[[Any], Any] = np.array, parts: int = WORKERS
    ) -> da.Array:
        self.bed.limit(None)
        return row_chunks(x, parts, convert, self.client)

    def race(self, contenders: Contenders, expected: Any, rate: float | None) -> Times:
        self.bed.limit(None)
        settle(self.client)
        rest, limit = partial(settle, self.client), partial(self.bed.limit, rate)
        verify = partial(self._verify, expected, rate)
        return race(contenders, verify, self.repeats, rest, limit)

    def once(self, run: Callable[[], Any], expected: Any, rate: float) -> float:
        self.bed.limit(rate)
        return once("a first product", run, partial(self._verify, expected, rate))

    def _verify(
        self, expected: Any, rate: float | None, name: str, result: Any
    ) -> None:
        self.bed.limit(None)
        check(name, result, expected)
        self.bed.limit(rate)

    def counted(self, run: Callable[[], Any]) -> int:
        """The bytes that the nodes' interfaces send during a call."""
        before = self.bed.bytes_sent()
        run()
        return self.bed.bytes_sent() - before


def ours(A: da.Array, B: da.Array, **options: Any) -> Callable[[], da.Array]:
    return partial(persisted, partial(dsp.matmul, **options), A, B, True)


def ablation(track: Track, matrices: Mapping[str, Any]) -> None:
    """Add the schedule's ideas one by one. Nothing is calibrated."""
    times, lines = {}, []
    for name, M in matrices.items():
        X = operand(M.shape[1], COLUMNS)
        stored, B, expected = track.cut(M, sp.csr_matrix), track.cut(X), by_scipy(M, X)
        A = dsp.prepare(stored)
        settle(track.client)  # which notes B's homes before `place` makes copies
        wait(placed := dsp.place(B, A))
        plain = {"granularity": "fine", "move": "rows", "steps": 2, "placement": "keep"}
        variants = {
            "Ours, sending only the needed rows": ours(A, B, stages=1, **plain),
            "+ two stages": ours(A, B, stages=2, **plain),
            "+ HSDMA, by `place`": ours(A, placed, stages=2, **plain),
            "+ the selector": ours(A, placed, move="rows"),
            "+ partial sums": ours(A, placed),
            "Our default, without `place`": (default := ours(A, B)),
        }
        row = track.race(stock_forms(M, X, track.cut) | variants, expected, GIGABIT)
        planned, counted = dsp.plan(A, B).bytes_between_nodes, track.counted(default)
        lines.append(
            f"- {name}: {planned / 1e6:.2f} MB planned, {counted / 1e6:.2f} counted"
        )
        settle(track.client)
        row[FIRST] = track.once(ours(dsp.prepare(stored), B), expected, GIGABIT)
        times[name] = with_best_stock(row)
        print(f"{name} is done", file=sys.stderr)
    peers = dict.fromkeys([*variants, FIRST], BEST)
    side_by_side("Two nodes of 2 workers", times, peers, "Against stock's fastest")
    print("The default's bytes between nodes:", *lines, sep="\n")


def _kernel_seconds(client: Client, A: da.Array, X: np.ndarray, repeats: int) -> float:
    """Until the last worker has multiplied its blocks by a B that it has already."""

    def multiply(chunk: Any, B: np.ndarray, turn: str, is_warm_up: bool) -> float:
        block, start = to_block(chunk), Variable(turn).get()
        time.sleep(max(start - time.time(), 0))
        C = kernel.product(block, B, spare=1 << 40)  # into the last round's memory
        if is_warm_up:
            check("the kernel", C, by_scipy(chunk, B))
        return time.time() - start

    blocks, whole = futures_of(A), client.scatter(X, broadcast=True, hash=False)
    homes, seconds = client.who_has(blocks), []
    for n in range(repeats + 1):
        turn = Variable()
        ends = [
            client.submit(
                multiply, b, whole, turn.name, not n, workers=homes[b.key][:1]
            )
            for b in blocks
        ]
        turn.set(time.time() + 0.2)
        seconds.append(max(client.gather(ends)))
    return statistics.median(seconds[1:])


def bound(track: Track, matrices: Mapping[str, Any]) -> None:
    """The default product, beside the longer of its wire time and its kernel time."""
    track.bed.limit(GIGABIT)
    rate = dsp.calibrate(track.client).bandwidth_between_nodes
    print(f"\nAt {rate / 1e6:.0f} MB/s as measured, {COLUMNS} columns, in ms")
    print(f"{'':<14}{'wire':>8}{'kernel':>8}{'product':>9}{'ratio':>7}")
    ratios = []
    for name, M in matrices.items():
        X = operand(M.shape[1], COLUMNS)
        A, B = dsp.prepare(track.cut(M, sp.csr_matrix)), track.cut(X)
        arithmetic = _kernel_seconds(track.client, A, X, track.repeats)
        taken = track.race({"ours": ours(A, B)}, by_scipy(M, X), GIGABIT)["ours"]
        last = dsp.reports(track.client)[-1]
        nodes = last.measured.topology
        across = last.measured.traffic * ~nodes.same_node
        busiest = max(nodes.by_node(t).sum(1).max() for t in (across, across.T))
        ratios.append(taken / max(busiest / rate, arithmetic))
        chose = "/".join(str(c.value) for c in list(last.planned.choices.values())[:5])
        print(
            f"{name:<14}{1e3 * busiest / rate:>8.0f}{1e3 * arithmetic:>8.0f}"
            f"{1e3 * taken:>9.0f}{ratios[-1]:>7.2f}  {chose}",
            flush=True,
        )
    print(f"  product over the longer: {statistics.geometric_mean(ratios):.2f}")
    b = track.cut(tiny := operand(WORKERS, 1))
    floor = track.race(
        {"b + 1": partial(persisted, da.add, b, 1, False)}, tiny + 1, None
    )
    print(f"  Dask's own b + 1, of a row on each worker: {1e3 * floor['b + 1']:.0f}")


def _forced() -> Iterator[dict[str, Any]]:
    ways = [("coarse", "rows"), ("fine", "rows"), ("fine", "both")]
    for (granularity, move), stages in itertools.product(ways, (1, 2)):
        yield {"granularity": granularity, "move": move, "stages": stages}


def selector(track: Track, matrices: Mapping[str, Any]) -> None:
    regrets, errors = [], []
    print(
        "\nThe selector after calibrate: ms for auto, its prediction, and forced settings"
    )
    for rate in (GIGABIT, None):
        track.bed.limit(rate)
        print(f"  {dsp.calibrate(track.client)}")
        for name, M in matrices.items():
            A = dsp.prepare(track.cut(M, sp.csr_matrix))
            for columns in (4, 32, 128):
                X = operand(M.shape[1], columns)
                B = track.cut(X)
                forced = {
                    "{granularity}/{move}/{stages}".format(**o): o for o in _forced()
                }
                auto = dsp.plan(A, B, move="rows").seconds
                # To save time, leave out whole tiles where the link alone rules them out.
                floor = X.nbytes / NODES / (rate * 1e6 / 8) if rate else 0
                contenders = {
                    label: ours(A, B, **options)
                    for label, options in forced.items()
                    if options["granularity"] == "fine" or floor < 3 * auto
                }
                times = track.race(
                    {**contenders, "auto": ours(A, B)}, by_scipy(M, X), rate
                )
                plan = dsp.reports(track.client)[-1].planned
                taken, best = times.pop("auto"), min(times, key=times.__getitem__)
                regrets.append(taken / times[best])
                errors.append(abs(plan.seconds / taken - 1))
                chose = "/".join(str(c.value) for c in list(plan.choices.values())[1:5])
                print(
                    f"  {name} x {columns}: {taken * 1e3:.0f} ({chose}), predicted "
                    f"{plan.seconds * 1e3:.0f}; "
                    + ", ".join(
                        f"{k} {t * 1e3:.0f}" + "*" * (k == best)
                        for k, t in times.items()
                    ),
                    flush=True,
                )
    print(
        f"  auto over the best forced setting: {statistics.geometric_mean(regrets):.2f}"
    )
    print(f"  median error of the prediction: {statistics.median(errors):.0%}")


def hops(track: Track, matrices: Mapping[str, Any]) -> None:
    """On the first square matrix, with its rows scaled to add up to one."""
    name, M = next((name, M) for name, M in matrices.items() if len(set(M.shape)) == 1)
    M = walk(M).astype("f4")
    X = expected = operand(M.shape[1], COLUMNS)
    for _ in range(HOPS):
        expected = M @ expected
    stored, B = track.cut(M, sp.csr_matrix), track.cut(X)
    start = time.perf_counter()
    A2, order = dsp.reorder(stored)
    into = sp.eye_array(len(order), dtype="f4", format="csr")[order]
    into, back = (
        dsp.from_scipy(into, (A2.chunks[0], -1)),
        dsp.from_scipy(into.T, (B.chunks[0], -1)),
    )
    A2 = dsp.prepare(A2)
    into, back = into.persist(), back.persist()
    reordering = time.perf_counter() - start
    A = dsp.prepare(stored)

    def chain(A: da.Array, X: da.Array) -> da.Array:
        with dask.config.set({"distspmm.fuse": False}):  # or it may reorder by itself
            for _ in range(HOPS):
                X = A.dot(X)
        return X

    contenders = {
        "stock": partial(persisted, chain, stored, B, False),
        "prepared": partial(persisted, chain, A, B, True),
        "reordered": partial(
            persisted, lambda A, X: back @ chain(A, into @ X), A2, B, True
        ),
    }
    times = {name: track.race(contenders, Expected(expected, expected), GIGABIT)}
    ratios = [("prepared", "stock"), ("reordered", "stock")]
    report(
        f"{HOPS} hops at 1 Gbit/s, with the moves into the order and back",
        times,
        ratios,
    )
    print(f"  reorder and prepare, once: {reordering:.1f} s")


PARTS = {part.__name__: part for part in (ablation, bound, selector, hops)}


def main() -> None:
    bed.enter()
    parser = argparse.ArgumentParser("python -m benchmarks.nodes", description=__doc__)
    parser.add_argument("--parts", nargs="+", default=["ablation"], choices=PARTS)
    args, matrices = command.start(parser)
    network = bed.Bed(NODES)
    for part in args.parts:
        with network.cluster(WORKERS_PER_NODE) as client:
            PARTS[part](Track(network, client, args.repeats), matrices)


if __name__ == "__main__":
    main()
