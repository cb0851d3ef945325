"""`spmd`: run a function on every worker, on that worker's rows."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import math
import uuid
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import Task, TaskRef
from distributed import Future

from dask_distspmm.array import loop_memory
from dask_distspmm.array.blockwise import as_matrix, checked_blocks
from dask_distspmm.array.loop_memory import ARGUMENT_COPIES, Needs
from dask_distspmm.array.prepare import prepare
from dask_distspmm.compat import dask_private
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import is_sparse
from dask_distspmm.plan.cuts import UNEVEN
from dask_distspmm.runtime.cluster.pins import pinned_task
from dask_distspmm.runtime.cluster.state import ClusterState, cluster_state
from dask_distspmm.runtime.graphs import on_top
from dask_distspmm.runtime.operands import Operand
from dask_distspmm.runtime.resources import off_the_pool
from dask_distspmm.runtime.spmd.launch import Shared
from dask_distspmm.runtime.spmd.outlines import Verdict
from dask_distspmm.runtime.spmd.share import Cuts
from dask_distspmm.runtime.spmd.task import Body

_NO_NEEDS = Needs()
#: A solver has rows moved if some rank would have this much of an even share of its work.
_UNEVEN = 1.15


def spmd(func: Callable[..., Any], A: Any, *args: Any, row_cost: float = 0) -> Any:
    """Run ``func(A, *args)`` once on each worker, on that worker's rows, and wait for it.

    Inside, a product takes no Dask task, so a loop runs as it would under MPI. Each
    worker is a *rank*; with no client there is one. The function's first argument has:

    ``A @ X``, ``A.T @ Y``
        This rank's rows of the product, given its rows of the dense operand. Of a PyTorch
        tensor it is a tensor, with a gradient. `matmul`, `sddmm`, `softmax` and
        `map_entries` take A and tensors too.
    ``A.allreduce(x, op="sum")``
        The sum, ``"max"`` or ``"min"`` of a number, an array or a tensor over all ranks.
        Each gets the same bits, so it can decide when to stop.
    ``A.rows``, ``A.columns``
        Slices: which rows of A and of ``A @ X`` this rank has, and which rows of X. They
        are equal if A is square.
    ``A.shape``, ``A.dtype``, ``A.rank``, ``A.ranks``
        The shape is this rank's rows by all columns.
    ``A.progress(text, residual=None)``
        Shows the first rank's text to the caller, if the call takes long. The dashboard
        and `reports` have the residual of each hop.

    All ranks must make the same products and reductions in the same order. If a worker
    is lost, the function starts again on every rank.

    Parameters
    ----------
    func : callable
    A : Dask array of sparse chunks, or a sparse matrix in memory
        It has to fit the workers' memory. Unless it is prepared, each call prepares it.
    *args
        A Dask array with as many rows as A has rows, or columns, arrives as a NumPy or
        CuPy array of this rank's rows, which the function may change. Anything else
        arrives whole.
    row_cost : float, optional
        How many nonzeros take as long as the function's other work on one row, such as
        dense layers. Ranks then get equal work, and not just equal nonzeros.

    Returns
    -------
    What ``func`` returns, alone or in a tuple. A dense array or tensor with each rank's
    own rows is joined into a persisted Dask array. Any other array, and any number, must
    be the same on all ranks, as what `allreduce` gives is, and comes back once; the array
    as a Dask array too. Anything else, such as a list or a dict, is the first rank's.

    Examples
    --------
    >>> import dask.array as da, scipy.sparse
    >>> import dask_distspmm as dsp
    >>> def halve(A, x, least):
    ...     steps = 0
    ...     while A.allreduce(x.sum()) > least:
    ...         x, steps = A @ x, steps + 1
    ...     return x, steps
    >>> x, steps = dsp.spmd(halve, scipy.sparse.eye_array(4) / 2, da.ones(4), 1)
    >>> x.compute(), steps
    (array([0.25, 0.25, 0.25, 0.25]), 2)
    """
    if not callable(func):
        raise TypeError(f"spmd takes a function first, not {type(func).__name__}")
    if not (isinstance(row_cost, Real) and 0 <= row_cost < math.inf):
        raise ValueError(f"row_cost must be a number from 0 up, not {row_cost!r}")
    name = getattr(func, "__name__", type(func).__name__)
    A = as_matrix(A, "spmd")
    return run_loop(f"spmd({name})", func, A, args, row_cost, returns_rows=False)


@off_the_pool()
def run_loop(
    name: str,
    func: Callable[..., Any],
    A: da.Array,
    args: Sequence[Any],
    row_cost: float = 0,
    needs: Needs = _NO_NEEDS,
    returns_rows: bool = True,
) -> Any:
    """`spmd`, for a function in which a row takes as long as ``row_cost`` nonzeros.

    Unless it is known that it ``returns_rows``, an array may be as long as they by chance.
    """
    places = [n for n, arg in enumerate(args) if isinstance(arg, da.Array)]
    for place in places:
        _check_dense(args[place], place, A.shape)
    on_device = any(Operand.of(args[n]).on_device for n in places)
    dense = needs.dense + ARGUMENT_COPIES * sum(args[n].nbytes for n in places)
    itemsize = max([needs.itemsize, *(args[n].itemsize for n in places)])
    needs = needs._replace(itemsize=itemsize, dense=dense)
    whole = [None if n in places else arg for n, arg in enumerate(args)]
    body = Body(name, func, whole, places)

    def operands(uneven: bool) -> tuple[Shared, list[da.Array]]:
        shared = shared_out(A, on_device, row_cost, needs, uneven)
        return shared, [_cut(args[n], n, shared.cuts) for n in places]

    def second_opinion() -> list[Verdict]:
        shared, arrays = operands(uneven=True)
        return shared.verdicts(body, arrays)

    shared, arrays = operands(uneven=False)
    return shared.call(body, arrays, None if returns_rows else second_opinion)


def shared_out(
    A: da.Array,
    on_device: bool = False,
    row_cost: float = 0,
    needs: Needs = _NO_NEEDS,
    uneven: bool = False,
) -> Shared:
    """Consecutive blocks for each worker, as `prepare` assigns them."""
    dtype, operand = A.dtype, Operand.of(A)
    cluster = _cluster_state(operand)
    room = loop_memory.rank_room(cluster, operand.on_device)
    share = loop_memory.even_share(operand, cluster, needs, room)
    loop_memory.check(share, cluster, needs, room)
    count = max(len(cluster.addresses), 1)
    if not _is_shared_out(operand, count):
        operand = Operand.of(A := prepare(A))
    tops = np.cumsum([0, *A.chunks[0]])
    rows = columns = _row_bounds(operand, count, row_cost)
    if operand.known:
        loop_memory.check(_largest_share(operand, rows, needs), cluster, needs, room)
    if A.shape[0] != A.shape[1]:
        columns = tuple(A.shape[1] * rank // count for rank in range(count + 1))
    if uneven:
        rows, columns = _unequal(rows), _unequal(columns)
    source, shares = _shares(operand, tops.tolist(), rows, cluster)
    cuts = Cuts(rows, columns, dtype, on_device or operand.on_device)
    return Shared(source, shares, cuts, cluster)


def _unequal(bounds: tuple[int, ...]) -> tuple[int, ...]:
    """If all ranks have as many rows, the first gets one of the second's."""
    if len(bounds) < 3 or not bounds[-1] or np.ptp(np.diff(bounds)):
        return bounds
    return (0, bounds[1] + 1, *bounds[2:])


def _is_shared_out(A: Operand, count: int) -> bool:
    """Whether its blocks can go to so many ranks as they are."""
    is_prepared = A.known and len(A.known.needs) == count
    is_in_rows = len(A.chunks[1]) == 1 and not math.isnan(sum(A.shape))
    return bool(is_in_rows and (is_prepared or count == 1))


def _row_bounds(A: Operand, count: int, row_cost: float) -> tuple[int, ...]:
    tops, blocks = np.cumsum([0, *A.chunks[0]]), len(A.chunks[0])
    firsts = [-(-rank * blocks // count) for rank in range(count + 1)]
    rows = tuple(tops[firsts].tolist())
    if row_cost and A.known and count > 1:
        return _evened(rows, tops, _nonzeros_above(A) + row_cost * tops)
    return rows


def _nonzeros_above(A: Operand) -> np.ndarray:
    """For each block, and then all."""
    assert A.known
    prints = A.known.footprints
    return np.cumsum([0, *(prints[i, 0].nnz for i in range(len(A.chunks[0])))])


def _largest_share(A: Operand, rows: Sequence[int], needs: Needs) -> float:
    tops = np.cumsum([0, *A.chunks[0]])
    nonzeros = np.diff(np.interp(rows, tops, _nonzeros_above(A)))
    return loop_memory.largest_share(nonzeros, rows, A.dtype, needs)


def _evened(
    rows: tuple[int, ...], tops: np.ndarray, costs: np.ndarray
) -> tuple[int, ...]:
    """Other bounds, if that pays. ``costs`` are of the rows above each of the ``tops``."""
    count = len(rows) - 1
    if np.diff(np.interp(rows, tops, costs)).max() <= _UNEVEN * costs[-1] / count:
        return rows
    inner = np.interp(costs[-1] * np.arange(1, count) / count, costs, tops)
    return (0, *inner.round().astype(int).tolist(), rows[-1])


def _shares(
    A: Operand, tops: Sequence[int], rows: Sequence[int], cluster: ClusterState
) -> tuple[Operand, list[list[Any]]]:
    """For each rank, tasks to nest that give its blocks; and what they read."""
    source, checked = checked_blocks(A, dense_too=True)
    name, layer = f"spmd-part-{uuid.uuid4().hex}", dict[Any, Any]()
    shares: list[list[Any]] = [[] for _ in rows[1:]]
    for i, (top, bottom) in enumerate(itertools.pairwise(tops)):
        valid = Task(None, Block.of_valid_csr, TaskRef((A.name, i, 0)))
        block = valid if A.known else checked[i, 0]
        for rank in range(
            bisect.bisect(rows, top) - 1, bisect.bisect_left(rows, bottom)
        ):
            span = (max(rows[rank], top) - top, min(rows[rank + 1], bottom) - top)
            if span == (0, bottom - top):
                shares[rank].append(block)
                continue
            pin = cluster.pin(i * len(shares) // (len(tops) - 1))
            key = (name, i, rank)
            layer[key] = pinned_task(key, pin, Block.rows, block, *span)
            shares[rank].append(TaskRef(key))
    if layer:
        source = dataclasses.replace(
            source, graph=on_top(name, layer, source), name=name
        )
    return source, shares


def room_of(A: da.Array) -> float:
    """The bytes that a loop on A may fill on each rank."""
    operand = Operand.of(A)
    return loop_memory.rank_room(_cluster_state(operand), operand.on_device)


def room_in_a_loop(A: da.Array, needs: Needs) -> float:
    """What each rank would have left. Negative if A doesn't fit, or isn't in memory yet."""
    plain = (operand := Operand.of(A)).untransposed()[0]
    chunks = map(plain.origin, plain.keys())
    if not all(isinstance(chunk, Future) or is_sparse(chunk) for chunk in chunks):
        return -math.inf
    cluster, room = _cluster_state(operand), room_of(A)
    count = max(len(cluster.addresses), 1)
    if operand.known and _is_shared_out(operand, count):
        return room - _largest_share(operand, _row_bounds(operand, count, 0), needs)
    share = loop_memory.even_share(operand, cluster, needs, room)
    return room - share * (UNEVEN if count > 1 else 1)


def _futures(operand: Operand) -> list[Future[Any]]:
    operand = operand.untransposed()[0]
    return [x for x in map(operand.origin, operand.keys()) if isinstance(x, Future)]


def _cluster_state(operand: Operand) -> ClusterState:
    return cluster_state(_futures(operand), on_device=operand.on_device)


def _check_dense(x: da.Array, place: int, shape: Sequence[float]) -> None:
    name = f"argument {place + 1} after A"
    if is_sparse(dask_private.meta_of(x)):
        raise TypeError(f"only A may be a sparse Dask array, but {name} is one too")
    if math.isnan(sum(x.shape)):
        raise ValueError(f"{name} has unknown sizes: call .compute_chunk_sizes() first")
    if not x.ndim or not (x.shape[0] in shape or math.isnan(sum(shape))):
        raise ValueError(
            f"{name} is a Dask array of shape {x.shape}, which can't be cut by rows as a "
            f"matrix of shape {tuple(shape)} is: to give every rank all of it, "
            "call .compute() first"
        )


def _cut(x: da.Array, place: int, cuts: Cuts) -> da.Array:
    _check_dense(x, place, (cuts.rows[-1], cuts.columns[-1]))
    bounds = cuts.rows if len(x) == cuts.rows[-1] else cuts.columns
    chunks = (tuple(np.diff(bounds).tolist()), *((n,) for n in x.shape[1:]))
    if x.size:
        return x.rechunk(chunks, method="tasks")
    return da.zeros(x.shape, chunks=chunks, dtype=x.dtype)  # Dask wouldn't rechunk it
