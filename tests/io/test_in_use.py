"""Saving over a file that an array still reads."""

import os
import shutil
import subprocess
import sys

import anndata
import fsspec
import h5py
import pytest
import scipy.sparse as sp
import zarr
from distributed import Event, wait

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


def test_a_persisted_array_needs_the_file_until_it_is_computed(client, path):
    def gated(block, event):
        return event.wait(60) and block

    A = dsp.read(path).map_blocks(gated, event := Event(), meta=sp.csr_array(M))
    # The file is read in the same task as the wait.
    A = (2 * A.persist()).persist()
    refused(M, path)
    event.set()
    wait(A)
    unrelated = client.submit((other := Event()).wait, 60)
    try:
        save(3 * M, path)
    finally:
        other.set()
    assert unrelated.result()
    assert load(path) == (3 * M).toarray().tolist()
    assert_same(A, 2 * M)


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
