"""The arguments and the heading that benchmarks on matrices share."""

from __future__ import annotations

import argparse
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import dask
from dask.system import CPU_COUNT

from benchmarks import matrices


def processor() -> str:
    """The processor's name, model and vector instructions. A VM's name alone is vague."""
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    facts = {key.strip(): x.strip() for key, _, x in (n.partition(":") for n in lines)}
    if "flags" not in facts:
        return platform.processor() or platform.machine()
    vectors = [name for name in ("avx512f", "avx2", "sse2") if name in facts["flags"]]
    model = f"family {facts['cpu family']}, model {facts['model']}"
    return f"{facts['model name']} ({model}, {vectors[0]})"


def start(
    parser: argparse.ArgumentParser, scale: int = 20, repeats: int = 5
) -> tuple[argparse.Namespace, dict[str, Any]]:
    """Parse the arguments, print the heading, and load the matrices that they choose."""
    option = parser.add_argument
    option(
        "--matrices", type=Path, metavar="FOLDER", help="scipy.sparse.save_npz files"
    )
    option("--only", nargs="+", default=[], metavar="NAME", help="some of those files")
    option(
        "--scale", type=int, default=scale, help="log2 of the R-MAT graph's vertices"
    )
    option(
        "--repeats", type=int, default=repeats, help="the least number of timed rounds"
    )
    args = parser.parse_args()
    if args.only and args.matrices is None:
        parser.error("--only chooses among the files of --matrices")
    if args.scale < 8 or args.repeats < 1:
        parser.error("--scale must be at least 8, and --repeats at least 1")
    try:
        chosen = matrices.load(args.matrices, args.only, args.scale)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    names = ", ".join(f"{name} {version(name)}" for name in ("dask", "scipy", "numba"))
    print(f"{CPU_COUNT} cores of {processor()}, {names}")
    print("Ratios are geometric means over the matrices, with their range.")
    # The benchmarks send whole matrices from the client on purpose.
    dask.config.set({"distributed.admin.large-graph-warning-threshold": "2GB"})
    return args, chosen
