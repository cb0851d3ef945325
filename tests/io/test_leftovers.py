"""What a killed `to_zarr` leaves, and what the next one makes of it."""

import os
import subprocess
import sys
import time

import pytest

import dask_distspmm as dsp
from dask_distspmm.io import destination
from dask_distspmm.io.location import Location
from tests.helpers import matrix
from tests.io.helpers import assert_same
from tests.io.test_urls import memory

__all__ = ["memory"]
M = matrix(13, 9)
#: It stops between the two renames of an overwrite.
WRITER = """
import sys
from dask_distspmm.io import destination, location

def stop(place):
    print(flush=True)
    sys.stdin.read()

destination._remove = stop
with destination.replacing(location.Location.of(sys.argv[1]), True) as folder:
    folder.fs.mkdir((folder / "new").path)
"""


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_live_writers_folder_stays_and_a_dead_ones_store_comes_back(tmp_path):
    dsp.to_zarr(M, path := tmp_path / "A.zarr")
    line, pipes = [sys.executable, "-c", WRITER, path], subprocess.PIPE
    with subprocess.Popen(line, stdin=pipes, stdout=pipes) as writer:
        try:
            writer.stdout.readline()
            (partial,) = names(tmp_path)
            with (
                pytest.raises(ZeroDivisionError),
                destination.replacing(Location.of(path), True),
            ):
                raise ZeroDivisionError
            assert names(tmp_path) == [partial]
        finally:
            writer.kill()
    with pytest.raises(FileExistsError):
        dsp.to_zarr(2 * M, path)
    assert names(tmp_path) == ["A.zarr"]
    assert_same(dsp.read(path), M)


def test_only_folders_of_dead_writers_to_this_path_go(tmp_path):
    now, end = int(time.time()), "0123456789ab"
    kept = [
        f"A.zarr.partial-00000000-1-{now}-{end}",
        f"B.zarr.partial-00000000-1-0-{end}",
        "A.zarr.partial-results",
    ]
    dead = [
        f"00000000-1-0-{end}",
        f"{destination._host()}-{os.getpid()}-{now}-{end}",
        end,
    ]
    for name in (*kept, *(f"A.zarr.partial-{writer}" for writer in dead)):
        (tmp_path / name).mkdir()
    with destination.replacing(Location.of(path := tmp_path / "A.zarr"), True) as live:
        dsp.to_zarr(M, path)
        assert live.exists()
        live.fs.mkdir((live / "new").path)
    assert names(tmp_path) == sorted(["A.zarr", *kept])


class Killed(BaseException):
    pass


@pytest.mark.parametrize(
    ("method", "calls", "factor"),
    [("cp_file", 3, 1), ("cp_file", 25, 1), ("rm", 0, 1), ("discard", 0, 2)],
)
def test_a_writer_killed_on_an_object_store(memory, monkeypatch, method, calls, factor):
    dsp.to_zarr(M, url := "memory://bucket/A.zarr")
    kind, done = type(memory), []
    copy, remove = kind.cp_file, kind.rm

    def die(*_, **__):
        patch.setattr(destination, "_remove", die)
        raise Killed

    def cp_file(fs, source, target, **options):
        done.extend([target] * (".partial" not in target or "/old/" in target))
        return (die if len(done) > calls else copy)(fs, source, target, **options)

    def rm(fs, path, **options):
        if path != "/bucket/A.zarr":
            return remove(fs, path, **options)
        remove(fs, f"{path}/data", **options)
        die()

    with monkeypatch.context() as patch:
        if method == "discard":
            patch.setattr(destination, "_discard", die)
        else:
            patch.setattr(kind, method, {"cp_file": cp_file, "rm": rm}[method])
        with pytest.raises(Killed):
            dsp.to_zarr(2 * M, url, overwrite=True)
    assert len(memory.ls("/bucket")) == 2
    with pytest.raises(FileExistsError, match="overwrite=True"):
        dsp.to_zarr(3 * M, url)
    assert_same(dsp.read(url), factor * M)
    assert memory.ls("/bucket", detail=False) == ["/bucket/A.zarr"]
