"""Predict the paper's weak scaling on DGX H100s: make bench-gpu-scaling. It needs no GPU.

The graph is R-MAT of scale 20 + log2 of the GPUs. Each is really generated, cut and planned
for, as a loop's. The device's time is the selector's price for that plan. The host's is
measured by `gpu_host`, and is added in full, though a device works through some of it.
"""

from __future__ import annotations

import argparse

import dask_distspmm as dsp
from benchmarks import command, gpu_host
from benchmarks.matrices import rmat
from dask_distspmm.array.prepare import rebalanced_for
from dask_distspmm.array.shares import layout_of, request_for
from dask_distspmm.plan.network import Network
from dask_distspmm.plan.selector import Wishes, select_fixed
from dask_distspmm.runtime.cluster.state import ClusterState
from dask_distspmm.runtime.operands import Operand


def plan_of_a_hop(scale: int, network: Network) -> dsp.Plan:
    """For 128 float32 columns, for which every loop is priced."""
    cluster = ClusterState.imagining(network)
    A = rebalanced_for(Operand.of(dsp.from_scipy(rmat(scale))), cluster)
    request = request_for(A, layout_of(A, network.workers), cluster, Wishes(), True)
    planned = request.planned()
    return select_fixed(planned.problem, request.wishes, planned.own)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=int, default=20, help="on one GPU")
    parser.add_argument(
        "--doublings", type=int, default=4, help="of the GPUs; 4 take 16 GiB"
    )
    options = parser.parse_args()
    dgx = dsp.Topology.preset("dgx-h100", 1)
    print(f"Predictions for a hop. The host is {command.processor()}.\n")
    print(
        "| GPUs | Scale | Between nodes, MB | Within, MB | Moves | Device, ms ", end=""
    )
    print("| Host, ms | Hop, ms | Efficiency |")
    for n in range(options.doublings + 1):
        gpus = 1 << n
        sizes = (min(gpus, dgx.workers),) * max(gpus // dgx.workers, 1)
        network = Network(sizes, dgx.between, dgx.within, dgx.speeds)
        plan = plan_of_a_hop(options.scale + n, network)
        move = plan.choices["move"].value
        seconds = plan.seconds + (host := gpu_host.measure(sizes, move).seconds)
        if not n:
            alone = seconds
        sent = (plan.bytes_between_nodes, plan.bytes_within_nodes)
        cells = [gpus, options.scale + n, *(f"{x / 1e6:,.0f}" for x in sent), move]
        cells += [f"{1e3 * x:.2f}" for x in (plan.seconds, host, seconds)]
        print(*("", *cells, f"{alone / seconds:.0%}", ""), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
