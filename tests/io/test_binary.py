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


@pytest.mark.parametrize("group", ["matrix", "GRCh38"])
def test_10x_hdf5(tmp_path, group):
    with h5py.File(path := tmp_path / "matrix.h5", "w") as file:
        for name in ("indptr", "indices", "data", "shape"):
            file[f"{group}/{name}"] = getattr(M.tocsc(), name)
        file[f"{group}/barcodes"] = np.arange(9)
    assert_same(dsp.read(path), M)


def test_mudata_behind_its_user_block(tmp_path):
    with h5py.File(path := tmp_path / "A.h5mu", "w", userblock_size=512) as file:
        write_csr(file.create_group("mod/rna/X"))
    assert_same(dsp.read(path), M)
    with h5py.File(path, "a") as file:
        write_csr(file.create_group("mod/atac/X"), data=2 * M.data)
    assert_same(dsp.read(path, key="atac"), 2 * M)
    with pytest.raises(ValueError, match=r"\['mod/atac/X', 'mod/rna/X'\]"):
        dsp.read(path)


HUGE = 4 * 10**9


@pytest.mark.parametrize(
    ("rows", "entries", "message"),
    [
        (HUGE, 0, "4,000,000,000 rows for at most 0 entries, over the limit"),
        (HUGE, 2**25, "rows for at most .* over the limit"),
        (5, 10**12, "claims 1,000,000,000,000 entries, over the limit"),
    ],
)
def test_arrays_that_are_declared_but_not_written(tmp_path, rows, entries, message):
    with h5py.File(path := tmp_path / "A.h5ad", "w") as file:
        (X := file.create_group("X")).attrs.update(
            {"encoding-type": "csr_matrix", "shape": (rows, 9)}
        )
        for name, length in (
            ("indptr", rows + 1),
            ("indices", 10**12),
            ("data", 10**12),
        ):
            X.create_dataset(name, (length,), "i8", chunks=(4,))
        X["indptr"][-1] = entries
        file.create_dataset("dense", (HUGE, HUGE), "f4", chunks=(4, 4))
    with pytest.raises(ValueError, match=message):
        dsp.read(path)
    with pytest.raises(ValueError, match="entries, over the limit"):
        dsp.read(path, key="dense")


def test_a_huge_diagonal_matrix_with_few_entries(tmp_path):
    parts = {"data": [[7.0, 8, 9]], "offsets": [1], "shape": (HUGE, HUGE)}
    np.savez(path := tmp_path / "A.npz", format=b"dia", **parts)
    with pytest.raises(ValueError, match=r"over the limit.* confirm it with shape="):
        dsp.read(path)
    top = dsp.read(path, shape=(HUGE, HUGE)).blocks[0].compute()
    assert top[:1, :3].toarray().tolist() == [[0, 8, 0]]


def test_npz_of_graph_learning(size, tmp_path):
    names, S = ("data", "indices", "indptr", "shape"), M[:9]
    parts = {f"adj_matrix.{name}": getattr(S, name) for name in names}
    np.savez(path := tmp_path / "A.npz", **parts, names=np.array([Trap()]))
    assert_same(dsp.read(path), S)
    np.savez(path, **{name: getattr(M.tocsc(), name) for name in names})
    assert_same(dsp.read(path), M)
    np.savez(path, **{name: getattr(S, name) for name in names})
    with pytest.raises(ValueError, match="whether it is CSR or CSC"):
        dsp.read(path)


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
        with pytest.raises(ValueError, match=r"truncated|is a pickle"):
            dsp.read(saved(tmp_path, content, "A.npz"))
    np.savez(path, shape=M.shape)
    with zipfile.ZipFile(path, "a") as archive, archive.open("data.npy", "w") as member:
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


def test_scrip_weights(size, tmp_path):
    coo = M.tocoo()
    with h5py.File(path := tmp_path / "A.nc", "w") as file:
        file.update(dst_address=coo.row + 1, src_address=coo.col + 1)
        file.update(dst_grid_size=np.zeros(13), src_grid_size=np.zeros(9))
        file["remap_matrix"] = np.outer(coo.data, [1, 2, 4])
    with pytest.raises(ValueError, match=r"3 weights for each link.* weight=0"):
        dsp.read(path)
    assert_same(dsp.read(path, weight=0), M)
    assert_same(dsp.read(path, weight=2), 4 * M)


def test_a_missing_library_is_named(cells, monkeypatch):
    module = "zarr" if cells.is_dir() else "h5py"
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"pip install {module}"):
        dsp.read(cells)
