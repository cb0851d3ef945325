"""AnnData and scanpy on our arrays give what they give in memory."""

import re
from pathlib import Path

import anndata
import dask
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import dask_distspmm as dsp
from benchmarks.manual import table_of
from tests.array.helpers import assert_same

pytestmark = pytest.mark.filterwarnings("ignore")
rng = np.random.default_rng(0)
COUNTS = sp.csr_matrix(rng.poisson(rng.gamma(0.5, size=60), (200, 60)).astype("f4"))


@pytest.fixture
def path(tmp_path):
    anndata.AnnData(COUNTS).write_h5ad(tmp_path / "counts.h5ad")
    return tmp_path / "counts.h5ad"


def analysed(X):
    import scanpy as sc

    data = anndata.AnnData(X)
    sc.pp.filter_cells(data, min_genes=15)
    sc.pp.filter_genes(data, min_cells=5)
    sc.pp.normalize_total(data, target_sum=100)
    sc.pp.log1p(data)
    sc.pp.highly_variable_genes(data, n_top_genes=20)
    return data[:, data.var["highly_variable"]].copy()


@pytest.mark.slow
def test_from_counts_to_saved_components(scheduler, path, tmp_path):
    data = analysed(dsp.asarray(dsp.read(path, chunks=70), kind=sp.csr_matrix))
    expected = analysed(COUNTS.copy())
    assert 20 < data.n_obs < 200
    assert list(data.var_names) == list(expected.var_names)
    assert_same(data.X * data.X, expected.X.toarray() ** 2)

    data.X = dsp.prepare(data.X)
    U, s, _ = dsp.svd(data.X, 3, center=True)
    data.obsm["X_pca"] = U * s
    data.write_h5ad(tmp_path / "out.h5ad")
    data.write_zarr(tmp_path / "out.zarr")
    for saved in (
        anndata.read_h5ad(tmp_path / "out.h5ad"),
        anndata.read_zarr(tmp_path / "out.zarr"),
    ):
        np.testing.assert_allclose(saved.X.toarray(), expected.X.toarray(), 1e-5)
        np.testing.assert_allclose(saved.obsm["X_pca"], (U * s).compute(), 1e-5, 1e-5)


def outcome(call, X):
    """All that a call returns, or leaves in the AnnData, as tables by name."""
    import scanpy as sc

    data = anndata.AnnData(X)
    data.obs["groups"] = pd.Categorical.from_codes(np.arange(200) % 3, [*"abc"])
    returned = eval(call, {"sc": sc, "data": data})
    (X,) = dask.compute(data.X)
    found = {"X": X.toarray() if sp.issparse(X) else X, "returned": returned}
    found |= {name: abs(np.asarray(x)) for name, x in data.obsm.items()}
    for name, table in {"obs": data.obs, "var": data.var}.items():
        found[name] = {x: np.asarray(table[x]) for x in table}
    if "rank_genes_groups" in data.uns:
        found["markers"] = sc.get.rank_genes_groups_df(data, None)
    return {name: pd.DataFrame(x) for name, x in found.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        call
        for row in table_of(Path(__file__).parents[2] / "docs/workflows.md", "Call")
        for call in re.findall("`(.+?)`", row[0])
    ],
)
def test_each_row_of_the_manuals_table(call):
    logs = sp.csr_matrix(COUNTS.log1p())
    # Numba's parallel loops in scanpy must not run on two threads at once.
    with dask.config.set(scheduler="sync"):
        found = outcome(call, dsp.from_scipy(logs, 70))
    expected = outcome(call, logs)
    assert found.keys() == expected.keys()
    for name, table in found.items():
        pd.testing.assert_frame_equal(
            table, expected[name], check_dtype=False, atol=1e-3, obj=name
        )


@pytest.mark.slow
def test_scanpy_centres_in_small_chunks_and_nobody_else_does():
    import scanpy as sc

    X = dsp.from_scipy(COUNTS, -1)
    with dask.config.set({"array.chunk-size": "10kB"}):
        assert 8 * np.prod(sc.pp.scale(X).chunksize) <= 10_000
    with pytest.raises(ValueError, match="fill in"):
        X -= X.mean(axis=0)


def test_saving_what_was_read(scheduler, path, tmp_path):
    X = dsp.read(path, chunks=70)
    data = anndata.AnnData(X, layers={"flipped": X.T.persist().T, "twice": 2 * X})
    data.obsm["sums"] = (X @ np.ones((60, 1))).persist()
    data.write_h5ad(tmp_path / "out.h5ad")
    saved = anndata.read_h5ad(tmp_path / "out.h5ad")
    for M in (saved.X, saved.layers["flipped"], saved.layers["twice"] / 2):
        np.testing.assert_array_equal(M.toarray(), COUNTS.toarray())
    np.testing.assert_array_equal(saved.obsm["sums"], COUNTS.sum(axis=1))


def test_a_view_is_our_array(path):
    view = anndata.AnnData(dsp.read(path, chunks=70))[::2, 5:]
    assert_same(view.X.sum(0), COUNTS.toarray()[::2, 5:].sum(0))


@pytest.mark.parametrize("form", ["csr", "csc"])
def test_backed_matrices(scheduler, form, tmp_path):
    import zarr

    data = anndata.AnnData(COUNTS.asformat(form))
    data.write_h5ad(tmp_path / "a.h5ad")
    data.write_zarr(tmp_path / "a.zarr")
    backed = anndata.read_h5ad(tmp_path / "a.h5ad", backed="r")
    stored = anndata.io.sparse_dataset(zarr.open(tmp_path / "a.zarr", mode="r")["X"])
    for X in (backed.X, stored):
        assert_same(dsp.asarray(X) * 2, COUNTS.toarray() * 2)
