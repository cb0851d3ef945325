"""Run every command behind a figure of docs/benchmarks.md, the README's headlines first.

Each part's output goes to NAME.md in a folder, and its duration to summary.txt there. A
part that fails doesn't stop the others, but makes the exit status 1.
"""

from __future__ import annotations

import argparse
import shlex
import sys
import time
from pathlib import Path

from benchmarks.processes import ROOT, run_limited

LARGE = "road_ne web_cnr2000 mesh_wave bow_20news"
GRAPHS = "road_ne web_cnr2000 mesh_wave"
WALKS = f"{GRAPHS} chem_bayer10 social_tolokers"
SMALL_GRAPHS = "web_cnr2000 mesh_wave chem_bayer10 social_enron social_tolokers"
#: Each part's module and arguments, and the files that it takes from ``--matrices``: all of
#: them for "", and none for None. PETSC stands for that option's value.
PARTS: dict[str, tuple[str, str | None]] = {
    "products": ("__main__ --parts cluster --columns 128 --repeats 3", LARGE),
    "nodes": ("nodes --scale 18 --repeats 3", LARGE),
    "loops": ("loops --petsc PETSC --repeats 3", WALKS),
    "loops-nodes": ("loops --petsc PETSC --repeats 3 --nodes 2", WALKS),
    "kernel": ("__main__ --parts kernel --columns 1 32 128 --repeats 3", ""),
    "prepared": ("__main__ --parts prepared --scale 18 --repeats 3", LARGE),
    "graphs": ("graphs --repeats 3", GRAPHS),
    "multigrid": ("multigrid --petsc PETSC --repeats 3", "road_ne"),
    "learning": ("learning --parts epochs --scale 15 --repeats 3", SMALL_GRAPHS),
    "ooc": ("ooc --scale 22", None),
    "overhead": ("__main__ --parts overhead startup --scale 8 --repeats 3", None),
    "cures": ("cures", None),
    "measuring": ("__main__ --parts measuring --scale 14 --repeats 3", "mesh_wave"),
    "cells": ("cells --scanpy-cells 200000", None),
    "nearest": ("nearest", ""),
    "workflows": ("workflows --scale 18 --repeats 3", None),
    "solvers": ("solvers --scale 14 --repeats 3", "mesh_wave social_enron"),
    "arrays": ("arrays --scale 14 --repeats 3", "road_ne mesh_wave social_enron"),
    "reading": (
        "reading --entries 4000000 --orders 'by column' --repeats 3 --larger 0",
        None,
    ),
    "traffic": ("traffic --scale 14", LARGE),
}


def command(name: str, matrices: Path | None, petsc: Path) -> list[str]:
    """Python's arguments for a part. Without ``matrices``, it generates its own."""
    line, files = PARTS[name]
    module, *words = (str(petsc) if x == "PETSC" else x for x in shlex.split(line))
    if matrices and files is not None:
        words += [
            "--matrices",
            str(matrices),
            *["--only"] * bool(files),
            *files.split(),
        ]
    return ["-m", f"benchmarks.{module}".removesuffix(".__main__"), *words]


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.all", description=__doc__)
    option = parser.add_argument
    option("--only", nargs="+", choices=PARTS, default=list(PARTS), help="these parts")
    option("--matrices", type=Path, metavar="FOLDER", help="the public matrices")
    option("--petsc", type=Path, default=ROOT / ".venv-petsc", help="its environment")
    option("--output", type=Path, default=Path("benchmark-results"), metavar="FOLDER")
    option("--minutes", type=float, default=15, help="after which a part is ended")
    option("--list", action="store_true", help="print the commands, and run nothing")
    args = parser.parse_args()
    matrices, verdicts = args.matrices and args.matrices.absolute(), []
    for name in args.only:
        arguments = command(name, matrices, args.petsc.absolute())
        if args.list:
            print(f"{name:<12} python {shlex.join(arguments)}")
            continue
        args.output.mkdir(parents=True, exist_ok=True)
        start, log = time.monotonic(), args.output / f"{name}.md"
        with log.open("w") as output:
            print("python", shlex.join(arguments), file=output, flush=True)
            python = [sys.executable, "-u", *arguments]
            verdicts.append(run_limited(python, 60 * args.minutes, output))
        line = f"{name:<12} {verdicts[-1]:<9} {time.monotonic() - start:5.0f} s  {log}"
        print(line, flush=True)
        with (args.output / "summary.txt").open("a") as summary:
            print(line, file=summary)
    return int(any(verdict != "passed" for verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main())
