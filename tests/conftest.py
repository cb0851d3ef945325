import contextlib
import gc
import sys
from unittest import mock

import dask
import numba
import pytest
from hypothesis import HealthCheck, Phase, settings

from tests import backends

# pydata/sparse keeps no compiled code, and would take 30 s a process over tiny arrays.
with mock.patch.object(numba.config, "DISABLE_JIT", True):
    import sparse  # noqa: F401

collect_ignore = ["double"]
START = "distributed.worker.multiprocessing-method"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,  # an example may have to compile a kernel
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")
dask.config.set(
    {
        "distributed.scheduler.validate": True,
        "distributed.worker.validate": True,
        # Idle clusters would otherwise take much of a small machine.
        "distributed.worker.profile.enabled": False,
        "distributed.admin.tick.interval": "500ms",
    }
)


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        choices=backends.NAMES,
        help="where chunks are; with double or gpu, only tests that depend on it run",
    )
    parser.addoption(
        "--cluster", help="the address of a scheduler to use, with two or more workers"
    )
    parser.addoption(
        "--no-missing-tools",
        action="store_true",
        help="fail, rather than skip, a check of the GPU path that lacks a tool",
    )
    # The conftest.py of a folder that is named imports Dask before `pytest_configure`.
    backends.use(parser.parse_known_args(sys.argv[1:]).backend or "cpu")


def pytest_configure(config):
    implied = "gpu" if config.getoption("markexpr") == "gpu" else "cpu"
    backends.use(config.getoption("backend") or implied)
    if backends.current != "cpu":  # shrinking a failure would outlast gpu-check's limit
        unshrunk = settings(settings.get_profile("seeded"), phases=[Phase.generate])
        settings.register_profile("unshrunk", unshrunk)
        settings.load_profile("unshrunk")
    from distributed.utils import get_mp_context

    import dask_distspmm  # noqa: F401

    # Workers start as copies of one process, which saves each some seconds of imports.
    if backends.current == "cpu":
        dask.config.set({START: "forkserver"})
        get_mp_context().set_forkserver_preload(["distributed", "dask_distspmm"])


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        marks = [pytest.mark.gpu] * (backends.current == "gpu")
        only = [pytest.param(backends.current, marks=marks)]
        metafunc.parametrize("backend", only, indirect=True)


def pytest_collection_modifyitems(config, items):
    def runs(item):
        if backends.current == "cpu":
            return not item.get_closest_marker("device_only")
        return "backend" in getattr(item, "fixturenames", ())

    config.hook.pytest_deselected(items=[item for item in items if not runs(item)])
    items[:] = filter(runs, items)


def pytest_collection_finish():
    gc.freeze()  # or every collection would walk through all that has been imported


@pytest.fixture
def backend(request):
    """Run a test on the backend that ``--backend`` names. `helpers` follows it."""
    return request.param


@pytest.fixture
def unfused():
    """For a test of products that feed each other, each with its own tasks."""
    with dask.config.set({"distspmm.fuse": False}):
        yield


@pytest.fixture
def missing(request):
    """What to call, with the reason, when a tool isn't there."""
    return pytest.fail if request.config.getoption("no_missing_tools") else pytest.skip


@pytest.fixture(scope="session")
def two_workers(request):
    """A client of two worker processes, which is the default only where asked for.

    They start as users' do, with nothing of ours imported.
    """
    from distributed import Client, LocalCluster

    with contextlib.ExitStack() as stack:
        with dask.config.set({START: "spawn"}):
            cluster = request.config.getoption("cluster") or stack.enter_context(
                LocalCluster(
                    n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0"
                )
            )
        client = stack.enter_context(Client(cluster, set_as_default=False))
        client.amm.stop()  # on its timer it drops copies, which changes bytes moved
        yield client


@pytest.fixture
def client(two_workers):
    from distributed import Client

    workers = set(two_workers.nthreads())
    # UCXX serves only one event loop in a process.
    with Client(two_workers.scheduler.address, loop=two_workers.loop) as client:
        yield client
        client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.validate_state())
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


@pytest.fixture(scope="module")
def _five_workers():
    from distributed import LocalCluster

    local = {"dashboard_address": "127.0.0.1:0", "silence_logs": 50, "processes": False}
    with LocalCluster(n_workers=5, threads_per_worker=1, **local) as cluster:
        yield cluster


@pytest.fixture
def five_workers(_five_workers):
    """In this process, and more of them than there are cores."""
    from distributed import Client

    with Client(_five_workers) as client:
        yield client


@pytest.fixture(
    params=[
        "alone",
        "three nodes",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("processes", "one node")),
    ]
)
def any_ranks(request):
    """One rank; two processes; and five ranks, which is no power of two."""
    from dask_distspmm import Topology

    if request.param != "alone":
        request.getfixturevalue(
            "client" if request.param == "processes" else "five_workers"
        )
    nodes = Topology(3, [2, 2, 1]) if request.param == "three nodes" else None
    with dask.config.set({"distspmm.topology": nodes}):
        yield
