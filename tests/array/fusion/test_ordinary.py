"""A chain's result is an ordinary lazy array."""

import copy
import pickle

import cloudpickle
import dask
import dask.array as da
import numpy as np
import pytest
from dask import graph_manipulation

import dask_distspmm as dsp
from tests.array.fusion.helpers import M, X, assert_all_close, hops, operands, walk

STEPS = walk(M, X)
Y = STEPS[-1]


@pytest.fixture(params=[0, 3], ids=["no client", "workers"])
def steps(request, workers):
    workers(request.param)
    return walk(*operands())


def test_every_scheduler(backend, scheduler, loops):
    assert_all_close(walk(*operands())[-1:], [Y])
    assert hops(loops) == [4]


@pytest.mark.slow
def test_the_scheduler_of_processes():
    y = walk(*operands())[-1]
    with dask.config.set({"multiprocessing.context": "forkserver"}):
        assert_all_close([y], [Y], scheduler="processes", num_workers=1)


def test_a_local_scheduler_beside_a_client(workers):
    workers(3)
    y = walk(dsp.from_scipy(M, (10, -1)), da.from_array(X, 15))[-1]
    assert_all_close([y], [Y], scheduler="sync")


def test_a_chain_that_was_written_before_the_client(workers, loops):
    y = walk(*operands())[-1]
    workers(3)
    assert_all_close([y], [Y])
    assert [len(plan.traffic) for plan in loops] == [3]


USES = {
    "slice": lambda y: y[3:30:2, 1],
    "mask": lambda y: y[y[:, 0] > 0],
    "transpose": lambda y: y.T,
    "std": lambda y: y.std(axis=0),
    "stack": lambda y: np.stack([y, -y]),
    "copy": lambda y: y.copy(),
    "deepcopy": copy.deepcopy,
    "pickle": lambda y: pickle.loads(cloudpickle.dumps(y)) + 1,
}


@pytest.mark.parametrize("name", USES)
def test_uses(steps, name):
    assert_all_close([USES[name](steps[-1])], [USES[name](Y)])


def test_each_chunk_is_as_declared(steps, loops):
    y = steps[-1]
    chunks = dask.compute(*y.to_delayed(optimize_graph=False).ravel())
    assert tuple(map(len, chunks)) == y.chunks[0]
    np.testing.assert_allclose(np.concatenate(chunks), Y)
    assert_all_close([y.blocks[-1]], [Y[-y.chunks[0][-1] :]])
    assert set(hops(loops)) == {4}


def test_delayed(steps):
    y = steps[-1]
    assert_all_close([dask.delayed(np.sum)(y), y], [Y.sum(), Y])
    assert_all_close([dask.delayed(np.concatenate)([*y.to_delayed().flat])], [Y])
    assert_all_close([dask.delayed(lambda x: x["y"])({"y": y})], [Y])


def test_without_optimizing(steps, loops):
    assert_all_close(steps[3:], STEPS[3:], optimize_graph=False)
    assert_all_close([steps[-1].persist(optimize_graph=False)], [Y])
    assert hops(loops) == [4, 4]


def test_optimize(steps):
    assert_all_close(dask.optimize(*steps[3:]), STEPS[3:])
    assert_all_close([dask.optimize(steps[-1])[0] + steps[-2]], [Y + STEPS[-2]])


def test_a_graph_that_is_run_by_hand():
    y = walk(*operands())[-1]
    y.dask.validate()
    chunks = dask.get(dict(y.dask), y.__dask_keys__())
    np.testing.assert_allclose(np.block([*map(list, chunks)]), Y)


def test_xarray(steps, loops):
    xarray = pytest.importorskip("xarray")
    a, b = (xarray.DataArray(y, dims=["node", "k"]) for y in steps[3:])
    np.testing.assert_allclose(b.mean("node").values, Y.mean(axis=0))
    both = xarray.Dataset({"a": a, "b": b})
    np.testing.assert_allclose(both.compute()["a"], STEPS[3])
    np.testing.assert_allclose(both.persist()["b"], Y)
    np.testing.assert_allclose(dask.compute(both, steps[2])[0]["b"], Y)
    assert hops(loops)[:2] == [4, 4]


@pytest.mark.filterwarnings("ignore:The array uses irregular chunk sizes")
def test_to_zarr(steps, loops, tmp_path):
    zarr = pytest.importorskip("zarr")
    steps[-1].to_zarr(tmp_path / "y")
    np.testing.assert_allclose(zarr.open(tmp_path / "y")[:], Y)
    assert hops(loops) == [4]


@pytest.mark.parametrize(
    "change",
    [
        lambda y, x: graph_manipulation.clone(y, omit=x),
        lambda y, x: graph_manipulation.clone(y),
        lambda y, x: graph_manipulation.bind(y, dask.delayed(int)()),
        lambda y, x: graph_manipulation.wait_on(y),
    ],
    ids=["clone a part", "clone", "bind", "wait_on"],
)
def test_graph_manipulation(change):
    x, *_, y = walk(*operands())
    assert_all_close([change(y, x), y], [Y, Y])
    assert_all_close([change(y, x)], [Y])


def test_assignment(steps):
    A, y, expected = operands()[0], steps[-1], Y.copy()
    before = A @ y
    y[3], expected[3] = 7, 7
    y[y < 0], expected[expected < 0] = 0, 0
    assert_all_close([before, y, A @ (A @ y)], [M @ Y, expected, M @ (M @ expected)])


def test_out(steps):
    A, (*_, z, y) = operands()[0], steps
    before = A @ z
    assert np.add(y, 1, out=z) is z
    y *= 2
    assert_all_close([before, A @ z, y], [M @ STEPS[-2], M @ (Y + 1), 2 * Y])


def test_names_go_by_what_is_computed():
    A, x = operands()
    y, again = (walk(A, x)[-1] for _ in range(2))
    assert (y.name, dask.tokenize.tokenize(y)) == (
        again.name,
        dask.tokenize.tokenize(again),
    )
    others = [
        y,
        y + 1,
        y + 2,
        y - 1,
        1 - y,
        A @ y,
        A.T @ y,
        y.sum(0),
        y.max(0),
        y[:, 0],
    ]
    assert len({each.name for each in others}) == len(others)


def test_showing_it_runs_nothing(loops):
    y = walk(*operands())[-1]
    assert "shape=(40, 6)" in repr(y)
    assert repr(y.dask)
    assert not loops


def test_intermediates_come_of_the_same_loop(steps, loops):
    wanted = [*steps[2:], *(abs(y).max() for y in steps[2:]), steps[3][::2]]
    expected = [*STEPS[2:], *(abs(y).max() for y in STEPS[2:]), STEPS[3][::2]]
    assert_all_close(wanted, expected)
    assert_all_close([da.stack(steps[2:])], [np.stack(STEPS[2:])])
    assert hops(loops) == [4, 4]


def test_the_first_product_is_not_run_twice_either(steps, loops):
    assert_all_close(steps[1:], STEPS[1:])
    assert_all_close([da.stack(steps)], [np.stack(STEPS)])
    assert hops(loops) == [3, 3]


def test_a_persisted_intermediate_is_not_made_again(workers, loops):
    workers(3)
    steps = walk(*operands(), hops=7)
    kept = steps[4].persist()
    assert_all_close([steps[-1], kept], [walk(M, X, 7)[-1], Y])
    assert_all_close([steps[-1]], [walk(M, X, 7)[-1]])
    assert hops(loops) == [4, 3, 3]


def test_a_persisted_intermediate_is_read_if_it_is_given(steps, loops):
    kept = steps[2].persist()
    assert_all_close([steps[-1] + kept, kept], [Y + STEPS[2], STEPS[2]])
    assert_all_close([kept, steps[-1]], [STEPS[2], Y])
    assert hops(loops) == [2, 2, 2]


def test_a_chain_that_reads_what_was_made_of_its_own_steps(steps, loops):
    def later(A, steps):
        return A @ (A @ (steps[-1] + steps[2][::-1]))

    assert_all_close([later(operands()[0], steps)], [later(M, STEPS)])
    assert sum(hops(loops)) == 6


def test_a_later_stage_that_is_no_loop_reads_a_loops_result(steps, loops):
    y = steps[-1]
    assert_all_close([y + y[::-1] * 2 + 1], [Y + Y[::-1] * 2 + 1])
    assert_all_close([(y + 1) * np.roll(y, 1, 0)], [(Y + 1) * np.roll(Y, 1, 0)])
    assert hops(loops) == [4, 4]
