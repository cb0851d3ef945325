import asyncio
import os
import signal

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from dask.utils import key_split
from distributed import Client, Event, get_task_stream, wait

import dask_distspmm as dsp
from tests.helpers import assert_close, chunked, dense, matrix, placed

M, X = matrix(24, 24), dense((24, 3))
WAYS = {
    "compute": lambda C, client: C.compute(),
    "unoptimized": lambda C, client: C.compute(optimize_graph=False),
    "persist": lambda C, client: wait(C.persist()),
    "client.compute": lambda C, client: client.compute(C).result(),
    "with-others": lambda C, client: dask.compute(C, C.sum(), dask.delayed(1)),
    "elementwise": lambda C, client: (C + 1).compute(),
    "sliced": lambda C, client: C[::2].compute(),
    "delayed": lambda C, client: dask.delayed(np.sum)(C).compute(),
    "to_delayed": lambda C, client: dask.compute(*C.to_delayed().ravel()),
    "dask.optimize": lambda C, client: dask.optimize(C)[0].compute(),
    "xarray": lambda C, client: xr.DataArray(C).sum().compute(),
}


def workers_of(stream, step):
    return [task["worker"] for task in stream.data if key_split(task["key"]) == step]


@pytest.mark.parametrize("way", WAYS)
def test_pins_hold(client, way):
    # Left to itself, Dask would take these tasks to B, which is far larger.
    A = placed(client, chunked(M, (4, -1)), [1] * 6)
    B = placed(client, da.from_array(dense((24, 20_000)), chunks=-1), [0])
    C = A @ B
    with get_task_stream() as stream:
        WAYS[way](C, client)
    assert workers_of(stream, "spmm-multiply") == [max(client.nthreads())] * 6


def test_the_users_own_restriction_wins(client):
    first = min(client.nthreads())
    C = chunked(M, (12, -1)) @ da.from_array(X, chunks=(12, -1))
    with get_task_stream() as stream:
        assert_close(client.compute(C, workers=[first]).result(), M @ X)
    assert {task["worker"] for task in stream.data} == {first}


def test_a_copy_of_a_tile_does_not_change_the_plan(client):
    A, B = dsp.prepare(M), placed(client, da.from_array(X, chunks=(12, -1)), [1, 0])
    before = (A @ B).name
    client.replicate(B)
    assert (A @ B).name == before


def held_back(tile, block_id):
    """Keep the second worker busy in the middle of a product."""
    if block_id[0] == 3:
        Event("reached").set()
        Event("go").wait(60)
    return tile


def test_a_worker_killed_during_a_product():
    with Client(
        n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0"
    ) as client:
        A, B = dsp.prepare(M), da.from_array(X, chunks=(6, -1))
        built_before = A @ (B + 1)
        victim = max(client.nthreads())
        pid = client.run(os.getpid)[victim]
        running = client.compute(A @ B.map_blocks(held_back, meta=B._meta))
        assert Event("reached").wait(60)
        os.kill(pid, signal.SIGKILL)
        Event("go").set()
        assert_close(running.result(120), M @ X)
        assert victim not in client.nthreads()
        assert_close(client.compute(built_before).result(120), M @ (X + 1))
        assert_close(client.compute(A @ B).result(120), M @ X)


def test_a_retired_worker_that_stays_connected():
    with Client(
        n_workers=2, processes=False, dashboard_address="127.0.0.1:0"
    ) as client:
        A, B = dsp.prepare(M), da.from_array(X, chunks=(6, -1))
        C = A @ (B + 1)
        client.retire_workers(
            [max(client.nthreads())], close_workers=False, remove=False
        )
        assert_close(client.compute(C).result(60), M @ (X + 1))


def test_an_asynchronous_client():
    async def main():
        settings = {
            "processes": False,
            "n_workers": 2,
            "dashboard_address": "127.0.0.1:0",
        }
        async with Client(asynchronous=True, **settings) as client:
            return await client.compute(dsp.from_scipy(M, 6) @ X)

    assert_close(asyncio.run(main()), M @ X)
