"""`Share`: what a function under `spmd` gets in the place of A."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_distspmm.kernels.backends import backend, is_on_device
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import check_values, computing_dtype
from dask_distspmm.kernels.cpu import Team
from dask_distspmm.run.loop.halo import Halo
from dask_distspmm.run.loop.products import Product, TransposedProduct
from dask_distspmm.run.loop.ranks import Collective, Ranks
from dask_distspmm.run.resources import spare_bytes

_OPERATIONS = {"sum": np.add, "max": np.maximum, "min": np.minimum}
#: Results whose memory is kept for the next ones, even past the worker's usual share.
_SPARE_RESULTS = 3


@dataclass(frozen=True)
class Cuts:
    """How a loop shares out A and the dense arrays. It is the same on every rank."""

    #: Each rank's first row, then the total: of A and ``A @ X``; of X and ``A.T @ Y``.
    rows: Sequence[int]
    columns: Sequence[int]
    dtype: np.dtype[Any]
    on_device: bool


class Context:
    """What a share and its transpose have in common."""

    def __init__(
        self,
        ranks: Ranks,
        cuts: Cuts,
        block: Block,
        team: Team | None,
        show: Callable[[str], None],
    ) -> None:
        self.ranks, self.cuts, self.block, self.show = ranks, cuts, block, show
        how = (ranks, Halo.of(ranks, block, cuts.columns), block, team, cuts.on_device)
        self.product = functools.cache(
            lambda transposed: (TransposedProduct if transposed else Product)(*how)
        )
        self.to_all = functools.lru_cache(256)(
            lambda op, shape, dtype: ranks.to_all(
                f"is at A.allreduce, for the {op} of {dtype} of shape {shape}",
                shape,
                dtype,
            )
        )
        #: By whether it is transposed, and the dense operand's type, shape and dtype.
        self.known: dict[Any, Callable[[Any], Any]] = {}


class Share:
    """One rank's rows of a matrix. See `spmd`."""

    __array_ufunc__ = None  # so that NumPy doesn't take it for a scalar

    def __init__(self, context: Context, transposed: bool = False) -> None:
        self._context, self._transposed = context, transposed
        cuts, self.rank, self.ranks = (
            context.cuts,
            context.ranks.rank,
            context.ranks.count,
        )
        rows, columns = (cuts.rows, cuts.columns)[:: -1 if transposed else 1]
        self.rows = slice(*rows[self.rank : self.rank + 2])
        self.columns = slice(*columns[self.rank : self.rank + 2])
        self.shape, self.dtype = (
            (self.rows.stop - self.rows.start, columns[-1]),
            cuts.dtype,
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
        return Share(self._context, not self._transposed)

    def __matmul__(self, X: Any) -> Any:
        known = self._context.known
        try:
            multiply = known[self._transposed, type(X), X.shape, X.dtype]
        except (KeyError, AttributeError):
            multiply = self._multiplier(X)
            if len(known) > 256:
                known.clear()
            known[self._transposed, type(X), X.shape, X.dtype] = multiply
        return multiply(X)

    def _multiplier(self, X: Any) -> Callable[[Any], Any]:
        context, height = self._context, self.shape[0]
        product, on_device = context.product(self._transposed), context.cuts.on_device
        self._check(X, product.name)
        result = np.result_type(self.dtype, X.dtype)
        computing_dtype(X.dtype)
        dtype, row, kernels = computing_dtype(result), X.shape[1:], backend(on_device)
        what = f"is at {product.name}, in {dtype} with rows of shape {row}"
        kind = Collective(
            what, product.sending, product.arriving, row, dtype, on_device
        )
        size = max(height, len(X)) * math.prod(row) * dtype.itemsize
        spare, shape = max(spare_bytes(), _SPARE_RESULTS * size), (height, *row)
        convert = kernels.to_device if on_device else np.ascontiguousarray

        # It doesn't close over the product, which a traceback would then keep.
        def multiply(product: Product | TransposedProduct, X: Any) -> Any:
            out = kernels.empty(shape, dtype, spare)
            product.run(kind, convert(X, dtype), out)
            return out if dtype == result else out.astype(result)

        return functools.partial(multiply, product)

    def _check(self, X: Any, name: str) -> None:
        check_values(X)
        dense = isinstance(X, np.ndarray) or (is_on_device(X) and hasattr(X, "strides"))
        if not dense:
            raise TypeError(
                f"inside spmd, {name} takes a NumPy or CuPy array, not {type(X).__name__}: "
                "give spmd a Dask array as an argument of its own, and it arrives as one"
            )
        if is_on_device(X) and not self._context.cuts.on_device:
            raise TypeError(f"{name} got an array on a GPU: give spmd dsp.to_gpu(A)")
        start, stop = self.columns.start, self.columns.stop
        if not X.ndim or len(X) != stop - start:
            raise ValueError(
                f"on rank {self.rank}, {name} takes rows {start} to {stop} of the dense "
                f"operand, but got an array of shape {X.shape}: give spmd a Dask array, "
                f"which arrives cut, or take [{name.split()[0]}.columns] of a whole one"
            )

    def allreduce(self, x: Any, op: str = "sum") -> Any:
        """The ``"sum"``, ``"max"`` or ``"min"`` over all ranks of a number or an array."""
        if op not in _OPERATIONS:
            raise ValueError(f"op must be one of {tuple(_OPERATIONS)}, not {op!r}")
        check_values(x)
        value = x.get() if is_on_device(x) else np.asarray(x)
        if value.dtype.kind not in "biufc":
            raise TypeError(f"allreduce takes numbers, not {value.dtype} values")
        kind = self._context.to_all(op, value.shape, value.dtype)
        # Each rank adds the same numbers in the same order, and so gets the same bits.
        total = _OPERATIONS[op].reduce(self._context.ranks.allgather(kind, value))
        return backend(True).to_device(np.asarray(total)) if is_on_device(x) else total

    def progress(self, text: str) -> None:
        """Have the caller show the first rank's ``text``, if the call takes long."""
        if self.rank == 0:
            self._context.show(str(text))


def context_of(share: Share) -> Context:
    """For this package's own functions under `spmd`."""
    return share._context
