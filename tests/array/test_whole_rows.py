"""`asarray(kind=)` gives scanpy whole rows, however the matrix was cut."""

import anndata
import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp

import dask_distspmm as dsp
from tests.array.helpers import assert_same
from tests.helpers import chunked, matrix, put

rng = np.random.default_rng(0)
COUNTS = sp.csr_matrix(rng.poisson(rng.gamma(0.5, size=60), (101, 60)).astype("f4"))


@pytest.mark.parametrize("kind", [sp.csr_array, sp.csr_matrix])
@pytest.mark.parametrize(
    ("chunks", "rows"),
    [
        ((-1, 3), (3, 3, 3)),
        ((6, 5), (3, 3, 2, 1)),
        ((4, -1), (4, 4, 1)),
        ((2, 1), (1,) * 9),
    ],
)
def test_columns_become_as_many_rows(backend, kind, chunks, rows):
    M = matrix(9, 9)
    for X in (put(dsp.from_scipy(M, chunks)), chunked(M, chunks, "csc_matrix")):
        A = dsp.asarray(X, kind=kind)
        assert A.chunks == (rows, (9,))
        assert type(A._meta).__name__ == kind.__name__
        assert_same(A, M.toarray())


def test_unknown_sizes():
    M, mask = matrix(9, 9), da.arange(9, chunks=3) % 2 == 0
    A = dsp.from_scipy(M, (-1, 3))
    assert_same(dsp.asarray(A[:, mask], kind=sp.csr_matrix), M.toarray()[:, ::2])
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        dsp.asarray(A[mask], kind=sp.csr_matrix)


def by_columns(folder):
    anndata.AnnData(COUNTS.tocsc()).write_h5ad(folder / "a.h5ad")
    return dsp.read(folder / "a.h5ad", chunks=25)


def backed(folder):
    by_columns(folder)
    return anndata.read_h5ad(folder / "a.h5ad", backed="r").X


def genes_by_cells(folder):
    scipy.io.mmwrite(folder / "matrix.mtx", COUNTS.T)
    return dsp.read(folder, chunks=25).T.astype("f4")


def with_stored_zeros(folder):
    full = sp.csr_matrix(COUNTS.toarray() + 1)
    full.data -= 1
    X = dsp.from_scipy(full, (40, 25))
    return X * (X != 0)


def analysed(X):
    import scanpy as sc

    data = anndata.AnnData(X)
    sc.pp.calculate_qc_metrics(data, percent_top=[5, 20], inplace=True)
    sc.pp.filter_cells(data, min_genes=15)
    sc.pp.filter_genes(data, min_cells=5)
    sc.pp.normalize_total(data)
    sc.pp.log1p(data)
    sc.pp.highly_variable_genes(data, n_top_genes=20)
    sc.pp.pca(data, 3, svd_solver="covariance_eigh")
    return data


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "source", [by_columns, backed, genes_by_cells, with_stored_zeros]
)
def test_scanpy_gives_what_it_gives_in_memory(source, tmp_path):
    # Numba's parallel loops in scanpy must not run on two threads at once.
    with dask.config.set({"scheduler": "sync", "array.chunk-size": "4KiB"}):
        X = dsp.asarray(source(tmp_path), kind=sp.csr_matrix)
        assert X.numblocks[0] > 1
        data, expected = analysed(X), analysed(COUNTS.copy())
        for got, wanted in ((data.obs, expected.obs), (data.var, expected.var)):
            pd.testing.assert_frame_equal(got, wanted, check_dtype=False, atol=1e-4)
        assert_same(data.X, expected.X.toarray())
        scores = (abs(np.asarray(x.obsm["X_pca"])) for x in (data, expected))
        np.testing.assert_allclose(*scores, atol=1e-3)
