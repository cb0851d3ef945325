"""PageRank of a directed graph, iterated on the workers until it has converged."""

import argparse
import tempfile
from pathlib import Path

import dask.array as da
import numpy as np
import scipy.sparse as sp
from distributed import Client

import dask_distspmm as dsp


def pagerank(edges):
    return dsp.csgraph.pagerank(dsp.read(edges), tol=1e-10)


def demonstrate():
    pairs = np.random.default_rng(0).integers(1000, size=(4000, 2))
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(path := Path(folder, "edges.txt"), pairs, "%d")
        ranks = pagerank(path).compute()
    links = sp.csr_array((np.ones(len(pairs)), pairs.T), (1000, 1000))
    walk = links.T @ sp.diags_array(1 / np.maximum(links.sum(axis=1), 1))
    exact = sp.linalg.spsolve((sp.eye_array(1000) - 0.85 * walk).tocsc(), np.ones(1000))
    np.testing.assert_allclose(ranks, exact / exact.sum(), rtol=1e-6)
    print("The ranks of 1,000 pages match SciPy.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("edges", nargs="?", help="an edge list: text, CSV or Parquet")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--output", help="a new zarr array for the result")
    options = parser.parse_args()
    with Client(n_workers=options.workers, dashboard_address="127.0.0.1:0"):
        if options.edges is None:
            demonstrate()
        elif options.output:
            ranks = pagerank(options.edges)
            ranks.rechunk(ranks.chunksize).to_zarr(options.output)
        else:
            print("The first ten:", da.argtopk(pagerank(options.edges), 10).compute())
