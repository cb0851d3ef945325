"""Which arrays are ours, and that no function gives another number for them."""

import copy
import operator
import pickle
import warnings

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from dask.graph_manipulation import wait_on

import dask_distspmm as dsp
from dask_distspmm.compat import dask_private
from tests.array.helpers import assert_same
from tests.helpers import chunked, matrix

M = matrix(6, 6, 0.5)
D = M.toarray()
ARGUMENTS = (
    lambda A: (A,),
    lambda A: (A, A),
    lambda A: (A, 1),
    lambda A: (A, 1, 0),
    lambda A: ([A, A],),
    lambda A: (A, D[0] + 5),
)
#: They act on the process, or give arbitrary values. And NumPy's bmat ignores what it
#: doesn't know, while 0 / 0 has a test of its own.
UNCOMPARED = ("info", "test", "save", "show_", "set", "printoptions", "empty_like")
UNCOMPARED += ("bmat", "divide", "true_divide")


def plain(x):
    if isinstance(x, tuple | list):
        return [plain(each) for each in x]
    return x.toarray() if sp.issparse(x) else np.asarray(x)


def assert_equal(actual, expected, name):
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_equal(*pair, name)
    elif expected.dtype.kind in "fc":
        np.testing.assert_allclose(actual, expected, 1e-9, 1e-12, err_msg=name)
    else:
        np.testing.assert_array_equal(actual, expected, name, strict=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "chunks"), [(sp.csr_matrix, (4, 4)), (sp.csr_array, -1)]
)
def test_each_numpy_function_is_right_or_is_refused_when_built(kind, chunks):
    functions = [
        (name, function)
        for module in (np, np.linalg, np.fft)
        for name in module.__all__
        if callable(function := getattr(module, name))
        and not (isinstance(function, type) or name.startswith(UNCOMPARED))
    ]
    right, advised = set(), set()
    for name, function in functions:
        for arguments in ARGUMENTS:
            try:
                expected = plain(function(*arguments(D.copy())))
            except Exception:
                continue
            try:
                lazy = function(*arguments(dsp.from_scipy(kind(M), chunks)))
            except Exception as error:
                if "to_dense" in str([error, getattr(error, "__notes__", ())]):
                    advised.add(name)
                continue
            assert_equal(plain(dask.compute(lazy, scheduler="sync")[0]), expected, name)
            right.add(name)
    assert right >= {"argmax", "nanargmin", "argwhere", "flatnonzero", "nonzero"}
    assert right >= {"vstack", "flip", "roll", "norm", "average", "tanh", "nanstd"}
    assert advised >= {
        "cumsum",
        "sort",
        "exp",
        "asarray",
        "fft",
        "svd",
        "pad",
    }


@pytest.mark.parametrize(
    "make",
    [
        lambda A: A.persist(),
        lambda A: A.copy(),
        copy.deepcopy,
        lambda A: pickle.loads(pickle.dumps(A)),
        lambda A: pickle.loads(pickle.dumps(A.persist())),
        lambda A: dask.optimize(A)[0],
        wait_on,
        lambda A: A.blocks[:],
        lambda A: A.map_blocks(lambda chunk: chunk.tocsc(), dtype=float),
        lambda A: da.Array(A.dask, A.name, A.chunks, meta=A._meta),
        dsp.prepare,
        dsp.scale,
    ],
)
def test_what_is_made_from_our_array_is_ours(make):
    A = make(dsp.from_scipy(sp.csr_matrix(M), 4))
    assert {type(A), da.Array} == {da.Array}
    assert A.nnz == M.nnz
    assert_same(A * A, D * D)


def test_every_reader_gives_our_array(tmp_path):
    sp.save_npz(tmp_path / "a.npz", M.tocsc())
    dsp.to_zarr(M, tmp_path / "a.zarr")
    for path, chunks in (("a.npz", "auto"), ("a.zarr", "auto"), ("a.zarr", 2)):
        assert_same(dsp.read(tmp_path / path, chunks=chunks).sum(0), D.sum(0))


def test_other_arrays_keep_dasks_graph():
    X, dense = chunked(M, 4, "csr_matrix"), da.from_array(D, 4)
    for x in (X, dense):
        assert (x * x).name == dask_private.stock(dask_private.elemwise)(
            operator.mul, x, x
        ).name
        assert (
            x[1:].name
            == dask_private.stock(da.Array.__getitem__)(x, slice(1, None)).name
        )
    assert_same(da.cumsum(dsp.from_scipy(M) @ dense, 0).copy(), np.cumsum(D @ D, 0))
    count = dask.delayed(len)(list(dsp.from_scipy(M, 3).to_delayed(False).ravel()))
    assert_same(dense + da.from_delayed(count, (), int), D + 2)


def test_what_dask_does_rightly_is_left_to_it():
    A = dsp.from_scipy(sp.csr_matrix(M), 2)
    assert_same(A.vindex[[0, 3], [1, 2]], D[[0, 3], [1, 2]])
    assert_same(A.shuffle([[1, 3], [0, 2]], axis=0), D[[1, 3, 0, 2]])
    assert (np.size(A), np.iscomplexobj(A)) == (36, False)
    largest = A.map_blocks(
        lambda chunk: chunk.max(axis=1).toarray().reshape(-1, 1),
        dtype=float,
        chunks=(2, 1),
    )
    np.testing.assert_array_equal(largest + 1, D.max(1, keepdims=True) + 1)
    assert not hasattr(da.ones((2, 2)), "diagonal")
    with dask.config.set(array_plugins=[lambda x: x.compute()]):
        assert type(da.ones(3)) is np.ndarray


def test_the_switch_gives_stock_dask():
    A = dsp.from_scipy(M, 4)
    with dask.config.set({"distspmm.rewrite": False}):
        assert (A * A).name == dask_private.stock(dask_private.elemwise)(
            operator.mul, A, A
        ).name
        assert_same(dsp.sum(A, 0), D.sum(0))


@pytest.mark.parametrize(
    "call",
    [
        lambda A: da.cumsum(A, 0),
        lambda A: A.reshape(-1),
        lambda A: da.einsum("ij,ij->i", A, D),
        lambda A: da.tensordot(A, D, 2),
        lambda A: da.store(A, np.empty(D.shape)),
        np.asarray,
        lambda A: np.sum(A, where=D > 0),
    ],
)
def test_dasks_own_spellings_are_refused_too(call):
    with pytest.raises((TypeError, ValueError), match="to_dense"):
        call(dsp.from_scipy(M, 4))


def test_building_computes_nothing_and_warns_of_nothing():
    A = dsp.asarray(chunked(M, 4).map_blocks(lambda x: 1 / 0, meta=M))
    with warnings.catch_warnings(action="error"):
        S = np.maximum(A, A.T) + sp.eye_array(6)
        d = S.sum(1) ** -0.5
        S = sp.diags_array(D[0]) @ (M * (d[:, None] * S * d)) @ S.T
        da.triu(S)[da.arange(3)][:, d > 0].var(0)
