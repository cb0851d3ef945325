"""The selector for chains, in cases that are clear whatever its constants."""

import math
from dataclasses import replace

import numpy as np
import pytest

from dask_distspmm.plan.chain import Chain, ChainWishes, Products, select_chain
from dask_distspmm.plan.network import Network

HEIGHT, NNZ = 10**5, 10**6


def chain_of(sizes=(2, 2), hops=100, columns=64, rows=20_000, **changes):
    """In each hop, each worker sends each other so many ``rows``."""
    network, row_bytes = Network(sizes), 8 * columns
    workers, size = network.workers, HEIGHT * row_bytes
    sent = rows * (1 - np.eye(workers))
    chain = Chain(
        products=[Products(hops, (HEIGHT, HEIGHT), NNZ, row_bytes, sent)],
        steps=hops,
        reductions=0,
        step_bytes=hops * size,
        chunks=workers,
        columns=columns,
        ends=np.full(workers, 2 * size / workers),
        end_traffic=np.zeros((workers, workers)),
        matrix_bytes=24 * NNZ,
        dense_bytes=3 * size,
        room=math.inf,
        skew=1,
        network=network,
        threads=1,
        shares_memory=False,
        has_cluster=True,
        nnz=NNZ,
        unprepared=0,
        is_kept=True,
    )
    return replace(chain, **changes)


def selected(chain, renumbering="There is no other order.", **wishes):
    way, choices = select_chain(chain, ChainWishes(**wishes), renumbering)
    assert choices["fuse"].value is (way is not None)
    assert all(choice.reason.endswith(".") for choice in choices.values())
    if way:
        assert choices["copies"].value == way.copies
        assert (choices["order"].value == "metis") == way.is_renumbered
        assert way.memory <= chain.room
    return way


def leaving(share, chain):
    products = [each._replace(rows=each.rows * share) for each in chain.products]
    return lambda: replace(chain, products=products)


def never():
    raise AssertionError("METIS has been run")


def between_nodes(chain, way):
    return way.traffic[~chain.network.same_node].sum()


def test_a_long_chain_fuses_and_moves_each_hops_rows():
    way = selected(chain_of((4,), columns=1, rows=10))
    assert (way.copies, way.is_renumbered) == (1, False)
    np.testing.assert_array_equal(way.traffic, 100 * 10 * 8 * (1 - np.eye(4)))


def test_a_short_chain_is_not_worth_preparing_for_unless_asked():
    chain = chain_of((4,), 2, 1, 0, unprepared=NNZ, is_kept=False)
    assert selected(chain) is None
    assert selected(chain, fuse=True)


def test_a_single_product_is_no_loop():
    assert selected(chain_of((4,), hops=1), fuse=True) is None


def test_a_single_product_moves_the_matrix_if_b_would_cross_many_times():
    ends, lone = np.zeros(4), np.zeros((4, 4))
    ends[0], lone[0, 1:] = HEIGHT * 512, HEIGHT * 512
    chain = chain_of(
        (1,) * 4, hops=1, ends=ends, lone_traffic=lone, end_traffic=lone / 4
    )
    assert selected(chain).copies == 4
    assert selected(replace(chain, lone_traffic=lone / 1000)) is None
    assert selected(chain, copies=1) is None


def test_with_copies_only_the_ends_cross_between_nodes():
    short, long = chain_of(hops=100), chain_of(hops=1000)
    assert selected(short).groups == [range(2), range(2, 4)]
    assert between_nodes(short, selected(short)) == between_nodes(long, selected(long))


def test_no_copies_if_few_rows_travel():
    assert selected(chain_of(rows=1)).copies == 1


@pytest.mark.parametrize(
    ("sizes", "copies", "groups"),
    [
        ((2, 2), 1, []),
        ((4,), 2, []),
        ((2, 2), 5, [(0, 2), (2, 4)]),
        ((1, 2, 1), 3, [(0, 1), (1, 3), (3, 4)]),
        ((1, 2, 1), 2, [(0, 1), (1, 4)]),
    ],
)
def test_copies_as_asked_lie_on_whole_nodes(sizes, copies, groups):
    way = selected(chain_of(sizes, rows=1), fuse=True, copies=copies)
    assert [(group.start, group.stop) for group in way.groups] == groups


def test_no_more_groups_work_than_there_are_columns():
    assert len(selected(chain_of((1,) * 4, columns=2), copies=4).groups) == 2


def test_what_does_not_fit_is_not_chosen_even_if_asked():
    chain = chain_of(matrix_bytes=1e10)
    plain, copied = (selected(chain, copies=n).memory for n in (1, 2))
    assert plain < copied
    assert selected(replace(chain, room=plain), fuse=True, copies=2).copies == 1
    assert selected(replace(chain, room=plain - 1), fuse=True) is None
    tight = replace(chain, room=plain)
    assert not selected(tight, leaving(0.9, tight), order="metis").is_renumbered


def test_another_order_is_taken_if_it_leaves_far_fewer_rows():
    chain = chain_of()
    way = selected(chain, leaving(0.01, chain), copies=1)
    assert way.is_renumbered
    plain = selected(chain, copies=1)
    assert between_nodes(chain, way) < between_nodes(chain, plain) / 10
    assert not selected(chain, leaving(1, chain), copies=1).is_renumbered


def test_metis_is_not_run_in_vain():
    assert selected(chain_of(rows=1, columns=1), never)
    assert selected(chain_of(), never, order="keep")
    assert selected(chain_of(), never, copies=2)


def test_another_order_as_asked():
    chain = chain_of(rows=1)
    assert selected(chain, leaving(2, chain), order="metis").is_renumbered
    _, choices = select_chain(chain, ChainWishes(True, order="metis"), "Not square.")
    assert (choices["order"].value, choices["order"].reason) == ("keep", "Not square.")
