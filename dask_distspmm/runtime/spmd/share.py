"""`Share`: a rank's rows of A in a loop, with its products and `allreduce`."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from dask_distspmm.comm.communicator import Communicator
from dask_distspmm.comm.exchange import Exchange
from dask_distspmm.kernels.backends import backend, is_on_device
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import check_values, computing_dtype, is_tensor
from dask_distspmm.kernels.reductions import UFUNCS
from dask_distspmm.kernels.teams import Team
from dask_distspmm.runtime.local import LocalMatrix
from dask_distspmm.runtime.records import EXCHANGING, MULTIPLYING, PREPARING
from dask_distspmm.runtime.resources import spare_bytes
from dask_distspmm.runtime.spmd.attempt import Attempt
from dask_distspmm.runtime.spmd.edges import Edges
from dask_distspmm.runtime.spmd.products import Product, TransposedProduct
from dask_distspmm.runtime.spmd.spread import Renumberer
from dask_distspmm.runtime.spmd.stopwatch import Stopwatch

T = TypeVar("T")
#: Memory for this many results is kept for reuse, even beyond `spare_bytes`.
_SPARE_RESULTS = 3
#: The most combinations of operand type, shape and dtype whose multipliers are cached.
_MOST_OPERANDS = 256


class Context:
    """The state of one rank in one loop, which a share and its transpose have in common."""

    def __init__(
        self,
        local: LocalMatrix,
        blocks: Sequence[Block],
        comm: Communicator,
        watch: Stopwatch,
        team: Team | None,
        attempt: Attempt | None = None,
        show: Callable[[str], None] | None = None,
    ) -> None:
        """A worker has an ``attempt``. Without a cluster, ``show`` prints progress."""
        self.local, self.blocks, self.comm, self.watch = local, blocks, comm, watch
        self.team, self.attempt, self.show = team, attempt, show
        #: Set if a solver works on a renumbered copy of its matrix.
        self.renumberer: Renumberer | None = None
        self.edges = functools.cache(
            functools.partial(
                watch.during, PREPARING, Edges, local, blocks, comm, watch, team
            )
        )
        #: The shapes of all of `allreduce`'s results so far.
        self.reduced: set[tuple[int, ...]] = set()
        #: Maps ``(transposed, type, shape, dtype)`` to a list that caches the
        #: `multiplier` for such an operand. This is several times quicker than
        #: `zict.LRU`.
        self.known: Any = functools.lru_cache(_MOST_OPERANDS)(lambda *key: [])

    def multiplier(
        self, transposed: bool, X: Any, result: np.dtype[Any]
    ) -> Callable[[Any], Any]:
        """A function that multiplies by any array like X. It doesn't hold the context."""
        local, comm, watch, team = self.local, self.comm, self.watch, self.team
        kind = TransposedProduct if transposed else Product
        dtype, row, kernels = (
            computing_dtype(result),
            X.shape[1:],
            backend(local.on_device),
        )
        width = math.prod(row)
        form = functools.partial(kernels.Repeated, team=team, dtype=dtype, width=width)
        key = (kind, dtype, kernels.Repeated.form_for(dtype, width), team)
        make = functools.partial(kind, local, self.blocks, form)
        product = watch.during(PREPARING, local.form, key, make)

        bounds = local.layout[transposed][local.rank : local.rank + 2]
        shape = (bounds[1] - bounds[0], *row)
        size = max(shape[0], len(X)) * width * dtype.itemsize
        spare, exchange = max(spare_bytes(), _SPARE_RESULTS * size), None
        if comm.count > 1:
            what = f"is at {kind.name}, in {dtype} with rows of shape {row}"
            hop = local.transposed if transposed else local.product
            how = (row, dtype, local.on_device, local.narrow, spare)
            exchange = Exchange(comm, hop, what, *how)
        convert = kernels.to_device if local.on_device else np.ascontiguousarray

        # The product and the exchange are arguments, since a traceback would keep a
        # closure.
        def multiply(product: Any, exchange: Exchange | None, X: Any) -> Any:
            if not exchange:
                comm.check()
            before = watch.begin_hop(EXCHANGING if exchange else MULTIPLYING)
            out = kernels.empty(shape, dtype, spare)
            product.run(exchange, watch, convert(X, dtype), out)
            watch.switch(before)
            return out if dtype == result else out.astype(result)

        return functools.partial(multiply, product, exchange)


class Share:
    """One rank's rows of a matrix. See `spmd`."""

    __array_ufunc__ = None  # so that NumPy doesn't take it for a scalar

    def __init__(self, context: Context, transposed: bool = False) -> None:
        self._context, self._transposed = context, transposed
        local = context.local
        self.rank, self.ranks = local.rank, local.layout.ranks
        rows, columns = local.layout[:: -1 if transposed else 1]
        self.rows = slice(*rows[self.rank : self.rank + 2])
        self.columns = slice(*columns[self.rank : self.rank + 2])
        self.shape, self.dtype = (
            (self.rows.stop - self.rows.start, columns[-1]),
            local.dtype,
        )

    def __repr__(self) -> str:
        name, rows = "A.T" if self._transposed else "A", self.rows
        return f"<rows {rows.start} to {rows.stop} of {name}, on rank {self.rank}>"

    def __reduce__(self) -> Any:
        raise TypeError(
            "A is one rank's share of a running spmd call, and can't leave it"
        )

    @property
    def T(self) -> Share:
        return type(self)(self._context, not self._transposed)

    def __matmul__(self, X: Any) -> Any:
        context, shape = self._context, getattr(X, "shape", 0)
        known = context.known(self._transposed, type(X), shape, getattr(X, "dtype", 0))
        if not known:
            check_operand(self, X, "A.T @ Y" if self._transposed else "A @ X")
            if is_tensor(X):
                return tensors().product(self._times, self.dtype, X, self._transposed)
            result = np.result_type(self.dtype, X.dtype)
            known.append(context.multiplier(self._transposed, X, result))
        return known[0](X)

    def _times(self, X: Any, dtype: np.dtype[Any], transposed: bool) -> Any:
        """Multiply A or its transpose by a tensor's array, which is already checked."""
        if not (known := self._context.known(transposed, None, X.shape, dtype)):
            known.append(self._context.multiplier(transposed, X, dtype))
        return known[0](X)

    def allreduce(self, x: Any, op: str = "sum") -> Any:
        """The ``"sum"``, ``"max"`` or ``"min"`` of a number or an array, over all ranks."""
        if op not in UFUNCS:
            raise ValueError(f"op must be one of {tuple(UFUNCS)}, not {op!r}")
        if is_tensor(x):
            return tensors().Allreduce.apply(
                x, functools.partial(self.allreduce, op=op)
            )
        check_values(x)
        value = x.get() if is_on_device(x) else np.asarray(x)
        if value.dtype.kind not in "biufc":
            raise TypeError(f"allreduce takes numbers, not {value.dtype} values")
        context, what = self._context, _at_allreduce(op, value.shape, value.dtype)
        context.reduced.add(value.shape)
        table = context.watch.during(EXCHANGING, context.comm.allgather, what, value)
        # Each rank adds the same numbers in the same order, and so gets the same bits.
        total = UFUNCS[op].reduce(table)
        return backend(True).to_device(np.asarray(total)) if is_on_device(x) else total

    def progress(self, text: str, residual: float | None = None) -> None:
        """Have the caller show the first rank's ``text``, if the call takes long.

        The dashboard shows it too, and each hop's latest ``residual``.
        """
        watch, show = self._context.watch, self._context.show
        watch.text = str(text)
        if residual is not None:
            watch.residual = float(residual)
        if show:
            show(watch.text)


@functools.lru_cache(_MOST_OPERANDS)
def _at_allreduce(op: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> str:
    return f"is at A.allreduce, for the {op} of {dtype} of shape {shape}"


def context_of(share: Share) -> Context:
    """A share's `Context`, for this package's own functions under `spmd`."""
    return share._context


def kept_by_all(A: Share, key: Hashable, make: Callable[[], T]) -> T:
    """``make()``, cached for as long as A's setup lives. Its value must have ``nbytes``.

    This is a collective: if any rank lacks the value, all make it. So ``make`` may be one
    too.
    """
    context = A._context
    lasting = context.local.lasting
    if A.allreduce((found := lasting.get(key)) is None):
        lasting[key] = found = context.watch.during(PREPARING, make)
    return cast(T, found)


def is_transposed(share: Share) -> bool:
    return share._transposed


def tensors() -> Any:
    """The `tensors` module, which is imported late because it imports PyTorch."""
    return importlib.import_module("dask_distspmm.runtime.spmd.tensors")


def check_operand(share: Share, X: Any, name: str, axis: str = "columns") -> None:
    """Raise unless X is dense and as long as this rank's share of A's ``axis``."""
    check_values(X)
    on_device = context_of(share).local.on_device
    if is_tensor(X):
        tensors().check_dense(X)
        if share.ranks > 1:
            tensors().keep_gradients_on_this_thread()
        if X.is_cuda != on_device:
            raise TypeError(
                f"{name} got a tensor on {X.device}, but A is on the "
                f"{'GPU' if on_device else 'CPU'}: move the tensor, or give spmd "
                f"dsp.{'to_cpu' if on_device else 'to_gpu'}(A)"
            )
    elif not (isinstance(X, np.ndarray) or (is_on_device(X) and hasattr(X, "strides"))):
        raise TypeError(
            f"inside spmd, {name} takes a NumPy or CuPy array or a tensor, not "
            f"{type(X).__name__}: give spmd a Dask array as an argument of its own, and "
            "it arrives as an array"
        )
    elif is_on_device(X) and not on_device:
        raise TypeError(f"{name} got an array on a GPU: give spmd dsp.to_gpu(A)")
    else:
        computing_dtype(X.dtype)
    own, matrix = getattr(share, axis), "A.T" if is_transposed(share) else "A"
    if not X.ndim or len(X) != own.stop - own.start:
        raise ValueError(
            f"on rank {share.rank}, {name} takes rows {own.start} to {own.stop} of the "
            f"dense operand, but got an array of shape {tuple(X.shape)}: give spmd a Dask "
            f"array, which arrives cut, or take [{matrix}.{axis}] of a whole one"
        )
