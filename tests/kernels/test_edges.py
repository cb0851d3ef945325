"""Extremes, `sddmm` and softmax on either backend, with rows wherever they lie."""

import importlib
import itertools

import numpy as np
import pytest
import scipy.sparse as sp

from dask_distspmm.kernels import backends, cpu
from dask_distspmm.kernels.blocks import to_block
from dask_distspmm.kernels.rows import Rows, TileFormat
from tests.helpers import (
    assert_close,
    dense,
    get,
    on_device,
    put,
    reduced,
    sampled,
    softened,
)

pytestmark = [
    pytest.mark.usefixtures("backend"),
    pytest.mark.filterwarnings("error:the GPU kernel"),
]
LENGTHS = np.array([0, 256, 1, 2, 3, 5, 0, 0, 127, 128, 129, 400, 0])


@pytest.fixture
def kernels(backend):
    return backends.backend(on_device())


def uneven(dtype="f4"):
    return sp.csr_array(dense((13, 400), dtype) * (np.arange(400) < LENGTHS[:, None]))


def in_steps(X, count):
    """All rows at once, or every other tile and then the rest."""
    spans = list(
        itertools.pairwise(np.linspace(0, len(X), 2 * count, dtype=int).tolist())
    )
    layout = TileFormat(0, X.shape[1:], X.dtype, on_device())
    for own in (spans[n::count] for n in range(count)):
        yield Rows([put(X[slice(*span)].copy()) for span in own], own, len(X), layout)


def extremes(kernels, M, X, reduce, steps, combine="multiply"):
    """Of the rows that have entries, with a check that nothing is written around them."""
    room = put(np.ones((M.shape[0] + 8, X.shape[1]), np.result_type(M.dtype, X.dtype)))
    block, used = kernels.to_block(M), 0
    for n, rows in enumerate(in_steps(X, steps)):
        how = {"accumulate": n > 0, "reduce": reduce, "combine": combine}
        used += int(kernels.multiply(block, 0, rows, room[4:-4], **how))
    assert used == M.nnz
    assert (get(room)[[3, -4]] == 1).all()
    return get(room)[4:-4][LENGTHS > 0]


def sample(kernels, M, X, Y, steps):
    dtype, block = np.result_type(M.dtype, X.dtype, Y.dtype), kernels.to_block(M)
    out, left = block.data.astype(dtype), put(X.astype(dtype))
    used = sum(int(kernels.sample(block, 0, x, left, out)) for x in in_steps(Y, steps))
    assert used == M.nnz
    return get(out)


@pytest.mark.parametrize(
    ("reduce", "dtype", "width", "steps"),
    [
        ("max", "f4", 1, 1),
        ("min", "f4", 7, 2),
        ("max", "f4", 150, 2),
        ("min", "f8", 32, 1),
    ],
)
def test_extremes_are_exact_and_keep_nan(kernels, reduce, dtype, width, steps):
    M, X = uneven(dtype), dense((400, width), dtype)
    X[[130, 2, 4], [0, -1, -1]] = np.nan, np.inf, -np.inf
    expected = reduced(M, X, reduce)[LENGTHS > 0]
    np.testing.assert_array_equal(extremes(kernels, M, X, reduce, steps), expected)


@pytest.mark.parametrize(
    ("dtype", "width", "steps"),
    [
        *[("f4", 1, 1), ("f4", 7, 2), ("f4", 32, 1), ("f4", 100, 1), ("f4", 523, 2)],
        *[("f8", 256, 1), ("c8", 21, 2), ("c16", 1, 1)],
    ],
)
def test_sddmm(kernels, dtype, width, steps):
    M, X, Y = uneven(dtype), dense((13, width), dtype), dense((400, width), dtype, 1)
    scale = sampled(abs(M), abs(X), abs(Y)).data
    assert_close(sample(kernels, M, X, Y, steps), sampled(M, X, Y).data, scale)


def test_a_column_that_two_vectors_share_counts_once(kernels):
    M, X, Y = abs(uneven()), np.ones((13, 7), "f4"), np.ones((400, 7), "f4")
    Y[:, 3] = np.inf
    assert (sample(kernels, M, X, Y, 2) == np.inf).all()


@pytest.mark.parametrize(("a", "b"), [("i8", "i1"), ("u1", "u1"), ("?", "?")])
def test_integers(a, b):
    if on_device():
        pytest.skip("a GPU multiplies no integers")
    M, X, Y = uneven(a), dense((13, 5), a), dense((400, 5), b)
    M.data[:2] = 1  # so that no short row is empty
    rows = np.diff(M.indptr)[LENGTHS > 0] > 0
    for reduce in ("max", "min"):
        expected = reduced(M, Y, reduce)[LENGTHS > 0]
        assert_close(extremes(cpu, M, Y, reduce, 1)[rows], expected[rows])
    assert_close(sample(cpu, M, X, Y, 1), sampled(M, X, Y).data)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_softmax_of_large_scores_and_long_rows(kernels, dtype):
    long = sp.csr_array(np.full((1, 200_000), 0.1, dtype))
    scores = sp.block_diag([uneven(dtype) + 1e4 * uneven(dtype).sign(), long], "csr")
    scores.data[3] = -np.inf
    expected = softened(scores.astype("g")).data.astype(dtype)
    assert_close(kernels.softmax(kernels.to_block(scores)), expected, expected + 1e-30)


def test_terms_that_tie_share_their_gradient(kernels):
    M = sp.csr_array([[1.0, 2, -1], [0, 0, 0], [0, 1, 0]])
    X, given = (
        np.array([[4.0, 0], [2, 1], [-4, 5]]),
        np.array([[6.0, 1], [9, 9], [10, 20]]),
    )
    operands = map(put, (X, reduced(M, X, "max"), given))
    of_values, of_X = kernels.extreme_gradients(kernels.to_block(M), *operands)
    assert get(of_values).tolist() == [8, 5, -8, 40]
    assert get(of_X).tolist() == [[2, 0], [14, 22], [-2, 0]]


@pytest.mark.device_only
def test_the_cpu_stands_in_for_a_kernel_that_fails_its_check(kernels, monkeypatch):
    cuda = "dask_distspmm.kernels.cuda"
    monkeypatch.setattr(importlib.import_module(f"{cuda}.soundness"), "_verdicts", {})
    for module in ("own", "edges"):
        monkeypatch.setattr(f"{cuda}.{module}.launch", lambda *_: None)
    M, X, Y = uneven("f8"), dense((13, 3)), dense((400, 3))
    with pytest.warns(RuntimeWarning, match="'max' failed its check"):
        largest = extremes(kernels, M, Y, "max", 2)
    assert_close(largest, reduced(M, Y, "max")[LENGTHS > 0])
    for reduce, combine in ("max", "add"), ("sum", "second"):
        with pytest.warns(
            RuntimeWarning, match=f"'{reduce}-{combine}' failed its check"
        ):
            found = extremes(kernels, M, Y, reduce, 2, combine)
        assert_close(found, reduced(M, Y, reduce, combine)[LENGTHS > 0], 100)
    with pytest.warns(RuntimeWarning, match="'sddmm' failed its check"):
        assert_close(sample(kernels, M, X, Y, 2), sampled(M, X, Y).data, 100)
    operands = (Y, reduced(M, Y, "max"), X)
    with pytest.warns(RuntimeWarning, match="'gradients' failed its check"):
        found = kernels.extreme_gradients(kernels.to_block(M), *map(put, operands))
    assert_close(found[1], cpu.extreme_gradients(to_block(M), *operands)[1])
