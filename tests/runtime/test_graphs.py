"""Our ways of reading a lazy array agree on its tasks, so the scheduler forgets them."""

import gc
import itertools

import dask.array as da
import pytest
from distributed import wait

import dask_distspmm as dsp
from tests.helpers import chunked, lazily, matrix
from tests.waiting import task_count, until

USES = {
    "prepare": lambda A, X: dsp.prepare(A),
    "count": lambda A, X: dsp.asarray(A).nnz,
    "product": lambda A, X: (A @ X).persist(),
    "loop": lambda A, X: dsp.spmd(lambda A, X: A @ X, A, X),
    "update": lambda A, X: dsp.update(dsp.prepare(matrix(40, 40)), A),
}


@pytest.mark.parametrize("names", list(itertools.permutations(USES, 2)), ids="-".join)
def test_no_task_is_left_behind(client, names):
    A = lazily(chunked(matrix(40, 40), (10, 15))).T
    X = da.ones((40, 2), chunks=20) * 2 + 1
    results = []
    for name in names:
        results.append(USES[name](A, X))
        wait([result for result in results if isinstance(result, da.Array)])
    del A, results
    gc.collect()
    until(lambda: not task_count(client), seconds=10)
