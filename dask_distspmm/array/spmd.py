"""`spmd`: run a function on every worker, on that worker's rows.

The solvers and graph algorithms run their loops through `run_loop` too. `shares` divides
A among the ranks, and `runtime.spmd.launch` starts them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import dask.array as da
import numpy as np

from dask_distspmm.array import solver_order
from dask_distspmm.array.blockwise import as_matrix, check_dense
from dask_distspmm.array.loop_memory import ARGUMENT_COPIES, Needs
from dask_distspmm.array.matmul import plain_array
from dask_distspmm.array.shares import NO_NEEDS, checked_request, set_up
from dask_distspmm.array.solver_order import Solve
from dask_distspmm.compat import dask_private
from dask_distspmm.kernels.checks import is_sparse
from dask_distspmm.plan.layout import Layout
from dask_distspmm.runtime.losses import explaining_loss
from dask_distspmm.runtime.operands import Operand
from dask_distspmm.runtime.resources import off_the_pool
from dask_distspmm.runtime.spmd.launch import Shared
from dask_distspmm.runtime.spmd.outlines import Verdict
from dask_distspmm.runtime.spmd.setup import is_prepared
from dask_distspmm.runtime.spmd.task import Body


def spmd(
    func: Callable[..., Any], A: Any, *args: Any, row_cost: float = 0, **kwargs: Any
) -> Any:
    """Run ``func(A, *args, **kwargs)`` on each worker, on its rows, and wait for it.

    Inside, a product takes no Dask task, so a loop runs as it would under MPI. Each
    worker is a *rank*; with no client there is one. The function's first argument has:

    ``A @ X``, ``A.T @ Y``
        This rank's rows of the product, given its rows of the dense operand. Of a PyTorch
        tensor it is a tensor, with a gradient. `matmul`, `sddmm`, `softmax` and
        `map_entries` take A and tensors too.
    ``A * 2``, ``A / 2``, ``-A``
        A share with other values, for further products on the same routes.
    ``A.sum(axis=1)``, ``A.T.sum(axis=1)``
        The sums of this rank's rows, and of its columns.
    ``A.tocsr()``
        A copy of this rank's rows, with all columns, as SciPy's or cupyx's matrix.
    ``A.at_rows(X)``, ``A.at_columns(Y)``
        ``X[i]`` or ``Y[j]`` for each of this rank's entries, in `map_entries`' order.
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
        The function that every rank runs.
    A : Dask array of sparse chunks, or a sparse matrix in memory
        It has to fit the workers' memory. Unless it is prepared, each call prepares it.
    *args, **kwargs
        A Dask array with as many rows as A has rows, or columns, arrives as a NumPy or
        CuPy array of this rank's rows, which the function may change. Anything else
        arrives whole.
    row_cost : float, optional
        How many nonzeros take as long as the function's other work on one row, such as
        dense layers. Ranks then get equal work, and not just equal nonzeros.

    Returns
    -------
    object
        The value that ``func`` returns, or a tuple of them. A dense array or tensor that
        holds each rank's own rows is joined into a persisted Dask array. Any other array,
        and any number, must be the same on all ranks, as a result of ``A.allreduce`` is.
        It comes back once, an array as a Dask array. For anything else, such as a list or
        a dict, the first rank's value comes back.

    Raises
    ------
    RuntimeError
        If the workers no longer have A or an argument, as after ``client.restart()``.

    Examples
    --------
    >>> import dask.array as da, scipy.sparse
    >>> import dask_distspmm as dsp
    >>> def halve(A, x, least):
    ...     steps = 0
    ...     while A.allreduce(x.sum()) > least:
    ...         x, steps = A @ x, steps + 1
    ...     return x, steps
    >>> x, steps = dsp.spmd(halve, scipy.sparse.eye_array(4) / 2, da.ones(4), least=1)
    >>> x.compute(), steps
    (array([0.25, 0.25, 0.25, 0.25]), 2)
    """
    if not callable(func):
        raise TypeError(f"spmd takes a function first, not {type(func).__name__}")
    if not (isinstance(row_cost, Real) and 0 <= row_cost < math.inf):
        raise ValueError(f"row_cost must be a number from 0 up, not {row_cost!r}")
    name = getattr(func, "__name__", type(func).__name__)
    A = as_matrix(A, "spmd")
    return run_loop(
        f"spmd({name})", func, A, args, row_cost, is_solver=False, kwargs=kwargs
    )


@off_the_pool()
def run_loop(
    name: str,
    func: Callable[..., Any],
    A: da.Array,
    args: Sequence[Any],
    row_cost: float = 0,
    needs: Needs = NO_NEEDS,
    is_solver: bool = True,
    solve: Solve | None = None,
    kwargs: Mapping[str, Any] | None = None,
    ndims: Sequence[int] = (),
) -> Any:
    """Run ``func`` on every rank, as `spmd` does. ``name`` is for its report.

    With ``is_solver``, ``func`` is one of this package's. Its rows are never rounded on
    the wire, and an array that it returns with a rank's number of rows really is that
    rank's rows. For a user's function that may be chance, so in doubt it is run again on
    unequal shares.

    A solver that passes ``solve`` may run on A in another order. All of its Dask
    arguments, and all arrays that it returns, must then have A's rows. ``ndims`` is as in
    `Body`.
    """
    kwargs = kwargs or {}
    labels = [f"argument {n + 1} after A" for n in range(len(args))]
    labels += [f"argument {keyword!r}" for keyword in kwargs]
    args = [*args, *kwargs.values()]
    places = [n for n, arg in enumerate(args) if isinstance(arg, da.Array)]
    for place in places:
        _check_dense(args[place], labels[place], A.shape)
    on_device = any(Operand.of(args[n]).on_device for n in places)
    dense = needs.dense + ARGUMENT_COPIES * sum(args[n].nbytes for n in places)
    itemsize = max([needs.itemsize, *(args[n].itemsize for n in places)])
    needs = needs._replace(itemsize=itemsize, dense=dense)
    whole = [None if n in places else arg for n, arg in enumerate(args)]
    body = Body(name, func, whole, places, tuple(kwargs), ndims)

    def operands(uneven: bool) -> tuple[Shared, list[da.Array]]:
        request = checked_request(A, on_device, row_cost, needs, uneven, not is_solver)
        if solve:
            is_kept = is_prepared(Operand.of(A).untransposed()[0])
            shared = solver_order.set_up(request, solve, needs, is_kept)
        else:
            shared = set_up(request)
        return shared, [_cut(args[n], labels[n], shared.layout) for n in places]

    def second_opinion() -> list[Verdict]:
        shared, arrays = operands(uneven=True)
        return shared.verdicts(body, arrays)

    cut = {labels[n]: Operand.of(args[n]) for n in places}
    with explaining_loss(Operand.of(A), cut):
        shared, arrays = operands(uneven=False)
        return shared.call(body, arrays, None if is_solver else second_opinion)


def dense_argument(x: Any, name: str) -> da.Array:
    """A solver's dense argument as a Dask array.

    It may be a Dask, NumPy or CuPy array, a list, a tensor, or a pandas object.
    """
    x = x if is_sparse(x) else da.asanyarray(plain_array(x))
    check_dense(x, name)
    return x


def _check_dense(x: da.Array, name: str, shape: Sequence[float]) -> None:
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


def _cut(x: da.Array, name: str, layout: Layout) -> da.Array:
    """Rechunk an argument to one chunk for each rank."""
    _check_dense(x, name, (layout.rows[-1], layout.columns[-1]))
    bounds = layout.rows if len(x) == layout.rows[-1] else layout.columns
    chunks = (tuple(np.diff(bounds).tolist()), *((n,) for n in x.shape[1:]))
    if x.size:
        return x.rechunk(chunks, method="tasks")
    return da.zeros(x.shape, chunks=chunks, dtype=x.dtype)  # Dask wouldn't rechunk it
