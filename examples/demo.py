"""Multiply on a local cluster, check against SciPy, and time it beside stock Dask.

Then run a loop of products, written in plain Dask.

With ``--wait``, the cluster and its dashboard stay up until Enter is pressed.
"""

import statistics
import sys
import time
from functools import partial
from urllib.parse import urljoin

import dask
import dask.array as da
import numpy as np
import scipy.sparse as sp
from distributed import Client, wait

import dask_distspmm as dsp

NODES, NEIGHBOURS, FEATURES, HOPS = 200_000, 15, 128, 30


def graph():
    """A weighted graph whose nodes link to others of similar number."""
    rng = np.random.default_rng(0)
    rows = np.arange(NODES).repeat(NEIGHBOURS)
    columns = (rows + rng.integers(-5000, 5000, len(rows))) % NODES
    return sp.csr_matrix((rng.random(len(rows), "f4"), (rows, columns)), (NODES, NODES))


def katz(A, start):
    """Katz centrality. On Dask arrays the loop is lazy, and runs as one fused chain."""
    x = start
    for _ in range(HOPS):
        x = 0.1 * (A @ x) + start
    return x


def timed(product, expected):
    """Median seconds to build and persist, after a first run that is checked."""
    np.testing.assert_allclose(product().compute(), expected, rtol=1e-5)
    seconds = []
    for _ in range(3):
        time.sleep(0.2)  # for the workers to forget the last result
        start = time.perf_counter()
        wait(product().persist())
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def main():
    dask.config.set({"distributed.admin.large-graph-warning-threshold": "1GB"})
    settings = {"threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=2, **settings) as client:
        M = graph()
        A = dsp.prepare(M)
        rng = da.random.default_rng(0)
        B = rng.random((NODES, FEATURES), np.float32, chunks=(NODES // 4, -1)).persist()
        expected = M @ B.compute()
        print(f"{M.nnz:,} nonzeros times {FEATURES} columns, on 2 worker processes")
        page = urljoin(client.dashboard_link, "distspmm")
        print(f"Dashboard: {page}", flush=True)

        ours = timed(lambda: da.matmul(A, B), expected)
        # Stock da.matmul fails on SciPy chunks. `dot` works, and may prefer a whole B.
        forms = [B, B.rechunk(-1).persist()]
        with dask.config.set({"distspmm.rewrite": False}):
            stock = min(timed(partial(A.dot, form), expected) for form in forms)

        print(f"stock Dask's fastest A.dot(B):  {stock * 1e3:6.0f} ms")
        ratio = f"({stock / ours:.1f}x)"
        print(f"dask_distspmm, da.matmul(A, B): {ours * 1e3:6.0f} ms {ratio}")

        ones = da.ones(NODES, dtype="f4", chunks=A.chunks[:1]).persist()
        loop = timed(partial(katz, A, ones), katz(M, ones.compute()))
        print(
            f"{HOPS} hops of a plain Dask loop:   {loop * 1e3:6.0f} ms, on one column"
        )
        print("All three match SciPy.")
        if "--wait" in sys.argv:
            input(f"See {page}, then press Enter to stop the cluster. ")
        else:
            print("To keep the dashboard open afterwards, run this with --wait.")


if __name__ == "__main__":
    main()
