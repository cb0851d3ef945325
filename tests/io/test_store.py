import ast
import dataclasses
import json
import pickle
import resource
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
import zarr
from distributed import get_client

import dask_distspmm as dsp
from dask_distspmm.io import store, write
from dask_distspmm.io.dense import read_dense
from dask_distspmm.io.location import Location
from dask_distspmm.runtime.operands import Operand
from tests.helpers import assert_product, chunked, dense, matrix, unknown_rows
from tests.io.helpers import assert_same, gathered

M = matrix(23, 17)


@pytest.fixture(autouse=True)
def tiny_chunks(monkeypatch):
    monkeypatch.setattr(write, "_SHORTEST_CHUNK", 16)
    monkeypatch.setattr(write, "_SPAN", 32)
    monkeypatch.setattr(store, "_WINDOW", 25)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "A.zarr"


@pytest.mark.parametrize(
    "A",
    [
        chunked(M, ((5, 0, 18, 0), (17,))),
        chunked(M, ((12, 11), (6, 0, 1, 10)), "coo_matrix"),
        chunked(M.T, (9, -1), "csc_array").T,
        dsp.from_scipy(sp.block_diag([M[:6] * 1j, M[:4]]), ((6, 4), (17, 9, 8))),
        dsp.from_scipy(M > 0, 12),
        dsp.from_scipy(sp.csr_array((4, 3), dtype="i2"), 2),
        dsp.from_scipy(sp.csr_array((0, 3))),
    ],
)
def test_round_trip_keeps_cuts_and_statistics_and_anndata_reads_it(A, path):
    import anndata

    dsp.to_zarr(A, path)
    stored, expected = dsp.read(path), sp.csr_array(A.compute())
    assert stored.chunks == A.chunks
    assert_same(stored, expected)
    theirs = anndata.io.read_elem(zarr.open_group(path, mode="r"))
    np.testing.assert_array_equal(theirs.toarray(), expected.toarray())
    fresh = Operand.of(dsp.from_scipy(expected, A.chunks)).known.footprints
    for index, footprint in Operand.of(stored).known.footprints.items():
        for field in dataclasses.fields(footprint):
            pair = (getattr(f, field.name) for f in (footprint, fresh[index]))
            np.testing.assert_array_equal(*pair, strict=True)
    assert [p.name for p in path.parent.iterdir()] == ["A.zarr"]


def test_on_workers_from_unknown_sizes_to_a_product(client, path):
    dsp.to_zarr(unknown_rows(chunked(M, (8, -1))), path)
    B = dense((17, 3))
    assert_product(dsp.read(path) @ da.from_array(B, (6, -1)), M @ B)


def test_columns_and_entries_past_32_bits(path, monkeypatch):
    wide = sp.csr_array(([1.0, 2.0], ([0, 1], [2**33, 5])), (2, 2**33 + 1))
    dsp.to_zarr(dsp.from_scipy(wide, (-1, (2**33 - 3, 4))), path)
    assert gathered(dsp.read(path)).indices.tolist() == [2**33, 5]

    # A block row that lies below 2**32 entries, whose chunks are simply not there.
    at, block_row = Location.of(path), write._BlockRow(1, 1, 2**32, {})
    write._copy_pointers(at, 0, [(block_row, 0, 2)])
    root = zarr.open_group(path)
    root["indptr"][2] = 2**32 + 1
    for name, value in (("indices", 5), ("data", 2)):
        dtype = root[name].dtype
        root.create_array(
            name, shape=(2**32 + 1,), chunks=(4,), dtype=dtype, overwrite=True
        )[-1] = value
    block = sp.csr_array(([2.0], ([1], [5])), (2, 9))
    entries = (2**32, 2**32 + 1)
    total = store.checksum(block.indptr, [block.indices], [block.data], 9)
    place = store._StoredBlock(at, block.dtype, (0, 2), (0, 9), entries, 1, total)
    assert (store._load(place) != block).nnz == 0


def test_a_lazy_matrix_is_computed_once_and_never_held(path):
    made, most = [], []

    def block(i):
        made.append(weakref.ref(part := M[i : i + 1].copy()))
        most.append(sum(ref() is not None for ref in made))
        return part

    layer = {("lazy", i, 0): (block, i) for i in range(23)}
    with dask.config.set(scheduler="sync"):
        dsp.to_zarr(da.Array(layer, "lazy", ((1,) * 23, (17,)), meta=M), path)
    assert len(made) == 23
    assert max(most) <= 2


def test_opening_reads_no_entry_and_a_block_only_its_own(path):
    dsp.to_zarr(chunked(M, (4, -1)), path)
    for chunk in (path / "data" / "c").iterdir():
        if int(chunk.name) * 16 >= M[:4].nnz:
            chunk.write_bytes(b"?")
    assert_same(dsp.read(path).blocks[0], M[:4])


def test_overwriting_is_asked_for_and_a_failure_destroys_nothing(path):
    dsp.to_zarr(M, path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        dsp.to_zarr(2 * M, path)
    failing = chunked(M, 9).map_blocks(lambda x: 1 / 0, meta=M)
    with pytest.raises(ZeroDivisionError):
        dsp.to_zarr(failing, path, overwrite=True)
    assert [p.name for p in path.parent.iterdir()] == ["A.zarr"]
    assert_same(old := dsp.read(path), M)
    dsp.to_zarr(2 * old, path, overwrite=True)
    assert_same(dsp.read(path), 2 * M)
    with pytest.raises(ValueError, match="replaced after it was opened"):
        old.compute()
    with pytest.raises(FileExistsError, match="not a zarr store"):
        dsp.to_zarr(M, path.parent, overwrite=True)
    with pytest.raises(TypeError, match="sparse matrix"):
        dsp.to_zarr(da.ones((2, 2)), path, overwrite=True)


@pytest.mark.parametrize("stage", ["blocks", "store"])
def test_a_full_disk_is_named_and_the_old_store_stays(scheduler, path, stage):
    def limit(size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def limit_everywhere(size):
        if scheduler == "distributed":
            get_client().run(limit, size)
        else:
            limit(size)

    dsp.to_zarr(M, path)
    # With one entry in each, blocks' files are smaller than the store's.
    new = dsp.from_scipy(sp.diags_array(dense(16)), 1 if stage == "store" else -1)
    limit_everywhere(100)
    try:
        with pytest.raises(
            OSError, match=r"while writing .*A\.zarr: nothing there has"
        ):
            dsp.to_zarr(new, path, overwrite=True)
    finally:
        limit_everywhere(resource.RLIM_INFINITY)
    assert_same(dsp.read(path), M)


def test_no_task_parses_a_header_of_numpys(path, tmp_path, monkeypatch):
    """On several threads, Python 3.11 now and then raises SystemError for that."""
    np.save(tmp_path / "B.npy", X := np.asfortranarray(dense((17, 3))))
    B = read_dense(tmp_path / "B.npy", 3)
    monkeypatch.setattr(ast, "literal_eval", lambda text: pytest.fail(text))
    dsp.to_zarr(chunked(M, (9, 5)), path)
    assert_product(dsp.read(path) @ B, M @ X)


def test_a_store_of_the_first_release_opens_whole(path):
    shutil.unpack_archive(Path(__file__).with_name("store_version_1.zip"), path)
    expected = sp.csr_array(
        np.arange(23 * 17.0).reshape(23, 17) % 5 * (np.arange(17) % 3 > 0)
    )
    A = dsp.read(path)
    assert A.chunks == ((5, 0, 18), (9, 8))
    assert Operand.of(A).known
    assert_same(A, expected)
    A = dsp.read(path, chunks=10)
    assert A.chunks == ((10, 10, 3), (17,))
    assert_same(A, expected)


def assign(name, index, value):
    return lambda path: zarr.open_array(path / name).__setitem__(index, value)


def attribute(name, value):
    return lambda path: zarr.open_group(path).attrs.update({name: value})


def retype(path):
    file = path / "data/zarr.json"
    described = {**json.loads(file.read_text()), "data_type": "int64", "fill_value": 0}
    file.write_text(json.dumps(described))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    path = tmp_path_factory.mktemp("whole") / "A.zarr"
    dsp.to_zarr(chunked(M, (12, -1)), path)
    return path


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda p: (p / "data/c/0").unlink(), "data lacks 1 of its"),
        (lambda p: (p / "indices/c/0").write_bytes(b"short"), "indices can't be read"),
        (lambda p: shutil.rmtree(p / "indptr"), "array indptr is missing"),
        (lambda p: shutil.rmtree(p / "distspmm/runs"), "distspmm/runs are missing"),
        (lambda p: (p / "distspmm/ranges/c/0/0").unlink(), "statistics.* checksum"),
        (lambda p: zarr.open_array(p / "data").resize(5), r"data has shape \(5,\)"),
        (assign("distspmm/ranges", (0, 0), 3), "statistics.* checksum"),
        (assign("data", 3, 7.0), "rows 0 to 11, the entries don't match"),
        (assign("indices", 3, 17), "a column outside"),
        (assign("indptr", 3, 1000), "indptr has changed"),
        (attribute("shape", [23, 18]), "shape"),
        (attribute("distspmm", {"version": 2}), "version 2 .* upgrade"),
        (retype, "type of its data"),
    ],
)
def test_damage_is_named(whole, path, damage, message):
    damage(shutil.copytree(whole, path))
    with pytest.raises(ValueError, match=message):
        dsp.read(path).compute()


@pytest.mark.parametrize("stored", [(12, -1), (12, 5)])
@pytest.mark.parametrize("array", ["data", "indices"])
def test_other_chunks_are_checked_too(path, monkeypatch, stored, array):
    monkeypatch.setattr("dask_distspmm.io.store._WINDOW", 7)
    dsp.to_zarr(chunked(M, stored), path)
    assert_same(dsp.read(path, chunks=5), M)
    zarr.open_array(path / array)[3] = zarr.open_array(path / array)[3] == 0
    with pytest.raises(ValueError, match=r"rows 0 to 11, .*checksum"):
        dsp.read(path, chunks=5).blocks[2].compute()
    assert_same(dsp.read(path, chunks=5).blocks[3:], M[15:])


def test_a_task_that_reads_a_store_imports_zarr_as_it_is_unpickled(tmp_path):
    dsp.to_zarr(sp.eye_array(3), tmp_path / "A.zarr")
    (task,) = dsp.read(tmp_path / "A.zarr").dask.values()
    program = (
        "import pickle, sys, dask_distspmm; assert 'zarr' not in sys.modules;"
        "pickle.load(sys.stdin.buffer); assert 'zarr' in sys.modules"
    )
    subprocess.run(
        [sys.executable, "-c", program], input=pickle.dumps(task), check=True
    )
