"""Measure dask_distspmm beside SciPy, Intel MKL and stock Dask."""

from __future__ import annotations

import argparse

from benchmarks import (
    command,
    kernel,
    measuring,
    overhead,
    prepared,
    products,
    scaling,
    startup,
    walks,
)

PARTS = (
    "kernel",
    "prepared",
    "startup",
    "cluster",
    "threads",
    "overhead",
    "scaling",
    "loop",
    "measuring",
)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    option = parser.add_argument
    option("--parts", nargs="+", default=PARTS, choices=PARTS)
    option("--chunks", type=int, default=2, help="row chunks of the persisted operands")
    option("--columns", type=int, nargs="+", help="of B: for kernel, prepared, cluster")
    option("--coo", action="store_true", help="also time stock Dask on pydata's COO")
    args, chosen = command.start(parser)
    if min(args.chunks, *args.columns or [1]) < 1:
        parser.error("--chunks and --columns must be at least 1")
    if "kernel" in args.parts:
        kernel.run(chosen, args.repeats, args.columns)
    if "prepared" in args.parts:
        prepared.run(chosen, args.repeats, args.columns or walks.WIDTHS)
    if "startup" in args.parts:
        startup.run(args.repeats)
    if "cluster" in args.parts:
        for columns in args.columns or products.WIDTHS:
            products.on_cluster(chosen, columns, args.repeats, args.chunks, args.coo)
    if "threads" in args.parts:
        products.on_threads(chosen, args.repeats, args.chunks)
    if "overhead" in args.parts:
        overhead.run(args.repeats)
    if "scaling" in args.parts:
        scaling.growth(1 << args.scale - 3, args.repeats)
        scaling.building()
    if "loop" in args.parts:
        scaling.loop()
    if "measuring" in args.parts:
        measuring.run(chosen, args.repeats)


if __name__ == "__main__":
    main()
