import pickle

import numpy as np
from dask.sizeof import sizeof
from hypothesis import given
from hypothesis import strategies as st

from dask_distspmm.kernels import cpu
from dask_distspmm.kernels.blocks import to_block
from dask_distspmm.kernels.rows import Layout, Rows
from dask_distspmm.run import steps
from dask_distspmm.run.cluster.survey import survey
from dask_distspmm.run.stream.builder import _step
from tests.helpers import assert_close, dense, matrix

M, X = matrix(50, 8), dense((8, 3))
BLOCKS, OUTPUT = [to_block(M)], steps.Output(X.dtype, 0)
HALVES = [
    Rows([X[a:b]], [(a, b)], 8, Layout(0, (3,), X.dtype)) for a, b in [(0, 4), (4, 8)]
]


def start():
    return _step((0, 0), BLOCKS, [0], HALVES[0], [], OUTPUT, False, None)


def finish(started, *after):
    return _step((0, 0), BLOCKS, [0], HALVES[1], [], OUTPUT, True, started)


def test_sums_are_finished_in_place():
    started = start()
    local = started._state.values
    assert sizeof(started) >= local.nbytes
    result = finish(started)
    assert np.shares_memory(result, local)
    assert_close(result, M @ X)


def test_sums_that_are_gone_are_made_again(client):
    worker = survey().addresses[:1]
    started = client.submit(start, key="spmm-local-0123456789ab", workers=worker)
    for name in ("first", "second"):
        future = client.submit(finish, started, key=name, workers=worker)
        assert_close(future.result(60), M @ X)


def test_a_copy_on_its_way_is_not_disturbed():
    started, buffers = start(), []
    header = pickle.dumps(started, protocol=5, buffer_callback=buffers.append)
    assert_close(finish(started), M @ X)
    arrived = pickle.loads(header, buffers=[bytes(buffer) for buffer in buffers])
    assert_close(finish(arrived), M @ X)


def test_rows_leave_their_addresses_behind():
    start()
    assert HALVES[0]._derived
    assert not pickle.loads(pickle.dumps(HALVES[0]))._derived


@given(st.lists(st.floats(width=32) | st.sampled_from([3.4e38, -3.4e38, 1 + 2**-8])))
def test_bfloat16_rounds_to_nearest_and_keeps_what_is_not_finite(numbers):
    quiet = np.array([0x7F800001, 0xFFFFFFFF], "u4").view("f4")  # NaN in the lower half
    values = np.concatenate([np.array(numbers, "f4"), quiet])
    back = cpu.widen(cpu.narrow(values))
    finite = np.isfinite(values)
    np.testing.assert_array_equal(back[~finite], values[~finite])
    error = np.abs(back[finite].astype("f8") - values[finite])
    assert (error <= 2.0**-8 * np.abs(values[finite].astype("f8")) + 2.0**-134).all()
