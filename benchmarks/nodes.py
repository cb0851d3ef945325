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

import dask.array as da
import numpy as np
import scipy.sparse as sp
from distributed import Client, wait

import dask_distspmm as dsp
from benchmarks import bed, command
from benchmarks.products import COLUMNS, persisted, row_chunks, settle
from benchmarks.timing import Times, operand, race, report

NODES, WORKERS_PER_NODE, GIGABIT, HOPS = 2, 2, 1000, 10
WORKERS = NODES * WORKERS_PER_NODE
PARTS = ("ablation", "overlap", "selector", "hops")
Contenders = Mapping[str, Callable[[], Any]]


class Track:
    """Operands are loaded, and results checked, with the limit lifted."""

    def __init__(self, network: bed.Bed, client: Client, repeats: int) -> None:
        self.bed, self.client, self.repeats = network, client, repeats

    def cut(self, x: Any, convert: Callable[[Any], Any] = np.array) -> da.Array:
        self.bed.limit(None)
        return row_chunks(x, WORKERS, convert, self.client)

    def race(self, contenders: Contenders, expected: Any, rate: float | None) -> Times:
        self.bed.limit(None)
        settle(self.client)
        rest, limit = partial(settle, self.client), partial(self.bed.limit, rate)
        return race(contenders, expected, self.repeats, rest, limit)

    def counted(self, run: Callable[[], Any]) -> int:
        before = self.bed.bytes_sent()
        run()
        return self.bed.bytes_sent() - before


def ours(A: da.Array, B: da.Array, **options: Any) -> Callable[[], da.Array]:
    return partial(persisted, partial(dsp.matmul, **options), A, B, True)


def ablation(track: Track, matrices: Mapping[str, Any]) -> None:
    """With the selector's defaults: nothing is calibrated."""
    times, lines = {}, []
    for name, M in matrices.items():
        X = operand(M.shape[1], COLUMNS)
        stored, B = track.cut(M, sp.csr_matrix), track.cut(X)
        dsp.prepare(stored)
        start = time.perf_counter()
        A = dsp.prepare(stored)
        preparing = time.perf_counter() - start
        placed = dsp.place(B, A)
        wait(placed)
        plain = {"granularity": "fine", "move": "rows", "steps": 2, "panels": 1}
        plain["placement"] = "keep"
        contenders = {
            "stock": partial(persisted, da.dot, stored, B, False),
            "rows": ours(A, B, stages=1, **plain),
            "+stages": ours(A, B, stages=2, **plain),
            "+HSDMA": ours(A, placed, stages=2, **plain),
            "+selector": ours(A, placed, move="rows"),
            "+sums": ours(A, placed),
            "unplaced": ours(A, B),
            "unplaced rows": ours(A, B, move="rows"),
        }
        times[name] = track.race(contenders, M @ X, GIGABIT)
        for row, options in [("+selector", {"move": "rows"}), ("+sums", {})]:
            planned = dsp.plan(A, placed, **options).bytes_between_nodes / 1e6
            counted = track.counted(contenders[row]) / 1e6
            lines.append(
                f"  {name}, {row}: planned {planned:.2f}, counted {counted:.2f}"
            )
        print(f"{name} is done", file=sys.stderr)
        ratio = preparing / times[name]["unplaced"]
        lines.append(
            f"  {name}: prepare takes {preparing:.2f} s, or {ratio:.1f} products"
        )
    ratios = [(row, "stock") for row in contenders if row != "stock"]
    ratios += [("+sums", "+selector"), ("unplaced", "unplaced rows")]
    report(f"Ablation at 1 Gbit/s, {COLUMNS} columns", times, ratios)
    print("MB between nodes, beside the interfaces' counters", *lines, sep="\n")


def overlap(track: Track, matrices: Mapping[str, Any]) -> None:
    """Arithmetic is the same product with B already on every worker."""
    track.client.amm.stop()  # which would drop those copies
    print("\nOverlap, at the rate where transfer takes as long as arithmetic")
    for name, M in matrices.items():
        X = operand(M.shape[1], COLUMNS)
        A, B = dsp.prepare(track.cut(M, sp.csr_matrix)), track.cut(X)
        key = (f"everywhere-{name}", 0, 0)
        everywhere = track.client.scatter({key: X}, broadcast=True)
        whole = da.Array(everywhere, key[0], tuple((n,) for n in X.shape), meta=X)
        alone = {
            "local": ours(
                A,
                whole,
                granularity="coarse",
                stages=1,
                steps=1,
                panels=1,
                placement="keep",
            )
        }
        arithmetic = track.race(alone, M @ X, None)["local"]
        del everywhere, whole, alone
        plan = dsp.plan(A, B, move="rows", stages=2, granularity="fine")
        sent = (
            plan.topology.by_node(plan.traffic * ~plan.topology.same_node).sum(1).max()
        )
        rate = round(8 * sent / arithmetic / 1e6, 1)
        track.bed.limit(rate)
        dsp.calibrate(track.client)
        transfer = 8 * sent / (rate * 1e6)
        together = track.race({"ours": ours(A, B, move="rows")}, M @ X, rate)["ours"]
        print(
            f"  {name} at {rate:.0f} Mbit/s: arithmetic {arithmetic:.3f} s, transfer "
            f"{transfer:.3f} s, product {together:.3f} s, "
            f"{together / (arithmetic + transfer):.0%} of their sum",
            flush=True,
        )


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
                times = track.race({**contenders, "auto": ours(A, B)}, M @ X, rate)
                plan = dsp.reports(track.client)[-1].planned
                taken, best = times.pop("auto"), min(times, key=times.__getitem__)
                regrets.append(taken / times[best])
                errors.append(abs(plan.seconds / taken - 1))
                chose = "/".join(
                    str(c.value) for c in list(plan.choices.values())[1:-1]
                )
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
    M = sp.csr_array(sp.diags_array(1 / abs(M).sum(1).clip(1e-9)) @ abs(M), dtype="f4")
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
    once = time.perf_counter() - start
    A = dsp.prepare(stored)

    def chain(A: da.Array, X: da.Array) -> da.Array:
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
    times = {name: track.race(contenders, expected, GIGABIT)}
    ratios = [("prepared", "stock"), ("reordered", "stock")]
    report(
        f"{HOPS} hops at 1 Gbit/s, with the moves into the order and back",
        times,
        ratios,
    )
    print(f"  reorder and prepare, once: {once:.1f} s")


def main() -> None:
    bed.enter()
    parser = argparse.ArgumentParser("python -m benchmarks.nodes", description=__doc__)
    parser.add_argument("--parts", nargs="+", default=PARTS[:1], choices=PARTS)
    args, matrices = command.start(parser)
    network = bed.Bed(NODES)
    for part in args.parts:
        with network.cluster(WORKERS_PER_NODE) as client:
            globals()[part](Track(network, client, args.repeats), matrices)


if __name__ == "__main__":
    main()
