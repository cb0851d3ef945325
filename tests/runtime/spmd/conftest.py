import pytest
from distributed import Client, LocalCluster


@pytest.fixture(scope="package")
def _five_workers():
    local = {"dashboard_address": "127.0.0.1:0", "silence_logs": 50, "processes": False}
    with LocalCluster(n_workers=5, threads_per_worker=1, **local) as cluster:
        yield cluster


@pytest.fixture
def five_workers(_five_workers):
    """In this process, and more of them than there are cores."""
    with Client(_five_workers) as client:
        yield client
