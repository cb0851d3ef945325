import gc
import logging

import dask
import pytest
from distributed import Client, Scheduler, SpecCluster, Worker

import dask_distspmm as dsp
from tests.diagnostics.helpers import NAMES


@pytest.fixture
def no_collections():
    """A collection stops this process for up to seconds, which reports would count."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def start(no_collections):
    """Start clusters in this process, which is quick, of workers that talk over TCP."""
    started = []

    def start(names=NAMES, **settings):
        settings = {"dashboard_address": "127.0.0.1:0", **settings}
        local = {"host": "127.0.0.1", "protocol": "tcp"}
        each = {"nthreads": 1, "memory_limit": 0, "dashboard_address": "127.0.0.1:0"}
        cluster = SpecCluster(
            scheduler={"cls": Scheduler, "options": local | settings},
            workers={name: {"cls": Worker, "options": local | each} for name in names},
            silence_logs=logging.WARNING,
        )
        started.append(cluster)
        started.append(client := Client(cluster))
        client.wait_for_workers(len(names))
        client.amm.stop()  # on its timer it drops copies, which changes bytes moved
        return client

    # Without Bokeh, a scheduler appends to this list.
    routes = "distributed.scheduler.http.routes"
    settings = {
        routes: list(dask.config.get(routes)),
        "distspmm.topology": dsp.Topology(2, 2),
    }
    with dask.config.set(settings):
        yield start
        for thing in reversed(started):
            thing.close()
