import pickle

import numpy as np
from dask.sizeof import sizeof

from dask_distspmm.graph import tasks
from dask_distspmm.kernels.blocks import to_block
from dask_distspmm.kernels.rows import Layout, Rows
from tests.helpers import assert_close, dense, matrix

M, X = matrix(50, 8), dense((8, 3))
BLOCKS, OUTPUT = [to_block(M)], tasks.Output(X.dtype, 0)
HALVES = [
    Rows([X[a:b]], [(a, b)], 8, Layout(0, (3,), X.dtype)) for a, b in [(0, 4), (4, 8)]
]


def finish(started):
    return tasks.multiply(BLOCKS, [0], HALVES, OUTPUT, started)


def test_sums_are_finished_in_place_and_a_second_run_starts_afresh():
    started = tasks.start(BLOCKS, [0], HALVES[0], OUTPUT)
    local = started._state[0]
    assert sizeof(started) >= local.nbytes
    first, second = finish(started), finish(started)
    assert np.shares_memory(first, local)
    assert_close(first, M @ X)
    np.testing.assert_array_equal(first, second)


def test_a_copy_on_its_way_is_not_disturbed():
    started, buffers = tasks.start(BLOCKS, [0], HALVES[0], OUTPUT), []
    header = pickle.dumps(started, protocol=5, buffer_callback=buffers.append)
    assert_close(finish(started), M @ X)
    arrived = pickle.loads(header, buffers=[bytes(buffer) for buffer in buffers])
    assert_close(finish(arrived), M @ X)


def test_rows_leave_their_addresses_behind():
    finish(None)
    assert HALVES[0]._derived
    assert not pickle.loads(pickle.dumps(HALVES[0]))._derived
