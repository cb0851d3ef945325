"""However a lazy array is read, the scheduler forgets its tasks afterwards."""

import gc
import itertools

import dask.array as da
import numpy as np
import pytest
from dask.task_spec import Task, TaskRef
from distributed import wait

import dask_distspmm as dsp
from tests.helpers import assert_close, chunked, lazily, matrix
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


def test_an_array_that_is_read_both_fused_and_unfused(client):
    M = matrix(40, 40)
    A = dsp.asarray(lazily(chunked(M, (20, -1))))
    first = A.persist()
    wait(first)
    second = A.sum(axis=0).persist(optimize_graph=False)
    assert_close(second.compute(), M.sum(axis=0))
    assert_close(first.compute().toarray(), M.toarray())
    del A, first, second
    until(lambda: not task_count(client), seconds=10)


@pytest.mark.parametrize("source", ["lazy", "held", "failed"])
def test_the_inputs_of_a_second_definition_are_forgotten(client, source):
    first = client.get({"x": Task("x", abs, -1)}, "x", sync=False)
    root = {"root": Task("root", int, "?" if source == "failed" else "1")}
    held = [] if source == "lazy" else [client.get(root, "root", sync=False)]
    wait([first, *held])
    graph = root | {
        "step": Task("step", np.negative, TaskRef("root")),
        "x": Task("x", abs, TaskRef("step")),
        "y": Task("y", np.negative, TaskRef("x")),
    }
    assert client.get(graph, "y") == -1
    wanted = 1 + len(held)
    until(lambda: task_count(client) == wanted, seconds=10)
    assert all((future.status == "error") == (source == "failed") for future in held)
    del first, held
    until(lambda: not task_count(client), seconds=10)
