"""Products on two workers, beside those of another commit of this repository."""

from __future__ import annotations

import argparse
import io
import statistics
import subprocess
import sys
import tarfile
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import command
from benchmarks.timing import Times, apart, by_scipy, operand, race, report

ROOT = Path(__file__).parents[1]
TURNS = 3


def _times(root: str, matrices: dict[str, Any], repeats: int) -> dict[Any, float]:
    """With the package under ``root``, which the workers' path gets from this one."""
    sys.path.insert(0, root)
    import dask.array as da
    import numpy as np
    import scipy.sparse as sp

    import dask_distspmm as dsp
    from benchmarks import products

    times = {}
    with products.two_workers() as client:
        folders = client.run(lambda: __import__("dask_distspmm").__path__[0]).values()
        assert {*folders, *dsp.__path__} == {f"{root}/dask_distspmm"}
        cut = partial(products.row_chunks, parts=products.WORKERS, client=client)
        for name, M in matrices.items():
            A = dsp.prepare(cut(M, convert=sp.csr_matrix))
            for columns in products.WIDTHS:
                X = operand(M.shape[1], columns)
                B = cut(X, convert=np.array)
                run = {root: partial(products.persisted, da.matmul, A, B, True)}
                (settle := partial(products.settle, client))()
                times[columns, name] = race(run, by_scipy(M, X), repeats, settle)[root]
    return times


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.release", description=__doc__
    )
    parser.add_argument("--commit", default="HEAD", help="what to compare with")
    args, matrices = command.start(parser)
    archive = ["git", "archive", "--end-of-options", args.commit, "dask_distspmm"]
    if not (files := subprocess.run(archive, cwd=ROOT, stdout=subprocess.PIPE).stdout):
        parser.error(f"git has no package at {args.commit!r}")
    found = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        with tarfile.open(fileobj=io.BytesIO(files)) as tar:
            tar.extractall(folder, filter="data")
        roots = {"this tree": str(ROOT), args.commit: folder}
        for label in list(roots) * TURNS:
            for case, t in apart(_times, roots[label], matrices, args.repeats).items():
                found[*case, label].append(t)
    for columns in sorted({case[0] for case in found}):
        times: dict[str, Times] = {
            name: {n: statistics.median(found[columns, name, n]) for n in roots}
            for name in matrices
        }
        report(f"2 worker processes, {columns} columns", times, [tuple(roots)])


if __name__ == "__main__":
    main()
