"""Tensors inside `spmd`: values against dense PyTorch, and gradients by `gradcheck`."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from distributed import Client

import dask_distspmm as dsp
from dask_distspmm.runtime.spmd.products import Product
from tests.helpers import assert_close, dense, reduced

torch = pytest.importorskip("torch")
leaky_relu = torch.nn.functional.leaky_relu

#: Row 2 is empty. In row 0, two terms tie for the largest and two for the smallest.
W = np.array(
    [
        [1.0, 0, 1, -1, 0, 1],
        [0, -2, 0, 0, 0, 0],
        [0, 0, 0, 0, 0, 0],
        [0.5, 0, 0, 0, -1.5, 0],
        [0, 3, -1, 0, 0, 0.7],
        [0, 0, 0, 2, 0.3, 0],
    ]
)
X = dense((6, 2))
X[[0, 2, 3, 5], 0] = 2, 2, 3, -3
Y = dense((6, 2), seed=1)


def weighted(A, W):
    return dsp.map_entries(A, lambda _, i, j: W[torch.as_tensor(i), torch.as_tensor(j)])


def attention(A, X, Y):
    scores = dsp.map_entries(
        dsp.sddmm(A, X, Y) / np.sqrt(4), lambda v, i, j: torch.tanh(v)
    )
    return dsp.softmax(scores) @ X


def extreme(W, X, reduce):
    terms, absent = W[:, :, None] * X, (W == 0)[:, :, None]
    best = getattr(
        terms.masked_fill(absent, -9e9 if reduce == "amax" else 9e9), reduce
    )(1)
    return best * ~absent.all(1)


def dense_attention(W, X, Y):
    scores = torch.tanh(W * (X @ Y.T) / 2).masked_fill(W == 0, -9e9)
    return (scores.softmax(1) * (W != 0)) @ X


def in_heads(X, Y):
    """Two heads of three features."""
    return torch.stack([X, Y, X * Y], 2)


def several_heads(A, X, Y):
    """Scores by `sddmm` and by the edges' ends, then each kind of product."""
    Q, K = in_heads(X, Y), in_heads(Y, X)
    scores = dsp.sddmm(dsp.sddmm(A, Q, K) / 4, K, K)
    S = dsp.softmax(
        dsp.map_entries(
            scores, lambda v, i, j: leaky_relu(v + A.at_rows(X) + A.at_columns(Y), 0.2)
        )
    )
    out = S @ Q + S.T @ K + dsp.matmul(S, K, reduce="max")
    return out.sum(2) + scores.sum(axis=1) - (-S).T.sum(axis=1)


def dense_heads(W, X, Y):
    Q, K = in_heads(X, Y).transpose(0, 1), in_heads(Y, X).transpose(0, 1)
    scores = W * (Q @ K.mT) / 4 * (K @ K.mT)
    S = leaky_relu(scores + X.T[:, :, None] + Y.T[:, None, :], 0.2)
    S = S.masked_fill(W == 0, -9e9).softmax(2) * (W != 0)
    out = S @ Q + S.mT @ K + torch.stack([*map(extreme, S, K, ["amax"] * 2)])
    return (out.sum(2) + scores.sum(2) + S.sum(1)).T


def gat(A, X, Y):
    ends = A.T.at_columns(Y[:, 0]) + A.T.at_rows(Y[:, 1])
    return dsp.softmax(dsp.map_entries(A, lambda *_: leaky_relu(ends))) @ X + -A / 2 @ X


def dense_gat(W, X, Y):
    scores = leaky_relu(Y[:, :1] + Y[:, 1]).masked_fill(W == 0, -9e9)
    return (scores.softmax(1) * (W != 0)) @ X - W / 2 @ X


#: Each case is a function of a share and its rows, and the same in dense PyTorch.
CASES = {
    "sum": (lambda A, X, Y: A @ X + A.T @ Y, lambda W, X, Y: W @ X + W.T @ Y),
    "mean": (
        lambda A, X, Y: dsp.matmul(A, X, reduce="mean"),
        lambda W, X, Y: W @ X / (W != 0).sum(1, keepdim=True).clamp(1),
    ),
    "max": (
        lambda A, X, Y: dsp.matmul(A, X, reduce="max"),
        lambda W, X, Y: extreme(W, X, "amax"),
    ),
    "min": (
        lambda A, X, Y: dsp.matmul(A, X, reduce="min"),
        lambda W, X, Y: extreme(W, X, "amin"),
    ),
    "sddmm": (
        lambda A, X, Y: dsp.sddmm(A.T, X, Y) @ Y,
        lambda W, X, Y: (W.T * (X @ Y.T)) @ Y,
    ),
    "attention": (attention, dense_attention),
    "gat": (gat, dense_gat),
    "heads": (several_heads, dense_heads),
}


def checked(A, ours, learns_weights):
    """Every rank checks the whole function, so all perturb the same entry at once."""

    class Copied(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: A.allreduce(gradient))

    class Joined(torch.autograd.Function):
        @staticmethod
        def forward(ctx, rows):
            whole = torch.zeros(6, 2, dtype=rows.dtype)
            whole[A.rows] = rows
            return A.allreduce(whole)

        backward = staticmethod(lambda ctx, gradient: gradient[A.rows])

    def whole(*tensors):
        X, Y, W = map(Copied.apply, tensors)
        share = weighted(A, W) if learns_weights else A
        return Joined.apply(ours(share, X[A.rows], Y[A.rows]))

    inputs = [torch.tensor(x, requires_grad=True) for x in (X, Y, W)]
    assert torch.autograd.gradcheck(whole, inputs, check_undefined_grad=False)
    out = whole(*inputs)
    gradients = torch.autograd.grad(out.square().sum(), inputs, materialize_grads=True)
    return [A.ranks, out.detach(), *gradients]


@pytest.fixture(scope="module")
def three_workers():
    local = {"dashboard_address": "127.0.0.1:0", "set_as_default": False}
    with Client(n_workers=3, threads_per_worker=1, **local) as client:
        yield client


@pytest.fixture(params=[1, 3])
def ranks(request):
    if request.param == 1:
        yield 1
        return
    with Client(request.getfixturevalue("three_workers").scheduler.address):
        yield 3


@pytest.mark.parametrize("learns_weights", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(ranks, case, learns_weights):
    ours, theirs = CASES[case]
    count, *found = dsp.spmd(checked, sp.csr_array(W), ours, learns_weights)
    assert count == ranks
    inputs = x, y, w = [torch.tensor(each, requires_grad=True) for each in (X, Y, W)]
    out = theirs(w * (w != 0) if learns_weights else w.detach(), x, y)
    gradients = torch.autograd.grad(out.square().sum(), inputs, materialize_grads=True)
    torch.testing.assert_close(found, [out, *gradients], rtol=1e-12, atol=1e-12)


def test_nothing_is_copied(monkeypatch):
    seen, run = [], Product.run
    monkeypatch.setattr(Product, "run", lambda *x: seen.extend(x[3:]) or run(*x))

    def addresses(A):
        x = torch.tensor(X, dtype=torch.float32, requires_grad=True)
        return [x.data_ptr(), (A @ x).data_ptr()]

    assert dsp.spmd(addresses, sp.csr_array(W)) == [x.ctypes.data for x in seen]


@pytest.mark.parametrize(
    ("entries", "given", "result"),
    [
        *[("f8", "float32", "float32"), ("i8", "bfloat16", "bfloat16")],
        *[("f4", "int64", "float64"), ("c8", "float32", "complex64")],
    ],
)
def test_a_models_precision_holds(entries, given, result):
    def products(A, x):
        return [A.at_columns(x), A @ x, dsp.matmul(A, x, reduce="mean"), 1 * A @ x]

    x = torch.arange(3).to(getattr(torch, given))
    same, *others = dsp.spmd(products, sp.eye_array(3, dtype=entries), x)
    torch.testing.assert_close(same, x)
    for y in others:
        torch.testing.assert_close(y, x.to(getattr(torch, result)))


def test_second_and_complex_gradients_of_a_product():
    def check(A):
        x = torch.tensor(X + 1j * Y, requires_grad=True)
        return torch.autograd.gradcheck(
            A.__matmul__, x
        ) and torch.autograd.gradgradcheck(A.__matmul__, x)

    assert dsp.spmd(check, sp.csr_array(W + 1j * W.T))


def test_tensors_are_returned_as_arrays(ranks):
    def step(A, x):
        y = (A @ torch.from_numpy(x).requires_grad_()).relu_()
        return y, A.allreduce(y.sum())

    y, total = dsp.spmd(step, sp.csr_array(W), da.from_array(X))
    assert_close(y.compute(), np.maximum(W @ X, 0))
    assert not total.requires_grad
    assert total.item() == pytest.approx(np.maximum(W @ X, 0).sum())


def test_an_array_may_change_before_backward():
    def gradient(A):
        x, y, weights = torch.tensor(X, requires_grad=True), Y.copy(), np.ones(12)
        scores = dsp.sddmm(dsp.map_entries(A, lambda *_: weights), x, y)
        total = (scores @ (ones := np.ones(6))).sum()
        y[:] = weights[:] = ones[:] = 7
        total.backward()
        return x.grad

    assert_close(dsp.spmd(gradient, sp.csr_array(W)).compute(), (W != 0) @ Y)


def test_one_learned_number_for_all_entries():
    def gradient(A):
        number = torch.tensor(3.0, requires_grad=True)
        filled = dsp.map_entries(A, lambda *_: number, dtype="f8")
        assert filled.dtype == torch.float64
        filled.tocsr().data[:] = 0
        assert (number * A).tocsr().toarray().tolist() == (3 * W).tolist()
        ones = torch.ones(6)
        (filled @ ones + (number * dsp.softmax(A)) @ ones).sum().backward()
        return number.grad.item()

    assert dsp.spmd(gradient, sp.csr_array(W)) == pytest.approx(12 + 5)


def second_gradient(A, x):
    torch.autograd.grad((dsp.sddmm(A, x, x) @ x).sum(), x, create_graph=True)


def changed_in_place(A, x):
    y = dsp.matmul(A, x, reduce="max")
    y.relu_().sum().backward()


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda A, x: A.allreduce(x.sum()).backward(), RuntimeError, "has no gradient"),
        (second_gradient, RuntimeError, "has no second gradient"),
        (lambda A, x: dsp.softmax(A) * x, TypeError, "scaled by one number"),
        (lambda A, x: (x, dsp.softmax(A)), TypeError, "can't leave spmd"),
        (changed_in_place, RuntimeError, "modified by an inplace operation"),
        (lambda A, x: A @ x[:2], ValueError, r"takes rows 0 to 6 .* shape \(2, 2\)"),
        (lambda A, x: A @ x.to_sparse(), TypeError, "must be dense"),
        (lambda A, x: dsp.sddmm(A, x, x * 1j), TypeError, "no gradient for complex"),
    ],
)
def test_errors(function, error, message):
    with pytest.raises(error, match=message):
        dsp.spmd(function, sp.csr_array(W), torch.tensor(X, requires_grad=True))


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_half_precision_entries_times_a_tensor_of_integers(reduce):
    counts = np.arange(12, dtype="u1").reshape(6, 2)

    def multiply(A):
        halves = dsp.map_entries(A, lambda v, i, j: v, dtype=np.float16)
        return [dsp.matmul(halves, torch.from_numpy(counts), reduce=reduce)]

    M = sp.csr_array(W.round(), dtype="f4")
    (result,) = dsp.spmd(multiply, M)
    expected = M @ counts if reduce == "sum" else reduced(M, counts, reduce)
    np.testing.assert_array_equal(result, expected)


def test_a_rank_runs_its_own_backward_passes(ranks):
    """On a GPU PyTorch's one thread would run them, and two loops would deadlock there."""

    def threaded(A):
        before = torch.autograd.is_multithreading_enabled()
        A @ torch.ones(A.shape[0], requires_grad=True)
        return [before, torch.autograd.is_multithreading_enabled()]

    for _ in range(2):
        assert dsp.spmd(threaded, sp.csr_array(W)) == [True, ranks == 1]
    assert torch.autograd.is_multithreading_enabled()
