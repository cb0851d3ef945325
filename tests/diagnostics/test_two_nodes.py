"""The page in a real browser, for worker processes on two nodes of the test bed.

The bed is a set of network namespaces that a program enters as it starts. So the test runs
this module as a program, with the browser inside too.
"""

import subprocess
import sys
import time
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
from distributed import wait

import dask_distspmm as dsp
from benchmarks import bed
from tests.diagnostics.page_tools import (
    IN_A_BROWSER,
    assert_numbers,
    charts,
    column,
    listed,
    page_at,
    text_of,
    until,
    updated,
)
from tests.helpers import assert_close, dense
from tests.runtime.test_options import hubs

pytestmark = IN_A_BROWSER


def test_a_product_on_two_nodes_is_watched(tmp_path):
    if reason := bed.unavailable():
        pytest.skip(reason)
    command = [sys.executable, "-m", __name__, str(tmp_path / "gate")]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)


def watch(network, client, gate):
    def gated(tile):
        while not gate.exists():
            time.sleep(0.05)
        return tile

    M, X = hubs(4000, 4000), dense((4000, 64))
    A, B = dsp.prepare(M), da.from_array(X, chunks=(1000, -1))
    port = client.scheduler_info()["services"]["dashboard"]
    with page_at(f"http://127.0.0.1:{port}/") as tab:
        before = network.bytes_sent()
        C = (A @ B.map_blocks(gated, meta=B._meta)).persist()
        updated(
            tab, lambda: [row[:2] for row in listed(tab)] == [["product", "running"]]
        )
        assert "on 4 workers in 2 nodes" in text_of(tab, "plan")
        until(lambda: "split" in charts(tab))
        gate.touch()
        wait(C)
        on_the_wire = network.bytes_sent() - before
        assert_close(C.compute(), M @ X)
        updated(tab, lambda: listed(tab) == [["product", "finished", "100%"]])
        (report,) = dsp.reports(client)
        assert_numbers(tab, report)
        assert charts(tab) == {"split", "timeline", "traffic", "tiers"}

        # The chart has a row for each worker, as its title says, and a line between nodes.
        hosts = [address.split(":")[1] for address in report.workers]
        assert hosts[0] == hosts[1] != hosts[2] == hosts[3]
        assert "worker" in (title := tab.evaluate("model('traffic').title.text"))
        assert "node" not in title
        assert tab.evaluate("model('traffic').left[0].formatter.args.names.length") == 4
        borders = (
            "model('traffic').renderers.slice(1).map(r => [...r.data_source.data.at])"
        )
        assert tab.evaluate(borders) == [[1.5], [1.5]]
        traffic = tab.evaluate("Array.from(model('traffic-data').data.bytes[0])")
        by_node = np.reshape(traffic, (2, 2, 2, 2)).sum((1, 3))
        between = column(tab, "tiers-data", "bytes")[1]
        assert 1e5 < between == by_node[0, 1] + by_node[1, 0] <= on_the_wire


if __name__ == "__main__":
    bed.enter()
    network = bed.Bed(2)
    with network.cluster(2) as client:
        watch(network, client, Path(sys.argv[1]))
