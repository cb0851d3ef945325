"""From a file of counts to components and marker genes. The matrix is never in memory."""

import argparse
import tempfile
from pathlib import Path

import anndata
import dask
import h5py
import matplotlib
import numpy as np
import pandas as pd
import scanpy as sc
import scipy.sparse as sp
import scipy.stats
from distributed import Client

import dask_distspmm as dsp


def normalised(path, raw=False):
    """Return log-normalised counts as a lazy AnnData. Each pass reads the file again."""
    where = "raw/" if raw else ""
    with h5py.File(path) as file:
        obs, var = (anndata.io.read_elem(file[key]) for key in ("obs", where + "var"))
    X = dsp.read(path, key=where + "X", chunks="32MiB").astype("f4")
    data = anndata.AnnData(dsp.asarray(X, kind=sp.csr_matrix), obs, var)
    sc.pp.normalize_total(data, target_sum=1e4)
    sc.pp.log1p(data)
    return data


def add_pca(data, components, top_genes):
    """Do the work of `sc.pp.scale` and `sc.pp.pca` without making the matrix dense."""
    sc.pp.highly_variable_genes(data, n_top_genes=top_genes)
    X = data.X[:, data.var["highly_variable"].to_numpy()]
    U, s, _ = dsp.svd(X, components, center=True, scale=True)
    data.obsm["X_pca"], variance = dask.compute(U * s, s**2 / (data.n_obs - 1))
    data.uns["pca"] = {"variance": variance}


def group_sums(members, X):
    """Pseudobulk. ``members`` has a row for each group, with ones for its cells."""
    return dsp.to_dense(dsp.matmul(members, X))


def t_scores(members, X):
    """Welch's t of each group against the other cells, in one pass for all groups."""
    X = X.astype("f8")
    inside = [members.sum(axis=1)[:, None]]
    inside += dask.compute(group_sums(members, X), group_sums(members, X**2))

    def moments(n, sums, squares):
        return sums / n, np.sqrt((squares - sums**2 / n).clip(0) / (n - 1)), n

    both = *moments(*inside), *moments(*(x.sum(axis=0) - x for x in inside))
    return np.nan_to_num(scipy.stats.ttest_ind_from_stats(*both, equal_var=False)[0])


def rank_sums(chunk, members):
    """Sum each group's ranks, for a chunk of whole genes. Only nonzeros are sorted."""
    genes, cells = chunk.tocsc().astype("f8"), chunk.shape[0]
    genes.eliminate_zeros()
    # A gene's zeros all tie at the rank (zeros + 1) / 2. Each nonzero is replaced by its
    # rank minus that one, so that the matrix stays sparse.
    zeros = cells - np.diff(genes.indptr)
    for n, values in enumerate(np.split(genes.data, genes.indptr[1:-1])):
        values[:] = scipy.stats.rankdata(values) + (zeros[n] - 1) / 2
    return (members @ genes).toarray() + np.outer(members.sum(axis=1), (zeros + 1) / 2)


def wilcoxon_scores(members, X, chunk_nonzeros=4_000_000):
    """Wilcoxon's z of each group against the other cells. X must not be negative."""
    nonzeros = np.count_nonzero(X, axis=0).compute()
    widths = np.unique(nonzeros.cumsum() // chunk_nonzeros, return_counts=True)[1]
    by_genes = X.rechunk((-1, tuple(widths)))  # the workers spill what doesn't fit
    chunks, meta = (members.shape[0], by_genes.chunks[1]), np.empty((0, 0))
    sums = by_genes.map_blocks(
        rank_sums, dask.delayed(members), chunks=chunks, meta=meta
    )
    n, cells = members.sum(axis=1)[:, None], X.shape[0]
    deviations = np.sqrt(n * (cells - n) * (cells + 1) / 12)
    return (sums.compute() - n * (cells + 1) / 2) / deviations


def compared(data, column):
    """Return pseudobulk sums, t scores and Wilcoxon scores, each as groups by genes."""
    codes, groups = pd.factorize(data.obs[column], sort=True, use_na_sentinel=False)
    members = sp.csr_array((np.ones(data.n_obs), (codes, np.arange(data.n_obs))))
    bulk = group_sums(members, data.X).compute()
    tables = bulk, t_scores(members, data.X), wilcoxon_scores(members, data.X)
    return [pd.DataFrame(table, groups, data.var_names) for table in tables]


def plot(data, genes, path):
    """Plot the PCA scores coloured by a few genes, and fetch only those genes."""
    few = anndata.AnnData(data[:, genes].X.compute(), var=data.var.loc[genes, []])
    few.obsm["X_pca"] = data.obsm["X_pca"]
    matplotlib.use("Agg")
    sc.pl.pca(few, color=genes, return_fig=True).savefig(path)
    return few


def demonstrate(folder):
    rng, kinds = np.random.default_rng(0), np.arange(2000) % 4
    rates = rng.gamma(0.5, size=300) * rng.lognormal(0, 0.5, (4, 300))
    counts = rng.poisson(rates[kinds] * rng.uniform(0.5, 1.5, (2000, 1)))
    obs = pd.DataFrame({"kind": kinds}, index=np.arange(2000).astype(str))
    anndata.AnnData(sp.csr_matrix(counts), obs).write_h5ad(folder / "counts.h5ad")

    data = normalised(folder / "counts.h5ad")
    add_pca(data, 8, top_genes=100)
    bulk, t, z = compared(data, "kind")
    few = plot(data, [*z.idxmax(axis=1).unique()], folder / "markers.png")

    def check(found, expected):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3)

    X = np.log1p(1e4 / counts.sum(axis=1, keepdims=True) * counts)
    variable = X[:, data.var["highly_variable"]]
    U, s, _ = np.linalg.svd(scipy.stats.zscore(variable, ddof=1), full_matrices=False)
    check(data.uns["pca"]["variance"], s[:8] ** 2 / 1999)
    check(abs(data.obsm["X_pca"]), abs(U * s)[:, :8])
    for kind in range(4):
        inside, rest = X[kinds == kind], X[kinds != kind]
        check(bulk.loc[kind], inside.sum(axis=0))
        welch = scipy.stats.ttest_ind(inside, rest, equal_var=False)
        check(t.loc[kind], np.nan_to_num(welch.statistic))
        check(z.loc[kind], scipy.stats.ranksums(inside, rest).statistic)
    check(few.X.toarray(), X[:, few.var_names.astype(int)])
    print("The components, pseudobulk and markers of 2,000 cells match SciPy.")


def main(options):
    data = normalised(options.path, options.raw)
    add_pca(data, options.components, options.top_genes)
    print("Variances:", data.uns["pca"]["variance"])
    if options.groups:
        tables = compared(data, options.groups)
        for name, table in zip(("sums", "t", "wilcoxon"), tables, strict=True):
            data.varm[name] = table.T.rename(columns=str)
        print("Markers:", markers := tables[-1].idxmax(axis=1), sep="\n")
        if options.plot:
            plot(data, [*markers.unique()[:8]], options.plot)
    if options.output:
        data.write_zarr(options.output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="an .h5ad file of counts")
    parser.add_argument("--raw", action="store_true", help="the counts are in raw")
    parser.add_argument("--components", type=int, default=50)
    parser.add_argument("--top-genes", type=int, default=2000)
    parser.add_argument("--groups", help="a column of obs, to find its markers")
    parser.add_argument("--plot", help="an image file for the first markers")
    parser.add_argument("--output", help="a new AnnData store, in zarr")
    parser.add_argument("--memory", default="auto", help="for each of the 2 workers")
    options = parser.parse_args()
    if options.plot and not options.groups:
        parser.error("--plot shows markers, so it needs --groups")
    workers = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": options.memory}
    with Client(**workers, dashboard_address="127.0.0.1:0"):
        if options.path:
            main(options)
        else:
            with tempfile.TemporaryDirectory() as folder:
                demonstrate(Path(folder))
