import pytest

from dask_distspmm.io import body, records


@pytest.fixture
def large(monkeypatch):
    """Every file is read as a large one is: lazily, in pieces, by compiled code."""
    monkeypatch.setattr(body, "SMALL_BYTES", 16)
    monkeypatch.setattr(body, "LARGEST_PIECE", 96)
    monkeypatch.setattr(body, "_GLIMPSES", 4)
    monkeypatch.setattr(records, "SCANNED_BYTES", 0)


@pytest.fixture(params=["small", "large"])
def size(request):
    if request.param == "large":
        request.getfixturevalue("large")
