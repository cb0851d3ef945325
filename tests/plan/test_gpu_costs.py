"""On GPUs the selector prices only the overlap that there is."""

from dataclasses import replace

import pytest

from dask_distspmm.plan.network import GPU_SPEEDS, Link, Network
from dask_distspmm.plan.problem import Problem
from dask_distspmm.plan.selector import Wishes, select_fixed
from dask_distspmm.plan.statistics import Footprint
from tests.helpers import matrix

M = matrix(4000, 4000, 0.05)
WISHES = Wishes(move="rows", granularity="fine")


def plan_of(bandwidth, is_loop, wishes=WISHES):
    """The plan for two GPUs, each with half of the rows and needing the other half."""
    link, halves = Link("link", bandwidth, 0), (M[:2000], M[2000:])
    problem = Problem(
        row_lengths=(2000, 2000),
        column_lengths=(4000,),
        tile_lengths=(2000, 2000),
        b_columns=128,
        b_itemsize=4,
        c_itemsize=4,
        network=Network((2,), link, link, GPU_SPEEDS),
        is_loop=is_loop,
        prepared=True,
        tile_homes={(0, 0): 0, (0, 1): 1},
        footprints={
            (i, 0): Footprint.of(x.indptr, x.indices, 4000)
            for i, x in enumerate(halves)
        },
    )
    return select_fixed(problem, wishes, {0: [(0, 0)], 1: [(1, 0)]})[1]


def exposed_share(seconds, is_loop, wishes=WISHES):
    """The fraction of a transfer of ``seconds`` that adds to the product's time."""
    slow, instant = (plan_of(x, is_loop, wishes) for x in (2000 * 512 / seconds, 1e30))
    return (slow.seconds - instant.seconds) / seconds


@pytest.mark.parametrize("steps", ["auto", 4])
def test_a_lazy_product_hides_nothing(steps):
    wishes = replace(WISHES, steps=steps)
    assert exposed_share(1e-6, False, wishes) == pytest.approx(1, rel=0.05)
    assert plan_of(1e9, False).choices["steps"].value == 1


def test_a_loop_hides_a_transfer_behind_its_own_rows_alone():
    whole = plan_of(1e30, True).seconds
    assert exposed_share(whole / 10, True) == 0
    assert 0.5 < exposed_share(whole, True) < 0.9
    assert plan_of(1e9, True).choices["steps"].value == 2
