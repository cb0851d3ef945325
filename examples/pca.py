"""From a file of counts to principal components. The matrix stays sparse throughout."""

import argparse
import tempfile
from pathlib import Path

import anndata
import dask
import numpy as np
import pandas as pd
import scipy.linalg
import scipy.sparse as sp

import dask_distspmm as dsp


def pca(path, components, key=None, min_genes=10, top_genes=2000):
    """An AnnData of the kept cells and genes, by their numbers in the file."""
    X = dsp.read(path, key=key)
    cells = np.flatnonzero((np.count_nonzero(X, axis=1) >= min_genes).compute())
    X = X[cells].astype("f4")
    X = np.log1p(X * (1e4 / X.sum(axis=1, keepdims=True)))
    genes = np.sort(np.argsort(-X.var(axis=0).compute())[:top_genes])
    X = dsp.prepare(X[:, genes])

    U, s, Vt = dsp.svd(X, components, center=True)
    loadings, variances = dask.compute(Vt.T, s**2 / (len(cells) - 1))
    obs, var = (pd.DataFrame(index=numbers.astype(str)) for numbers in (cells, genes))
    results = {"obsm": {"X_pca": U * s}, "varm": {"PCs": loadings}}
    return anndata.AnnData(X, obs, var, {"pca": {"variance": variances}}, **results)


def demonstrate(components):
    rng = np.random.default_rng(0)
    rates = rng.gamma(0.2, size=(8, 300))[rng.integers(8, size=2000)]
    counts = rng.poisson(rates * rng.random((2000, 1)))
    with tempfile.TemporaryDirectory() as folder:
        path, output = Path(folder, "counts.h5ad"), Path(folder, "pca.h5ad")
        anndata.AnnData(sp.csr_matrix(counts)).write_h5ad(path)
        pca(path, components, top_genes=200).write_h5ad(output)
        saved = anndata.read_h5ad(output)
    X = counts[(counts > 0).sum(axis=1) >= 10]
    X = np.log1p(1e4 * X / X.sum(axis=1, keepdims=True))
    X = X[:, np.argsort(-X.var(axis=0))[:200]]
    expected = scipy.linalg.svdvals(X - X.mean(axis=0))[:components] ** 2 / (len(X) - 1)
    np.testing.assert_allclose(saved.uns["pca"]["variance"], expected, rtol=1e-3)
    np.testing.assert_allclose(saved.obsm["X_pca"].var(0, ddof=1), expected, rtol=1e-3)
    print(f"The variances of {components} components of {len(X):,} cells match SciPy.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="an .h5ad file or an AnnData store")
    parser.add_argument("--key", help="the counts, if not X: raw/X or a layer")
    parser.add_argument("--components", type=int, default=8)
    parser.add_argument("--output", help="a new AnnData store, in zarr")
    options = parser.parse_args()
    if options.path is None:
        demonstrate(options.components)
    else:
        data = pca(options.path, options.components, options.key)
        print("Variances:", data.uns["pca"]["variance"])
        if options.output:
            data.write_zarr(options.output)
