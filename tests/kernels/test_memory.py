import pickle
import time

import numpy as np
import pytest

from dask_distspmm.kernels import memory

MIB, BYTE = 1 << 20, np.dtype("u1")


@pytest.fixture
def shelf(monkeypatch):
    monkeypatch.setattr(memory, "_shelf", memory.Shelf())
    monkeypatch.setattr(memory, "_KEEP_SECONDS", 600)
    return memory._shelf


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[3:].T.view("i1"),
        lambda x: x.data,
        pickle.PickleBuffer,
        lambda x: np.broadcast_to(x[0], (2, 1024)),
    ],
)
def test_memory_is_reused_only_when_its_last_view_is_gone(shelf, view):
    array = memory.empty((2048, 1024), BYTE, 9 * MIB)
    address, survivor = array.ctypes.data, view(array)
    assert address % 64 == 0
    del array
    assert not shelf.idle
    del survivor
    assert len(shelf.idle) == 1
    assert memory.empty((2 * MIB,), BYTE, 9 * MIB).ctypes.data == address


def test_what_is_kept_is_bounded_and_must_fit(shelf):
    arrays = [memory.empty((2 * MIB,), BYTE, 5 * MIB) for _ in range(4)]
    del arrays
    assert len(shelf.idle) == 2
    others = [memory.empty((size,), BYTE, 5 * MIB) for size in (MIB, 2 * MIB + 1)]
    assert (len(others), len(shelf.idle)) == (2, 2)


def test_what_is_kept_expires(shelf, monkeypatch):
    monkeypatch.setattr(memory, "_KEEP_SECONDS", 0.01)
    memory.empty((MIB,), BYTE, 5 * MIB)
    assert next(shelf.tickets) == 1
    give_up = time.monotonic() + 60
    while shelf.idle and time.monotonic() < give_up:
        time.sleep(0.01)
    assert not shelf.idle
