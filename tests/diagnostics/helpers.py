import threading
import urllib.request

import dask.array as da
from distributed import wait

import dask_distspmm as dsp
from tests.helpers import chunked, dense, unknown_rows
from tests.runtime.test_options import hubs

#: Names of workers that a page might take for markup.
NAMES = ["<b id=bold>w0</b>", "$$w_1$$", "w2 & @name", "</script>w3"]
M, X = hubs(100, 100), dense((100, 4))
EVERY_STEP = {"granularity": "fine", "stages": 2, "move": "both", "steps": 3}
#: Closed, it holds back the last tile of B. The workers are in this process.
GATE = threading.Event()


def operands():
    """A, and a B that waits for `GATE`."""
    GATE.clear()
    B = da.from_array(X, chunks=(25, -1))
    return dsp.prepare(M), B.map_blocks(_gated, meta=B._meta)


def gated_chain(hops, gate):
    """The hop numbered ``gate`` waits for `GATE`."""
    GATE.clear()
    A = dsp.prepare(M / 100)
    x = dsp.place(da.from_array(X, chunks=(25, -1)), A).persist()
    wait(x)
    for hop in range(1, hops + 1):
        x = A @ (x.map_blocks(_gated, meta=x._meta) if hop == gate else x)
    return x


def failing(tile):
    raise KeyError("<i id=bold>bad tile</i>")


def unrouted():
    """A product of unknown sizes, whose plan has no owners."""
    return chunked(M, (50, -1)) @ unknown_rows(da.from_array(X, chunks=-1))


def _gated(tile, block_id=None):
    assert block_id[0] != 3 or GATE.wait(600)
    return tile


def url(client, path):
    return f"http://127.0.0.1:{client.cluster.scheduler.http_server.port}/{path}"


def fetch(client, path):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url(client, path)) as response:
        return response.read().decode()
