"""Time products, loops, a fused chain and `cg` on GPU workers. `gpu_check` runs this.

The same work is done by one worker alone, by two that share its card, and by one on every
card. Each result is checked, and so is that a loop's rows go by CUDA IPC.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import json
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse as sp
from distributed import Client, futures_of

import dask_distspmm as dsp
from benchmarks import gpu_workers
from benchmarks.matrices import graph, load, walk
from benchmarks.timing import by_scipy, check, in_memory, medians, operand
from dask_distspmm.kernels.cuda.soundness import dropped
from dask_distspmm.runtime.spmd.share import context_of

HOPS, COLUMNS, RTOL = 20, 128, 1e-8
#: So many columns of a chain are checked. Each takes SciPy all the hops.
_CHECKED = 4


class Case:
    """A square matrix as a random walk, and a system with its graph's Laplacian."""

    def __init__(self, M: sp.csr_array) -> None:
        self.walk = walk(M).astype("f4")
        self.X = operand(M.shape[1], COLUMNS)
        self.one_hop, self.all_hops = by_scipy(self.walk, self.X), self.X[:, :_CHECKED]
        for _ in range(HOPS):
            self.all_hops = self.walk @ self.all_hops
        edges = graph(M)
        self.system = sp.csr_array(sp.diags_array(edges.sum(1) + 1) - edges)
        self.b = operand(M.shape[0], 1, "f8")[:, 0]


def _walk(A: Any, X: Any) -> tuple[Any, float, int]:
    """One hop's result, the seconds for each of some more, and how many ranks used IPC."""
    first = A @ X
    A.allreduce(first[:1].sum())  # which waits for the device
    start = time.perf_counter()
    for _ in range(HOPS):
        last = A @ X
    A.allreduce(last[:1].sum())
    seconds, comm = (time.perf_counter() - start) / HOPS, context_of(A).comm
    maps = bool(comm.outboxes and comm.outboxes.mapped and not comm.sent)
    return first, A.allreduce(seconds, "max"), A.allreduce(int(maps))


class Timings:
    """Each method gives seconds."""

    def __init__(self, client: Client, case: Case) -> None:
        self.client, self.case, self.workers = client, case, len(client.nthreads())
        self.A = dsp.prepare(dsp.to_gpu(case.walk))
        self.B = in_memory(dsp.place(dsp.to_gpu(case.X), self.A))

    def product(self, **options: Any) -> float:
        def run() -> da.Array:
            return in_memory(dsp.matmul(self.A, self.B, **options))

        check("a product", dsp.to_cpu(run()), self.case.one_hop)
        if self.workers > 1 and not self._report().measured.traffic.any():
            raise AssertionError("nothing was exchanged")
        return self._seconds(run)

    def hop(self) -> float:
        result, seconds, mapping = dsp.spmd(_walk, self.A, self.B)
        check("spmd", dsp.to_cpu(result), self.case.one_hop)
        if self.workers > 1 and mapping < self.workers:
            raise AssertionError("rows were sent, and not read through CUDA IPC")
        return float(seconds)

    def chain(self) -> float:
        def run() -> da.Array:
            x = self.B
            for _ in range(HOPS):
                x = dsp.matmul(self.A, x, fuse=True)
            return in_memory(x)

        check("the chain", dsp.to_cpu(run()[:, :_CHECKED]), self.case.all_hops)
        if self._report().kind != "loop":
            raise AssertionError("the chain wasn't fused")
        return self._seconds(run)

    def solve(self) -> float:
        system, b = self.case.system, self.case.b
        operands = dsp.prepare(dsp.to_gpu(system)), in_memory(dsp.to_gpu(b))
        run = partial(dsp.cg, *operands, rtol=RTOL)
        residual = system @ dsp.to_cpu(run()).compute() - b
        if not np.linalg.norm(residual) <= 2 * RTOL * np.linalg.norm(b):
            raise AssertionError("cg's residual is too large")
        return self._seconds(run)

    def _seconds(self, run: Callable[[], da.Array]) -> float:
        """Each result has to be gone before the next run, or Dask would give it back."""
        keys = {future.key for future in futures_of(run())}

        def settle() -> None:
            deadline = time.monotonic() + 10
            while not keys.isdisjoint(self.client.who_has()):
                if time.monotonic() > deadline:
                    raise TimeoutError("a result stays in memory")
                gc.collect()
                time.sleep(0.01)

        settle()
        return medians({"": run}, 1, settle)[""]

    def _report(self) -> dsp.Report:
        return dsp.reports(self.client)[-1]

    def milliseconds(self) -> dict[str, float | None]:
        """None for what fails."""
        runs = {"a product": self.product}
        if self.workers > 1:
            runs["by tiles"] = partial(self.product, granularity="coarse", move="rows")
            runs["by rows"] = partial(self.product, granularity="fine", move="rows")
            runs["by sums"] = partial(self.product, move="sums")
        runs |= {"a hop of spmd": self.hop, "a chain": self.chain, "cg": self.solve}
        row = dict.fromkeys(runs)
        for name, run in runs.items():
            try:
                row[name] = 1e3 * run()
            except Exception:
                traceback.print_exc()
        return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=Path, required=True, help="for the workers")
    parser.add_argument("--matrices", type=Path)
    parser.add_argument("--scale", type=int, default=20)
    options = parser.parse_args()
    cards = gpu_workers.visible_cards()
    clusters = {"1 worker": cards[:1], "2 workers on one card": cards[:1] * 2}
    clusters |= {f"{len(cards)} cards": cards} if cards[1:] else {}
    logs = {x: options.logs / f"workers-timed-{n}.log" for n, x in enumerate(clusters)}
    with contextlib.ExitStack() as stack:
        files = {
            name: stack.enter_context(gpu_workers.started(each, "tcp", logs[name]))
            for name, each in clusters.items()
        }
        matrices = load(options.matrices, ["mesh_wave"], max(options.scale - 2, 8))
        cases = {n: Case(M) for n, M in matrices.items() if M.shape[0] == M.shape[1]}
        gc.freeze()  # or each collection would walk through all that has been imported
        # None is timed while another is still starting.
        addresses = {
            name: gpu_workers.address(files[name], len(each), logs[name])
            for name, each in clusters.items()
        }
        for matrix, case in cases.items():
            for name, address in addresses.items():
                with Client(address) as client:
                    row = Timings(client, case).milliseconds()
                    if any((failed := client.run(dropped)).values()):
                        raise SystemExit(f"these kernels failed their checks: {failed}")
                print(json.dumps({f"{matrix}, {name}": row}), flush=True)


if __name__ == "__main__":
    main()
