"""What is a step of a loop, and what ends a chain."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp

import dask_distspmm as dsp
from dask_distspmm.array.fusion.graphs import step_of
from dask_distspmm.array.fusion.program import Draft
from tests.array.fusion.helpers import M, X, assert_all_close, hops, operands, walk
from tests.helpers import dense, get, matrix, reduced, tiled

W, ROW, COLUMN = dense((6, 6), seed=3), dense(6, seed=4), dense((40, 1), seed=5)
STEPS = {
    "scalars": lambda x: (2 - x) / 3 + x**2 - 1 / (abs(x) + 1),
    "ufuncs": lambda x: np.tanh(x) + np.maximum(x, 0) * np.exp(-x),
    "vectors": lambda x: x * ROW + COLUMN,
    "array": lambda x: X - x,
    "where": lambda x: np.where(x > 0, x, 0.1 * x),
    "clip": lambda x: x.clip(None, 0.2),
    "astype": lambda x: (x > 0).astype("i1"),
    "layer": lambda x: np.maximum(x @ W + ROW, 0),
    "dot": lambda x: x.dot(W[:, :2]),
    "norm": lambda x: x / np.linalg.norm(x),
    "column norms": lambda x: x / np.linalg.norm(x, axis=0),
    "row norms": lambda x: x / (1 + np.linalg.norm(x, axis=1, keepdims=True)),
    "centre": lambda x: x - x.mean(axis=0),
    "extremes": lambda x: (x - x.min()) / abs(x).max(axis=0),
    "softmax": lambda x: np.exp(x) / np.exp(x).sum(axis=1)[:, None],
    "gram": lambda x: x @ (x.T @ x / 40),
    "projection": lambda x: x - X @ (X.T @ x),
    "vector's transpose": lambda x: x[:, 0] / (x[:, 1].T @ x[:, 1]),
    "column": lambda x: x[:, 2],
    "vector's dot": lambda x: x[:, 0] / (x[:, 1] @ x[:, 1]),
}
OTHERS = {
    "cumsum": lambda x: x.cumsum(axis=0),
    "reversed": lambda x: x[::-1],
    "picked": lambda x: x[np.arange(40) // 2],
    "a row": lambda x: x - x[3],
    "concatenate": lambda x: np.concatenate([x, x], axis=1),
    "std": lambda x: x / x.std(),
    "reshape": lambda x: x.reshape(40, 2, 3)[:, 1],
    "outer": lambda x: (x @ x.T)[:, :3],
    "three axes": lambda x: (x[:, :, None] * ROW).sum(axis=2),
    "rows as columns": lambda x: x[:, :1] * x[:, 0],
    "modf": lambda x: np.modf(x)[0],
    "wider sum": lambda x: x + x.sum(dtype="c16"),
}


def around(step, A, x):
    return A @ (A @ step(A @ (A @ x)))


@pytest.mark.parametrize("name", STEPS)
def test_a_step_is_part_of_the_loop(workers, loops, name):
    workers(3)
    y = around(STEPS[name], *operands())
    assert_all_close([y], [around(STEPS[name], M, X)])
    assert hops(loops) == [4]


@pytest.mark.parametrize("name", OTHERS)
def test_anything_else_ends_the_chain(workers, loops, name):
    workers(3)
    y = around(OTHERS[name], *operands())
    assert_all_close([y], [around(OTHERS[name], M, X)])
    assert hops(loops) == [2, 2]


@pytest.mark.parametrize("name", STEPS)
def test_chunks_are_those_that_dask_gives(name):
    def written(fuse):
        with dask.config.set({"distspmm.fuse": fuse}):
            A, x = operands()
            return STEPS[name](A @ (A @ x))

    fused, unfused = written(True), written(False)
    assert (fused.chunks, fused.dtype) == (unfused.chunks, unfused.dtype)
    assert type(fused) is da.Array
    assert type(fused._meta) is type(unfused._meta)


def conjugate_gradients(A, b):
    x, r, p = 0 * b, b, b
    for _ in range(5):
        q = A.T @ (A @ p) + p
        step = (r @ r) / (p @ q)
        x, before, r = x + step * p, r, r - step * q
        p = r + (r @ r) / (before @ before) * p
    return x, r @ r


@pytest.mark.parametrize("count", [0, 3])
def test_a_recurrence_with_a_transpose(backend, workers, loops, count):
    workers(count)
    wide, b = matrix(25, 40) / 4, X[:, 0]
    expected = conjugate_gradients(wide, b)
    assert_all_close(conjugate_gradients(*operands(wide, b)), expected)
    assert len(loops) == 1
    assert loops[0].hops >= 8


def test_several_matrices_and_a_vector_on_the_left(backend, workers, loops):
    def hits(A, B, x):
        for _ in range(3):
            x = B @ (x @ A)
        return x

    workers(3)
    down, up = matrix(40, 13), matrix(40, 13, seed=7)
    (A, x), (B, _) = operands(down, X[:, 0]), operands(up)
    assert_all_close([hits(A, B, x)], [hits(down, up, X[:, 0])])
    assert hops(loops) == [6]


@pytest.mark.parametrize("reduce", ["mean", "max", "min"])
def test_other_reductions_of_a_row(backend, workers, loops, reduce):
    workers(3)
    A, x = operands()
    y = dsp.matmul(A.T, dsp.matmul(A, x, reduce=reduce), reduce=reduce)
    assert_all_close([y], [reduced(M.T, reduced(M, X, reduce), reduce)])
    assert hops(loops) == [2]


def test_a_sweep_is_counted_with_all_that_it_reads_and_leaves():
    """One by one, the ufuncs would never need both products and both results."""
    A, x = operands()
    first = A @ x
    second = A @ first
    steps = [*map(step_of, [first, second, np.signbit(first), second + 1j])]
    assert Draft(steps, []).peak_bytes() == (1 + 1 + 1 / 8 + 2) * X.nbytes


def test_threads_share_a_tall_tile(loops):
    tall = dense((40, 20_000))
    assert_all_close(walk(*operands(M, tall))[-1:], walk(M, tall)[-1:])
    assert hops(loops) == [4]


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("dtype", ["f8", "i1", "?"])
def test_reductions_down_a_tall_tile(loops, name, dtype):
    S, B = sp.eye_array(1500, k=1, format="csr"), dense((1500, 3)) * 9
    A, x = dsp.prepare(S), da.from_array(B)
    found, wanted = ((Z @ (Z @ y)).astype(dtype) for Z, y in [(A, x), (S, B)])
    assert_all_close([getattr(found, name)(axis=0)], [getattr(wanted, name)(axis=0)])
    assert hops(loops) == [2]


def test_nan_reaches_every_rank(workers):
    workers(3)
    A, x = operands()
    y = A @ (A @ x) + np.where(np.arange(40) == 39, np.nan, 0)[:, None]
    assert np.isnan(dask.compute(y.max(), y.min(), y.sum())).all()


def test_numbers_that_are_equal_but_differ(loops):
    A, x = operands(M, X.astype("f4"))
    y, Y = (A @ (A @ x) > 0).astype("i1"), (M @ (M @ X.astype("f4")) > 0).astype("i1")
    numbers = [1, 1.0, True, np.float32(1), np.int64(1), 1 + 0j, 0.0, -0.0]
    found = dask.compute(*(y * number for number in numbers))
    for number, each in zip(numbers, found, strict=True):
        assert each.dtype == (Y * number).dtype
        assert each.tobytes() == (Y * number).tobytes()
    assert hops(loops) == [2]


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda x: x + np.ones(5), ValueError),
        (lambda x: x @ np.ones((5, 2)), ValueError),
        (lambda x: x.sum(axis=2), np.exceptions.AxisError),
        (lambda x: x[:, 6], IndexError),
        (lambda x: x & 1, (TypeError, ValueError)),
    ],
)
def test_a_mistake_is_refused_as_it_is_written(mistake, error):
    with pytest.raises(error):
        mistake(walk(*operands())[-1])


def test_a_lazy_matrix_streams(loops):
    A, x = operands()
    A = A.map_blocks(lambda chunk: chunk, meta=A._meta)
    assert_all_close(walk(A, x)[-1:], walk(M, X)[-1:])
    assert not loops


@pytest.mark.parametrize("count", [0, 3])
def test_inputs_are_not_changed(backend, workers, loops, count):
    workers(count)
    A, _ = operands()
    x, other = (tiled(Y.copy(), (A.chunks[0], -1)).persist() for Y in (X, 2 * X))

    def steps(A, x, other):
        y = A @ (A @ -x)
        return y, y[:, ::-1], -other * (A @ (y + 1)), A @ (y * 2) - x

    for _ in range(2):
        assert_all_close(steps(A, x, other), steps(M, X, 2 * X))
    assert_all_close([x, other], [X, 2 * X])
    assert hops(loops) == [4, 4]
    np.testing.assert_array_equal(get(dsp.to_dense(A).compute()), M.toarray())


@pytest.mark.parametrize("count", [0, 3])
def test_numpy_inputs_are_taken_as_they_were(workers, count):
    def steps(A):
        x, shift, weights, scale = X.copy(), X.copy(), W.copy(), np.array(2.0)
        y = A @ (A @ x)
        for _ in range(3):
            y = scale * (A @ y @ weights) + shift
            for each in (x, shift, weights):
                each[-1, 1] += 1  # which a sample of its entries may miss
            scale += 1
        return y

    workers(count)
    assert_all_close([steps(operands()[0])], [steps(M)])


def test_a_result_may_be_changed_without_changing_an_input(loops):
    A, x = operands(chunks=(-1, -1))
    y = A @ (A @ x)
    y.compute()[:] = 0
    assert_all_close([y, x], [M @ (M @ X), X])
