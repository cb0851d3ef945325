import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_distspmm.plan.network import Link, Network
from dask_distspmm.plan.pipeline import Step
from dask_distspmm.plan.problem import Job, Problem
from dask_distspmm.plan.selector import Wishes, select
from dask_distspmm.plan.statistics import Footprint

TWO = Network((2,))
WIDE = {"b_columns": 10**7, "network": TWO}


def footprint(columns, width):
    columns = np.asarray(columns, "i4")
    return Footprint.of(np.arange(len(columns) + 1), columns, width)


def known(columns, tiles, network, **facts):
    """A block for each worker, which uses these columns, and tiles that lie in turn."""
    total = sum(tiles)
    return Problem(
        tuple(max(len(c), 1) for c in columns),
        (total,),
        tiles,
        network=network,
        a_is_held=True,
        prepared=True,
        footprints={(i, 0): footprint(c, total) for i, c in enumerate(columns)},
        tile_homes={(0, t): t % network.workers for t in range(len(tiles))},
        **facts,
    )


def values(problem, **wishes):
    return {k: c.value for k, c in select(problem, Wishes(**wishes))[1].choices.items()}


def test_a_worker_gets_only_the_routes_that_it_needs():
    problem = known([[0, 1, 3], [2, 3]], (2, 2), TWO)
    wishes = Wishes(granularity="fine", steps=2, move="rows")
    (round,) = select(problem, wishes)[0].rounds
    assert [batch.jobs for batch in round.batches] == [
        (Job(0, (0,), 0),),
        (Job(1, (0,), 1),),
    ]
    (local, late), second = round.exchanges[0].steps
    assert local == Step((0,))
    assert [(r.sender, r.audience, r.spans) for r in late.routes] == [
        (1, (0,), ((2, 4),))
    ]
    assert second == (Step((1,)), Step())


@pytest.mark.parametrize(("columns", "routed"), [(4, True), (400, False)])
def test_a_matrix_smaller_than_a_panel_goes_to_the_panels(columns, routed):
    problem = known([range(50), range(50)], (50,), TWO, panels=4, b_columns=columns)
    assert bool(select(problem, Wishes())[0].placements) == routed


def test_a_worker_has_one_batch_only_if_a_is_held():
    def sizes(held):
        problem = Problem((1,) * 16, (4,), (2, 2), a_is_held=held, **WIDE)
        rounds = select(problem, Wishes())[0].rounds
        return [[len(batch.blocks) for batch in round.batches] for round in rounds]

    assert sizes(held=True) == [[8, 8]]
    assert sizes(held=False) == [[4, 4], [4, 4]]


def test_when_tiles_are_left_to_dask():
    def routed(rows, granularity="auto", **facts):
        problem = Problem((1,) * rows, (4,), (2, 2), **{"network": TWO, **facts})
        return bool(select(problem, Wishes(granularity=granularity))[0].placements)

    assert routed(2)
    assert not routed(2, "fine", network=Network())
    for facts in [{"rows": 16}, {"rows": 1, "panels": 8}]:
        assert not routed(**facts)
        assert routed(granularity="fine", **facts)


def test_lazy_tiles_go_to_the_owner_of_the_diagonal():
    homes = {(0, 0): 1, (1, 0): 0}
    problem = Problem((1, 3), (4,), (1, 1, 2), network=TWO, block_homes=homes)
    assert select(problem, Wishes())[0].placements == ((1, 0, 0),)


def test_a_stream_of_blocks_leaves_tiles_spread_out():
    problem = Problem((1,) * 64, (8,), (4, 4), **WIDE)
    assert select(problem, Wishes())[0].placements == ((0, 1),)


def test_each_tile_goes_coarse_or_fine_by_how_much_of_it_is_needed():
    n = 10_000
    wanted = [*range(n, 2 * n - 10), *range(3 * n, 3 * n + 10)]
    problem = known([wanted, [n]], (n,) * 4, TWO, b_columns=256)
    schedule, plan = select(problem, Wishes(placement="keep", move="rows", steps=1))
    ((step,), _) = schedule.rounds[0].exchanges[0].steps
    assert {route.tiles: route.audience for route in step.routes} == {
        (1,): None,
        (3,): (0,),
    }
    assert plan.choices["granularity"].value == "mixed"
    assert plan.bytes_within_nodes == (n + 10) * 1024


def test_a_short_transfer_is_not_cut_into_many_steps():
    n = 40_000
    used = [[*range(w * n, (w + 1) * n), *range(0, 4 * n, 20)] for w in range(4)]
    problem = known(used, (n,) * 4, Network((2, 2)), b_columns=128, shares_memory=True)
    assert values(problem, move="rows")["steps"] == 2


def test_the_choices_follow_the_size_and_the_link():
    n = 100_000
    shared = [range(0, 4 * n, 2)] * 4

    def on(bandwidth, columns, tiles=(n,) * 4, used=shared):
        network = Network((2, 2), Link("given", bandwidth, 1e-3))
        return values(known(used, tiles, network, b_columns=columns), move="rows")

    slow = on(1e7, 128)
    fast = on(1e12, 128, used=[range(w, 4 * n, 4) for w in range(4)])
    assert (slow["stages"], slow["granularity"]) == (2, "fine")
    assert slow["steps"] > 1
    assert fast["stages"] == 1
    tiny = on(1e7, 1, (4,) * 4, [range(0, 16, 2)] * 4)
    assert [tiny[k] for k in ("granularity", "stages", "steps")] == ["coarse", 1, 1]


def test_b_is_moved_only_if_that_pays():
    n = 100_000
    problem = known([range(n, n + 99), range(99)], (n, n), TWO, b_columns=128)
    assert values(problem)["placement"] == "keep"
    lazy = dataclasses.replace(problem, tile_homes={})
    assert values(lazy)["placement"] == "hsdma"
    derived = dataclasses.replace(lazy, b_follows_workers=True)
    assert values(derived)["placement"] == "keep"


@given(
    st.lists(st.integers(1, 3), min_size=2, max_size=4),
    st.sampled_from(["auto", "coarse", "fine"]),
    st.integers(1, 7),
    st.randoms(use_true_random=False),
)
def test_with_two_stages_no_row_enters_a_node_twice(sizes, granularity, steps, random):
    network = Network(tuple(sizes))
    columns = [random.sample(range(60), random.randrange(60)) for _ in network.node_of]
    problem = known(columns, (6,) * 10, network, b_columns=10**6)
    wishes = Wishes("keep", granularity, 2, "rows", steps=steps)
    schedule, plan = select(problem, wishes)
    entered, routes = np.zeros((network.nodes, 60), int), {}
    for worker, own in enumerate(schedule.rounds[0].exchanges[0].steps):
        for step in own:
            assert all(
                network.same_node[worker, t % network.workers] for t in step.tiles
            )
            for route in step.routes:
                routes |= {r.number: r for r in (route, *route.sources)}
    for route in routes.values():
        if not network.same_node[route.sender, route.receiver]:
            spans = route.spans or [problem.tile_spans[t] for t in route.tiles]
            rows = {row for span in spans for row in range(*span)}
            if route.audience:
                rows &= {row for worker in route.audience for row in columns[worker]}
            entered[network.node_of[route.receiver], sorted(rows)] += 1
    assert entered.max() <= 1
    assert plan.bytes_between_nodes == entered.sum() * problem.row_bytes


def test_nodes_are_visited_in_ring_order_and_relays_are_spread():
    network = Network((2,) * 4)
    problem = known([range(80)] * 8, (10,) * 8, network, b_columns=10**6)
    schedule, _ = select(problem, Wishes("keep", "fine", 2, "rows", steps=4))
    for worker, steps in enumerate(schedule.rounds[0].exchanges[0].steps):
        for turn, step in enumerate(steps[1:], 1):
            senders = sorted(route.sender for route in step.routes)
            assert senders == sorted([(worker + 2 * turn) % 8, worker ^ 1])


@pytest.mark.parametrize("sizes", [(4, 2), (1, 3), (3, 3)])
def test_counterparts_share_the_work(sizes):
    network = Network(sizes)
    for node, other in [(0, 1), (1, 0)]:
        taken = [network.counterpart(w, other) for w in network.members(node)]
        assert set(taken) <= set(network.members(other))
        assert len(set(taken)) == min(sizes)
