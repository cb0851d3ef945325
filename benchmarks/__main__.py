"""Measure dask_distspmm beside SciPy, Intel MKL and stock Dask."""

from __future__ import annotations

import argparse
import platform
from importlib.metadata import version
from pathlib import Path

from dask.system import CPU_COUNT

from benchmarks import kernel, matrices, products, scaling

PARTS = ("kernel", "cluster", "threads", "scaling")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    option = parser.add_argument
    option(
        "--matrices", type=Path, metavar="FOLDER", help="scipy.sparse.save_npz files"
    )
    option("--only", nargs="+", default=[], metavar="NAME", help="some of those files")
    option("--parts", nargs="+", default=PARTS, choices=PARTS)
    option("--scale", type=int, default=20, help="log2 of the R-MAT graph's vertices")
    option("--chunks", type=int, default=4, help="row chunks of the persisted operands")
    option("--repeats", type=int, default=5, help="the least number of timed rounds")
    args = parser.parse_args()
    if args.only and args.matrices is None:
        parser.error("--only chooses among the files of --matrices")
    if args.scale < 8 or args.chunks < 1 or args.repeats < 1:
        parser.error(
            "--scale must be at least 8, and --chunks and --repeats at least 1"
        )
    try:
        chosen = matrices.load(args.matrices, args.only, args.scale)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    versions = ", ".join(
        f"{name} {version(name)}" for name in ("dask", "scipy", "numba")
    )
    print(f"{CPU_COUNT} cores ({platform.machine()}), {versions}")
    print("Ratios are geometric means over the matrices, with their range.")
    if "kernel" in args.parts:
        kernel.run(chosen, args.repeats)
    if "cluster" in args.parts:
        products.on_cluster(chosen, args.repeats, args.chunks)
    if "threads" in args.parts:
        products.on_threads(chosen, args.repeats, args.chunks)
    if "scaling" in args.parts:
        scaling.growth(1 << args.scale - 3, args.repeats)
        scaling.building()


if __name__ == "__main__":
    main()
