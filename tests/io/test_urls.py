"""fsspec's store in memory, and web servers with and without ranges."""

import contextlib
import functools
import http.server
import io
import itertools
import re
import shutil
import threading
from pathlib import Path

import anndata
import fsspec
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp

import dask_distspmm as dsp
from tests.helpers import assert_product, chunked, dense, matrix
from tests.io.helpers import assert_same

M = matrix(13, 13)
FILES = [
    "A.mtx",
    "A.csv.gz",
    "A.csv.zip",
    "A.parquet",
    "A.npz",
    "A.h5ad",
    "A.nc",
    "A.zarr",
]
KEY = {"headers": {"Authorization": "sesame"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, coo = tmp_path_factory.mktemp("served"), M.tocoo()
    table = pd.DataFrame({"u": coo.row, "v": coo.col, "weight": coo.data})
    scipy.io.mmwrite(folder / "A.mtx", M)
    table.to_csv(folder / "A.csv.gz")
    table.to_csv(folder / "A.csv.zip")
    table.to_parquet(folder / "A.parquet", row_group_size=30)
    (folder / "parts").mkdir()
    table.to_parquet(folder / "parts/0.parquet")
    sp.save_npz(folder / "A.npz", M, compressed=False)
    anndata.AnnData(M).write_h5ad(folder / "A.h5ad")
    with scipy.io.netcdf_file(folder / "A.nc", "w") as file:
        file.createDimension("n_s", M.nnz)
        for name, x in {"row": coo.row + 1, "col": coo.col + 1, "S": coo.data}.items():
            file.createVariable(name, x.dtype, ["n_s"])[:] = x
    dsp.to_zarr(chunked(M, (7, -1)), folder / "A.zarr")
    return folder


class Plain(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


class WithRangesAndKey(Plain):
    def send_head(self):
        path = Path(self.translate_path(self.path))
        if self.headers["Authorization"] != "sesame":
            return self.send_error(401)
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if not span or not path.is_file():
            return super().send_head()
        part = path.read_bytes()[int(span[1]) : int(span[2]) + 1]
        self.send_response(206)
        self.send_header("Content-Length", len(part))
        self.end_headers()
        return io.BytesIO(part)


@contextlib.contextmanager
def serving(handler, folder):
    handler = functools.partial(handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def memory():
    fs = fsspec.filesystem("memory")
    fs.mkdir("/bucket")
    yield fs
    fs.rm("/bucket", recursive=True)


@pytest.mark.parametrize("name", [*FILES, "parts"])
def test_in_memory(size, folder, memory, name):
    memory.put(str(folder / name), f"/bucket/{name}", recursive=True)
    assert_same(dsp.read(f"memory://bucket/{name}", chunks=5), M)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("handler", [Plain, WithRangesAndKey])
def test_on_a_web_server(large, folder, monkeypatch, handler, name):
    monkeypatch.setattr("dask_distspmm.io.entries.LARGEST_PIECE", 512)
    with serving(handler, folder) as url:
        assert_same(dsp.read(f"{url}/{name}", chunks=7, storage_options=KEY), M)


def test_workers_get_the_options_and_messages_do_not(
    client, large, folder, monkeypatch
):
    monkeypatch.setattr("dask_distspmm.io.entries.LARGEST_PIECE", 512)
    B = dense((13, 2))
    with serving(WithRangesAndKey, folder) as url:
        for name in ("A.mtx?signature=secret", "A.zarr"):
            A = dsp.read(f"{url}/{name}", storage_options=KEY)
            assert len(A.dask) > 1
            assert_product(A @ B, M @ B)
        with pytest.raises(FileNotFoundError, match="401") as caught:
            dsp.read(f"{url}/A.mtx?signature=secret")
        assert "secret" not in str(caught.value)
        with pytest.raises(ValueError, match="can only be read"):
            dsp.to_zarr(M, f"{url}/B.zarr")


def test_a_lost_chunk_or_a_changed_file_on_a_server(large, folder, tmp_path):
    shutil.copytree(folder, copy := tmp_path / "copy")
    (copy / "A.zarr/data/c/0").unlink()
    with serving(Plain, copy) as url:
        with pytest.raises(ValueError, match="checksum"):
            dsp.read(f"{url}/A.zarr").compute()
        A = dsp.read(f"{url}/A.mtx")
        scipy.io.mmwrite(copy / "A.mtx", M[:3])
        with pytest.raises(ValueError, match="changed since it was opened"):
            A.compute()


def test_to_zarr(memory):
    dsp.to_zarr(chunked(M, (7, 5)), url := "memory://bucket/A.zarr")
    assert_same(A := dsp.read(url), M)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        dsp.to_zarr(M, url)
    with pytest.raises(ZeroDivisionError):
        dsp.to_zarr(A.map_blocks(lambda x: 1 / 0, meta=M), url, overwrite=True)
    dsp.to_zarr(2 * A, url, overwrite=True)
    assert_same(dsp.read(url), 2 * M)
    assert memory.ls("/bucket", detail=False) == ["/bucket/A.zarr"]


@pytest.mark.parametrize("failing", ["/new/", "/bucket/A.zarr/"])
def test_a_failure_while_copying_leaves_the_old_store(memory, monkeypatch, failing):
    dsp.to_zarr(M, url := "memory://bucket/A.zarr")
    copy, count = type(memory).cp_file, itertools.count()

    def flaky(fs, source, target, **options):
        if failing in source and next(count) >= 7:
            raise ConnectionError
        copy(fs, source, target, **options)

    monkeypatch.setattr(type(memory), "cp_file", flaky)
    monkeypatch.setattr("dask_distspmm.io.retry.DELAYS", (0,))
    with pytest.raises(ConnectionError):
        dsp.to_zarr(2 * M, url, overwrite=True)
    assert_same(dsp.read(url), M)
    assert memory.ls("/bucket", detail=False) == ["/bucket/A.zarr"]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_rewritten_store_has_other_keys(tmp_path):
    names = set()
    with serving(Plain, tmp_path) as url:
        for X in (M, 2 * M):
            anndata.AnnData(X).write_zarr(path := tmp_path / "A.zarr")
            for given in (f"{url}/A.zarr", shutil.make_archive(path, "zip", path)):
                assert_same(A := dsp.read(given), X)
                names.add(A.name)
    assert len(names) == 4


def test_to_zarr_with_options(client, tmp_path):
    disk = fsspec.filesystem("file", auto_mkdir=True)
    options = {"storage_options": {"path": str(tmp_path), "fs": disk}}
    dsp.to_zarr(chunked(M, (7, -1)), "dir://A.zarr", **options)
    assert_same(dsp.read("dir://A.zarr", **options), M)
    assert_same(dsp.read(tmp_path / "A.zarr"), M)


def test_workers_do_not_share_the_clients_memory(client, memory):
    with pytest.raises(FileNotFoundError, match="a worker can't see"):
        dsp.to_zarr(M, "memory://bucket/A.zarr")
