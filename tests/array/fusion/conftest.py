import contextlib

import dask
import pytest
from distributed import Client, LocalCluster

from dask_distspmm.array.fusion.loop import Loop


@pytest.fixture(autouse=True)
def _fused():
    """Whether so small a chain pays is a matter of the machine's speeds."""
    with dask.config.set({"distspmm.fuse": True}):
        yield


@pytest.fixture
def loops(monkeypatch):
    """The plan of each loop that has been given tasks."""
    plans, graph = [], Loop.graph

    def noting(loop, way, choices):
        plans.append(loop.plan(way, choices))
        return graph(loop, way, choices)

    monkeypatch.setattr(Loop, "graph", noting)
    return plans


@pytest.fixture(scope="package")
def _clusters():
    local = {"dashboard_address": "127.0.0.1:0", "silence_logs": 50, "processes": False}
    made = {}

    def cluster(count):
        if count not in made:
            size = {"n_workers": count, "threads_per_worker": 1, "memory_limit": 0}
            made[count] = stack.enter_context(LocalCluster(**size, **local))
        return made[count]

    with contextlib.ExitStack() as stack:
        yield cluster


@pytest.fixture
def workers(_clusters):
    """Gives a client of so many workers in this process, or None for none."""

    def connect(count):
        if not count:
            return None
        client = stack.enter_context(Client(cluster := _clusters(count)))
        stack.callback(client.run_on_scheduler, cluster_is_valid)
        assert len(cluster.workers) == count
        return client

    def cluster_is_valid(dask_scheduler):
        dask_scheduler.validate_state()

    with contextlib.ExitStack() as stack:
        yield connect
