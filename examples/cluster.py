"""Spectral clustering of a graph: k-means on the leading eigenvectors of its adjacency."""

import argparse
import tempfile
from pathlib import Path

import dask.array as da
import numpy as np
import scipy.sparse as sp

import dask_distspmm as dsp


def k_means(A, points):
    """Label the points by k-means. Under `spmd`, each worker gets its own points."""
    points /= np.linalg.norm(points, axis=1, keepdims=True).clip(1e-12)
    k, centres, nearest = points.shape[1], [], np.full(len(points), 9.0)
    for _ in range(k):  # start each centre at the point farthest from the earlier ones
        farthest = nearest == A.allreduce(nearest.max(initial=0), "max")
        chooser = A.allreduce(A.rank if farthest.any() else A.ranks, "min")
        own = points[farthest.argmax()] if A.rank == chooser else np.zeros(k)
        centres.append(A.allreduce(own))
        nearest = np.minimum(nearest, ((points - centres[-1]) ** 2).sum(axis=1))
    centres, labels = np.array(centres), np.full(len(points), -1)
    for _ in range(300):
        before = labels
        labels = ((centres**2).sum(axis=1) - 2 * points @ centres.T).argmin(axis=1)
        if not A.allreduce((labels != before).sum()):
            break
        members = np.eye(k)[labels].T
        counts = A.allreduce(members.sum(axis=1, keepdims=True))
        np.divide(A.allreduce(members @ points), counts, out=centres, where=counts > 0)
    return labels


def cluster(edges, k):
    """Return each vertex's cluster, and the k leading eigenvalues."""
    A = dsp.read(edges, symmetric=True, duplicates="max").persist()
    degrees = dsp.sum(A, axis=1)
    # Adding the mean degree keeps tiny components from each taking a cluster.
    d = (degrees + degrees.mean()) ** -0.5
    S = dsp.prepare(dsp.scale(A, rows=d, cols=d))
    values, vectors = dsp.eigsh(S, k, "LA", tol=1e-6)
    return dsp.spmd(k_means, S, vectors), values


def demonstrate():
    rng, groups = np.random.default_rng(0), np.arange(1200) % 4
    pairs = rng.integers(1200, size=(60_000, 2))
    inside = groups[pairs[:, 0]] == groups[pairs[:, 1]]
    pairs = pairs[inside | (rng.random(len(pairs)) < 0.05)]
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(path := Path(folder, "edges.txt"), pairs, "%d")
        labels, values = cluster(path, 4)
    assert len(set(zip(labels.compute(), groups, strict=True))) == 4
    assert len(da.unique(labels).compute()) == 4
    A = sp.csr_array((np.ones(len(pairs)), pairs.T), (1200, 1200))
    degrees = (A := A + A.T > 0).sum(axis=1)
    D = sp.diags_array((degrees + degrees.mean()) ** -0.5)
    np.testing.assert_allclose(values, sp.linalg.eigsh(D @ A @ D, 4, which="LA")[0])
    print("It has found the 4 groups of 1,200 nodes, and the eigenvalues match SciPy.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("edges", nargs="?", help="an edge list: text, CSV or Parquet")
    parser.add_argument("--clusters", type=int, default=8)
    parser.add_argument("--output", help="a new zarr array for each node's cluster")
    options = parser.parse_args()
    if options.edges is None:
        demonstrate()
    else:
        labels = cluster(options.edges, options.clusters)[0]
        if options.output:
            labels.rechunk(labels.chunksize).to_zarr(options.output)
        else:
            print("The clusters' sizes:", np.bincount(labels.compute()))
