"""``matmul(A, B, combine=..., initial=...)``: lazily, fused, and inside `spmd`."""

import itertools
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.csgraph import dijkstra

import dask_distspmm as dsp
from dask_distspmm.kernels import backends
from dask_distspmm.kernels.cpu import long_rows
from tests.helpers import (
    assert_close,
    assert_product,
    chunked,
    dense,
    lazily,
    matrix,
    on_device,
    put,
    reduced,
    routes,
    steps,
    tiled,
    with_duplicates,
)
from tests.kernels import test_edges
from tests.kernels.test_cpu import tiny_caches  # noqa: F401
from tests.runtime.test_options import CHOICES, hubs, imagined

pytestmark = pytest.mark.filterwarnings("error:the GPU kernel")


def keywords(reduce, combine, initial=None):
    return {"reduce": reduce, "combine": combine, "initial": initial}


def with_stored_zeros(M):
    M = sp.csr_array(M, copy=True)
    M.data[::5] = 0
    return M


#: Whole numbers, so that sums are exact; empty rows; and stored zeros.
M = with_stored_zeros(
    np.ceil(hubs(50, 70).toarray()) * (np.arange(50) % 7 != 3)[:, None]
)
X = np.floor(dense((70, 4))) - [0, 0, 9, -9]
MIN_PLUS = keywords("min", "add", np.inf)
SOME = [
    MIN_PLUS,
    keywords("sum", "add", 7),
    keywords("sum", "multiply", 7),
    keywords("mean", "second"),
    keywords("max", "second", -2),
    keywords("min", "add"),
]
ANY = st.builds(
    keywords,
    st.sampled_from(["sum", "mean", "max", "min"]),
    st.sampled_from(["add", "second", "multiply"]),
    st.sampled_from([None, 3, -np.inf]),
).filter(lambda how: how["reduce"] != "mean" or how["initial"] is None)


@pytest.mark.parametrize("move", ["rows", "sums", "both"])
def test_every_route(backend, move):
    forms = (dsp.from_scipy(with_duplicates(M), 9), chunked(M, (20, 15)))
    manners = ({"stages": 1, "steps": 3}, {"stages": 2, "granularity": "fine"})
    for A, options, how in itertools.product(forms, manners, SOME[:2]):
        operands = (A, tiled(X, (8, -1)), dsp.Topology(2, [3, 2]))
        C = imagined(*operands, move=move, **how, **options)
        assert_close(C.compute(scheduler="sync"), reduced(M, X, **how))


@settings(max_examples=12)
@given(
    ANY,
    st.sampled_from([(7, -1), (-1, 9), (13, 21), (-1, -1)]),
    st.sampled_from([0.5, 0.02, 0]),
    st.sampled_from(CHOICES["move"]),
    st.sampled_from([None, 12_000]),
    st.booleans(),
)
def test_any_chunks_in_any_memory(scheduler, how, chunks, density, move, limit, turned):
    M = with_stored_zeros(matrix(45, 70, density).ceil())
    A = dsp.from_scipy(with_duplicates(sp.csr_array(M.T) if turned else M), chunks)
    with dask.config.set({"distspmm.memory": limit}):
        B = lazily(da.from_array(X, (11, 3)))
        C = dsp.matmul(A.T if turned else A, B, move=move, **how)
        assert_product(C, reduced(M, X, **how))


@pytest.mark.parametrize("fuse", [False, True])
def test_products_of_the_same_operands_are_kept_apart(client, fuse):
    square, Y = M[:, :50], X[:50]
    A, B = dsp.prepare(with_duplicates(square)), tiled(Y, (25, -1)).persist()
    every = [keywords("sum", "multiply"), *SOME, keywords("min", "add", 1)]
    with dask.config.set({"distspmm.fuse": fuse, "distspmm.move": "both"}):
        first = A @ B
        products = [dsp.matmul(A, first, **how) for how in every] + [A @ first]
        found = dask.compute(*products)
    for actual, how in zip(found, [*every, every[0]], strict=True):
        assert_close(actual, reduced(square, square @ Y, **how))


def test_a_plan_has_the_routes_of_a_sum():
    operands = (dsp.prepare(M), tiled(X, (35, -1)), dsp.Topology(2, 2))
    plan = dsp.plan(*operands, combine="add", initial=1)
    assert routes(plan) == routes(dsp.plan(*operands))
    assert "no combine or initial" in plan.choices["form"].reason


def test_a_transpose_that_is_regrouped():
    tall, Y = with_stored_zeros(matrix(40, 3000, 0.02).ceil()), X[:40]
    with dask.config.set({"distspmm.memory": 300_000}):
        C = dsp.matmul(dsp.from_scipy(with_duplicates(tall), 10).T, Y, **SOME[1])
        assert "spmm-regroup" in steps(C)
        assert_close(C.compute(), reduced(tall.T, Y, **SOME[1]))


@pytest.mark.parametrize("how", SOME[:4], ids=str)
def test_either_side_and_any_dimensions(how):
    A, expected = chunked(M, (20, 30), "coo_array"), reduced(M, X, **how)
    assert_product(dsp.matmul(X.T, A.T, **how), expected.T)
    assert_product(dsp.matmul(A, X[:, 0], **how), expected[:, 0])
    stack = np.stack([X[:, :2], X[:, 2:]])
    both = np.stack([expected[:, :2], expected[:, 2:]])
    assert_product(dsp.matmul(A, stack, **how), both)
    assert_product(dsp.matmul(M[:, :0], X[:0], **how), reduced(M[:, :0], X[:0], **how))


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_second_reads_no_value(backend, reduce):
    odd = sp.csr_array(
        (np.resize([np.nan, np.inf], M.nnz), M.indices, M.indptr), M.shape
    )
    C = dsp.matmul(chunked(odd, (20, 30)), tiled(X), reduce=reduce, combine="second")
    assert_product(C, reduced(M, X, reduce, "second"))


@pytest.mark.parametrize(
    ("a", "b", "how"),
    [
        ("?", "?", keywords("sum", "add")),
        ("?", "?", keywords("min", "add", True)),
        ("i1", "i1", keywords("max", "add", -128.0)),
        ("u8", "u8", keywords("min", "second", 2**64 - 1)),
        ("f8", "i1", keywords("sum", "second", np.float32(0.5))),
        ("i1", "i1", keywords("mean", "add")),
        ("c16", "f8", keywords("sum", "add", 1j)),
    ],
    ids=str,
)
def test_dtypes(a, b, how):
    A = with_stored_zeros(matrix(20, 30, 0.1, a))
    for B in dense((30, 5), b), dense(30, b):
        assert_product(dsp.matmul(A, B, **how), reduced(A, B, **how), 1000)


@pytest.mark.parametrize(
    ("reduce", "combine", "width", "count"),
    [
        *[("sum", "add", 1, 1), ("sum", "add", 3, 2), ("sum", "second", 70, 2)],
        *[("min", "add", 70, 1), ("max", "second", 3, 2)],
    ],
)
def test_kernels_on_rows_of_any_length(backend, reduce, combine, width, count):
    A, B = test_edges.uneven("f8"), dense((400, width))
    B[[130, 300], [0, -1]] = np.nan, np.inf
    kernels = backends.backend(on_device())
    found = test_edges.extremes(kernels, A, B, reduce, count, combine)
    assert_close(found, reduced(A, B, reduce, combine)[test_edges.LENGTHS > 0], 400)


def test_long_rows_that_are_taken_together(tiny_caches):  # noqa: F811
    A, B = sp.vstack([test_edges.uneven("f8")] * 8, "csr"), dense((400, 32))
    tiny_caches()
    with mock.patch.object(
        long_rows, "add_long_rows", wraps=long_rows.add_long_rows
    ) as spy:
        assert_product(dsp.matmul(A, B, **SOME[1]), reduced(A, B, **SOME[1]), 400)
    assert spy.called


def test_a_prepared_matrix_is_not_multiplied_in_its_tuned_form():
    ones = sp.csr_array(matrix(2000, 300, 0.1) != 0, dtype="f8")
    A, B = dsp.prepare(ones), np.floor(dense((300, 4)))
    assert dsp.plan(A, B).choices["form"].value != "csr"
    for _ in range(3):
        assert_close((A @ B).compute(), ones @ B)
    assert_close(dsp.matmul(A, B, combine="add").compute(), ones @ (B + 1))


@pytest.mark.parametrize("order", ["keep", "metis"])
def test_bellman_ford_is_one_loop(backend, scheduler, order):
    if order == "metis":
        pytest.importorskip("pymetis")
    roads, hops = with_stored_zeros(abs(matrix(60, 60, 0.04))), 20
    expected = dijkstra(roads, indices=[0, 1, 2]).T
    assert 0 < np.isinf(expected).mean() < 0.9
    A = dsp.prepare(put(dsp.from_scipy(roads, (15, -1))))
    d = tiled(np.where(np.eye(60, 3), 0, np.inf), (15, -1))
    with dask.config.set({"distspmm.fuse": True, "distspmm.order": order}):
        for _ in range(hops):
            d = np.minimum(d, dsp.matmul(A.T, d, **MIN_PLUS))
        plan = dsp.plan(d)
        assert (plan.hops, plan.choices["fuse"].value) == (hops, True)
        assert_close(d.compute(), expected)


def test_inside_spmd(backend, scheduler):
    def products(A, X, Y):
        turned = [dsp.matmul(A.T, Y, **how) for how in SOME[1:3]]
        return *turned, *(
            dsp.matmul(each, X, **how) for each in (A, -A) for how in SOME
        )

    operands = (dsp.from_scipy(with_duplicates(M), 7), tiled(X), tiled(X[:50]))
    expected = [reduced(M.T, X[:50], **how) for how in SOME[1:3]]
    expected += [reduced(each, X, **how) for each in (M, -M) for how in SOME]
    found = dask.compute(*dsp.spmd(products, *operands))
    for pair in zip(found, expected, strict=True):
        assert_close(*pair)


def test_gradients():
    torch = pytest.importorskip("torch")
    pattern = matrix(6, 6, 0.4) * (np.arange(6) != 2)[:, None]
    pattern = sp.csr_array(pattern.toarray())

    def check(A):
        def product(share, how):
            return lambda values, x: dsp.matmul(
                share(dsp.map_entries(A, lambda *_: values)), x, **how
            )

        for heads in (), (2,):
            shapes = (pattern.nnz, *heads), (6, *heads, 2)
            inputs = [
                torch.tensor(dense(shape), requires_grad=True) for shape in shapes
            ]
            for how in [
                *SOME[1:4],
                keywords("mean", "add"),
                keywords("max", "second", 0.2),
            ]:
                assert torch.autograd.gradcheck(product(lambda S: S, how), inputs)
            for how in SOME[1], keywords("sum", "second"):
                assert torch.autograd.gradcheck(product(lambda S: S.T, how), inputs)
        x = torch.tensor(X[:6], requires_grad=True)
        out = dsp.matmul(A, x, **MIN_PLUS)
        assert_close(out.detach().numpy(), reduced(pattern, X[:6], **MIN_PLUS))
        out.sum().backward()

    with pytest.raises(RuntimeError, match='"min" and combine="add" has no gradient'):
        dsp.spmd(check, pattern)


@pytest.mark.parametrize(
    ("dtype", "how", "error", "message"),
    [
        ("f8", {"combine": "plus"}, ValueError, r"combine must be one of .*'second'\)"),
        ("f8", {"combine": np.add}, ValueError, "combine must be one of"),
        ("f8", keywords("mean", "add", 0), ValueError, '"mean" takes no initial'),
        (
            "f8",
            keywords("min", "add", X),
            TypeError,
            r"np.minimum\(d, matmul\(\.\.\.\)\)",
        ),
        ("f8", keywords("max", "add", [1]), TypeError, r"np.maximum.*initial=-inf"),
        ("f8", {"initial": da.ones(3).sum()}, TypeError, "not an array"),
        ("f8", {"initial": "1"}, TypeError, "must be a number, not '1'"),
        ("f8", {"initial": 1j}, ValueError, "float64, which can't hold initial=1j"),
        ("f8", {"initial": 10**400}, ValueError, "float64, which can't hold"),
        ("f4", {"initial": 1e300}, ValueError, "float32, which can't hold"),
        ("i8", MIN_PLUS, ValueError, "int64, which can't hold initial=inf"),
        ("i8", {"initial": np.nan}, ValueError, "can't hold initial=nan"),
        ("i8", {"initial": 0.5}, ValueError, "can't hold initial=0.5"),
        ("i8", {"initial": 2.0**63}, ValueError, "int64, which can't hold"),
        ("u1", {"initial": -1}, ValueError, "uint8, which can't hold"),
        ("?", {"initial": 2}, ValueError, "bool, which can't hold"),
        ("c8", MIN_PLUS, TypeError, "needs real numbers"),
    ],
)
def test_errors_come_when_a_product_is_built(dtype, how, error, message):
    A, B = matrix(5, 5, dtype=dtype), dense((5, 2), dtype)
    for function in dsp.matmul, dsp.plan:
        with pytest.raises(error, match=message):
            function(A, B, **how)
    with pytest.raises(error, match=message):
        dsp.spmd(lambda A, B: dsp.matmul(A, B, **how), A, B)


@pytest.mark.parametrize("operands", [(M, M.T), (X.T, X)], ids=["sparse", "dense"])
def test_one_operand_is_sparse_and_one_dense(operands):
    with pytest.raises(TypeError, match='for combine="add", one operand must'):
        dsp.matmul(*operands, combine="add")
    with pytest.raises(TypeError, match="for initial=0, one operand must"):
        dsp.matmul(*operands, initial=0)


def test_initial_has_to_fit_a_half_precision_tensor():
    torch = pytest.importorskip("torch")

    def least(A, initial):
        x = torch.ones(A.shape[1], dtype=torch.float16)
        return dsp.matmul(A, x, reduce="min", initial=initial).tolist()

    A = sp.csr_array([[2.0, 0], [0, 0]])
    assert dsp.spmd(least, A, 1000) == [2, 1000]
    with pytest.raises(ValueError, match="float16, which can't hold initial=70000"):
        dsp.spmd(least, A, 70_000)
