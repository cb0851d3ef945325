import pytest

from dask_distspmm.io import body, entries


@pytest.fixture
def large(monkeypatch):
    """Every file is read as a large one is: lazily, and in pieces."""
    monkeypatch.setattr(entries, "SMALL_BYTES", 16)
    monkeypatch.setattr(entries, "LARGEST_PIECE", 96)
    monkeypatch.setattr(body, "_SAMPLED_PLACES", 4)


@pytest.fixture(params=["small", "large"])
def size(request):
    if request.param == "large":
        request.getfixturevalue("large")
