import dask
import pytest
from distributed import Client

from dask_distspmm import Topology


@pytest.fixture(scope="module")
def five_threads():
    options = {"processes": False, "dashboard_address": None, "set_as_default": False}
    with Client(n_workers=5, threads_per_worker=1, **options) as client:
        yield client


@pytest.fixture(params=["alone", "processes", "one window", "three nodes"])
def ranks(request):
    """One rank; two processes; and five ranks, which is no power of two."""
    if request.param == "alone":
        yield
    elif request.param == "processes":
        yield request.getfixturevalue("client")
    else:
        client = request.getfixturevalue("five_threads")
        nodes = Topology(3, [2, 2, 1]) if request.param == "three nodes" else None
        with (
            client.as_current(),
            dask.config.set({"scheduler": client, "distspmm.topology": nodes}),
        ):
            yield client
