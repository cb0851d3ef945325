import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dask_distspmm.plan.cuts import balanced_lengths
from dask_distspmm.plan.statistics import Footprint, distinct
from tests.plan.test_schedule import footprint


@given(
    st.lists(st.integers(0, 4999), max_size=400),
    st.lists(st.integers(0, 5007), max_size=12),
)
def test_a_footprint_misses_no_tile_and_adds_only_narrow_ones(columns, cuts):
    bounds, noted = np.array([0, *sorted(cuts), 5007]), footprint(columns, 5000)
    mask = noted.tiles(7, bounds)
    used = np.zeros(len(mask), bool)
    used[bounds.searchsorted(np.array(columns, int) + 7, "right") - 1] = True
    assert (mask >= used).all()
    assert (np.diff(bounds)[mask > used] < 20).all()
    assert noted.columns().tolist() == sorted(set(columns))


def test_a_very_wide_block_is_sampled_even_if_it_has_a_period():
    columns = np.arange(0, 2**40, 2**22)
    noted = Footprint.of(np.array([0, len(columns)]), columns // 2**15, 2**25)
    assert noted.stride == 8
    assert 0.9 < noted.stride * len(noted.columns()) / len(columns) < 1.1


@given(st.lists(st.lists(st.integers(0, 20) | st.integers(0, 2**40))))
def test_distinct(parts):
    arrays = [np.array(part, "i8") for part in parts]
    assert distinct(arrays).tolist() == sorted({n for part in parts for n in part})


@given(st.lists(st.integers(0, 50), min_size=1, max_size=40), st.integers(1, 6))
def test_balanced_blocks_are_within_a_row_of_their_share(counts, parts):
    before = np.cumsum([0, *counts])
    lengths = balanced_lengths(np.arange(len(before)), before, parts)
    assert sum(lengths) == len(counts)
    assert len(lengths) <= parts
    heaviest = np.diff(before[np.cumsum([0, *lengths])]).max()
    assert heaviest <= before[-1] / parts + max(counts)
