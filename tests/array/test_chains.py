"""Random chains of operations give what dense NumPy gives."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_distspmm as dsp
from tests.array.helpers import assert_same
from tests.helpers import chunked, on_device, put

FORMATS = ("csr", "csc", "coo", "lil", "dok", "dia", "bsr")
CLASSES = [getattr(sp, f"{f}_{kind}") for f in FORMATS for kind in ("array", "matrix")]
REDUCTIONS = (np.sum, np.mean, np.var, np.std, np.min, np.max, np.count_nonzero, np.any)


class Draws:
    """Operands as pairs: what we are given, and what NumPy is."""

    def __init__(self, draw):
        self.draw = draw

    def one_of(self, *choices):
        return self.draw(st.sampled_from(choices))

    def rng(self):
        return np.random.default_rng(self.draw(st.integers(0, 999)))

    def cuts(self, length):
        inner = self.draw(st.lists(st.integers(0, length), max_size=3))
        return tuple(np.diff([0, *sorted(inner), length]).tolist())

    def matrix(self, shape, in_memory=False):
        # Small whole numbers, so that a comparison never turns on rounding.
        dtypes = ["f4", "f8", "?", "c8"] + ["i1", "u2", "i8"] * (not on_device())
        rng, dtype = self.rng(), np.dtype(self.one_of(*dtypes))
        D = rng.integers(-3, 4, shape) * (rng.random(shape) < self.one_of(0, 0.3, 1))
        D = (D + 1j * D[::-1] if dtype.kind == "c" else D).astype(dtype)
        M, chunks = self.one_of(*CLASSES)(D), tuple(map(self.cuts, shape))
        if in_memory and self.one_of(True, False):
            return M, D
        if self.one_of(True, False):
            return put(dsp.from_scipy(M, chunks)), D
        form = self.one_of("csr_matrix", "csc_array", "coo_matrix")
        return dsp.asarray(chunked(sp.csr_array(D), chunks, form)), D

    def lazy_or_not(self, x):
        if self.one_of(True, False):
            return x, x
        return da.from_array(x, (self.cuts(len(x)), *x.shape[1:])), x

    def factors(self, D):
        shape = self.one_of(D.shape[1:], (1, D.shape[1]), (len(D), 1))
        return self.lazy_or_not(self.rng().choice([-2, 1, 4], shape).astype("f4"))

    def index(self, length):
        rng = self.rng()
        if not length or self.one_of(True, False, False):
            ends = (self.one_of(None, *range(-4, 8)) for _ in range(2))
            return (slice(*ends, self.one_of(None, 2, -1)),) * 2
        if self.one_of(True, False):
            return self.lazy_or_not(rng.random(length) < 0.7)
        return self.lazy_or_not(rng.integers(-length, length, self.one_of(1, 4, 11)))


def steps(draws, D):
    """Each gives a function, and the pairs that it takes after the matrix."""
    pick, k, axis = draws.one_of, draws.one_of(-2, 0, 1), draws.one_of(0, 1)
    real, (height, width) = D.dtype.kind != "c", D.shape
    other = lambda shape=D.shape: draws.matrix(shape, in_memory=True)  # noqa: E731
    found = [
        lambda: (lambda A: A.T,),
        lambda: (pick(abs, lambda A: A * A, lambda A: A**2, lambda A: 2 * A, np.conj),),
        lambda: (lambda A: A / 4,),
        lambda: (lambda A: A != 0,),
        lambda: (lambda A: A.astype(np.result_type(A.dtype, "f4")),),
        lambda: (pick(lambda A: np.triu(A, k), lambda A: np.tril(A, k)),),
        lambda: (pick(np.multiply, np.divide, lambda A, v: v * A), draws.factors(D)),
        lambda: (pick(np.add, np.multiply, np.not_equal), other()),
        lambda: (pick(lambda A, B: 1.0 * A - B, lambda A, B: B + A), other()),
        lambda: (pick(np.dot, lambda A, B: A @ B), other((width, pick(1, 5)))),
        lambda: (lambda A, B: B @ A, other((pick(1, 5), height))),
        lambda: (pick(lambda A: A.T @ A, lambda A: A.dot(A.T)),),
        lambda: (
            lambda A, i: A[(slice(None),) * axis + (i,)],
            draws.index(D.shape[axis]),
        ),
        lambda: (
            lambda A, B: np.concatenate([A, B, A], axis),
            other((height, 2) if axis else (2, width)),
        ),
        lambda: (
            lambda A, cuts: A if cuts is None else A.rechunk(cuts),
            (tuple(map(draws.cuts, D.shape)), None),
        ),
    ]
    ordered = [
        lambda: (pick(lambda A: A > 1, lambda A: A <= -1, lambda A: np.maximum(A, 0)),),
        lambda: (lambda A: A.clip(0, 2),),
        lambda: (pick(np.maximum, np.minimum, np.less), draws.matrix(D.shape)),
    ]
    return found + ordered * real


def is_held(D):
    return not (on_device() and D.dtype.kind in "iu")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(max_examples=30 if on_device() else 200)
@given(st.data(), st.integers(1, 7), st.integers(1, 7))
def test_chains(backend, data, height, width):
    draws = Draws(data.draw)
    A, D = draws.matrix((height, width))
    with dask.config.set(scheduler="sync"):
        for _ in range(draws.one_of(1, 2, 3, 4)):
            function, *pairs = draws.one_of(*steps(draws, D))()
            ours, plain = ([pair[n] for pair in pairs] for n in range(2))
            E = function(D, *plain)
            ordered = function in (np.maximum, np.minimum, np.less)
            if not (E.size and is_held(E) and abs(E).max() < 1e4) or (
                ordered and plain[0].dtype.kind == "c"
            ):
                continue
            A, D = function(A, *ours), E
            if np.isnan(A.shape).any():
                assert_same(A.mean(0), D.mean(0))
                A.compute_chunk_sizes()
        assert A._meta.format in ("csr", "csc")
        assert_same(A, D)

        last = draws.one_of(np.sqrt, np.log1p)
        assert_same(last(abs(A)), last(abs(D)))
        k = draws.one_of(-2, 0, 1)
        assert_same(np.diagonal(A, k), np.diagonal(D, k))
        assert_same(np.trace(A, k), np.trace(D, k))
        reduction = draws.one_of(*REDUCTIONS)
        options = {
            "axis": draws.one_of(None, 0, -1),
            "keepdims": draws.one_of(True, False),
        }
        if reduction in (np.var, np.std):
            options["ddof"] = draws.one_of(0, 1)
        if D.dtype.kind != "c" or reduction not in (np.min, np.max):
            assert_same(reduction(A, **options), reduction(D, **options))
