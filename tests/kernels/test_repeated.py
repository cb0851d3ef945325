"""Every form of a reused block gives SciPy's values, and the bits of CSR."""

import gc
import itertools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_distspmm.kernels import cpu, forms
from dask_distspmm.kernels.blocks import to_block
from dask_distspmm.kernels.cpu import Repeated, Team, panels, reuse
from dask_distspmm.kernels.cpu.panels import Panels
from dask_distspmm.kernels.cpu.slices import OF_SEGMENTS, Values
from dask_distspmm.kernels.memo import Memo
from dask_distspmm.kernels.memory import address, segment_of, sharing
from dask_distspmm.kernels.rows import Rows, TileFormat
from dask_distspmm.kernels.rowsets import RowSet
from tests.helpers import assert_close, dense

VALUES = ["ones", "walk", "by column", "counts", "scaled counts", "random", "mixed"]
ODD = [np.nan, np.inf, -np.inf, 0.0, -0.0, 40000.0]
LENGTHS = st.lists(
    st.sampled_from([0, 1, 2, 3, 4, 5, 7, 9, 128, 129, 300]), min_size=1, max_size=9
)


def with_lengths(lengths, columns, dtype="f8", seed=0):
    """Unsorted, and with duplicates."""
    indptr = np.cumsum([0, *lengths], dtype="i4")
    indices = np.random.default_rng(seed).integers(columns, size=indptr[-1], dtype="i4")
    data = dense(indptr[-1], dtype, seed)
    return sp.csr_array((data, indices, indptr), shape=(len(lengths), columns))


def with_values(M, values):
    lengths, M = np.diff(M.indptr), M.copy()
    rows = np.arange(M.shape[0]).repeat(lengths)
    counts = np.arange(M.nnz) // 3 % 5 * 300 + 1
    choices = {
        "ones": np.ones(M.nnz),
        "walk": 1 / lengths[rows],
        "by column": 1 / (M.indices + 3),
        "counts": counts * (-1) ** (np.arange(M.nnz) // 7),
        "scaled counts": counts.astype(M.dtype) * (1 / (rows + 3)).astype(M.dtype),
        "random": M.data,
    }
    choices["mixed"] = np.choose(rows % len(choices), list(choices.values()))
    M.data = choices[values].astype(M.dtype)
    return M


def kinds_in(form):
    """Of its slices, read from the stream."""
    found, size = set(), form.dtype.itemsize
    for *_, at, end in (form.table - address(form.stream)).tolist():
        while at < end:
            kind = Values(form.stream[at + 1] % OF_SEGMENTS)
            at += kind.header_bytes(size) + int(form.stream[at]) * kind.entry_bytes(
                size, form.slot
            )
            found.add(kind)
        assert at == end
    return found


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(forms, "LEAST_FOR_PANELS", 1)
    monkeypatch.setattr(forms, "_LEAST_PER_ROW", 0)
    monkeypatch.setattr(forms, "_LEAST_USES_OF_A_STRIP", 0)
    monkeypatch.setattr(forms, "_LEAST_COLUMNS_FOR_STRIPS", 0)
    monkeypatch.setattr(forms, "_MOST_COLUMNS_PER_NONZERO", 1 << 20)
    monkeypatch.setattr(reuse, "_memo", Memo(1000))
    monkeypatch.setattr(forms, "_ROW_SAVING", 1 << 20)


def assert_right(out, M, X, before=0):
    with np.errstate(all="ignore"):
        expected, sizes = M @ X + before, None
    if X.dtype.kind in "fc":
        finite = M.copy()
        finite.data = abs(np.nan_to_num(M.data, posinf=0, neginf=0))
        sizes = finite @ abs(np.nan_to_num(X, posinf=0, neginf=0)) + 1
    assert_close(out, expected, sizes)


def assert_same_bits(x, y):
    np.testing.assert_array_equal(x.view("u1"), y.view("u1"))


def check(M, X, split, accumulate=False, team=None):
    form, results = Repeated(to_block(M), team, X.dtype, X.shape[1]), []
    for _ in range(2):
        assert not isinstance(form.form, Panels)
        results.append(out := np.ones((M.shape[0], X.shape[1]), X.dtype))
        form.times(X[:split].copy(), out, accumulate, X[split:].copy())
    assert isinstance(form.form, Panels) == (M.nnz > 0)
    assert_right(out, M, X, np.array(accumulate, X.dtype))
    assert_same_bits(*results)
    return form.form


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("values", "kind", "size"),
    [
        ("ones", Values.BY_ROW, 2),
        ("walk", Values.BY_ROW, 2),
        ("by column", Values.BY_COLUMN, 2),
        ("counts", Values.COUNTS, 4),
        ("scaled counts", Values.COUNTS, 4),
        ("random", Values.STORED, None),
    ],
)
def test_values_are_left_out_where_they_can_be(dtype, values, kind, size):
    M = with_values(with_lengths([100] * 80, 50, dtype), values)
    form = check(M, dense((50, 1), dtype), 20)
    assert kinds_in(form) == {kind}
    assert form.nbytes // M.nnz == (size or 2 + M.dtype.itemsize)


@settings(max_examples=150)
@given(
    LENGTHS,
    st.sampled_from([1, 5, 255, 1024, 1030]),
    st.sampled_from(
        [
            ("f8", 1),
            ("f4", 1),
            ("f8", 3),
            ("f4", 16),
            ("f8", 12),
            ("f4", 48),
            ("f4", 277),
        ]
    ),
    st.sampled_from(VALUES),
    st.lists(st.sampled_from(ODD), max_size=3),
    st.integers(0, 399),
    st.booleans(),
)
def test_any_rows_with_a_halo(lengths, height, row, values, odd, split, accumulate):
    dtype, width = row
    M = with_lengths(np.resize(lengths, height), 400, dtype, split)
    M, X = with_values(M, values), dense((400, width), dtype)
    X[7], X[8], X[0] = np.nan, np.inf, -np.inf  # which reach only rows that have them
    rng = np.random.default_rng(split)
    for value in odd if M.nnz else []:
        row, column = rng.integers(height), rng.choice(M.indices)
        whole_row = slice(*M.indptr[row : row + 2])
        M.data[[whole_row, M.indices == column, rng.integers(M.nnz)][split % 3]] = value
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(panels._MOST_SLOTS, 2, [200, 2**16 - 1][split % 2])
        patch.setattr(panels, "AMPLE_WORTH", [0, np.inf][split % 4 // 2])
        check(M, X, split, accumulate)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "width"),
    [
        ("f4", 8),
        ("f8", 7),
        ("c16", 1),
        ("c8", 5),
        ("i1", 2),
        ("i8", 1),
        ("i8", 9),
        ("c16", 7),
        ("?", 6),
    ],
)
def test_types_and_widths(dtype, width):
    M = with_lengths(np.arange(600) % 11 * 14, 50, dtype)
    check(M, dense((50, width), dtype), 20, accumulate=True)


@pytest.mark.parametrize("width", [1, 16, 48])
def test_sums_that_underflow(width):
    M = with_lengths(np.arange(40) % 11, 50, "f4")
    M.data[:] = -1e-30
    check(M, np.full((50, width), 1e-30, "f4"), 20)


def test_panels_that_are_full():
    M = with_values(with_lengths([*np.arange(3000) % 90, 90_000], 500_000), "mixed")
    assert check(M, dense((500_000, 1)), 1000).slots > 65_400


@pytest.mark.parametrize(
    ("columns", "width", "slot"),
    [
        (30_000, 1, 2),
        (30_000, 8, 2),
        (100_000, 1, 4),
        (100_000, 8, None),
        (10**6, 1, None),
        (8000, 20, 2),
        (30_000, 20, None),
        (1000, 20, None),
    ],
)
def test_what_panels_would_copy_decides(monkeypatch, columns, width, slot):
    monkeypatch.undo()
    M, X = (
        with_values(with_lengths([30] * 20_000, columns), "mixed"),
        dense((columns, width)),
    )
    form = Repeated(to_block(M), None, X.dtype, width)
    for out in (results := np.empty((2, M.shape[0], width))):
        form.times(X, out)
    assert getattr(form.form, "slot", None) == slot
    assert_right(results[0], M, X)
    assert_same_bits(*results)


@pytest.mark.slow
def test_threads_and_long_float32_rows():
    M = with_lengths([*np.arange(40_000) % 9, 2_000_000], 600_000, "f4")
    M.data[:], X = 0.1, np.full((600_000, 1), 0.3, "f4")
    out = np.empty((M.shape[0], 1), "f4")
    with ThreadPoolExecutor(3) as pool:
        form = Repeated(to_block(M), Team(pool, 3), X.dtype, 1)
        for _ in range(2):
            out[:] = np.nan
            form.times(X, out)
            np.testing.assert_allclose(out[:, 0], 0.03 * np.diff(M.indptr), rtol=1e-5)
    assert len(form.form.cuts) > 2


def kept():
    return [
        x.value for x in reuse._memo.entries.values() if isinstance(x.value, Panels)
    ]


@settings(max_examples=100)
@given(
    LENGTHS,
    st.sampled_from(VALUES),
    st.sampled_from(
        [("f8", "f8", 1), ("f8", "f4", 1), ("f4", "f8", 3), ("f8", "f4", 19)]
    ),
    st.lists(st.integers(0, 500), min_size=2, max_size=6, unique=True),
    st.sampled_from([0, 70]),
    st.booleans(),
)
def test_a_lazy_step_with_some_rows(lengths, values, types, cuts, offset, is_packed):
    (of_a, of_b, width), cuts = types, sorted(cuts)
    M = with_values(with_lengths(np.resize(lengths, 30), 400, of_a), values)
    X, numbers = dense((500, width), of_b), np.arange(500)
    X[77], X[201] = np.nan, np.inf
    spans = [*itertools.pairwise(cuts)][:: 1 + len(lengths) % 2]
    members = numbers[numbers % 3 < 2] if is_packed else numbers
    picks = [members[(a <= members) & (members < b)] for a, b in spans]
    wanted = RowSet.of(members, 500) if is_packed else None
    layout, block, results = TileFormat(0, (width,), X.dtype), to_block(M), []
    met = np.isin(M.indices + offset, np.concatenate(picks))
    for _ in range(3):
        rows = Rows([X[each] for each in picks], spans, 500, layout, wanted)
        results.append(out := np.ones((30, width)))
        used = cpu.multiply(block, offset, rows, out, accumulate=True, room=1 << 30)
        assert used == met.sum()
    assert kept() or not met.any()
    indptr = np.append(0, met.cumsum())[M.indptr]
    part = sp.csr_array(
        (M.data[met].astype("f8"), M.indices[met] + offset, indptr), (30, 500)
    )
    assert_right(out, part, X.astype("f8"), 1)
    assert_same_bits(results[0], out)


def multiply(block, rows, room=1 << 30):
    out = np.empty((block.shape[0], 1))
    cpu.multiply(block, 0, rows, out, accumulate=False, room=room)
    return out


def test_a_form_is_made_at_the_second_use_and_goes_with_its_block():
    M, rows = with_lengths([9] * 100, 50), Rows.of(dense((50, 1)))
    for room, count in [(0, 0), (0, 0), (1 << 30, 0), (1 << 30, 1), (1 << 30, 1)]:
        multiply(to_block(M), rows, room)
        assert len(kept()) == count
    del M
    gc.collect()
    assert (reuse._memo.nbytes, kept()) == (0, [])


def test_forms_stay_within_their_room_and_none_is_made_twice():
    blocks = [to_block(with_lengths([9] * 1000, 50, seed=n)) for n in range(5)]
    rows, room, found = Rows.of(dense((50, 1))), 3 * blocks[0].nbytes, []
    for _ in range(4):
        for block in blocks:
            multiply(block, rows, room)
        found.append(set(kept()))
    assert 0 < reuse._memo.nbytes <= room
    assert 0 < len(found[1]) < 5
    assert found[1] == found[2] == found[3]


def test_other_rows_in_the_same_span_are_not_mistaken():
    M, X = with_lengths([9] * 100, 50), dense((50, 1))
    block, layout = to_block(M), TileFormat(0, (1,), X.dtype)
    for parity in (0, 0, 1, 1, 0):
        wanted = RowSet.of(np.arange(parity, 50, 2), 50)
        out = multiply(block, Rows([X[parity::2]], [(0, 50)], 50, layout, wanted))
        assert_right(out, M[:, parity::2], X[parity::2])
    assert len(kept()) == 2


def test_threads_that_inspect_at_once_stay_within_the_room(monkeypatch):
    blocks = [to_block(with_lengths([9] * 1000, 50, seed=n)) for n in range(2)]
    rows, room, started = Rows.of(dense((50, 1))), 1.6 * blocks[0].nbytes, []

    def interrupted(*args):
        if not started:
            started.append(threading.Thread(target=multiply_all))
            started[0].start(), started[0].join()
        return panels.panels_of(*args)

    def multiply_all():
        for block in blocks:
            multiply(block, rows, room)

    monkeypatch.setattr(reuse, "panels_of", interrupted)
    multiply_all(), multiply_all()
    assert started
    assert len(kept()) == 1


def test_one_form_serves_however_b_is_cut():
    M, X = with_lengths([9] * 100, 50), dense((50, 1))
    for cuts in ([], [10], [10], [0, 20, 20, 49], [7], [7]):
        assert_right(multiply(to_block(M), Rows.of(*np.split(X, cuts))), M, X)
    assert len(reuse._memo.entries) == len(kept()) == 1


def test_scratch_memory_is_private_and_goes_with_the_last_form(monkeypatch):
    monkeypatch.setattr(panels, "_scratch", weakref.WeakValueDictionary())
    with sharing(least=1):
        form = check(with_lengths([9] * 100, 50), dense((50, 1)), 20)
    scratch = weakref.ref(form.scratch.slots[0])
    assert segment_of(scratch()) is None
    del form
    assert scratch() is None


def test_a_block_of_mostly_empty_rows_stays_as_it_is(monkeypatch):
    monkeypatch.undo()
    for empty, is_suited in [(0, True), (10**5, False)]:
        block = to_block(with_lengths([9] * 1000 + [0] * empty, 50))
        assert bool(panels.panels_of(block, forms.rule_for(8), None)) == is_suited
