import itertools
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_distspmm.kernels import cpu
from dask_distspmm.kernels.blocks import Block, to_block
from dask_distspmm.kernels.cpu import filters, long_rows, spmm, tuning
from dask_distspmm.kernels.processor import Caches
from dask_distspmm.kernels.rows import Rows, TileFormat
from tests.helpers import assert_close, dense, matrix
from tests.kernels.test_repeated import with_lengths


def tiled(X, parts=1, keep=slice(None)):
    bounds = np.linspace(0, len(X), parts + 1).astype(int).tolist()
    spans = list(itertools.pairwise(bounds))[keep]
    tiles = [X[start:stop].copy() for start, stop in spans]
    return Rows(tiles, spans, len(X), TileFormat(0, X.shape[1:], X.dtype))


def multiply(M, rows, team=None):
    """The product, with a check that nothing is written around it."""
    dtype = np.result_type(M.dtype, rows.layout.dtype)
    room = np.ones((M.shape[0] + 2, rows.width), dtype)
    used = cpu.multiply(to_block(M), 0, rows, room[1:-1], accumulate=False, team=team)
    assert used == M.nnz
    assert (room[[0, -1]] == 1).all()
    return room[1:-1]


def uneven(dtype="f4"):
    """Rows of every length around the unrolling and the segments, empty ones too."""
    lengths = np.array([0, 1, 2, 3, 4, 5, 0, 0, 8, 127, 128, 129, 256, 299, 0])
    return sp.csr_array(dense((15, 300), dtype) * (np.arange(300) < lengths[:, None]))


def test_every_width():
    M = uneven()
    for width in [*range(1, 140), 255, 256, 257, 300, 385, 1000]:
        X = dense((300, width), "f4")
        assert_close(multiply(M, tiled(X)), M @ X, abs(M) @ abs(X))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        *((t, t) for t in ["?", "i1", "u2", "i4", "u8", "f8", "c8", "c16"]),
        *(("f8", t) for t in ["?", "i1", "u4", "i8", "u8", "f4"]),
        *(("c16", t) for t in ["?", "i2", "f4", "c8"]),
        ("i8", "i1"),
        ("i8", "u1"),
    ],
)
@pytest.mark.slow
def test_types(a, b):
    M = uneven(a)
    for width in (1, 5) if a == b else (5,):
        X = dense((300, width), b)
        assert_close(multiply(M, tiled(X)), M @ X)


def test_true_is_any_nonzero_byte():
    X = np.full((300, 5), 2, "u1").view(bool)
    assert_close(multiply(uneven("f8"), tiled(X)), uneven("f8") @ np.ones((300, 5)))


@pytest.fixture
def tiny_caches(monkeypatch):
    """What to call to make every product behave as if B outgrew the cache."""

    def shrink():
        for module in (tuning, long_rows):
            monkeypatch.setattr(module, "caches", lambda: Caches(1024, 64, 256))
        monkeypatch.setattr(long_rows, "_LEAST_NONZEROS", 64)
        monkeypatch.setattr(long_rows, "_SPAN", 10**6)
        monkeypatch.setattr(long_rows, "_LEAST_SEGMENTS", 2)
        monkeypatch.setattr(long_rows, "_TOTAL_BYTES", 3 * 8 * 200)
        monkeypatch.setattr(long_rows, "_BATCH_BYTES", 16 * 4 * 200)

    return shrink


def starting_at(byte, X):
    """A copy that starts so far into a cache line."""
    room = cpu.empty((X.nbytes + 64,), np.dtype("u1"))
    copy = np.ndarray(X.shape, X.dtype, room, byte)
    copy[...] = X
    return copy


def test_tuning_changes_no_bit(monkeypatch, tiny_caches):
    M, seen, tuned = uneven(), [], spmm.tuned
    operands = [
        dense((300, n), "f4") for n in (1, 3, 8, 16, 32, 48, 50, 64, 128, 256, 272)
    ]
    plain = [multiply(M, Rows.of(starting_at(0, X))) for X in operands]
    tiny_caches()
    monkeypatch.setattr(spmm, "tuned", lambda *a: seen.append(tuned(*a)) or seen[-1])
    for (X, expected), b, c in itertools.product(
        zip(operands, plain, strict=True), [0, 4, 16, 48, 61], [0, 4]
    ):
        out = starting_at(c, expected + 1)
        cpu.multiply(to_block(M), 0, Rows.of(starting_at(b, X)), out, accumulate=False)
        np.testing.assert_array_equal(out, expected)
    for field in ("ahead", "lead", *["streaming"] * (sys.platform == "linux")):
        assert any(getattr(x, field) for x in seen), field


@settings(max_examples=60)
@given(
    st.lists(
        st.sampled_from([0, 1, 2, 3, 4, 5, 9, 128, 129, 300]), min_size=1, max_size=7
    ),
    st.integers(1, 20) | st.integers(1, 300),
    st.sampled_from([1, 2, 9]),
)
def test_no_row_sees_its_neighbours_terms(lengths, width, parts):
    M, X = with_lengths(lengths, 40, "f4"), dense((40, width), "f4")
    X[7], M.data[M.indices == 9] = np.nan, np.inf
    result = multiply(M, tiled(X, parts))
    assert_close(result, M @ X, 100)
    for i, row in enumerate(result):
        start, stop = M.indptr[i : i + 2]
        alone = (M.data[start:stop], M.indices[start:stop], [0, stop - start])
        alone = multiply(sp.csr_array(alone, shape=(1, 40)), tiled(X))
        np.testing.assert_array_equal(alone[0], row)


@pytest.mark.parametrize("parts", [1, 3, 20])
@pytest.mark.parametrize(("dtype", "width"), [("f4", 200), ("f4", 17), ("f8", 32)])
def test_taking_long_rows_together_changes_no_bit(
    monkeypatch, tiny_caches, dtype, width, parts
):
    M = with_lengths(
        [3, 700, 0, 256, 257, 5000, 9, 384, 0, 1000, 9000, 300] * 2, 500, dtype
    )
    M = sp.vstack([M, M.sorted_indices()], "csr")
    rows, taken, original = (
        tiled(dense((500, width), dtype), parts),
        [],
        long_rows._by_columns,
    )
    plain = multiply(M, rows)
    tiny_caches()
    monkeypatch.setattr(
        long_rows, "_by_columns", lambda *a: taken.extend(a[2]) or original(*a)
    )
    with ThreadPoolExecutor(2) as pool:
        np.testing.assert_array_equal(multiply(M, rows, cpu.Team(pool, 2)), plain)
    assert sorted(taken) == np.flatnonzero(np.diff(M.indptr) > 256).tolist()
    twice = plain.copy()
    assert cpu.multiply(to_block(M), 0, rows, twice, accumulate=True) == M.nnz
    np.testing.assert_array_equal(twice, 2 * plain)


def test_long_rows_with_only_some_rows_at_hand(tiny_caches):
    M, X = with_lengths([3, 700, 0, 5000, 300], 500), dense((500, 32))
    block, out = to_block(M), np.full((5, 32), np.nan)
    tiny_caches()
    assert long_rows.length_limit(block, X.nbytes // 2, out) == 256
    steps = [tiled(X, 10, np.s_[n::2]) for n in (0, 1)]
    used = [
        cpu.multiply(block, 0, x, out, accumulate=n > 0) for n, x in enumerate(steps)
    ]
    assert used == np.bincount(M.indices // 50 % 2).tolist()
    assert_close(out, M @ X)


def test_segments_are_taken_in_the_order_of_the_docstring(monkeypatch):
    monkeypatch.setattr(long_rows, "SEGMENT", 2)
    indices = np.array([0, 9, 10, 70, 71, 99, 2, 40, 41, 98])
    block = Block.of(np.array([0, 6, 10]), indices, np.ones(10), (2, 100))
    owners, starts, _ = long_rows._segments(block, np.arange(2))
    assert (owners.tolist(), starts.tolist()) == ([0, 1, 0, 1, 0], [0, 6, 2, 8, 4])


@pytest.mark.parametrize("parts", [2, 6, 7, 300, 9000])
def test_tiles_give_the_bits_of_one_array(parts):
    heights = [matrix(3, 9000, 1, "f4"), matrix(50, 9000, 0.02, "f4")]
    M = sp.vstack([*heights, sp.csr_array((5000, 9000), dtype="f4"), heights[1]], "csr")
    X = dense((9000, 3), "f4")
    np.testing.assert_array_equal(multiply(M, tiled(X, parts)), multiply(M, tiled(X)))


@pytest.mark.parametrize("parts", [2, 40])
def test_local_rows_and_then_packed_ones(parts):
    M, X = matrix(40, 5000, 0.01), dense((5000, 3))
    block, out = to_block(M), np.full((40, 3), np.nan)
    local, remote = tiled(X, parts, np.s_[::2]), tiled(X, parts, np.s_[1::2])
    wanted = cpu.rows_needed_by([(block, 0)], 5000)
    message = cpu.pack(remote, wanted)
    needed = [j for j in np.unique(M.indices) if j * parts // 5000 % 2]
    np.testing.assert_array_equal(message, X[needed])

    received = Rows.unpacked([message], [remote.spans], 5000, remote.layout, wanted)
    used = cpu.multiply(block, 0, local, out, accumulate=False)
    assert 0 < used < M.nnz
    assert used + cpu.multiply(block, 0, received, out, accumulate=True) == M.nnz
    assert_close(out, M @ X)
    other = to_block(matrix(40, 5000, 0.01, seed=7))
    at_hand = np.isin(other.indices, needed).sum()
    assert cpu.multiply(other, 0, received, out, accumulate=True) == at_hand


@pytest.mark.parametrize("width", [1, 4])
def test_a_long_row_keeps_its_precision(width):
    n = 3_000_000
    M = sp.csr_array((np.full(n, 0.1, "f4"), np.arange(n), [0, n]))
    result = multiply(M, tiled(np.ones((n, width), "f4")))
    np.testing.assert_allclose(result, n * float(np.float32(0.1)), rtol=2e-6)


def test_columns_beyond_32_bits():
    first = 2**33
    block = Block.of(
        np.array([0, 2]), np.array([first + 2, 1]), np.ones(2), (1, first + 3)
    )
    tiles = [np.arange(6.0).reshape(3, 2), 10 * np.arange(6.0).reshape(3, 2)]
    spans = [(0, 3), (first, first + 3)]
    rows, out = (
        Rows(tiles, spans, first + 3, TileFormat(0, (2,), np.dtype("f8"))),
        np.empty((1, 2)),
    )
    cpu.multiply(block, 0, rows, out, accumulate=False)
    assert out.tolist() == [[42, 53]]


@pytest.mark.parametrize("parts", [1, 3])
def test_threads_change_no_bit(parts):
    M = sp.random_array((5000, 4000), density=0.01, format="csr", dtype="f4", rng=0)
    rows = tiled(dense((4000, 32), "f4"), parts)
    with ThreadPoolExecutor(3) as pool:
        shared = multiply(M, rows, cpu.Team(pool, 3))
        assert pool._threads
    np.testing.assert_array_equal(shared, multiply(M, rows))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_b_is_not_copied(dtype):
    M, rows = matrix(5, 60_000, 0.01, dtype), tiled(dense((60_000, 32), "f4"), 3)
    multiply(M, tiled(dense((60_000, 32), "f4"), 3))  # compiles
    peaks = []
    for _ in range(3):  # what other threads allocate meanwhile counts too
        tracemalloc.start()
        multiply(M, rows)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert min(peaks) < rows.nbytes / 20


@pytest.mark.parametrize("index", ["i4", "i8"])
@pytest.mark.parametrize("keep", [np.s_[:1], np.s_[-1:], np.s_[3:90:10], np.s_[5:8]])
def test_a_step_of_a_batch_takes_only_its_own_nonzeros(index, keep):
    M = sp.random_array((900, 4000), density=0.03, format="lil", dtype="f4", rng=0)
    M[[0, 1, 500, 899]] = 0
    M, X = M.tocsr(), dense((6000, 5), "f4")
    block = Block(M.indptr.astype(index), M.indices.astype(index), M.data, M.shape)
    rows, offset = tiled(X, 600, keep), 25
    held = np.zeros(len(X), bool)
    for span in rows.spans:
        held[slice(*span)] = True
    held, X = held[offset:][:4000], X[offset:][:4000]
    assert filters.filtered(block, offset, rows.spans).nnz < M.nnz / 8
    out = np.full((900, 5), np.nan, "f4")
    assert cpu.multiply(block, offset, rows, out, accumulate=False) == M[:, held].nnz
    assert_close(out, M[:, held] @ X[held])


def test_filtering_gives_up_when_its_sample_misleads():
    indices = np.zeros(filters.LEAST_NONZEROS, "i4")
    indices[::256] = 1
    block = Block.of(np.array([0, len(indices)]), indices, indices + 1.0, (1, 2))
    assert filters.filtered(block, 0, [(0, 1)]) is block
