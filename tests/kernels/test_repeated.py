from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_distspmm.kernels.blocks import to_block
from dask_distspmm.kernels.cpu import Repeated, Team
from dask_distspmm.kernels.cpu.runs import Runs
from tests.helpers import assert_close, dense


def with_lengths(lengths, columns, dtype="f8", seed=0):
    """Unsorted, and with duplicates."""
    indptr = np.cumsum([0, *lengths], dtype="i4")
    indices = np.random.default_rng(seed).integers(columns, size=indptr[-1], dtype="i4")
    data = dense(indptr[-1], dtype, seed)
    return sp.csr_array((data, indices, indptr), shape=(len(lengths), columns))


def check(M, X, split, team=None):
    out, own, halo = np.ones((M.shape[0], X.shape[1]), X.dtype), X[:split], X[split:]
    form = Repeated(to_block(M), team, X.dtype, X.shape[1])
    form.times(own.copy(), out, False, halo.copy())
    sizes = abs(M.copy()) @ abs(np.nan_to_num(X)) + 1 if X.dtype.kind in "fc" else None
    assert_close(out, M @ X, sizes)


def test_the_layout_of_the_docstring():
    M = with_lengths([2, 1, 2, 2, 2, 2], 9)
    runs = Runs.of(to_block(M), M.dtype)
    assert runs.runs.tolist() == [1, 1, 2, 5]
    assert runs.order.tolist() == [1, 0, 2, 3, 4, 5]
    assert runs.values.tolist() == M.data[[2, 0, 3, 5, 7, 1, 4, 6, 8, 9, 10]].tolist()


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from([0, 1, 2, 3, 7, 128, 129, 300]), min_size=1, max_size=9),
    st.sampled_from([1, 255, 256, 257, 700]),
    st.sampled_from([1, 3, 12]),
    st.integers(0, 39),
)
def test_any_rows_with_a_halo(lengths, height, width, split):
    M = with_lengths(np.resize(lengths, height), 40, seed=split)
    X = dense((40, width))
    X[7] = np.nan  # which reaches only the rows that have an entry for it
    check(M, X, split)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "width"), [("f4", 8), ("f8", 7), ("c16", 5), ("i1", 2), ("?", 6)]
)
def test_types_and_widths(dtype, width):
    M = with_lengths(np.arange(600) % 11 * 14, 50, dtype)
    check(M, dense((50, width), dtype), 20)


@pytest.mark.slow
def test_threads_prefetching_and_long_float32_rows():
    M = with_lengths([*np.arange(40_000) % 9, 2_000_000], 600_000, "f4")
    M.data[:], X = 0.1, np.full((600_000, 1), 0.3, "f4")
    out = np.empty((M.shape[0], 1), "f4")
    with ThreadPoolExecutor(3) as pool:
        Repeated(to_block(M), Team(pool, 3), X.dtype, 1).times(X, out)
    np.testing.assert_allclose(out[:, 0], 0.03 * np.diff(M.indptr), rtol=1e-5)
