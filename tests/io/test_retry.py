"""Servers that fail now and then, or for good."""

import gc
import io
import itertools
import pickle
import shutil
import socket
import struct
import subprocess
import sys

import anndata
import fsspec
import h5py
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import dask_distspmm as dsp
from tests.io.helpers import assert_same
from tests.io.test_urls import (
    FILES,
    KEY,
    M,
    Plain,
    WithRangesAndKey,
    folder,
    memory,
    serving,
)

__all__ = ["folder", "memory"]
pytestmark = pytest.mark.filterwarnings("ignore:.*zarr.*:UserWarning")
FAULTS = [503, "cut", 429, "reset", 500]
ALL = [*FILES, "cells.zarr", "cells.zarr.zip"]


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr("dask_distspmm.io.retry.DELAYS", (0,) * 5)
    monkeypatch.setattr("dask_distspmm.io.entries.LARGEST_PIECE", 512)


@pytest.fixture(scope="module")
def served(folder):
    anndata.AnnData(M).write_zarr(path := folder / "cells.zarr")
    shutil.make_archive(path, "zip", path)
    return folder


def failing(base, fault_for):
    class Handler(base):
        def send_head(self):
            fault = fault_for(self)
            if isinstance(fault, int):
                return self.send_error(fault)
            if fault == "reset":
                linger = struct.pack("ii", 1, 0)
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
                self.close_connection = True
                return None
            if (body := super().send_head()) and fault == "cut":
                with body:
                    data = body.read()
                return io.BytesIO(data[: len(data) // 2])
            return body

    return Handler


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("base", [Plain, WithRangesAndKey])
def test_passing_errors_change_nothing(large, served, monkeypatch, base, name):
    # Requests from several threads may all meet the failures.
    monkeypatch.setattr("dask_distspmm.io.retry.DELAYS", (0,) * 40)
    faults = itertools.cycle(
        x for f in FAULTS for x in (f, f, None, None, None, None, None)
    )
    with serving(failing(base, lambda _: next(faults)), served) as url:
        assert_same(dsp.read(f"{url}/{name}", chunks=7, storage_options=KEY), M)


@pytest.mark.parametrize("name", ALL)
def test_a_lasting_error_is_named_wherever_it_begins(large, served, name):
    count, last = itertools.count(), float("inf")
    handler = failing(WithRangesAndKey, lambda _: 503 if next(count) >= last else None)
    with serving(handler, served) as url:
        dsp.read(f"{url}/{name}", storage_options=KEY).compute()
        total = next(count)
        for last in range(0, total * 9 // 10, total // 6):  # noqa: B007
            count = itertools.count()
            with pytest.raises(
                ConnectionError, match=r"in 6 attempts: .*503"
            ) as caught:
                dsp.read(f"{url}/{name}", storage_options=KEY).compute()
            assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_python_exits_cleanly_after_h5py_failed_to_open_a_file():
    script = """
import io, h5py
from dask_distspmm.io import retry

class Failing(io.BytesIO):
    def read(self, size):
        raise TimeoutError

retry.DELAYS = ()
try:
    with retry._File("A.h5ad", lambda: Failing(bytes(4096))) as raw:
        h5py.File(raw, "r")
except ConnectionError:
    print("failed")
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "failed\n"), done.stderr


@pytest.mark.parametrize("status", [403, 503])
def test_a_refused_chunk_is_neither_zeros_nor_damage(served, status):
    def fault(request):
        return status if "/data/" in request.path and request.path[-1] == "0" else None

    with serving(failing(Plain, fault), served) as url:
        for name, how in (("A.zarr", "refuse"), ("cells.zarr", "zeros")):
            with pytest.raises(ConnectionError, match=str(status)):
                dsp.read(f"{url}/{name}", absent_chunks=how).compute()


def test_a_missing_file_is_not_asked_for_again_and_secrets_stay_out(served):
    asked = []
    with serving(
        failing(Plain, lambda request: asked.append(request.path)), served
    ) as url:
        with pytest.raises(FileNotFoundError):
            dsp.read(f"{url}/none")
        assert asked.count("/none") <= 4
    with (
        serving(failing(Plain, lambda _: 500), served) as url,
        pytest.raises(ConnectionError, match="500") as caught,
    ):
        dsp.read(f"{url}/A.mtx?signature=secret")
    assert "secret" not in str(caught.value)


@pytest.mark.timeout(60)
def test_garbage_of_h5pys_does_not_block_a_download(served):
    def litter(request):
        cycle = [groups.pop()]
        cycle.append(cycle)
        del cycle
        [[] for _ in range(3 * gc.get_threshold()[0])]  # sets off a collection

    with h5py.File(served / "A.h5ad") as file:
        groups = [file["X"] for _ in range(300)]
        with serving(failing(WithRangesAndKey, litter), served) as url:
            assert_same(dsp.read(f"{url}/A.h5ad", storage_options=KEY), M)
    assert gc.isenabled()


def test_on_workers(client, served):
    faults = []
    handler = failing(WithRangesAndKey, lambda _: faults.pop() if faults else None)
    with serving(handler, served) as url:
        A = dsp.read(f"{url}/A.h5ad", storage_options=KEY)
        faults += [503, "reset", 429]
        assert_same(A, M)
    assert not faults


class Flaky(MemoryFileSystem):
    """An object store that times out on each kind of call the first time for a path."""

    protocol = "flaky"
    find = fsspec.AbstractFileSystem.find
    seen = None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flaky://"))

    def _fail_once(self, *call):
        if call not in self.seen:
            self.seen.add(call)
            raise TimeoutError

    def ls(self, path, *args, **kwargs):
        self._fail_once("ls", path)
        return super().ls(path, *args, **kwargs)

    def cat_file(self, path, *args, **kwargs):
        self._fail_once("cat_file", path)
        return super().cat_file(path, *args, **kwargs)

    def pipe_file(self, path, *args, **kwargs):
        self._fail_once("pipe_file", path)
        return super().pipe_file(path, *args, **kwargs)


def test_an_object_store_that_times_out(served, memory, monkeypatch):
    monkeypatch.setattr(Flaky, "seen", set())
    fsspec.register_implementation("flaky", Flaky, clobber=True)
    for part in ("a", "b"):
        memory.put(str(served / "A.parquet"), f"/bucket/parts/{part}/0.parquet")
    assert_same(dsp.read("flaky://bucket/parts"), 2 * M)
    memory.put(str(served / "cells.zarr"), "/bucket/cells.zarr", recursive=True)
    assert_same(dsp.read("flaky://bucket/cells.zarr"), M)
    dsp.to_zarr(M, "flaky://bucket/A.zarr")
    assert_same(dsp.read("flaky://bucket/A.zarr"), M)
    assert {kind for kind, _ in Flaky.seen} == {"ls", "cat_file", "pipe_file"}
