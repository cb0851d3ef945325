import dask
import dask.array as da
import numpy as np
import pytest

import dask_distspmm as dsp
from tests.helpers import (
    assert_close,
    assert_product,
    chunked,
    dense,
    exchanges,
    matrix,
    tiled,
)

M, X = matrix(12, 12), dense((12, 12))
EXPRESSIONS = {
    "matmul": lambda A, B: A @ B,
    "reflected": lambda A, B: B @ A,
    "transposed": lambda A, B: A.T @ B,
    "vector": lambda A, B: A @ B[:, 0],
    "left-vector": lambda A, B: B[0] @ A,
    "stack": lambda A, B: A @ np.stack([B, B + 1]),
    "left-stack": lambda A, B: np.stack([B, B + 1]) @ A,
    "dot": lambda A, B: np.dot(A, B),
    "tensordot": lambda A, B: np.tensordot(B, A, (0, 1)),
    "chain": lambda A, B: A @ (A @ B),
    "dot-chain": lambda A, B: np.dot(A, 2 * np.dot(A, B)),
    "then-more": lambda A, B: ((A @ B)[::2] + B[::2]).sum(axis=0),
    "then-dense": lambda A, B: (A @ B) @ B,
    "then-take": lambda A, B: (A @ B)[[7, 0, 3]],
}


def without_rewrite(expression, A, B):
    with dask.config.set({"distspmm.rewrite": False}):
        return expression(A, B)


@pytest.mark.parametrize("chunks", [(-1, -1), ((5, 4), (3, 7))], ids=["single", "many"])
@pytest.mark.parametrize(
    "form", ["csr_array", "csc_matrix", "coo_matrix", "COO", "GCXS"]
)
@pytest.mark.parametrize("name", EXPRESSIONS)
@pytest.mark.slow
def test_products_built_by_stock_dask(backend, name, form, chunks):
    A, B = chunked(M, chunks[0], form), tiled(X, chunks=chunks[1])
    stock = without_rewrite(EXPRESSIONS[name], A, B)
    optimized = dsp.optimize(stock)
    assert optimized.chunks == stock.chunks
    assert_product(optimized, EXPRESSIONS[name](M.toarray(), X))


@pytest.mark.parametrize("method", ["tasks", "p2p"])
def test_on_a_cluster_with_rechunks_before_and_after(client, method):
    A, B = chunked(M, (5, 4)), da.from_array(X, chunks=(3, 7))
    with dask.config.set({"array.rechunk.method": method}):
        stock = without_rewrite(lambda A, B: (A @ B).rechunk((12, 1)) + 1, A, B)
    with dask.config.set({"distspmm.granularity": "fine"}):
        optimized = dsp.optimize(stock)
    assert exchanges(optimized)
    assert_product(optimized, M @ X + 1)


def test_it_shares_no_key_with_stock_dasks_wrong_answer():
    A, B = chunked(M, -1), da.from_array(X)
    stock = without_rewrite(lambda A, B: 2 * da.dot(A, B), A, B)
    wrong, right = dask.compute(stock, dsp.optimize(stock))
    assert_close(wrong.toarray(), 2 * M.toarray() * X)
    assert_close(right, 2 * M @ X)


def test_nothing_to_rewrite():
    A, B = chunked(M, 5, "COO"), da.from_array(X)
    for x in (B @ B + 1, A @ A, A @ B):
        assert dsp.optimize(x) is x


def test_a_masked_operand():
    masked = da.ma.masked_less(da.from_array(X), 0)
    stock = without_rewrite(da.matmul, chunked(M, 5), masked)
    with pytest.raises(TypeError, match="masked"):
        dsp.optimize(stock)
