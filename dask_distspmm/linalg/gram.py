"""The leading singular vectors of a matrix with few columns, from ``A' A`` itself.

One pass makes that small dense matrix and the columns' sums, in float64. Centring and
scaling are applied to it, and LAPACK finds its eigenvectors. An `SvdSearch` needs ten or
twenty passes for the same. But rounding here hides values that are far below the largest,
or below the means, and then the search takes over.
"""

from __future__ import annotations

import functools
import itertools
import operator
import uuid
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.task_spec import List, Task, TaskRef
from dask.typing import Key
from distributed import futures_of

from dask_distspmm.array.blockwise import checked_blocks, tree
from dask_distspmm.array.shares import room_of
from dask_distspmm.kernels.backends import on_host
from dask_distspmm.kernels.gram import gram_and_sums
from dask_distspmm.linalg.centred import computed
from dask_distspmm.linalg.columns import ColumnMoments
from dask_distspmm.linalg.singular import SvdRequest, SvdResult, basis_sizes
from dask_distspmm.runtime.cluster.state import cluster_state
from dask_distspmm.runtime.graphs import on_top
from dask_distspmm.runtime.operands import Operand
from dask_distspmm.runtime.resources import team_of_the_caller

#: The Gram matrix costs the square of the columns, so they are limited: for each vector
#: in a block of the search that it replaces, and in all.
_COLUMNS_PER_VECTOR, _MOST_COLUMNS = 48, 4096
#: The fewest rows for each column, in the matrix and in one task. With fewer, making and
#: adding the dense matrices would outweigh reading A.
_TALL, _TASK_ROWS = 8, 4
#: How many Gram matrices a process must have room for, and how many one task adds up.
_COPIES, _FAN_IN = 12, 4
#: Room for this many more is needed for each further task that runs at the same time.
_TASK_COPIES = 3
#: The relative error allowed in a squared value, unless ``eps`` of A's dtype is larger.
_ACCURACY = 1e-8
#: The longer side's vectors are made in float32 if their residuals then stay below this.
_SINGLE_ACCURACY = 1e-4


def is_narrow(A: da.Array, k: int, client_room: float) -> bool:
    """Whether the Gram matrix fits, and is likely to cost less than a search."""
    height, width = A.shape
    most = min(_COLUMNS_PER_VECTOR * basis_sizes(k, width)[0].width, _MOST_COLUMNS)
    if A.numblocks[1] > 1 or A.dtype.kind == "c" or width > min(most, height / _TALL):
        return False
    size, copies = 8 * width**2, _COPIES + _TASK_COPIES * (_tasks_at_once(A) - 1)
    return bool(_COPIES * size <= client_room and copies * size <= room_of(A))


def _tasks_at_once(A: da.Array) -> int:
    """How many of A's blocks one process may work on at the same time."""
    cluster = cluster_state(futures_of(A))
    if cluster.client:
        return min(cluster.threads_per_worker, A.npartitions)
    team = team_of_the_caller()
    return min(team.size if team else 1, A.npartitions)


class Gram(NamedTuple):
    #: The upper triangle of ``A' A / height``.
    squares: np.ndarray
    means: np.ndarray
    height: int
    #: The relative rounding error of ``squares`` and ``means``.
    noise: float

    @classmethod
    def of(cls, A: da.Array) -> Gram:
        height, total = A.shape[0], computed(_gram_and_sums(A))[0]
        longest = max(A.chunks[0]) + _TASK_ROWS * A.shape[1]
        noise = float(np.finfo("f8").eps * longest**0.5)
        return cls(np.triu(total[:-1]) / height, total[-1] / height, height, noise)

    def columns(self, A: da.Array) -> ColumnMoments:
        with np.errstate(over="ignore", invalid="ignore"):
            variances = self.squares.diagonal() - self.means**2
        return ColumnMoments.refined(A, self.means, variances)

    def solved(self, wanted: SvdRequest) -> tuple[np.ndarray, Any, SvdResult] | None:
        """The same result as `SvdSearch.run`, or None if rounding could spoil it."""
        import scipy.linalg

        width, k, factors = len(self.means), wanted.k, wanted.factors
        means = wanted.columns.means if wanted.columns else self.means
        shift = means * wanted.center
        with np.errstate(over="ignore", invalid="ignore"):
            matrix = self.squares - np.outer(shift, shift)
            if factors is not None:
                matrix *= factors
                matrix *= factors[:, None]
                shift = shift * factors
        if not np.isfinite(matrix).all():
            return None
        squares, V = scipy.linalg.eigh(
            matrix.T, overwrite_a=True, subset_by_index=(width - k, width - 1)
        )
        if len(squares) < k:  # LAPACK may miscount equal values
            return None
        largest, eps = squares[-1] + shift @ shift, float(np.finfo(wanted.dtype).eps)
        accuracy = max(min(wanted.tol, _ACCURACY), eps)
        least_error = np.finfo("f8").tiny ** 0.5
        if not max(self.noise * largest, least_error) <= accuracy * squares[0]:
            return None
        values = np.sqrt(squares[::-1]) * self.height**0.5
        is_clear = eps * largest <= _SINGLE_ACCURACY * squares[0]
        is_in_range = eps**4 < values[-1] and values[0] < eps**-4
        dtype = wanted.dtype if is_clear and is_in_range else V.dtype
        found = SvdResult(values, np.eye(k), "")
        return V[:, ::-1].astype(dtype), means if wanted.center else None, found


def _gram_and_sums(A: da.Array) -> da.Array:
    """A lazy ``A' A``, with the column sums as one more row.

    Short blocks share a task, since each task makes a whole Gram matrix.
    """
    source, blocks = checked_blocks(Operand.of(A), dense_too=True)
    width, name = A.shape[1], f"gram-{uuid.uuid4().hex}"
    windows = np.cumsum([0, *A.chunks[0]]) // (_TASK_ROWS * width)
    layer: dict[Key, Task] = {}
    for n, group in itertools.groupby(blocks, lambda index: int(windows[index[0]])):
        key = (f"part-{name}", n)
        layer[key] = Task(key, gram_and_sums, List(*(blocks[i] for i in group)))

    def added(terms: List, key: Key) -> TaskRef:
        layer[key] = Task(key, _added, terms)
        return TaskRef(key)

    last = tree([*map(TaskRef, layer)], added, (f"sum-{name}",), _FAN_IN)
    layer[name, 0, 0] = Task((name, 0, 0), on_host, Task(None, _added, last))
    graph = on_top(name, layer, source)
    return da.Array(graph, name, ((width + 1,), (width,)), meta=np.empty((0, 0)))


def _added(terms: list[Any]) -> Any:
    with np.errstate(over="ignore", invalid="ignore"):
        return functools.reduce(operator.iadd, terms[1:], terms[0].copy())
