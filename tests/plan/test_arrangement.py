import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_distspmm.plan.arrangement import Arrangement, Chunking, overlap, within


@st.composite
def arrangements(draw):
    """An arrangement of arrays with 7 rows, and those arrays' width."""
    cuts = st.lists(st.integers(0, 7), max_size=3).map(lambda x: (0, *sorted(x), 7))
    groups = draw(st.lists(cuts, min_size=1, max_size=4))
    ranks = sum(len(bounds) - 1 for bounds in groups) + draw(st.integers(0, 2))
    width = draw(st.integers(max(len(groups), 2), 9))
    return Arrangement.stacked([{7: bounds} for bounds in groups], ranks, width), width


def holders(arrangement, width, columns):
    """How many ranks have each entry."""
    counts = np.zeros((7, width), int)
    for rank in range(len(arrangement.groups)):
        counts[np.ix_(arrangement.rows(rank, 7), columns(rank, width))] += 1
    return counts


@given(arrangements())
def test_each_entry_has_one_owner_which_holds_it(drawn):
    arrangement, divided = drawn
    for width in (divided, 1):
        assert (holders(arrangement, width, arrangement.own_columns) == 1).all()
        for rank in range(len(arrangement.groups)):
            own = arrangement.own_columns(rank, width)
            assert set(own) <= set(arrangement.columns(rank, width))


@given(arrangements())
def test_all_ranks_have_equally_few_columns(drawn):
    arrangement, width = drawn
    ranks = range(len(arrangement.groups))
    (each,) = {len(arrangement.columns(rank, width)) for rank in ranks}
    assert (each - 1) * arrangement.copies < width <= each * arrangement.copies


@given(arrangements())
def test_every_group_has_all_of_a_vector(drawn):
    arrangement, _ = drawn
    assert (holders(arrangement, 1, arrangement.columns) == arrangement.copies).all()


def test_the_layout_of_stacked_copies():
    groups = [{4: (0, 1, 4), 6: (0, 3, 6)}, {4: (0, 4), 6: (0, 6)}]
    layout = Arrangement.stacked(groups, 4, 2).layout((4, 6))
    assert (layout.rows, layout.columns) == ((0, 1, 4, 8, 8), (0, 3, 6, 12, 12))


@pytest.mark.parametrize(
    ("chunks", "shape", "boxes"),
    [
        (((2, 0, 1),), (3, 1), [(0, 2, 0, 1), (2, 2, 0, 1), (2, 3, 0, 1)]),
        (
            ((1, 2), (3, 1)),
            (3, 4),
            [(0, 1, 0, 3), (0, 1, 3, 4), (1, 3, 0, 3), (1, 3, 3, 4)],
        ),
    ],
)
def test_chunks_are_in_row_major_order(chunks, shape, boxes):
    chunking = Chunking(chunks, ())
    assert chunking.shape == shape
    assert [(a.start, a.stop, b.start, b.stop) for a, b in chunking.boxes()] == boxes


def test_overlaps():
    spans = [range(a, b) for a in range(5) for b in range(a, 5)]
    for a, b in itertools.product(spans, repeat=2):
        both = overlap(a, b)
        assert list(both) == [n for n in a if n in b]
        if both:
            assert list(a)[within(both, a)] == list(both)
