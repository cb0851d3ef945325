"""Saving over a file that an array still reads."""

import copy
import os
import pickle
import shutil
import subprocess
import sys

import anndata
import dask.array as da
import fsspec
import h5py
import pytest
import scipy.sparse as sp
import zarr
from distributed import Client, Event, wait

import dask_distspmm as dsp
from tests.helpers import assert_product, dense, matrix
from tests.io.helpers import assert_same

M = sp.csr_matrix(matrix(13, 9))
pytestmark = pytest.mark.filterwarnings("ignore:.*zarr.*:UserWarning")


def save(X, path):
    X = X if sp.issparse(X) else dsp.asarray(X, kind=sp.csr_matrix)
    data = anndata.AnnData(X)
    (data.write_zarr if ".zarr" in str(path) else data.write_h5ad)(path)


def load(path):
    read = anndata.read_zarr if ".zarr" in str(path) else anndata.read_h5ad
    return read(path).X.toarray().tolist()


def refused(X, path):
    with pytest.raises(PermissionError, match="still reads it"):
        save(X, path)


@pytest.fixture(params=["h5ad", "zarr"])
def path(request, tmp_path):
    save(M, path := tmp_path / f"cells.{request.param}")
    return path


def test_it_is_refused_until_no_array_reads_the_file(scheduler, path):
    derived = 2 * dsp.read(path, chunks=5)
    refused(derived, path)
    refused(M, path)
    assert load(path) == M.toarray().tolist()
    assert_product(derived @ dense((9, 2)), 2 * M @ dense((9, 2)))
    save(derived, other := path.with_stem("cells.2"))
    del derived
    save(3 * M, path)
    assert (load(other), load(path)) == tuple(
        (n * M).toarray().tolist() for n in (2, 3)
    )


def test_other_spellings(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    os.symlink(path, link := f"link{path.suffix}")
    A = dsp.read(f"file://{path.parent}/{link}")
    names = [link, path.name, f"../{path.parent.name}/{path.name}"]
    if path.is_file():
        os.link(path, "hard.h5ad")
    for name in (*names, "hard.h5ad" if path.is_file() else f"file://{path}"):
        refused(A, name)
    assert_same(A, M)


def test_replacing_one_element(path):
    A = dsp.asarray(dsp.read(path), kind=sp.csr_matrix)

    def write(key):
        root = (
            zarr.open_group(path, use_consolidated=False)
            if path.is_dir()
            else h5py.File(path, "r+")
        )
        anndata.io.write_elem(root, key, 2 * A)

    with pytest.raises(PermissionError, match="still reads it"):
        write("X")
    if path.is_dir():
        for _ in range(2):
            write("layers/twice")
        assert_same(dsp.read(path, key="twice"), 2 * M)
    assert load(path) == M.toarray().tolist()


def test_a_persisted_array_needs_the_file_until_it_is_deleted(client, path):
    def gated(block, event):
        return event.wait(60) and block

    A = dsp.read(path).map_blocks(gated, event := Event(), meta=sp.csr_array(M))
    # The file is read in the same task as the wait.
    A = (2 * A.persist()).persist()
    refused(M, path)
    event.set()
    wait(A)
    refused(A, path)  # a worker may be lost at any moment
    assert_same(A, 2 * M)
    unrelated = client.submit((other := Event()).wait, 60)
    del A
    try:
        save(3 * M, path)
    finally:
        other.set()
    assert unrelated.result()
    assert load(path) == (3 * M).toarray().tolist()


def test_futures_of_any_client_count_for_their_own_file(two_workers, path):
    save(M, longer := path.with_name(f"{path.name}.2{path.suffix}"))
    dsp.read(path)
    A = two_workers.persist(dsp.read(longer))
    two_workers.gather(two_workers.futures_of(A))
    refused(M, longer)
    save(2 * M, path)
    del A
    save(2 * M, longer)


def test_a_prepared_array(client, path):
    A = dsp.prepare(dsp.read(path, chunks=5))
    assert_product(A @ dense((9, 2)), M @ dense((9, 2)))
    refused(M, path)
    del A
    save(2 * M, path)


@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize("is_persisted", [False, True])
def test_anndatas_own_lazy_arrays(client, path, is_dense, is_persisted):
    data = anndata.AnnData(M.toarray() if is_dense else M)
    if path.is_dir():
        data.write_zarr(path)
        X = anndata.experimental.read_elem_lazy(zarr.open_group(path)["X"])
    else:
        data.write_h5ad(path)
        with h5py.File(path) as file:
            X = anndata.experimental.read_elem_lazy(file["X"])
    with pytest.raises(PermissionError, match="matrix alone"):
        dsp.to_zarr(X, path, overwrite=True)
    A = dsp.asarray(X[1:])
    assert dsp.asarray(A) is A
    if is_persisted:
        wait(A := A.persist())
    refused(A, path)
    assert_same(A, M[1:])
    del A
    save(2 * M, path)


def test_a_zarr_array_at_a_url():
    url = "memory://in-use-dense.zarr"
    A = dsp.asarray(da.from_zarr(zarr.create_array(url, data=M.toarray())))
    refused(A, url)
    assert_same(A, M)
    fsspec.filesystem("memory").rm("/in-use-dense.zarr", recursive=True)


@pytest.mark.parametrize("how", ["pickle", "deepcopy", "graph"])
def test_copies_keep_the_file_too(path, how):
    A = dsp.read(path)
    if how == "graph":
        A = copy.deepcopy(A.dask)
    else:
        A = pickle.loads(pickle.dumps(A)) if how == "pickle" else copy.deepcopy(A)
    refused(M, path)
    del A
    save(2 * M, path)


def test_a_copy_in_a_new_process(path):
    program = """
import anndata, pickle, sys
data = anndata.AnnData(pickle.load(sys.stdin.buffer))
(data.write_zarr if sys.argv[1].endswith("zarr") else data.write_h5ad)(sys.argv[1])
"""
    given, command = pickle.dumps(dsp.read(path)), [sys.executable, "-c", program, path]
    done = subprocess.run(command, input=given, capture_output=True)
    assert b"still reads it" in done.stderr
    assert load(path) == M.toarray().tolist()


def test_a_cluster_in_this_process_keeps_nothing(path):
    with Client(processes=False, n_workers=1, dashboard_address=None) as client:
        wait(A := dsp.read(path, chunks=5).persist())
        refused(M, path)
        kept = [task.run_spec for task in client.cluster.scheduler.tasks.values()]
        del A
        save(2 * M, path)
        assert kept


def test_to_zarr_spares_the_rest_of_its_source(path):
    with pytest.raises(PermissionError, match="matrix alone"):
        dsp.to_zarr(2 * dsp.read(path), path, overwrite=True)
    assert load(path) == M.toarray().tolist()
    dsp.to_zarr(M, path, overwrite=True)
    dsp.to_zarr(2 * dsp.read(path), path, overwrite=True)
    assert_same(dsp.read(path), 2 * M)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("is_consolidated", [False, True])
@pytest.mark.parametrize("key", ["X", "layers/twice"])
def test_to_zarr_inside_a_group(tmp_path, version, is_consolidated, key):
    root = zarr.create_group(path := tmp_path / "cells.zarr", zarr_format=version)
    with anndata.settings.override(zarr_write_format=version):
        anndata.io.write_elem(root, "/", anndata.AnnData(M))
    if is_consolidated:
        zarr.consolidate_metadata(path)
    if version == 2 or is_consolidated:
        with pytest.raises(ValueError, match="inside the zarr store"):
            dsp.to_zarr(2 * dsp.read(path), path / key, overwrite=True)
        assert load(path) == M.toarray().tolist()
    else:
        dsp.to_zarr(2 * dsp.read(path), path / key, overwrite=True)
        data = anndata.read_zarr(path)
        assert not ((data.X if key == "X" else data.layers["twice"]) != 2 * M).nnz


def test_a_file_that_was_replaced_is_free(path):
    stale = dsp.read(path)
    path.rename(path.with_stem("before"))
    for factor in (2, 3):
        save(factor * M, path)
    assert load(path) == (3 * M).toarray().tolist()
    with pytest.raises(ValueError, match="changed since it was opened"):
        stale.compute()


def test_stores_of_ours_in_memory_and_in_a_zip(tmp_path):
    dsp.to_zarr(M, ours := tmp_path / "ours.zarr")
    save(M, url := "memory://in-use.zarr")
    archive = shutil.make_archive(ours, "zip", ours)
    arrays = [dsp.read(given) for given in (ours, url, archive)]
    refused(M, ours)
    refused(M, url)
    with pytest.raises(PermissionError, match="still reads it"):
        zarr.storage.ZipStore(archive, mode="w")
    for A in arrays:
        assert_same(A, M)
    fsspec.filesystem("memory").rm("/in-use.zarr", recursive=True)


def test_other_processes_are_not_hindered(tmp_path):
    save(M, path := tmp_path / "cells.h5ad")
    A = dsp.read(path)
    program = "import h5py, sys; h5py.File(sys.argv[1], 'r+')['X/data'][0]"
    assert subprocess.run([sys.executable, "-c", program, path]).returncode == 0
    assert A.shape == M.shape
