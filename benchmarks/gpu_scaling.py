"""Predict the paper's weak scaling on DGX H100s: make bench-gpu-scaling. It needs no GPU.

The graph is R-MAT of scale 20 + log2 of the GPUs. Each is really generated, cut and planned
for, as a loop's. The device's time is the selector's price for that plan. The host's is
what `gpu_host` has measured. It is added in full, though a device works through some of it.
"""

from __future__ import annotations

import argparse

import dask.array as da
import scipy.sparse as sp

import dask_distspmm as dsp
from benchmarks.matrices import rmat
from dask_distspmm.array.prepare import Form, rebalanced_for, with_statistics
from dask_distspmm.array.shares import layout_of, request_for
from dask_distspmm.plan.network import Network
from dask_distspmm.plan.selector import Wishes, select_fixed
from dask_distspmm.runtime.cluster.state import ClusterState
from dask_distspmm.runtime.operands import Operand


def plan_of_a_hop(scale: int, network: Network) -> dsp.Plan:
    """The plan for 128 float32 columns, the width at which every loop is priced."""
    cluster = ClusterState.imagining(network)
    cut = rebalanced_for(Operand.of(dsp.from_scipy(rmat(scale))), cluster)
    blocks = da.Array(
        cut.graph, cut.name, cut.chunks, meta=sp.csr_array((0, 0), dtype="f4")
    )
    A = Operand.of(with_statistics(blocks, Form(cut.dtype)))
    request = request_for(A, layout_of(A, network.workers), cluster, Wishes(), True)
    planned = request.planned()
    return select_fixed(planned.problem, request.wishes, planned.own)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=int, default=20, help="on one GPU")
    parser.add_argument(
        "--doublings", type=int, default=4, help="of the GPUs; 4 take 14 GiB"
    )
    parser.add_argument(
        "--host-ms",
        type=float,
        nargs=2,
        default=[0.19, 0.41],
        help="for a hop on one node and on several; `make bench-gpu-host` measures them",
    )
    options = parser.parse_args()
    dgx = dsp.Topology.preset("dgx-h100", 1)
    print("Predictions for a hop\n")
    print("| GPUs | Scale | Between nodes, MB | Within, MB | Device, ms ", end="")
    print("| Hop, ms | Efficiency |")
    for n in range(options.doublings + 1):
        gpus = 1 << n
        sizes = (min(gpus, dgx.workers),) * max(gpus // dgx.workers, 1)
        network = Network(sizes, dgx.between, dgx.within, dgx.speeds)
        plan = plan_of_a_hop(options.scale + n, network)
        # A GPU that is alone is never waited for, so it hides the host's time.
        seconds = plan.seconds + (gpus > 1) * options.host_ms[len(sizes) > 1] / 1e3
        if not n:
            alone = seconds
        sent = (plan.bytes_between_nodes, plan.bytes_within_nodes)
        cells = [gpus, options.scale + n, *(f"{x / 1e6:,.0f}" for x in sent)]
        cells += [f"{1e3 * x:.2f}" for x in (plan.seconds, seconds)]
        cells.append(f"{alone / seconds:.0%}")
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
