"""`Share`: what a function under `spmd` gets in the place of A."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_distspmm.kernels.backends import backend, is_on_device
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import check_values, computing_dtype, is_tensor
from dask_distspmm.kernels.reductions import UFUNCS
from dask_distspmm.kernels.teams import Team
from dask_distspmm.runtime.records import PREPARING
from dask_distspmm.runtime.resources import spare_bytes
from dask_distspmm.runtime.spmd.edges import Edges
from dask_distspmm.runtime.spmd.halo import Halo
from dask_distspmm.runtime.spmd.products import Product, TransposedProduct
from dask_distspmm.runtime.spmd.ranks import Collective, Ranks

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
        show: Callable[[str], None] | None = None,
    ) -> None:
        """``show`` takes words of progress, if there is no mailbox to send them."""
        self.ranks, self.cuts, self.block, self.show = ranks, cuts, block, show
        halo = Halo.of(ranks, block, cuts.columns)
        if ranks.mailbox:
            addresses = [address for address, _ in ranks.peers]
            ranks.mailbox.links = [
                (way, addresses[sender], addresses[receiver], rows)
                for way, sender, receiver, rows in halo.links(ranks, cuts.columns)
            ]
        how = (ranks, halo, block, team, cuts.on_device)
        made = functools.partial(ranks.watch.during, PREPARING)
        self.product = functools.cache(
            lambda transposed: made(TransposedProduct if transposed else Product, *how)
        )
        self.edges = functools.cache(lambda: made(Edges, *how))
        self.to_all = functools.lru_cache(256)(
            lambda op, shape, dtype: ranks.to_all(
                f"is at A.allreduce, for the {op} of {dtype} of shape {shape}",
                shape,
                dtype,
            )
        )
        #: The shapes of all that `allreduce` has given.
        self.reduced: set[tuple[int, ...]] = set()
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
        key = (
            self._transposed,
            type(X),
            getattr(X, "shape", 0),
            getattr(X, "dtype", 0),
        )
        if (multiply := self._context.known.get(key)) is None:
            check_operand(self, X, "A.T @ Y" if self._transposed else "A @ X")
            if is_tensor(X):
                return tensors().product(self._times, self.dtype, X, self._transposed)
            multiply = self._multiplier(key, X, np.result_type(self.dtype, X.dtype))
        return multiply(X)

    def _times(self, X: Any, dtype: np.dtype[Any], transposed: bool) -> Any:
        """For a tensor's array, which is checked, and either way round."""
        context, key = self._context, (transposed, None, X.shape, dtype)
        share = self if transposed == self._transposed else self.T
        return (context.known.get(key) or share._multiplier(key, X, dtype))(X)

    def _multiplier(
        self, key: Any, X: Any, result: np.dtype[Any]
    ) -> Callable[[Any], Any]:
        context, height = self._context, self.shape[0]
        product, on_device = context.product(self._transposed), context.cuts.on_device
        dtype, row, kernels = computing_dtype(result), X.shape[1:], backend(on_device)
        what = f"is at {product.name}, in {dtype} with rows of shape {row}"
        kind = Collective(
            what, product.sending, product.arriving, row, dtype, on_device, product.way
        )
        watch = context.ranks.watch
        size = max(height, len(X)) * math.prod(row) * dtype.itemsize
        spare, shape = max(spare_bytes(), _SPARE_RESULTS * size), (height, *row)
        convert = kernels.to_device if on_device else np.ascontiguousarray

        # It doesn't close over the product, which a traceback would then keep.
        def multiply(product: Product | TransposedProduct, X: Any) -> Any:
            before = watch.begin_hop()
            out = kernels.empty(shape, dtype, spare)
            product.run(kind, convert(X, dtype), out)
            watch.switch(before)
            return out if dtype == result else out.astype(result)

        if len(context.known) > 256:
            context.known.clear()
        return context.known.setdefault(key, functools.partial(multiply, product))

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
        kind = self._context.to_all(op, value.shape, value.dtype)
        self._context.reduced.add(value.shape)
        # Each rank adds the same numbers in the same order, and so gets the same bits.
        total = UFUNCS[op].reduce(self._context.ranks.allgather(kind, value))
        return backend(True).to_device(np.asarray(total)) if is_on_device(x) else total

    def progress(self, text: str, residual: float | None = None) -> None:
        """Have the caller show the first rank's ``text``, if the call takes long.

        The dashboard shows it too, and each hop's latest ``residual``.
        """
        watch, show = self._context.ranks.watch, self._context.show
        watch.text = str(text)
        if residual is not None:
            watch.residual = float(residual)
        if show:
            show(watch.text)


def context_of(share: Share) -> Context:
    """For this package's own functions under `spmd`."""
    return share._context


def is_transposed(share: Share) -> bool:
    return share._transposed


def tensors() -> Any:
    """The module that imports PyTorch."""
    return importlib.import_module("dask_distspmm.runtime.spmd.tensors")


def check_operand(share: Share, X: Any, name: str, axis: str = "columns") -> None:
    """That X is dense, and has the rows that this rank has of one ``axis`` of A."""
    check_values(X)
    on_device = context_of(share).cuts.on_device
    if is_tensor(X):
        tensors().check_dense(X)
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
