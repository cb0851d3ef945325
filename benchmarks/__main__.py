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
    args, chosen = command.start(parser)
    if args.chunks < 1:
        parser.error("--chunks must be at least 1")
    if "kernel" in args.parts:
        kernel.run(chosen, args.repeats)
    if "prepared" in args.parts:
        prepared.run(chosen, args.repeats)
    if "startup" in args.parts:
        startup.run(args.repeats)
    if "cluster" in args.parts:
        products.on_cluster(chosen, args.repeats, args.chunks)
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
