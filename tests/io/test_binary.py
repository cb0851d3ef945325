"""AnnData's files, SciPy's, and ESMF's."""

import pickle
import sys
import zipfile

import anndata
import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
import zarr

import dask_distspmm as dsp
from tests.helpers import assert_product, dense, matrix
from tests.io.helpers import assert_same, saved

M = matrix(13, 9)
pytestmark = pytest.mark.filterwarnings("ignore:.*zarr.*:UserWarning")


@pytest.fixture(scope="module", params=["h5ad", "zarr"])
def cells(request, tmp_path_factory):
    data = anndata.AnnData(sp.csr_matrix(M), obsp={"near": sp.csr_matrix(M @ M.T)})
    data.layers.update(columns=sp.csc_matrix(2 * M), dense=3 * M.toarray())
    data.raw = anndata.AnnData(sp.csr_matrix(4 * M))
    path = tmp_path_factory.mktemp("cells") / f"cells.{request.param}"
    getattr(data, f"write_{request.param}")(path)
    return path


def test_anndata_by_key(cells):
    keys = {None: M, "columns": 2 * M, "layers/dense": 3 * M, "raw/X": 4 * M}
    for key, expected in {**keys, "obsp/near": M @ M.T}.items():
        assert_same(dsp.read(cells, key=key, chunks=5), expected)
    with pytest.raises(ValueError, match=r"no matrix 'obs'.*'raw/X', 'layers/columns'"):
        dsp.read(cells, key="obs")


def test_products_of_ours_and_of_anndatas_own_lazy_arrays(cells, client):
    """``read_elem_lazy(...) @ V`` failed, for CSR and for CSC."""
    root = zarr.open(cells, mode="r") if cells.is_dir() else h5py.File(cells)
    V = dense((9, 3))
    for key, chunks, factor in (("X", (5, 9), 1), ("layers/columns", (13, 4), 2)):
        lazy = anndata.experimental.read_elem_lazy(root[key], chunks=chunks)
        assert_product(lazy @ V, factor * M @ V)
        assert_product(dsp.read(cells, key=key, chunks=5) @ V, factor * M @ V)


def write_csr(group, **changes):
    group.attrs.update(
        {"encoding-type": "csr_matrix", "shape": changes.get("shape", M.shape)}
    )
    for name in ("indptr", "indices", "data"):
        group[name] = changes.get(name, getattr(M, name))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"indices": M.indices + 1}, "column index 9 is out of range"),
        ({"indptr": M.indptr[::-1]}, "indptr doesn't rise"),
        ({"data": M.data[:-1]}, "but data has"),
        ({"shape": (14, 9)}, "indptr has 14 items, not 15"),
        ({"shape": (13, 10**13)}, "over the limit"),
    ],
)
def test_inconsistent_hdf5(tmp_path, changes, message):
    with h5py.File(path := tmp_path / "A.h5ad", "w") as file:
        write_csr(file.create_group("X"), **changes)
    with pytest.raises(ValueError, match=message):
        dsp.read(path).compute()
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="truncated"):
        dsp.read(path)


def test_a_lost_chunk_of_anndatas_store_is_not_read_as_zeros(tmp_path):
    root = zarr.create_group(path := tmp_path / "A.zarr")
    write_csr(root)
    (path / "indices/c/0").unlink()
    with pytest.raises(ValueError, match="indices lacks some of its chunks"):
        dsp.read(path).compute()


def test_10x_hdf5(tmp_path):
    with h5py.File(path := tmp_path / "matrix.h5", "w") as file:
        for name in ("indptr", "indices", "data", "shape"):
            file[f"matrix/{name}"] = getattr(M.tocsc(), name)
        file["matrix/barcodes"] = np.arange(9)
    assert_same(dsp.read(path), M)


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "dia"])
def test_npz(size, tmp_path, form, compressed):
    sp.save_npz(path := tmp_path / "A.npz", M.asformat(form), compressed)
    assert_same(dsp.read(path, chunks="1kB"), M)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("something was unpickled",)


def test_broken_npz_and_nothing_is_unpickled(size, tmp_path):
    path = tmp_path / "A.npz"
    parts = {name: getattr(M, name) for name in ("indptr", "indices", "data", "shape")}
    for changes, message in (
        ({"data": np.array([Trap()])}, "pickled objects"),
        ({"indices": M.indices + 1}, "truncated or inconsistent"),
        ({"indptr": M.indptr[::-1]}, "truncated or inconsistent"),
        ({"shape": (13, 10**13)}, "over the limit"),
    ):
        np.savez(path, format=b"csr", **{**parts, **changes})
        with pytest.raises(ValueError, match=message):
            dsp.read(path).compute()
    for content in (path.read_bytes()[:-30], pickle.dumps(Trap())):
        with pytest.raises(ValueError, match="truncated"):
            dsp.read(saved(tmp_path, content, "A.npz"))
    with zipfile.ZipFile(path, "w") as archive, archive.open("data.npy", "w") as member:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(ValueError, match="data claims the shape"):
        dsp.read(path)


def test_esmf_weights(size, tmp_path):
    coo = M.tocoo()
    variables = {"row": coo.row + 1, "col": coo.col + 1, "S": coo.data}
    with scipy.io.netcdf_file(path := tmp_path / "classic.nc", "w") as file:
        for name, length in (("n_s", M.nnz), ("n_a", 9), ("n_b", 15)):
            file.createDimension(name, length)
        for name, values in variables.items():
            file.createVariable(name, values.dtype, ["n_s"])[:] = values
    taller = sp.vstack([M, sp.csr_array((2, 9))])
    assert_same(dsp.read(path), taller)
    with pytest.raises(ValueError, match="truncated"):
        dsp.read(saved(tmp_path, path.read_bytes()[:-9]))

    with h5py.File(path := tmp_path / "weights-only.nc", "w") as file:
        file.update(variables)
    assert_same(dsp.read(path), M)
    assert_same(dsp.read(path, shape=(15, 9)), taller)
    with pytest.raises(ValueError, match=r"col\[\d+\] is 9, which is out of range"):
        dsp.read(path, shape=(13, 8))


def test_a_missing_library_is_named(cells, monkeypatch):
    module = "zarr" if cells.is_dir() else "h5py"
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"pip install {module}"):
        dsp.read(cells)
