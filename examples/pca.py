"""Principal components of a cells-by-genes matrix, which stays sparse throughout."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import scipy.linalg
import scipy.sparse as sp

import dask_distspmm as dsp


def pca(path, components, key=None):
    """Each cell's scores, each gene's loadings, and each component's variance."""
    X = dsp.prepare(dsp.read(path, key=key))
    U, s, Vt = dsp.svd(X, components, center=True)
    return U * s, Vt.T, s**2 / (X.shape[0] - 1)


def demonstrate(components):
    import anndata

    rng = np.random.default_rng(0)
    rates = rng.gamma(0.2, size=(8, 300))[rng.integers(8, size=2000)]
    X = np.log1p(rng.poisson(rates))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cells.h5ad")
        anndata.AnnData(sp.csr_matrix(X)).write_h5ad(path)
        scores, _, variances = pca(path, components)
    expected = scipy.linalg.svdvals(X - X.mean(axis=0))[:components] ** 2 / 1999
    np.testing.assert_allclose(variances, expected, rtol=1e-3)
    np.testing.assert_allclose(scores.var(axis=0, ddof=1), expected, rtol=1e-3)
    print(f"The variances of {components} components of 2,000 cells match SciPy.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="an .h5ad file or an AnnData store")
    parser.add_argument("--key", help="the matrix, if not X: raw/X or a layer")
    parser.add_argument("--components", type=int, default=8)
    parser.add_argument("--output", help="a new zarr array for the scores")
    options = parser.parse_args()
    if options.path is None:
        demonstrate(options.components)
    else:
        scores, _, variances = pca(options.path, options.components, options.key)
        print("Variances:", variances.compute())
        if options.output:
            scores.rechunk(scores.chunksize).to_zarr(options.output)
