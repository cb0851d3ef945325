"""What is known of a matrix survives whatever keeps its pattern, and bounds its cost."""

import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from distributed import futures_of, wait
from hypothesis import given
from hypothesis import strategies as st

import dask_distspmm as dsp
from dask_distspmm.kernels import rowsets
from dask_distspmm.kernels.rowsets import RowSet
from dask_distspmm.runtime.operands import Operand
from tests.helpers import assert_close, chunked, dense, tiled
from tests.runtime.test_options import CHOICES, hubs, imagined

M, X = sp.csr_array(np.eye(40)[::-1]), dense((40, 4))
KEEPING = {
    "persist": lambda A: A.persist() if isinstance(A, da.Array) else A,
    "astype": lambda A: A.astype("f4"),
    "times": lambda A: A * 2,
    "times-on-the-left": lambda A: np.float64(2) * A,
    "divided": lambda A: A / 4,
    "by-rows": lambda A: np.sqrt(A * np.arange(40.0)[:, None]),
    "negated": lambda A: abs(-A),
    "all": lambda A: KEEPING["persist"](KEEPING["persist"](A * 2).astype("f4") * 3),
}


@pytest.mark.filterwarnings("error:placement")
@pytest.mark.parametrize("make", [dsp.prepare, lambda M: dsp.from_scipy(M, 20)])
@pytest.mark.parametrize("change", KEEPING)
def test_statistics_survive(client, make, change):
    A, B = KEEPING[change](make(M)), da.from_array(X, chunks=(10, -1))
    plan = dsp.plan(A, B, placement="hsdma")
    assert (plan.nnz, plan.choices["placement"].value) == (40, "hsdma")
    # Dask chooses where persisted blocks lie. If on one worker, half of B goes to it.
    wait(blocks := futures_of(A))
    together = (
        len(blocks) > 1 and len({*map(tuple, client.who_has(blocks).values())}) == 1
    )
    traffic = dsp.plan(A, B, placement="hsdma").traffic.sum()
    assert traffic == (X.nbytes / 2 if together else 0)
    assert_close(dsp.matmul(A, B, placement="hsdma").compute(), KEEPING[change](M) @ X)


def test_statistics_do_not_survive_what_may_change_the_pattern():
    A = dsp.from_scipy(M, 20)
    for changed in (
        A + A,
        A * A.T,
        A[::-1],
        A.map_blocks(lambda x: x),
        (A + A).persist(),
    ):
        assert Operand.of(changed).known is None


def test_hsdma_without_statistics_says_so():
    with pytest.warns(UserWarning, match=r"tiles stay where they are.*prepare"):
        dsp.matmul(chunked(M, (20, -1)), X, placement="hsdma")


def wide(width, tile):
    """1,000 rows with 40 nonzeros; a B whose entries are their tile's number; A @ B."""
    rng = np.random.default_rng(0)
    rows, columns = rng.integers(1000, size=40), rng.integers(width, size=40)
    S = sp.csr_array((rng.random(40), (rows, columns)), (1000, width))
    B = da.map_blocks(
        lambda block_id: np.broadcast_to(float(block_id[0]), (tile, 2)),
        chunks=((tile,) * (width // tile), (2,)),
        meta=np.empty((0, 0)),
    )
    sums = sp.csr_array(
        (S.data * (S.indices // tile), S.indices, S.indptr), S.shape
    ).sum(1)
    return S, B, np.stack([sums] * 2, 1)


@pytest.mark.parametrize(
    "options",
    [
        None,
        {},
        {"granularity": "fine", "stages": 2},
        {"move": "both"},
        {"move": "sums"},
    ],
    ids=str,
)
def test_memory_follows_the_nonzeros_and_not_the_shape(options):
    S, B, expected = wide(4_000_000_000, 40_000_000)

    def product(S, B):
        A = dsp.from_scipy(S, 250)
        C = A @ B if options is None else imagined(A, B, dsp.Topology(2, 2), **options)
        return C.compute(scheduler="sync")

    product(S, B)  # which compiles
    tracemalloc.start()
    result = product(S, B)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_close(result, expected)
    assert peak < 30e6


def test_a_very_wide_matrix_on_workers(client):
    S, B, expected = wide(4_000_000_000, 40_000_000)
    for A in (dsp.prepare(S), dsp.from_scipy(S, 500).map_blocks(sp.csr_array)):
        assert_close((A @ B).compute(), expected)


@pytest.mark.parametrize("move", CHOICES["move"])
def test_thin_products_are_right_by_any_route(monkeypatch, backend, move):
    monkeypatch.setattr(rowsets, "_FEW_ROWS", 0)
    monkeypatch.setattr(rowsets, "_ROWS_PER_NONZERO", 0)
    S, Y = hubs(50, 70), dense((70, 4))
    with dask.config.set(scheduler="sync"):
        for granularity in CHOICES["granularity"]:
            options = {
                "move": move,
                "granularity": granularity,
                "stages": 2,
                "steps": 3,
            }
            operands = dsp.from_scipy(S, 9), tiled(Y, (8, -1)), dsp.Topology(2, 2)
            assert_close(imagined(*operands, **options).compute(), S @ Y)


@given(st.sets(st.integers(0, 499)), st.integers(0, 500), st.integers(0, 500))
def test_row_sets_in_any_form(members, a, b):
    (start, stop), numbers = sorted((a, b)), np.array(sorted(members), int)
    inside = numbers[(start <= numbers) & (numbers < stop)] - start
    chosen = RowSet.of(numbers, 500)
    for rows in (
        chosen,
        RowSet(chosen.words),
        RowSet.spliced([((0, 500), chosen)], 500),
    ):
        assert rows.rank(stop) - rows.rank(start) == len(inside)
        assert rows.between(start, stop).tolist() == inside.tolist()
        found, places = rows.locate(start, stop, np.arange(0, stop - start, 2))
        assert (
            found.tolist()
            == inside[places].tolist()
            == inside[inside % 2 == 0].tolist()
        )
