"""Random chains, fused and not, give what SciPy and NumPy give."""

import importlib.util
import operator
from typing import Any, NamedTuple
from unittest import mock

import dask
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st

import dask_distspmm as dsp
from dask_distspmm.kernels.processor import Caches
from dask_distspmm.runtime.spmd import instructions
from tests.helpers import get, on_device, put, reduced, tiled

#: An array of over 4096 entries is tiled even if it doesn't come of a product.
SHAPES = [(2,), (7,), (3, 1), (9, 2), (5, 5), (23, 7), (4100,), (830, 5), (70, 70)]
ARITHMETIC = [operator.add, operator.sub, operator.mul]


class Value(NamedTuple):
    """Values are small whole numbers for as long as may be, so that nothing rounds."""

    lazy: Any
    eager: Any
    #: A bound on the rounding error of any entry.
    error: float = 0


def size_of(x):
    return float(np.abs(np.asarray(x).astype(complex)).max(initial=0))


def has_empty_chunks(x):
    """Then Dask's own max fails, and its strided slices are wrong."""
    return any(0 in lengths for lengths in x.lazy.chunks)


class Chain:
    """Each step reads the one before, so the last needs all ``hops`` products."""

    def __init__(self, random, by_columns):
        """``by_columns`` leaves out the steps that mix columns."""
        self.random, self.by_columns = random, by_columns
        self.rng = np.random.default_rng(random.getrandbits(32))
        self.matrices, self.values, self.hops, self.is_whole = [], [], 0, True
        self.x = self.given(self.one_of(*SHAPES), lazy=True)

    def one_of(self, *choices):
        return self.random.choice(choices)

    def dtype(self, sparse=False):
        whole = ["i1", "u2", "i8"] * (not (sparse and on_device()))
        return np.dtype(self.one_of("f4", "f8", "f8", "?", "c8", "c16", *whole))

    def numbers(self, shape, dtype):
        values = self.rng.integers(-3 * (dtype.kind != "u"), 4, (2, *shape))
        values = values[0] + 1j * values[1] if dtype.kind == "c" else values[0]
        return np.asarray(values).astype(dtype)

    def cuts(self, length, may_be_empty):
        inner = self.rng.integers(0, length + 1, self.one_of(0, 1, 3))
        lengths = np.diff([0, *sorted(inner), length]).tolist()
        # Dask can't broadcast an axis of one entry that has empty chunks.
        return tuple(n for n in lengths if n or (may_be_empty and length > 1))

    def given(self, shape, lazy=False, dtype=None):
        x = self.numbers(shape, dtype or self.dtype())
        if not (lazy or on_device()) and self.one_of(True, False):
            note(f"  NumPy's {x.dtype} {shape}")
            return Value(x, x)
        chunks = tuple(self.cuts(n, self.one_of(True, False)) for n in shape)
        note(f"  Dask's {x.dtype} {chunks}")
        array = tiled(x, chunks)
        return Value(array.persist() if self.one_of(0, 0, 1) else array, x)

    def applied(self, function, *args, terms=1, rounds=False, eager=None):
        """Each entry of the result is made of so many ``terms``."""
        args = [x if isinstance(x, Value) else Value(x, x) for x in args]
        result = (eager or function)(*(x.eager for x in args))
        error = 0.0
        if result.dtype.kind in "fc":
            sizes = [max(size_of(x.eager), 1) for x in args]
            error = sum(x.error for x in args) * terms * max(sizes)
            if rounds or error or np.prod(sizes) * terms > 2**22:
                error += 8 * np.finfo(result.dtype).eps * np.prod(sizes) * terms
        value = Value(function(*(x.lazy for x in args)), result, float(error))
        self.values.append(value)
        return value

    def tamed(self, x):
        if (size := size_of(x.eager)) < 30:
            return x
        if not (x.error or x.eager.dtype.kind == "c" or on_device()):
            return self.applied(operator.mod, x, 7)
        size = 2.0 ** int(np.log2(size))
        return Value(x.lazy / size, x.eager / size, x.error / size + 1e-6)

    def step(self, step):
        note(step.__name__)
        self.x = self.tamed(step(self.x))
        self.values.append(self.x)

    def matrix(self, length):
        """One that meets so many rows, perhaps by its transpose."""
        known = [(A, M) for A, M in self.matrices if M.shape[1] == length]
        known += [(A.T, M.T) for A, M in self.matrices if M.shape[0] == length]
        if known and self.one_of(1, 1, 1, 0):
            return self.one_of(*known)
        shape = (self.one_of(length, length, length, length + 3, 4), length)
        count = self.one_of(0, 2, 3, 3, 3) * shape[0]
        places = tuple(self.rng.integers(0, n, count) for n in shape)
        data = self.numbers([count], self.dtype(sparse=True))
        M = sp.csr_array((data, places), shape)
        chunks = tuple(self.cuts(n, True) for n in shape)
        how = self.one_of("prepared", "prepared", "persisted", "held")
        note(f"  {how} {M.dtype} {chunks}")
        A = put(dsp.from_scipy(M, chunks))
        if how != "held" or on_device():
            A = dsp.prepare(A) if how == "prepared" else A.persist()
        self.matrices.append((A, M))
        return A, M

    def product(self, x):
        A, M = self.matrix(len(x.eager))
        if on_device() and np.result_type(M.dtype, x.eager.dtype).kind not in "fc":
            x = self.applied(operator.methodcaller("astype", "f8"), x)
        dtype, how = np.result_type(M.dtype, x.eager.dtype), "sum"
        if dtype.kind in "if" and len(x.eager) < 100 and not on_device():
            how = self.one_of("sum", "sum", "sum", "mean", "max", "min")
        note(f"  {M.shape} {how}")
        self.hops += 1

        def lazy(x):
            if how != "sum":
                return dsp.matmul(A, x, reduce=how)
            return x @ A.T if x.ndim == 1 and self.one_of(True, False) else A @ x

        def eager(x):
            return M @ x if how == "sum" else reduced(M, x, how)

        terms = 1 + size_of(abs(M.astype(complex)).sum(axis=1))
        return self.applied(lazy, x, terms=terms, rounds=how == "mean", eager=eager)

    def combined(self, *args):
        kinds = {np.asarray(getattr(x, "eager", x)).dtype.kind for x in args}
        choices = [np.add, operator.mul] if kinds == {"b"} else ARITHMETIC
        choices = choices + [np.maximum] * ("c" not in kinds)
        note(f"  {(function := self.one_of(*choices)).__name__}")
        if function is not np.maximum or all(isinstance(x, Value) for x in args):
            args = args[:: self.one_of(1, -1)]
        return self.applied(function, *args)

    def with_a_number(self, x):
        return self.combined(
            x, self.one_of(2, True, -1.0, 1j, np.float32(3), np.int8(2))
        )

    def with_an_array(self, x):
        height, *width = shape = x.eager.shape
        shapes = [shape, (), (1,), *[(height, 1), width, (1, *width)] * len(width)]
        return self.combined(x, self.given(tuple(self.one_of(*shapes))))

    def with_an_earlier_step(self, x):
        alike = [y for y in self.values if y.eager.shape == x.eager.shape]
        return self.combined(x, self.tamed(self.one_of(*alike)))

    def ufunc(self, x):
        if x.eager.dtype.kind not in "fc":
            return self.applied(self.one_of(abs, operator.invert), x)
        function = self.one_of(abs, operator.neg, np.conj, np.real, np.square)
        rounds = function is abs and x.eager.dtype.kind == "c"
        return self.applied(function, x, rounds=rounds)

    def cast(self, x):
        kind = x.eager.dtype.kind
        dtypes = ["c16"] + ["f8"] * (kind != "c")
        dtypes += ["f4", "i8", "?"] * (kind != "c" and not x.error)
        return self.applied(operator.methodcaller("astype", self.one_of(*dtypes)), x)

    def where(self, x):
        if x.error:
            mask = self.given(x.eager.shape, lazy=True, dtype=np.dtype("?"))
        else:
            mask = self.applied(operator.ne, x, 1)
        return self.applied(np.where, mask, x, self.given(x.eager.shape, lazy=True))

    def reduction(self, x):
        name = self.one_of("sum", "mean", *["max", "min"] * (x.eager.dtype.kind != "c"))
        axes = [None, 0] + [1, -1, (0, 1)] * (x.eager.ndim == 2 and not self.by_columns)
        axis = self.one_of(*axes)
        if name in ("max", "min") and has_empty_chunks(x):
            name = "sum"
        if name == "mean" and axis in (1, -1) and on_device():
            name = "sum"  # the double's arrays have no mean
        keepdims = axis in (1, -1) or self.one_of(True, False)
        note(f"  {(function := operator.methodcaller(name, axis, keepdims=keepdims))}")
        terms = x.eager.size // function(x.eager).size if name == "sum" else 4
        found = self.applied(function, x, terms=terms, rounds=name == "mean")
        return self.combined(x, self.tamed(found))

    def small_product(self, x):
        if x.eager.ndim == 1:
            return self.combined(
                self.applied(operator.itemgetter((slice(None), None)), x),
                self.given((self.one_of(2, 3),)),
            )
        shape = (x.eager.shape[1], *self.one_of((), (1,), (3,)))
        W = self.given(shape, dtype=np.dtype(self.one_of("f4", "f8", "i8")))
        return self.applied(operator.matmul, x, W, terms=shape[0])

    def projection(self, x):
        y = self.given(x.eager.shape, lazy=True, dtype=np.dtype("f8"))
        pair = self.one_of((x, y), (y, x), (x, x if x.eager.dtype.kind in "fc" else y))
        G = self.tamed(self.applied(lambda x, y: x.T @ y, *pair, terms=len(x.eager)))
        if x.eager.ndim == 1:
            return self.combined(x, G)
        return self.applied(operator.matmul, x, G, terms=len(G.eager))

    def columns(self, x):
        strided = [slice(None, None, 2), slice(None, None, -1)]
        index = self.one_of(0, -1, *strided * (not has_empty_chunks(x)))
        index = (self.one_of(slice(None), ...), index if x.eager.ndim == 2 else None)
        return self.applied(operator.itemgetter(index), x)

    def something_else(self, x):
        """It ends the chain, and the next product begins another."""
        self.is_whole = False
        y = self.one_of(
            lambda: self.applied(lambda x: np.roll(x, 1, 0), x),
            lambda: x._replace(lazy=x.lazy.map_blocks(lambda c: c, meta=x.lazy._meta)),
            lambda: x._replace(lazy=x.lazy.rechunk({0: len(x.eager) // 2})),
            lambda: x._replace(lazy=x.lazy.persist()),
        )()
        return self.combined(x, y) if self.one_of(True, False) else y

    def write(self):
        steps = [self.with_a_number, self.with_an_array, self.with_an_earlier_step]
        steps += [self.ufunc, self.cast, self.where, self.reduction]
        steps += [self.small_product, self.projection, self.columns] * (
            not self.by_columns
        )
        steps += [self.something_else] * 2 * self.one_of(0, 0, 1)
        for _ in range(self.one_of(2, 2, 3, 4)):
            self.step(self.product)
            for _ in range(self.one_of(0, 1, 2, 3)):
                self.step(self.one_of(*steps))

    def wanted(self):
        """The result, and some of what led to it, whole or in part."""
        values = [self.x, *self.random.sample(self.values, self.one_of(0, 1, 3))]
        for value in values:
            if value.eager.shape[:1] > (2,) and self.one_of(0, 0, 1):
                part = slice(self.one_of(0, len(value.eager) // 2), -1)
                value = Value(value.lazy[part], value.eager[part], value.error)
            yield value


def check(random, loops, **options):
    options["fuse"] = random.choice([True, True, True, True, "auto", False])
    options["copies"], options["order"] = random.choice(
        [("auto", "auto"), (1, "keep"), (1, "metis"), (2, "auto"), (3, "keep")]
    )
    note(options)
    with dask.config.set({f"distspmm.{k}": v for k, v in options.items()}):
        chain = Chain(random, options["copies"] in (2, 3) and random.random() < 0.7)
        chain.write()
    wanted, loops[:] = [*chain.wanted()], []
    arrays = [value.lazy for value in wanted]
    if random.random() < 0.3:
        arrays = dask.persist(*arrays)
    # With a tiny cache, sweeps take these tiles a few rows at a time.
    cache = Caches(*[random.choice([16, 400, 1 << 20])] * 3)
    with mock.patch.object(instructions, "caches", return_value=cache):
        results = dask.compute(*arrays)
    for value, array, found in zip(wanted, arrays, results, strict=True):
        expected, found = value.eager, get(found)
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert (array.shape, array.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(found, expected, 0, value.error)
    if options["fuse"] is False:
        assert not loops
    elif options["fuse"] is True and chain.is_whole:
        # The first product has tasks of its own, which run if they are wanted anyway.
        counts = {chain.hops, chain.hops - (len(wanted) > 1)}
        assert [plan.hops for plan in loops] in [[n] for n in counts] + [[]] * (
            1 in counts
        )
    return [*loops]


def checked(examples, loops, **options):
    """The plans of all loops in so many random chains."""
    plans = []

    @settings(max_examples=examples, phases=[Phase.generate])
    @given(st.randoms(use_true_random=True))
    def each(random):
        plans.extend(check(random, loops, **options))

    each()
    return plans


def test_without_a_client(backend, loops):
    assert len(checked(80, loops)) > 40


@pytest.mark.parametrize("nodes", [(1,), (3,), (2, 2), (1, 2, 1)], ids=str)
def test_on_workers(backend, workers, loops, nodes):
    workers(sum(nodes))
    plans = checked(
        12 if sum(nodes) > 1 else 6, loops, topology=dsp.Topology(len(nodes), nodes)
    )
    assert plans
    if sum(nodes) > 1 and importlib.util.find_spec("pymetis"):
        assert any(plan.choices["order"].value == "metis" for plan in plans)
    if len(nodes) > 1:
        assert any(plan.choices["copies"].value == len(nodes) for plan in plans)


@pytest.mark.parametrize("nodes", [1, 2])
def test_on_processes(backend, client, loops, nodes):
    if len(client.nthreads()) != 2:
        pytest.skip("the topology is one of two workers")
    assert checked(6, loops, topology=dsp.Topology(nodes, 2 // nodes))
