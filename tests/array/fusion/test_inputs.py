"""What a chain reads: matrices that are yet to be made, and inputs that are made again."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp

import dask_distspmm as dsp
from dask_distspmm.array.fusion.graphs import step_of
from dask_distspmm.array.fusion.steps import Step, in_order
from tests.array.fusion.helpers import M, X, assert_all_close, hops, operands, walk

D = sp.diags_array(M.sum(axis=1)).tocsr()
DERIVED = {
    "difference": lambda A, D: D - A,
    "symmetric": lambda A, D: (A + A.T) / 2,
    "nested": lambda A, D: (2 * (D - A).T - A).T * 0.5,
    "with scipy's": lambda A, _: A - D,
}


def inputs_of(x):
    steps = in_order([step_of(x)], lambda _: False)
    return {
        y for step in steps for y in step.args if type(y) is Step and not y.operation
    }


@pytest.mark.parametrize("count", [0, 2])
@pytest.mark.parametrize("name", DERIVED)
def test_a_matrix_that_comes_of_some_in_memory(workers, loops, name, count):
    workers(count)
    A, x = operands()
    L, wanted = DERIVED[name](A, dsp.from_scipy(D)), DERIVED[name](M, D)
    assert_all_close(walk(L, x)[-1:], walk(wanted, X)[-1:])
    assert hops(loops) == [4]
    assert loops[0].nnz >= wanted.nnz


def test_a_matrix_that_comes_of_a_lazy_one_streams(loops):
    A, x = operands()
    L = A - A.map_blocks(lambda block: block / 2, meta=A._meta)
    assert_all_close(walk(L, x)[-1:], walk(M / 2, X)[-1:])
    assert loops == []


@pytest.mark.parametrize(
    "step",
    [
        lambda x: da.matmul(M, x),
        lambda x: da.matmul(M.tocoo(), x) + X,
        lambda x: dsp.from_scipy(M) @ x + da.from_array(X) / 2,
    ],
)
def test_an_input_that_is_made_in_every_step_is_held_once(step):
    x, expected = da.from_array(X + 1), X + 1
    for _ in range(8):
        x, expected = step(x), step(da.from_array(expected)).compute()
    assert len(inputs_of(x)) <= 3
    assert_all_close([x], [expected])


def test_scipys_matrix_is_taken_as_it_is_in_each_step(loops):
    S, x, expected = M.copy(), da.from_array(X), X
    for n in range(6):
        S.data[n] += n % 2
        x, expected = da.matmul(S, x), S @ expected
    assert_all_close([x], [expected])
    assert hops(loops) == [6]


@pytest.mark.parametrize("change", [lambda x: x, lambda x: 1 * x])
def test_arrays_that_were_given_one_name_stay_apart(change):
    A, _ = operands()
    both = [A @ (A @ change(da.from_array(X + n, name="start"))) for n in range(2)]
    for n, y in enumerate(both):
        assert_all_close([y], [M @ (M @ (X + n))])


def test_a_persisted_input_is_not_taken_for_the_lazy_one(workers):
    workers(2)
    A, x = operands()
    lazy, held = (A @ (A @ y) for y in (x, x.persist()))
    assert len(inputs_of(lazy) | inputs_of(held)) == 3


def assigned(x):
    x[0] = 1
    return x


@pytest.mark.parametrize("products", [1, 2])
@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("getitem", lambda x: x + x[X[:, 0] > 0].sum()),
        ("setitem", assigned),
        ("cumsum", lambda x: abs(x).cumsum(axis=0) / 2),
    ],
)
def test_the_plan_names_the_step_that_ends_a_chain(name, step, products):
    A, x = operands()
    for _ in range(3):
        x = step(np.exp(walk(A, x, products)[-1]))
    plan = dsp.plan(x)
    assert plan.hops == 3 * products
    assert f"Dask's '{name}" in plan.reasons["fuse"]
    assert "in 3 parts" in plan.reasons["fuse"]


def test_the_plan_blames_no_step_that_fuses():
    with dask.config.set({"distspmm.fuse": False}):
        A, x = operands()
        for _ in range(3):
            x = np.tanh(A @ x) / np.linalg.norm(x, axis=0).max()
    assert "fuse=False" in dsp.plan(x).reasons["fuse"]
