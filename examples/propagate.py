"""Smooth node features over a graph: k hops with the normalised adjacency of a GCN."""

import argparse
import tempfile
from pathlib import Path

import dask.array as da
import numpy as np
import scipy.sparse as sp

import dask_distspmm as dsp


def propagate(edges, hops, features=None):
    """``(D^-1/2 (A + I) D^-1/2)^hops @ X``, with random features if none are given."""
    shape = None if features is None else (len(features),) * 2
    A = dsp.read(edges, shape=shape, duplicates="max").persist()
    A = (np.maximum(A, A.T) + sp.eye_array(A.shape[0], dtype=A.dtype)).persist()
    d = A.sum(axis=1) ** -0.5
    S = dsp.prepare(d[:, None] * A * d)
    if features is None:
        X = da.random.default_rng(0).random((S.shape[0], 16), chunks=(S.chunks[0], -1))
    else:
        X = da.from_array(features, chunks=(S.chunks[0], -1))
    for _ in range(hops):
        X = S @ X
    return X


def demonstrate(hops):
    rng = np.random.default_rng(0)
    pairs, X = rng.integers(1000, size=(5000, 2)), rng.random((1000, 3))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "edges.csv")
        np.savetxt(path, pairs, "%d", ",", header="source,target", comments="")
        result = propagate(path, hops, X).compute()
    A = sp.csr_array((np.ones(5000), pairs.T), (1000, 1000))
    A = (A + A.T > 0) + sp.eye_array(1000)
    D = sp.diags_array(A.sum(axis=1) ** -0.5)
    for _ in range(hops):
        X = D @ A @ D @ X
    np.testing.assert_allclose(result, X)
    print(f"The features of 1,000 nodes after {hops} hops match SciPy.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("edges", nargs="?", help="an edge list: text, CSV or Parquet")
    parser.add_argument("--features", help="a .npy file with a row for each node")
    parser.add_argument("--hops", type=int, default=3)
    parser.add_argument("--output", help="a new zarr array for the result")
    options = parser.parse_args()
    if options.edges is None:
        demonstrate(options.hops)
    else:
        given = np.load(options.features, "r") if options.features else None
        X = propagate(options.edges, options.hops, given)
        if options.output:
            X.rechunk(X.chunksize).to_zarr(options.output)
        else:
            print(X[:5].compute())
