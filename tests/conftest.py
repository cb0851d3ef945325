import dask
import pytest
from distributed import Client, LocalCluster
from hypothesis import HealthCheck, settings

import dask_distspmm  # noqa: F401

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,  # an example may have to compile a kernel
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def two_workers():
    """A client of two worker processes, which is the default only where asked for."""
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0"
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def client(two_workers):
    workers = set(two_workers.nthreads())
    with Client(two_workers.scheduler.address) as client:
        yield client
    assert set(two_workers.nthreads()) == workers, "a worker has crashed"


@pytest.fixture(params=["sync", "threads", "distributed"])
def scheduler(request):
    """Run a test on each of Dask's schedulers."""
    if request.param == "distributed":
        request.getfixturevalue("client")
        yield request.param
    else:
        with dask.config.set(scheduler=request.param):
            yield request.param
