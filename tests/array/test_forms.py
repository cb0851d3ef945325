"""A prepared matrix that is used again gets another form, which changes no bit."""

from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_distspmm as dsp
from dask_distspmm.kernels.cpu import panels, reuse
from dask_distspmm.kernels.memo import Memo
from tests.helpers import dense, lazily
from tests.kernels.test_repeated import (
    VALUES,
    assert_right,
    assert_same_bits,
    kept,
    with_lengths,
    with_values,
)

N = 4200
PATTERN = with_lengths(np.resize([0, 3, 20, 1, 0, 140, 9, 64, 300], N), N)
PATTERN.sum_duplicates()


def forms():
    return len(kept())


def assert_all_ways_right(A, M, X, **options):
    """Lazily and in a loop, as it is and then in its form."""
    B = da.from_array(X, (A.chunks[0], -1))
    ways = [
        lambda: dsp.matmul(A, B, **options).compute(),
        lambda: np.asarray(dsp.spmd(lambda A, X: A @ X, A, B)),
    ]
    for way in ways:
        results = [way() for _ in range(3)]
        assert_right(results[-1], M, X)
        assert_same_bits(results[0], results[-1])


def check_updates(values, odd, width, **options):
    M, X = with_values(PATTERN, values), dense((N, width))
    X[5::90], X[6::90] = np.nan, np.inf
    A = old = dsp.prepare(M, chunks=N // 2)
    assert_all_ways_right(A, M, X, **options)
    # An empty row, an entry that is there, and a new one in a row that has a factor.
    places = ([0, 1, 2], [N - 1, M.indices[0], 5])
    delta = sp.csr_array(([1, 0.5, odd], places), M.shape, float)
    A = dsp.update(A, delta)
    assert_all_ways_right(A, M + delta, X, **options)
    assert_right((old @ X).compute(), M, X)
    assert_all_ways_right((2 * A).persist(), 2 * (M + delta), X, **options)
    return A


@settings(max_examples=12)
@given(
    st.sampled_from(VALUES),
    st.sampled_from([1, np.nan, np.inf]),
    st.sampled_from([1, 3, 10]),
)
def test_every_form_before_and_after_update(values, odd, width):
    A = check_updates(values, odd, width)
    assert forms() >= A.numblocks[0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"granularity": "fine", "steps": 2, "move": "rows"},
        {"move": "both", "topology": dsp.Topology(2, 1)},
    ],
    ids=str,
)
def test_on_workers(client, options):
    A = check_updates("mixed", 1, 1, **options)
    assert sum(client.run(forms).values()) >= A.numblocks[0]


def test_the_callers_own_arrays_may_change_between_products(monkeypatch):
    monkeypatch.setattr(reuse, "_memo", Memo(1000))
    M, X = with_values(PATTERN, "ones"), dense((N, 1))
    A, prepared = dsp.from_scipy(M, chunks=-1).persist(), dsp.prepare(M, chunks=-1)
    for _ in range(3):
        (A @ X).compute()
    assert not forms()
    before = [(prepared @ X).compute() for _ in range(2)]
    assert forms()
    M.data *= 3
    prepared.compute().data[:] = 7
    np.testing.assert_array_equal((prepared @ X).compute(), before[0])
    assert_right(before[0], prepared.compute(), X)


def test_the_plan_names_the_form_that_is_made(monkeypatch):
    A, small = dsp.prepare(PATTERN, chunks=-1), dsp.prepare(PATTERN[:50])
    short = dsp.prepare(with_lengths([9] * N, N), chunks=-1)
    cases = [
        (A, 8, {}, "panels"),
        (A, 9, {}, "panels"),
        (short, 8, {}, "panels"),
        (short, 9, {}, "csr"),
        (A, 1, {"reduce": "max"}, "csr"),
        (A.T, 1, {}, "csr"),
        (small, 1, {}, "csr"),
        (lazily(A), 1, {}, "csr"),
        (2 * A, 1, {}, "csr"),
    ]
    for operand, width, options, form in cases:
        monkeypatch.setattr(reuse, "_memo", Memo(1000))
        X = dense((N, width))
        assert dsp.plan(operand, X, **options).choices["form"].value == form
        for _ in range(2):
            assert not forms()
            dsp.matmul(operand, X, **options).compute()
        assert bool(forms()) == (form == "panels")


@pytest.mark.parametrize(("width", "form"), [(8, "panels"), (9, "csr")])
def test_a_chains_plan_names_it_too(monkeypatch, width, form):
    monkeypatch.setattr(panels, "Panels", inspect := mock.Mock(wraps=panels.Panels))
    A = dsp.prepare(with_lengths([9] * N, N))
    with dask.config.set({"distspmm.fuse": True}):
        result = A @ (A @ dense((N, width)))
        assert dsp.plan(result).choices["form"].value == form
        result.compute()
    assert inspect.called == (form == "panels")
