import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dask_distspmm.kernels.rowsets import RowSet
from dask_distspmm.plan.cuts import Bounds, assigned, bounded_lengths
from dask_distspmm.plan.pipeline import Route, Step
from dask_distspmm.plan.program import paced

COUNTS = st.lists(st.sampled_from([0, 1, 2, 50, 10**5]), min_size=1, max_size=60)


@given(COUNTS, st.integers(1, 9), st.integers(1, 70), st.integers(1, 4))
def test_no_block_is_too_tall(counts, parts, most, takers):
    profile = np.arange(len(counts) + 1), np.cumsum([0, *counts])
    lengths = bounded_lengths(*profile, parts, Bounds(most, 10**5), takers)
    assert sum(lengths) == len(counts)
    assert 0 < min(lengths) <= max(lengths) <= most


@given(COUNTS, st.integers(1, 5))
def test_workers_get_consecutive_blocks_and_no_more_than_by_counting(counts, workers):
    owners = assigned(counts, workers)
    assert owners == sorted(owners)
    assert 0 <= owners[0] <= owners[-1] < workers
    by_count = np.arange(len(counts)) * workers // len(counts)
    assert np.bincount(owners, counts).max() <= np.bincount(by_count, counts).max()


@given(st.sets(st.integers(0, 99)), st.integers(1, 40), st.floats(0, 0.99))
def test_paced_steps_bring_each_needed_row_once(rows, most, turn):
    spans = [(top, top + 20) for top in range(0, 100, 20)]
    routes = tuple(
        Route(n, n, 0, tiles, (), (0,), tuple(spans[t] for t in tiles), 0)
        for n, tiles in enumerate([(0, 2, 3), (1, 4)])
    )
    needs, brought = RowSet.of(np.array(sorted(rows), int), 100), []
    for step in paced(Step(routes=routes), needs, most, turn, lambda tile: tile == 3):
        own = []
        for route in step.routes:
            assert len({tile == 3 for tile in route.tiles}) == 1
            for tile, (start, stop) in zip(route.tiles, route.spans, strict=True):
                assert tile in routes[route.sender].tiles
                assert spans[tile][0] <= start < stop <= spans[tile][1]
                own += rows & set(range(start, stop))
        assert 0 < len(own) <= most
        brought += own
    assert sorted(brought) == sorted(rows)
