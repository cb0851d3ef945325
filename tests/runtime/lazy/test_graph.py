"""What a product's tasks move, hold and compute."""

import gc
import pickle
import threading
import weakref

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from dask.core import flatten
from dask.utils import key_split
from distributed import Client, wait

import dask_distspmm as dsp
from dask_distspmm.kernels.cpu import spmm
from tests.helpers import (
    assert_close,
    chunked,
    dense,
    matrix,
    placed,
    reported_steps,
    steps,
)

# Rows 0-1 use rows 4 and 7 of the other half of B; rows 2-3 use its row 1, twice.
M = sp.csr_array(
    [
        [1.0, 0, 0, 0, 2, 0, 0, 0],
        [0, 0, 3, 0, 4, 0, 0, 5],
        [0, 6, 0, 0, 0, 7, 0, 0],
        [0, 8, 0, 0, 0, 0, 9, 0],
    ]
)
X = dense((8, 100))
ROW = X[0].nbytes


def moved(client, array):
    """Persist an array; give the bytes that went to each worker, and what Dask fetched."""
    client.run(lambda dask_worker: dask_worker.transfer_incoming_log.clear())
    array = array.persist()
    wait(array)
    logs = client.run(
        lambda dask_worker: [t["keys"] for t in dask_worker.transfer_incoming_log]
    )
    fetched = [key_split(key) for log in logs.values() for keys in log for key in keys]
    return array, sorted(dsp.reports(client)[-1].measured.traffic.sum(0)), fetched


@pytest.fixture
def packing():
    """These products are so small that the selector would send whole tiles at once."""
    with dask.config.set({"distspmm.granularity": "fine", "distspmm.steps": 2}):
        yield


@pytest.mark.usefixtures("packing")
@pytest.mark.parametrize("state", ["persisted", "lazy", "from_scipy"])
def test_only_needed_rows_move_in_one_message_per_pair(client, state):
    A, B = chunked(M, (1, -1)), da.from_array(X, chunks=(2, -1))
    if state == "persisted":
        A, B = placed(client, A, [1, 1, 0, 0]), placed(client, B, [1, 1, 0, 0])
    elif state == "lazy":
        A, B = A.map_blocks(sp.csr_array), B + 0
    else:
        A = dsp.from_scipy(M, 1)
    C, received, fetched = moved(client, A @ B)
    assert (received, fetched) == ([ROW, 2 * ROW], [])
    assert reported_steps(client).count("transfer") == 2
    assert_close(C.compute(), M @ X)


def test_coarse_moves_whole_tiles(client):
    A = placed(client, chunked(M, (2, -1)), [0, 1])
    B = placed(client, da.from_array(X, chunks=(4, -1)), [0, 1])
    with dask.config.set({"distspmm.granularity": "coarse"}):
        assert moved(client, A @ B)[1] == [4 * ROW] * 2


def test_column_blocks_stay_and_one_partial_sum_moves(client):
    A = placed(client, chunked(M, (-1, 2)), [0, 0, 1, 1])
    C, received, fetched = moved(client, A @ da.from_array(X, chunks=(2, -1)))
    assert (received, fetched) == ([0, 4 * ROW], [])
    assert dsp.reports(client)[-1].measured.bytes_within_nodes == 4 * ROW
    assert_close(C.compute(), M @ X)


@pytest.mark.usefixtures("unfused")
def test_a_chain_finds_its_tiles_in_place(client):
    A = dsp.prepare(sp.eye_array(8))
    C, *moves = moved(client, A @ (2 * (A @ (A @ da.from_array(X, chunks=(4, -1))))))
    assert moves == [[0, 0], []]
    assert_close(C.compute(), 2 * X)


def test_a_product_is_one_task_for_each_worker(client):
    A = placed(client, chunked(M, (2, -1)), [0, 1])
    B = placed(client, da.from_array(X, chunks=(2, -1)), [0, 0, 1, 1])
    for operand in (A, dsp.prepare(A)):
        C = dsp.matmul(operand, B, granularity="fine", move="rows", steps=3)
        assert len(C.dask.layers[C.name]) == 2
        assert_close(C.compute(), M @ X)


def test_a_result_task_does_not_carry_the_plan(client):
    A = dsp.prepare(matrix(50, 4000))
    B = da.ones((4000, 2), chunks=(8, -1))
    C, plan = A @ B, dsp.plan(A, B)
    call = C.dask[C.name, 0, 0].func
    assert len(pickle.dumps(call)) < 1000 < len(pickle.dumps(plan)) / 10
    C.compute()
    assert dsp.reports(client)[-1].planned.owners == plan.owners


def test_without_a_cluster_nothing_is_packed():
    C = chunked(M, (1, -1)) @ da.from_array(X, chunks=(2, -1))
    kinds = {step for step in steps(C) if step.startswith("spmm-")}
    assert kinds == {"spmm-check", "spmm-tile", "spmm-multiply"}
    tile = C.dask[next(key for key in C.dask if key_split(key) == "spmm-tile")]
    (source,) = tile.dependencies
    assert np.shares_memory(tile(C.dask), C.dask[source])


def test_tiles_that_no_nonzero_refers_to_are_never_made(scheduler):
    def make(tile, block_id):
        assert block_id[0] != 3
        return tile

    B = da.from_array(X, chunks=(1, -1)).map_blocks(make, meta=X[:0, :0])
    assert_close((dsp.from_scipy(M, 1) @ B).compute(), M @ X)


@pytest.mark.parametrize("by_columns", [False, True])
def test_a_lazy_matrix_is_never_all_in_memory(by_columns):
    alive, most = weakref.WeakValueDictionary(), []

    def load(block_id):
        block = matrix(10, 10)
        alive[block_id] = block.data
        gc.collect(0)
        most.append(len(alive))
        return block

    A = da.map_blocks(load, chunks=((10,) * 60, (10,)), meta=sp.csr_array((0, 0)))
    A = A.T if by_columns else A
    (A @ da.ones((A.shape[1], 2), chunks=10)).compute(scheduler="sync")
    assert len(most) == 60
    assert max(most) <= 8


def test_no_task_on_a_cluster_waits_for_all_of_a_lazy_matrix(client):
    A = chunked(matrix(64, 8), (1, -1)).map_blocks(sp.csr_array)
    C = dsp.matmul(A, da.from_array(X, chunks=(4, -1)), granularity="fine")
    culled = C.dask.cull({(C.name, 0, 0)})
    assert sum(key[0] == A.name for key in culled) == 4  # its own batch


def test_empty_blocks_get_no_tasks(scheduler):
    W, field = sp.eye_array(64, format="csr")[::2], dense((6, 64))
    C = da.from_array(field, chunks=(3, 4)) @ dsp.from_scipy(W, (2, 4)).T
    kinds = [key_split(key) for key in C.dask.cull(set(flatten(C.__dask_keys__())))]
    assert kinds.count("from-scipy") == 16
    assert kinds.count("spmm-multiply") == 2 * 16
    assert_close(C.compute(), field[:, ::2])


def test_the_graph_grows_with_blocks_plus_tiles(scheduler):
    A = dsp.from_scipy(matrix(200, 200, 0.5), 1)
    for operand in (A, A.map_blocks(sp.csr_array)):
        C = dsp.matmul(operand, da.ones((200, 2), chunks=(1, -1)), granularity="fine")
        assert sum(map(len, C.dask.get_all_dependencies().values())) < 25 * 200


@pytest.mark.parametrize(
    ("where", "expected"), [("sync", 1), ("threads", 3), ("worker", 3)]
)
def test_one_block_uses_all_threads(monkeypatch, where, expected):
    together, seen = threading.Barrier(expected), set()
    original = spmm._kernel

    def spy(*args):
        def run(first, last):
            if threading.get_ident() not in seen:
                seen.add(threading.get_ident())
                together.wait(60)
            return original(*args)(first, last)

        return run

    monkeypatch.setattr(spmm, "_kernel", spy)
    S, Y = matrix(1000, 1000, 0.2), dense((1000, 32))
    if where == "worker":
        with Client(
            processes=False,
            n_workers=1,
            threads_per_worker=3,
            dashboard_address="127.0.0.1:0",
        ):
            result = dsp.matmul(S, Y).compute()
    else:
        result = dsp.matmul(S, Y).compute(scheduler=where, num_workers=3)
    assert len(seen) == expected
    assert_close(result, S @ Y)
