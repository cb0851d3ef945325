"""A sweep takes a block of rows through all of its ufuncs."""

import operator
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dask_distspmm.kernels.processor import Caches
from dask_distspmm.kernels.teams import Team
from dask_distspmm.runtime.spmd import instructions
from dask_distspmm.runtime.spmd.chain import Apply, Ufunc
from dask_distspmm.runtime.spmd.instructions import Instruction, Program
from tests.helpers import dense


@pytest.mark.parametrize("threads", [1, 2])
def test_only_what_outlasts_a_sweep_is_ever_whole(monkeypatch, threads):
    monkeypatch.setattr(instructions, "caches", lambda: Caches(last=1 << 20))
    x, found = dense((100_001, 8)), []

    def ufunc(function, args, spent=(), out=None, is_lasting=False):
        action = Ufunc(function, [n != 1 for n in args], 64, len(x))
        return Instruction(action, args, spent, out, is_lasting)

    steps = [
        ufunc(np.add, [0, 1], is_lasting=True),
        ufunc(np.square, [0]),
        ufunc(np.negative, [0]),
        ufunc(np.maximum, [3, 4], [3, 4], 3),
        ufunc(np.multiply, [5, 2], [2, 5], 2),
        Instruction(Apply(found.append, x.dtype), [6], [6], None, False),
    ]
    with ThreadPoolExecutor(threads) as pool:
        team = Team(pool, threads) if threads > 1 else None
        tracemalloc.start()
        try:
            Program([x, x[0]], steps).run(operator.attrgetter("function"), team)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 1.5 * x.nbytes
    np.testing.assert_array_equal(found, [np.maximum(x**2, -x) * (x + x[0])])


def test_threads_follow_the_callers_errstate():
    x = -np.ones(10**6)
    step = Instruction(Ufunc(np.sqrt, [True], 8, len(x)), [0], [], None, True)
    with (
        ThreadPoolExecutor(2) as pool,
        np.errstate(invalid="raise"),
        pytest.raises(FloatingPointError),
    ):
        Program([x], [step]).run(operator.attrgetter("function"), Team(pool, 2))
