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
from dask.utils import format_bytes
from distributed import Future

from dask_distspmm import _dask
from dask_distspmm.arrays.blockwise import as_matrix, checked_blocks
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import is_sparse
from dask_distspmm.ops.preparation import prepare
from dask_distspmm.run.cluster.pinning import pinned_task
from dask_distspmm.run.cluster.state import ClusterState, cluster_state
from dask_distspmm.run.loop.launch import Shared
from dask_distspmm.run.loop.share import Cuts
from dask_distspmm.run.loop.task import Body
from dask_distspmm.run.operands import Operand
from dask_distspmm.run.resources import off_the_pool
from dask_distspmm.run.stacking import on_top

#: A rank holds its blocks, and a copy in the kernels' form for each way round.
_COPIES = 3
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
    What ``func`` returns. Dense arrays and tensors, alone or in a tuple, are joined by rows
    into persisted Dask arrays. Anything else, such as a list of them, is the first rank's.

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
    return run_loop(f"spmd({name})", func, as_matrix(A, "spmd"), args, row_cost)


@off_the_pool()
def run_loop(
    name: str,
    func: Callable[..., Any],
    A: da.Array,
    args: Sequence[Any],
    row_cost: float = 0,
) -> Any:
    """`spmd`, for a function in which a row takes as long as ``row_cost`` nonzeros."""
    places = [n for n, arg in enumerate(args) if isinstance(arg, da.Array)]
    for place in places:
        _check_dense(args[place], place, A.shape)
    on_device = any(Operand.of(args[n]).on_device for n in places)
    shared = shared_out(A, on_device, row_cost)
    whole = [None if n in places else arg for n, arg in enumerate(args)]
    arrays = [_cut(args[n], n, shared.cuts) for n in places]
    return shared.call(Body(name, func, whole, places), arrays)


def shared_out(A: da.Array, on_device: bool = False, row_cost: float = 0) -> Shared:
    """Consecutive blocks for each worker, as `prepare` assigns them."""
    dtype, operand = A.dtype, Operand.of(A)
    cluster = _cluster_state(operand)
    if not _fits(operand, cluster):
        raise ValueError(
            f"A takes {format_bytes(_bytes(operand, cluster))}, and the workers' memory "
            f"can't hold it {_COPIES} times, as a loop may: add workers, or use A @ X, "
            "which streams"
        )
    count = max(len(cluster.addresses), 1)
    prepared = operand.known and len(operand.known.needs) == count
    if A.numblocks[1] > 1 or math.isnan(sum(A.shape)) or not (prepared or count == 1):
        operand = Operand.of(A := prepare(A))
    tops, blocks = np.cumsum([0, *A.chunks[0]]), A.numblocks[0]
    firsts = [-(-rank * blocks // count) for rank in range(count + 1)]
    rows = columns = tuple(tops[firsts].tolist())
    if row_cost and operand.known and count > 1:
        nonzeros = [operand.known.footprints[i, 0].nnz for i in range(blocks)]
        rows = columns = _evened(
            rows, tops, np.cumsum([0, *nonzeros]) + row_cost * tops
        )
    source, shares = _shares(operand, tops.tolist(), rows, cluster)
    if A.shape[0] != A.shape[1]:
        columns = tuple(A.shape[1] * rank // count for rank in range(count + 1))
    cuts = Cuts(rows, columns, dtype, on_device or operand.on_device)
    return Shared(source, shares, cuts, cluster)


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


def suits_a_loop(A: da.Array) -> bool:
    """Whether a matrix is in memory already, with room for a loop's copies of it."""
    operand = Operand.of(A).untransposed()[0]
    chunks = map(operand.origin, operand.keys())
    held = all(isinstance(chunk, Future) or is_sparse(chunk) for chunk in chunks)
    return held and _fits(operand, _cluster_state(operand))


def _futures(operand: Operand) -> list[Future[Any]]:
    operand = operand.untransposed()[0]
    return [x for x in map(operand.origin, operand.keys()) if isinstance(x, Future)]


def _cluster_state(operand: Operand) -> ClusterState:
    return cluster_state(_futures(operand), on_device=operand.on_device)


def _bytes(operand: Operand, cluster: ClusterState) -> int:
    """As far as is known without reading it."""
    if operand.known:
        return sum(f.nnz for f in operand.known.footprints.values()) * (
            4 + operand.dtype.itemsize
        )
    return sum(cluster.sizes.get(future.key, 0) for future in _futures(operand))


def _fits(operand: Operand, cluster: ClusterState) -> bool:
    each = cluster.capacity if operand.on_device else min(cluster.memory)
    room = each * len(cluster.memory)
    return (
        _COPIES * _bytes(operand, cluster) <= 0.8 * room
    )  # where Dask pauses a worker


def _check_dense(x: da.Array, place: int, shape: Sequence[float]) -> None:
    name = f"argument {place + 1} after A"
    if is_sparse(_dask.meta_of(x)):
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
