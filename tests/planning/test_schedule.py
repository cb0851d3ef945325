import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dask_distspmm.planning.problem import Problem
from dask_distspmm.planning.schedule import Job, Route, Supply, make_schedule
from dask_distspmm.planning.statistics import Footprint, balanced_lengths


def footprint(*columns, width=4):
    return Footprint.of(np.array([0, len(columns)]), np.array(columns, "i4"), width)


def test_the_example_in_the_docstring():
    shape = {"row_lengths": (1, 1), "column_lengths": (4,), "tile_lengths": (2, 2)}
    known = {(0, 0): footprint(0, 1, 3), (1, 0): footprint(2, 3)}
    first, second = make_schedule(Problem(**shape, workers=2, footprints=known)).waves
    assert first.jobs == (Job(0, (0,), 0),)
    assert first.supplies == (Supply((0,), (Route(1, (1,)),)),)
    assert second.supplies == (Supply((1,)),)
    unknown = make_schedule(Problem(**shape, workers=2)).waves[1]
    assert unknown.supplies == (Supply((1,), (Route(0, (0,)),)),)


def test_a_worker_has_one_wave_only_if_a_is_held():
    def sizes(held):
        problem = Problem(
            (1,) * 16, (4,), (2, 2), b_bytes=1e9, workers=2, a_is_held=held
        )
        return [len(wave.blocks) for wave in make_schedule(problem).waves]

    assert sizes(held=True) == [8, 8]
    assert sizes(held=False) == [4, 4, 4, 4]


def test_when_whole_tiles_are_read():
    def packs(granularity, rows, **facts):
        problem = Problem((1,) * rows, (4,), (2, 2), **{"workers": 2, **facts})
        return bool(make_schedule(problem, granularity).owners)

    assert packs("auto", 2)
    assert not packs("coarse", 2)
    assert not packs("fine", 2, workers=1)
    for facts in [{"rows": 16, "b_bytes": 1e6}, {"rows": 1, "panels": 8}]:
        assert not packs("auto", **facts)
        assert packs("fine", **facts)


def test_lazy_tiles_go_to_the_owner_of_the_diagonal():
    homes = {(0, 0): 1, (1, 0): 0}
    problem = Problem((1, 3), (4,), (1, 1, 2), workers=2, block_homes=homes)
    assert make_schedule(problem).owners == ((1, 0, 0),)


def test_a_stream_of_blocks_leaves_tiles_spread_out():
    problem = Problem((1,) * 64, (8,), (4, 4), b_bytes=1e9, workers=2)
    assert make_schedule(problem).owners == ((0, 1),)


@given(
    st.lists(st.integers(0, 4999), max_size=20),
    st.lists(st.integers(0, 5007), max_size=12),
)
def test_a_footprint_misses_no_tile_and_adds_only_narrow_ones(columns, cuts):
    bounds = np.array([0, *sorted(cuts), 5007])
    mask = footprint(*columns, width=5000).tiles(7, bounds)
    used = np.zeros(len(mask), bool)
    used[bounds.searchsorted(np.array(columns, int) + 7, "right") - 1] = True
    assert (mask >= used).all()
    assert (np.diff(bounds)[mask > used] < 20).all()


@given(st.lists(st.integers(0, 50), min_size=1, max_size=40), st.integers(1, 6))
def test_balanced_blocks_are_within_a_row_of_their_share(counts, parts):
    before = np.cumsum([0, *counts])
    lengths = balanced_lengths(np.arange(len(before)), before, parts)
    assert sum(lengths) == len(counts)
    assert len(lengths) <= parts
    heaviest = np.diff(before[np.cumsum([0, *lengths])]).max()
    assert heaviest <= before[-1] / parts + max(counts)
