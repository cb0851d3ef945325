"""`spmd`: run a function on every worker, on that worker's rows."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from dask.task_spec import Task
from distributed import Future

from dask_distspmm.array import loop_memory
from dask_distspmm.array.blockwise import as_matrix
from dask_distspmm.array.loop_memory import ARGUMENT_COPIES, Needs
from dask_distspmm.array.prepare import footprint_of, prepare
from dask_distspmm.array.rechunk import rechunk_rows
from dask_distspmm.compat import dask_private
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import computing_dtype, is_sparse
from dask_distspmm.plan.cuts import UNEVEN
from dask_distspmm.plan.layout import Layout
from dask_distspmm.runtime.cluster.state import ClusterState, cluster_state
from dask_distspmm.runtime.operands import Operand
from dask_distspmm.runtime.options import Options
from dask_distspmm.runtime.resources import off_the_pool
from dask_distspmm.runtime.spmd.launch import Shared
from dask_distspmm.runtime.spmd.outlines import Verdict
from dask_distspmm.runtime.spmd.setup import Shares, kept_with, setup_for
from dask_distspmm.runtime.spmd.task import Body

_NO_NEEDS = Needs()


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
    return run_loop(f"spmd({name})", func, A, args, row_cost, is_solver=False)


@off_the_pool()
def run_loop(
    name: str,
    func: Callable[..., Any],
    A: da.Array,
    args: Sequence[Any],
    row_cost: float = 0,
    needs: Needs = _NO_NEEDS,
    is_solver: bool = True,
) -> Any:
    """`spmd`, for a function in which a row takes as long as ``row_cost`` nonzeros.

    A solver's rows always travel exactly, and no array of its has their length by chance.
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
        shared = shared_out(A, on_device, row_cost, needs, uneven, rounds=not is_solver)
        return shared, [_cut(args[n], n, shared.setup.layout) for n in places]

    def second_opinion() -> list[Verdict]:
        shared, arrays = operands(uneven=True)
        return shared.verdicts(body, arrays)

    shared, arrays = operands(uneven=False)
    return shared.call(body, arrays, None if is_solver else second_opinion)


def shared_out(
    A: da.Array,
    on_device: bool = False,
    row_cost: float = 0,
    needs: Needs = _NO_NEEDS,
    uneven: bool = False,
    rounds: bool = False,
) -> Shared:
    """A, set up for loops. Only one that ``rounds`` may send rows as bfloat16."""
    wishes, operand = Options.resolve({}).wishes, Operand.of(A)
    wishes = wishes if rounds else dataclasses.replace(wishes, wire="exact")
    cluster = _cluster_state(operand)
    room = loop_memory.rank_room(cluster, operand.on_device)
    share = loop_memory.even_share(operand, cluster, needs, room)
    loop_memory.check(share, cluster, needs, room)
    count = max(len(cluster.addresses), 1)
    if not _is_shared_out(operand, count):
        operand = dataclasses.replace(_prepared(A, cluster), dtype=A.dtype)
    layout = _layout(operand, count, row_cost)
    if operand.known:
        loop_memory.check(
            _largest_share(operand, layout.rows, needs), cluster, needs, room
        )
    layout = layout.unequal() if uneven else layout
    shares = functools.cache(functools.partial(_shares, operand, layout, cluster))
    how = (cluster, wishes, on_device or operand.on_device)
    source = operand if operand.known else shares().source
    return Shared(source, setup_for(operand, layout, shares, *how), cluster)


def _prepared(A: da.Array, cluster: ClusterState) -> Operand:
    """A prepared matrix keeps the latest copy for other workers, and of its transpose."""
    plain, transposed = Operand.of(A).untransposed()
    kept, where = (
        kept_with(plain),
        (cluster.client and cluster.client.id, cluster.addresses),
    )
    if (found := kept.get(transposed)) is None or found[0] != where:
        kept[transposed] = found = (where, Operand.of(prepare(A)))
    return found[1]


def _is_shared_out(A: Operand, count: int) -> bool:
    """Whether its blocks can go to so many ranks as they are."""
    is_prepared = A.known and len(A.known.needs) == count
    is_in_rows = len(A.chunks[1]) == 1 and not math.isnan(sum(A.shape))
    return bool(is_in_rows and (is_prepared or count == 1))


def _layout(A: Operand, count: int, row_cost: float = 0) -> Layout:
    tops = np.cumsum([0, *A.chunks[0]])
    costs = _nonzeros_above(A) + row_cost * tops if row_cost and A.known else None
    return Layout.of(tops, int(A.shape[1]), count, costs)


def _nonzeros_above(A: Operand) -> np.ndarray:
    """For each block, and then all."""
    assert A.known
    prints = A.known.footprints
    return np.cumsum([0, *(prints[i, 0].nnz for i in range(len(A.chunks[0])))])


def _largest_share(A: Operand, rows: Sequence[int], needs: Needs) -> float:
    tops = np.cumsum([0, *A.chunks[0]])
    nonzeros = np.diff(np.interp(rows, tops, _nonzeros_above(A)))
    return loop_memory.largest_share(nonzeros, rows, A.dtype, needs)


def _shares(A: Operand, layout: Layout, cluster: ClusterState) -> Shares:
    """A block that two ranks share is cut in two. A rank with no rows gets an empty one."""
    tops, width = np.cumsum([0, *A.chunks[0]]), layout.columns[-1]
    cuts, old = np.union1d(tops, layout.rows), len(A.chunks[0])
    pins = [cluster.pin(i * layout.ranks // old) for i in range(old)]
    source, tasks = rechunk_rows(A, np.diff(cuts).tolist() or [0], pins)
    none = scipy.sparse.csr_array((0, width), dtype=computing_dtype(A.dtype))
    empty = (Task(None, Block.of_valid_csr, none), 0, footprint_of(none))
    blocks: list[Any] = []
    for rank, span in enumerate(itertools.pairwise(layout.rows)):
        own = []
        for n in range(*cuts.searchsorted(span)):
            parent = int(tops.searchsorted(cuts[n], "right")) - 1
            footprint = A.known and A.known.footprints[parent, 0]
            own.append((tasks[n], int(cuts[n + 1] - cuts[n]), footprint))
        blocks += [(task, rank, *about) for task, *about in own or [empty]]
    return Shares(source, blocks)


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
        return room - _largest_share(operand, _layout(operand, count).rows, needs)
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


def _cut(x: da.Array, place: int, layout: Layout) -> da.Array:
    _check_dense(x, place, (layout.rows[-1], layout.columns[-1]))
    bounds = layout.rows if len(x) == layout.rows[-1] else layout.columns
    chunks = (tuple(np.diff(bounds).tolist()), *((n,) for n in x.shape[1:]))
    if x.size:
        return x.rechunk(chunks, method="tasks")
    return da.zeros(x.shape, chunks=chunks, dtype=x.dtype)  # Dask wouldn't rechunk it
