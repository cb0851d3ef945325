"""Dense rows that cross between nodes in one product, as `plan` counts them."""

from __future__ import annotations

import argparse
import time
from typing import Any

import dask.array as da

import dask_distspmm as dsp
from benchmarks import command
from benchmarks.timing import table

#: Matrices of more nonzeros aren't reordered, to save METIS's time.
_MOST_REORDERED = 10**7


def plan(
    A: Any, topology: dsp.Topology, columns: int = 128, **options: Any
) -> dsp.Plan:
    B = da.empty((A.shape[1], columns), dtype="f4", chunks=-1)
    return dsp.plan(A, B, topology, **options)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.traffic", description=__doc__
    )
    _, matrices = command.start(parser)
    topology, row = dsp.Topology(4, 4), 128 * 4
    rows, options = [], {"stages": 2, "granularity": "fine"}
    for name, M in matrices.items():
        plans = [plan(M, topology, move=move, **options) for move in ("rows", "both")]
        if M.shape[0] == M.shape[1] and M.nnz < _MOST_REORDERED:
            reordered = dsp.reorder(M, topology)[0]
            plans.append(plan(reordered, topology, move="both", **options))
        counts = [plans[0].bytes_of_all_gather, *(p.bytes_between_nodes for p in plans)]
        rows.append([name, *(f"{n // row:,}" for n in counts), ""][:5])
    ways = ["All-gather", "Needed rows", "With partial sums", "After `reorder`"]
    table(["Rows between 4 nodes", *ways], rows)

    print(f"Predictions for {name} on dgx-h100 nodes")
    for nodes in (1, 8, 64):
        start = time.perf_counter()
        p = plan(M, dsp.Topology.preset("dgx-h100", nodes))
        chose = ", ".join(f"{k} {c.value}" for k, c in p.choices.items())
        print(
            f"  {8 * nodes} GPUs: {p.bytes_between_nodes / 1e6:,.0f} MB between nodes, "
            f"{p.bytes_within_nodes / 1e6:,.0f} within, {p.n_tasks:,} tasks, "
            f"{p.seconds:.2f} s; {chose}; planned in {time.perf_counter() - start:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
