"""One cache keeps the machine code of both compilers."""

import os
import shutil
import time
import zipfile
from pathlib import Path
from unittest import mock

import numba
import pytest

from dask_distspmm.kernels.cpu import disk_cache
from dask_distspmm.kernels.cpu.numba_jit import kernel
from tests.kernels.test_native import run_python

DAY = 86400
SMALL_KERNELS = """
import numpy as np
from dask_distspmm.kernels import cpu
from dask_distspmm.kernels.cpu import disk_cache
stored = disk_cache.stored
disk_cache.stored = lambda name, facts, build: stored(
    name, facts, lambda: print("compiled") or build()
)
out = np.ones((2, 3), "f4")
cpu.add_rows(out, np.array([1]), out[:1].copy())
assert cpu.widen(cpu.narrow(out)).sum() == 9
"""


@pytest.fixture
def load(monkeypatch, tmp_path):
    """Gives whether a kernel had to be built. The folders are ``first`` and ``home``."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "first"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))

    def is_built(name="k", facts=0):
        built, code = [], f"{name}{facts}".encode()
        assert disk_cache.stored(name, facts, lambda: built.append(1) or code) == code
        assert len(built) <= 1
        return bool(built)

    return is_built


def kernels(folder, name=""):
    return sorted(folder.rglob(f"{name}*.kernel"))


def age(path, days):
    os.utime(path, (time.time() - days * DAY,) * 2)


@pytest.mark.slow
def test_processes_that_start_together_compile_once_and_mend_damage(tmp_path):
    def compilations(processes):
        cache = {"NUMBA_CACHE_DIR": str(tmp_path)}
        racers = [run_python(SMALL_KERNELS, **cache) for _ in range(processes)]
        log = "".join(racer.communicate()[0] for racer in racers)
        assert [racer.returncode for racer in racers] == [0] * processes
        return log.count("compiled")

    assert compilations(3) == len(kernels(tmp_path)) == 2
    assert len([*tmp_path.iterdir()]) == 1
    for damaged in kernels(tmp_path):
        damaged.write_bytes(damaged.read_bytes()[:200])
    assert compilations(2) == 2


def test_other_facts_have_a_file_of_their_own(load):
    assert [load(), load(facts=1), load(), load(facts=1)] == [True, True, False, False]


def test_folders_that_cannot_be_made(load, tmp_path):
    for name in ("first", "home"):
        (tmp_path / name).touch()
    assert [load(), load()] == [True, True]
    (tmp_path / "home").unlink()
    assert [load(), load()] == [True, False]


def test_a_folder_that_was_filled_and_then_frozen(load, tmp_path, monkeypatch):
    load()
    monkeypatch.setattr(os, "access", lambda path, _: "home" in path.parts)
    assert [load(), load("new"), load("new")] == [False, True, False]
    assert kernels(tmp_path / "home") == kernels(tmp_path, "new")


@pytest.mark.parametrize("mode", [0o775, 0o757, 0o1777])
def test_a_folder_that_others_can_write_is_passed_over(load, tmp_path, mode):
    load()
    kernels(tmp_path)[0].parent.chmod(mode)
    assert [load(), load()] == [True, False]
    assert len(kernels(tmp_path / "home")) == 1


def test_a_link_is_passed_over_and_having_no_safe_folder_is_said(load, tmp_path):
    for name in ("first", "home"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "dask_distspmm-kernels").symlink_to(tmp_path)
    with pytest.warns(RuntimeWarning, match="first.* and .*home.* by another user"):
        assert load()
    assert not kernels(tmp_path)


def test_a_write_that_fails_leaves_no_code(load, tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "replace", mock.Mock(side_effect=OSError))
    assert load()
    assert {path.suffix for path in tmp_path.glob("*/*/*")} == {".lock"}


def test_numba_may_be_turned_off(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", True)
    assert kernel()(lambda x: x + 1)(1) == 2


def test_a_file_that_others_can_write_is_replaced(load, tmp_path):
    load()
    kernels(tmp_path)[0].chmod(0o664)
    assert [load(), load()] == [True, False]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize("is_folder", [False, True])
def test_what_another_user_owns_is_not_loaded(load, tmp_path, is_folder):
    load()
    (path,) = kernels(tmp_path)
    os.chown(path.parent if is_folder else path, 54321, -1)
    assert [load(), load()] == [True, False]


def test_a_generous_umask_still_gives_a_cache(load, tmp_path):
    before = os.umask(0)
    try:
        assert [load(), load()] == [True, False]
    finally:
        os.umask(before)
    assert len(kernels(tmp_path / "first")) == 1


def test_one_kernel_cannot_stand_in_for_another(load, tmp_path):
    load("a"), load("b")
    shutil.copy(*kernels(tmp_path))
    assert load("b")


def test_what_is_long_unused_goes_and_other_files_stay(load, tmp_path):
    load("used"), load("unused")
    folder = kernels(tmp_path)[0].parent
    (folder / "svm.kernel.npy").touch()
    for path in folder.iterdir():
        age(path, 31)
    load("used"), load("new")
    left = {path.name.partition("-")[0] for path in folder.iterdir()}
    assert left == {"used", "new", "svm.kernel.npy"}


def test_the_oldest_go_from_a_full_cache(load, tmp_path, monkeypatch):
    for days, name in enumerate("bac"):
        load(name)
        age(*kernels(tmp_path, name), days + 1)
    monkeypatch.setattr(disk_cache, "_MOST_BYTES", kernels(tmp_path)[0].stat().st_size)
    load("d")
    assert [path.name[0] for path in kernels(tmp_path)] == ["b", "d"]


def test_the_cache_knows_the_source_inside_a_zip(monkeypatch, tmp_path):
    found = set()
    for n in range(2):
        with zipfile.ZipFile(path := tmp_path / f"{n}.zip", "w") as archive:
            archive.writestr("cpu/sums.py", f"SEGMENT = {n}")
        monkeypatch.setattr(
            disk_cache.resources, "files", lambda _, p=path: zipfile.Path(p)
        )
        found.add(disk_cache._source.__wrapped__())
    assert len(found) == 2
