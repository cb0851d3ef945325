import pickle

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dask_distspmm.kernels import cpu
from dask_distspmm.kernels.blocks import to_block
from dask_distspmm.kernels.rows import Rows, TileFormat
from dask_distspmm.runtime.lazy import steps
from tests.helpers import assert_close, dense, matrix

M, X = matrix(50, 8), dense((8, 3))
BLOCKS, OUTPUT = [to_block(M)], steps.Output(X.dtype, 0)
HALVES = [
    Rows([X[a:b]], [(a, b)], 8, TileFormat(0, (3,), X.dtype))
    for a, b in [(0, 4), (4, 8)]
]


def test_steps_add_to_their_sums_in_place():
    begun = steps.multiply(BLOCKS, [0], HALVES[0], OUTPUT)
    result = steps.finish(
        steps.multiply(BLOCKS, [0], HALVES[1], OUTPUT, begun), BLOCKS, OUTPUT
    )
    assert np.shares_memory(result, begun.values)
    assert_close(result, M @ X)


def test_rows_leave_their_addresses_behind():
    steps.multiply(BLOCKS, [0], HALVES[0], OUTPUT)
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
