"""`prepare`: do once what every product with a matrix would otherwise do again.

It converts the matrix to CSR blocks of whole rows, recuts them so that the workers get
about equal nonzeros, and persists them. It then gathers the statistics that the planner
reads: the columns that each block uses, and the rows of B that each worker needs.
"""

from __future__ import annotations

import math
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np
import scipy.sparse
from dask.system import CPU_COUNT
from dask.task_spec import Task, TaskRef
from distributed import futures_of, wait
from tlz import identity

from dask_distspmm.array.blockwise import Form, as_matrix, checked_blocks
from dask_distspmm.array.creation import (
    Profile,
    block_bounds,
    block_lengths,
    check_chunks,
)
from dask_distspmm.array.rechunk import rechunk_tasks
from dask_distspmm.kernels.backends import on_host
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import computing_dtype
from dask_distspmm.kernels.rowsets import RowSet
from dask_distspmm.plan import halo
from dask_distspmm.plan.cuts import (
    LEAST_NONZEROS,
    UNEVEN,
    assigned,
    bounded_lengths,
    nonzeros_of,
)
from dask_distspmm.plan.room import usable
from dask_distspmm.plan.statistics import Footprint, sample_profile
from dask_distspmm.runtime.ancestry import NO_PLACES, ancestors_after
from dask_distspmm.runtime.cluster.names import PREPARED
from dask_distspmm.runtime.cluster.pins import pinned_task
from dask_distspmm.runtime.cluster.state import ClusterState, cluster_state
from dask_distspmm.runtime.graphs import Result, on_top, run_all
from dask_distspmm.runtime.matrix import (
    Ancestor,
    History,
    Matrix,
    MatrixLayer,
    with_grids_of,
)
from dask_distspmm.runtime.operands import Operand
from dask_distspmm.runtime.resources import off_the_pool

#: A block row's shape, a sample of its row boundaries, and the nonzeros above each.
_Profile = tuple[tuple[int, int], np.ndarray, np.ndarray]
#: The ``chunks`` argument of `prepare`, or block heights to stay close to.
_Chunks = str | int | tuple[int, ...]


def prepare(A: Any, chunks: str | int = "auto") -> da.Array:
    """Persist a sparse matrix in the form that repeated products are fastest on.

    The matrix is checked, converted to CSR and cut into row blocks. Each worker gets
    consecutive rows with about equal nonzeros, and notes which rows of a dense operand
    they need. The call returns when all of this is done. Chunks on a GPU are rechunked in
    host memory and then moved back, so that the device never holds a third copy.

    Parameters
    ----------
    A : Dask array of sparse chunks, or a sparse matrix in memory
        It may have any chunks, even of unknown sizes. If a chunk is dense, its nonzeros
        are kept.
    chunks : "auto", str or int
        As for `from_scipy`. ``"auto"`` keeps A's own row chunks if they are neither tiny
        nor too large, and can be shared out evenly.

    Returns
    -------
    dask.array.Array
        The same values, persisted in row blocks. The matrix keeps its statistics through
        ``persist()``, ``astype``, and scaling by a number or by `scale`.

    Examples
    --------
    >>> import numpy as np, scipy.sparse
    >>> import dask_distspmm as dsp
    >>> A = dsp.prepare(2 * scipy.sparse.eye_array(3))
    >>> (A @ (A @ np.ones(3))).compute()
    array([4., 4., 4.])
    """
    check_chunks(chunks)
    A = as_matrix(A, "prepare")
    return with_grids_of(A, prepared_in(A, chunks, dense_zeros=False))


@off_the_pool()
def prepared_in(A: da.Array, chunks: _Chunks, dense_zeros: bool = True) -> da.Array:
    """`prepare`, for a Dask matrix and valid ``chunks``.

    With ``dense_zeros``, the zeros of a dense chunk are stored, so that they multiply a
    NaN in B as they would in ``A @ B``.
    """
    cluster, operand = cluster_state(futures_of(A)), Operand.of(A)
    form = Form.of(A)._replace(on_device=operand.on_device)
    blocks, workers = _rebalanced(operand, cluster, form, chunks, dense_zeros)

    def needs(sizes: Sequence[int]) -> dict[Any, Any]:
        fit = fits_a_worker(np.bincount(workers, sizes).max(), form.dtype, cluster)
        return _needed_rows_by_share(blocks, workers, cluster) if fit else {}

    model = chunks if isinstance(chunks, tuple) else None
    ancestors = ancestors_after(operand, NO_PLACES)
    return with_statistics(blocks, form, needs, model, ancestors)


def with_statistics(
    blocks: da.Array,
    form: Form,
    needs: Callable[[Sequence[int]], dict[Any, Any]] | None = None,
    model: tuple[int, ...] | None = None,
    ancestors: tuple[Ancestor, ...] = (),
) -> da.Array:
    """Gather the statistics of persisted row blocks, and return a prepared matrix.

    ``needs`` takes each block's nonzero count, and returns `Matrix.needs`. ``model`` and
    ``ancestors`` go into the matrix's `History`.
    """
    footprints, tidy = zip(*_compute_per_block(blocks, _block_statistics), strict=True)
    sizes = tuple(footprint.nnz for footprint in footprints)
    matrix = Matrix(
        {(i, 0): footprint for i, footprint in enumerate(footprints)},
        needs(sizes) if needs else {},
        History(blocks.name, tidy, sizes, model or blocks.chunks[0], ancestors),
        None if all(tidy) else blocks.name,
    )
    return prepared(dict(blocks.dask), matrix, blocks.chunks, form)


def prepared(
    blocks: dict[Any, Any], matrix: Matrix, chunks: Any, form: Form
) -> da.Array:
    """The Dask array of a prepared matrix, from its chunks or their futures by key."""
    assert matrix.history
    return form.array(matrix.history.name, MatrixLayer(blocks, matrix), chunks)


def rebalanced_for(operand: Operand, cluster: ClusterState) -> Operand:
    """The matrix in the blocks that `prepare` would make for ``cluster``, on the host."""
    return Operand.of(_rebalanced(operand, cluster, _on_host(operand))[0])


def collected(operand: Operand) -> Any:
    """The whole matrix, as SciPy's CSR on the client."""
    return scipy.sparse.vstack(
        _compute_per_block(_block_rows(operand), identity), "csr"
    )


def _new_name(step: str) -> str:
    return f"spmm-{step}-{uuid.uuid4().hex}"


def _block_rows(operand: Operand, dense_zeros: bool = True) -> da.Array:
    """The matrix as checked CSR blocks of full width, in the row chunks that it has."""
    source, blocks = checked_blocks(operand, dense_too=True, dense_zeros=dense_zeros)
    name, chunks = _new_name("rows"), (operand.chunks[0], (operand.shape[1],))
    on_host = {i: Task(None, Block.to_host, block) for i, block in blocks.items()}
    layer, rows = rechunk_tasks(name, on_host, operand.chunks, chunks)
    for index, block in rows.items():
        layer[(name, *index)] = Task((name, *index), Block.to_scipy, block)
    return _on_host(operand).array(name, layer, chunks, source)


def _on_host(operand: Operand) -> Form:
    return Form(computing_dtype(operand.dtype))


def _compute_per_block(array: da.Array, function: Callable[[Any], Any]) -> list[Any]:
    chunks = (TaskRef((array.name, i, 0)) for i in range(array.numblocks[0]))
    work = [Task(None, function, chunk) for chunk in chunks]
    return run_all(_new_name("statistics"), work, Operand.of(array))


def _rebalanced(
    operand: Operand,
    cluster: ClusterState,
    form: Form,
    chunks: _Chunks = "auto",
    dense_zeros: bool = True,
) -> tuple[da.Array, list[int]]:
    """Recut the matrix into even row blocks, and persist each on its worker.

    Returns the persisted array, and the worker of each block.
    """
    block_rows = _block_rows(operand, dense_zeros).persist()
    shapes, rows, before = zip(*_compute_per_block(block_rows, _profile), strict=True)
    if len(widths := {width for _, width in shapes}) > 1:
        raise ValueError(f"chunks don't line up: rows have {sorted(widths)} columns")
    tops = np.cumsum([0, *(height for height, _ in shapes)])
    above = np.cumsum([0, *(counts[-1] for counts in before)])
    profile = (
        np.concatenate([r + top for r, top in zip(rows, tops, strict=False)]),
        np.concatenate([b + n for b, n in zip(before, above, strict=False)]),
    )
    given = tuple(np.diff(tops).tolist())
    if isinstance(chunks, tuple):
        lengths = _heights_like(profile, chunks, form.dtype.itemsize, cluster)
    else:
        lengths = _block_heights(profile, given, form.dtype.itemsize, cluster, chunks)
    workers = assigned(nonzeros_of(lengths, *profile), cluster.ranks)
    old = {
        (i, 0): Task(None, Block.of_valid_csr, TaskRef((block_rows.name, i, 0)))
        for i in range(len(given))
    }
    chunked, wanted = (given, tuple(widths)), (lengths, tuple(widths))
    layer, new = rechunk_tasks(_new_name("cut"), old, chunked, wanted, copy=True)
    name = f"{PREPARED}-{uuid.uuid4().hex}"
    for (i, _), block in new.items():
        pin = cluster.pin(workers[i], stays=True)
        layer[name, i, 0] = pinned_task((name, i, 0), pin, form.chunk, block)
    return form.array(name, layer, wanted, block_rows).persist(), workers


def _block_heights(
    profile: Profile,
    given: tuple[int, ...],
    itemsize: int,
    cluster: ClusterState,
    chunks: str | int,
) -> tuple[int, ...]:
    """Choose the heights of the blocks, for a matrix that has the ``given`` ones now.

    On "auto" those are kept if they are good enough, since they may follow the graph's
    structure, or be meant for a wide result.
    """
    lengths = block_lengths(profile, itemsize, chunks, cluster, least=1)
    if chunks != "auto":
        return lengths
    height, takers = sum(given), len(cluster.addresses) or CPU_COUNT
    bounds = block_bounds(height, itemsize, cluster)
    sizes = nonzeros_of(given, *profile)
    tiny = sizes.sum() + height < len(given) * LEAST_NONZEROS / 4
    if tiny and len(given) != len(lengths):
        return lengths
    fullest = np.bincount(assigned(sizes, takers), sizes).max()
    even = fullest < UNEVEN * sizes.sum() / takers
    if even and max(given) <= bounds.rows and sizes.max() <= bounds.nonzeros:
        return given
    if len(given) <= len(lengths):
        return lengths
    bounds = bounds._replace(rows=min(bounds.rows, max(given)))
    parts = math.ceil(len(lengths) / takers) * takers
    return bounded_lengths(*profile, parts, bounds, takers)


def _heights_like(
    profile: Profile, model: tuple[int, ...], itemsize: int, cluster: ClusterState
) -> tuple[int, ...]:
    """Heights of blocks with equal nonzeros, for a matrix that was cut as ``model``.

    If the model has more blocks than are needed, the result has as many, and none taller.
    """
    needed = len(block_lengths(profile, itemsize, "auto", cluster, least=1))
    bounds, parts = block_bounds(sum(model), itemsize, cluster), max(needed, len(model))
    if len(model) > needed:
        bounds = bounds._replace(rows=min(bounds.rows, max(model)))
    return bounded_lengths(*profile, parts, bounds, takers=parts)


def fits_a_worker(nonzeros: float, dtype: np.dtype[Any], cluster: ClusterState) -> bool:
    """Whether one task can hold so many nonzeros. If not, products work in batches."""
    return nonzeros * (4 + dtype.itemsize) <= usable(min(cluster.memory))


def _needed_rows_by_share(
    blocks: da.Array, workers: Sequence[int], cluster: ClusterState
) -> dict[Any, Any]:
    """For each worker's share of the blocks, a future of the rows of B that it needs."""
    if len(cluster.addresses) < 2:
        return {}
    shares = defaultdict(list)
    for i, worker in enumerate(workers):
        shares[worker].append((i, 0))
    name, layer = _new_name("needs"), {}
    for worker, share in shares.items():
        key, own = (name, worker), (TaskRef((blocks.name, *i)) for i in share)
        layer[key] = pinned_task(key, cluster.pin(worker), rows_needed, *own)
    graph = on_top(name, layer, Operand.of(blocks))
    persisted = dask.persist(*(Result(key, graph, layer=name) for key in layer))
    futures = [futures_of(needs)[0] for needs in persisted]
    wait(futures)
    return dict(zip(map(tuple, shares.values()), futures, strict=True))


def rows_needed(*chunks: Any) -> RowSet:
    """The rows of B that these blocks multiply: the columns in which they have entries."""
    blocks = [Block.of_valid_csr(chunk) for chunk in chunks]
    width, on_device = blocks[0].shape[1], blocks[0].on_device
    return halo.needs(blocks, [0] * len(blocks), width, on_device)


def _profile(block_row: Any) -> _Profile:
    return block_row.shape, *sample_profile(block_row.indptr.astype("i8"))


def footprint_of(chunk: Any) -> Footprint:
    block = Block.of_valid_csr(chunk).to_host()
    return Footprint.of(block.indptr, block.indices, block.shape[1])


def _block_statistics(chunk: Any) -> tuple[Footprint, bool]:
    """A block's footprint, and whether its entries are sorted and distinct."""
    host = on_host(chunk)
    return footprint_of(host), bool(host.has_canonical_format)
