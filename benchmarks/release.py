"""Products and `svd` on two workers, beside those of another commit of this repository.

Each side has its own process and cluster. Both stay up, and take short turns.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import multiprocessing
import statistics
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Mapping
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks import command
from benchmarks.timing import Times, by_scipy, check, operand, report

ROOT = Path(__file__).parents[1]
VALUES = 16
CASES = {"16 columns": 16, "128 columns": 128, f"svd for {VALUES} values": None}
#: In each side's process: its client, and what it is timing.
_side: dict[str, Any] = {}


def _start(root: str) -> None:
    """Start a cluster on the package under ``root``. Workers inherit ``sys.path``."""
    sys.path.insert(0, root)
    import dask

    import dask_distspmm as dsp
    from benchmarks import products

    dask.config.set({"distributed.admin.large-graph-warning-threshold": "1GB"})
    if hasattr(dsp, "spmd"):
        dask.config.set({"distspmm.progress": False})
    client = _side["client"] = products.two_workers()
    folders = client.run(lambda: __import__("dask_distspmm").__path__[0]).values()
    assert {*folders, *dsp.__path__} == {f"{root}/dask_distspmm"}


def _stop() -> None:
    _side["client"].close()


def _warm_up(M: Any, columns: int | None) -> Any:
    """Set up what `_turn` times. Returns the singular values, or checks the product."""
    import dask.array as da
    import scipy.sparse as sp

    import dask_distspmm as dsp
    from benchmarks import products

    client = _side["client"]
    cut = partial(products.row_chunks, parts=products.WORKERS, client=client)
    A = dsp.prepare(cut(M, convert=sp.csr_matrix))
    _side["settle"] = partial(products.settle, client)
    if columns is None:
        _side["run"] = lambda: dsp.svd(A, VALUES, tol=0.03)
        return _side["run"]()[1].compute()
    X = operand(M.shape[1], columns)
    B = cut(X, convert=np.array)
    _side["run"] = partial(products.persisted, da.matmul, A, B, True)
    _side["settle"]()
    return check("the product", _side["run"](), by_scipy(M, X))


def _turn(runs: int) -> list[float]:
    times = []
    for _ in range(runs):
        _side["settle"]()
        start = perf_counter()
        result = _side["run"]()
        times.append(perf_counter() - start)
        del result
    return times


def _race(
    sides: Mapping[str, Executor], M: Any, columns: int | None, turns: int
) -> Times:
    values = [side.submit(_warm_up, M, columns).result() for side in sides.values()]
    if columns is None:
        np.testing.assert_allclose(*values, rtol=1e-2, atol=1e-3 * values[0][0])
    times: dict[str, list[float]] = {name: [] for name in sides}
    for name in list(sides) * turns:
        times[name] += sides[name].submit(_turn, 3 if columns else 1).result()
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.release", description=__doc__
    )
    parser.add_argument("--commit", default="HEAD", help="what to compare with")
    parser.add_argument("--svd", action="store_true", help="time nothing else")
    args, matrices = command.start(parser)
    archive = ["git", "archive", "--end-of-options", args.commit, "dask_distspmm"]
    if not (files := subprocess.run(archive, cwd=ROOT, stdout=subprocess.PIPE).stdout):
        parser.error(f"git has no package at {args.commit!r}")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        with tarfile.open(fileobj=io.BytesIO(files)) as tar:
            tar.extractall(folder, filter="data")
        sides, spawn = {}, multiprocessing.get_context("spawn")
        for name, root in {"this tree": str(ROOT), args.commit: folder}.items():
            sides[name] = stack.enter_context(ProcessPoolExecutor(1, spawn))
            sides[name].submit(_start, root).result()
            stack.callback(sides[name].submit, _stop)
        for title, columns in list(CASES.items())[-1 if args.svd else 0 :]:
            times = {
                name: _race(sides, M, columns, args.repeats)
                for name, M in matrices.items()
            }
            report(f"2 worker processes, {title}", times, [tuple(sides)])


if __name__ == "__main__":
    main()
