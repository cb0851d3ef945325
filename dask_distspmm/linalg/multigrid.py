"""``preconditioner="amg"``: V-cycles on one hierarchy of the whole matrix.

The first rank builds it, and hands each rank its rows of every level. A coarse row stays on
the rank that has the fine row, until a level is so small that the first rank takes it all.
Each matrix of the hierarchy gets a `LocalMatrix`, so a cycle is made of a loop's products.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dask_distspmm.comm.all_to_all import objects_to_all
from dask_distspmm.kernels import algebra
from dask_distspmm.kernels.backends import backend, mover
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import floating
from dask_distspmm.linalg import hierarchy
from dask_distspmm.linalg.spaces import double_of
from dask_distspmm.plan import halo
from dask_distspmm.plan.layout import Layout
from dask_distspmm.runtime.local import LocalMatrix, stacked
from dask_distspmm.runtime.resources import spare_bytes
from dask_distspmm.runtime.spmd.share import Context, Share, context_of, kept_by_all

#: A level with fewer nonzeros for each rank goes to rank 0, since its messages would take
#: longer than its products.
_LEAST_SHARED = 10_000
#: What a cycle holds for each column, over all levels, in vectors as long as A.
CYCLE_VECTORS = 8


class _Rows(NamedTuple):
    """One rank's rows of one matrix of the hierarchy."""

    block: Block
    layout: Layout


class _Levels:
    """A rank's part of the hierarchy, kept with A. Making it is a collective."""

    def __init__(self, A: Share, dtype: np.dtype[Any], room: float) -> None:
        context = context_of(A)
        nnz = A.allreduce(sum(block.nnz for block in context.blocks))
        hierarchy.check_size(int(nnz), A.shape[1], A.dtype, room)
        A.progress("building the levels of multigrid")
        rows, weights = _build_and_scatter(context, dtype)
        #: The smoother's weights, for each level.
        self.weights = [*map(mover(context.local.on_device), weights)]
        #: In order: P0, A1, P1, A2, ..., with the coarsest inverse in place of the last
        #: A.
        self.matrices = [*zip(_local_matrices(context, rows), rows, strict=True)]
        sizes = (sys.getsizeof(x) + own.block.nbytes for x, own in self.matrices)
        self.frozen_bytes = sum(sizes) + sum(x.nbytes for x in weights)

    @property
    def nbytes(self) -> int:
        """The bytes held, counting the kernels' copies that are made on first use."""
        forms = (max(x.grown_bytes(), rows.block.nbytes) for x, rows in self.matrices)
        return int(self.frozen_bytes + sum(forms))


def _build_and_scatter(
    context: Context, dtype: np.dtype[Any]
) -> tuple[list[_Rows], list[np.ndarray]]:
    """Gather A on rank 0, build the hierarchy there, and return this rank's part."""
    comm, local = context.comm, context.local
    parts: list[Any] = [None] * comm.count
    parts[0] = [block.to_host() for block in context.blocks]
    parts = objects_to_all(comm, "is gathering A for multigrid", parts)
    if comm.rank == 0:
        whole = algebra.canonical(stacked([*itertools.chain(*parts)]))
        whole = Block.of(
            whole.indptr,
            whole.indices.astype("i4", copy=False),
            whole.data,
            whole.shape,
        )
        del parts
        eps = float(np.finfo(floating(local.dtype)).eps)
        eps = max(eps, float(np.finfo(dtype).eps))
        matrix = algebra.cast(whole, double_of(local.dtype)).to_scipy()
        parts = _split_among_ranks(
            hierarchy.hierarchy_of(matrix, eps), local.layout.rows, dtype
        )
    return objects_to_all(comm, "is handing out the levels of multigrid", parts)[0]


def _split_among_ranks(
    built: hierarchy.Hierarchy, bounds: tuple[int, ...], dtype: np.dtype[Any]
) -> list[tuple[list[_Rows], list[np.ndarray]]]:
    """For each rank: its rows of every matrix, and of every level's weights."""
    ranks, real = len(bounds) - 1, np.finfo(dtype).dtype
    parts: list[Any] = [([], []) for _ in range(ranks)]

    def rounded(x: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):  # then the solver says that it has failed
            return x.astype(dtype if x.dtype.kind == "c" else real, copy=False)

    def add(matrix: Any, layout: Layout) -> None:
        block = Block.of_valid_csr(matrix)
        for (rows, _), span in zip(parts, itertools.pairwise(layout.rows), strict=True):
            own = block.rows(*span)
            rows.append(_Rows(algebra.copied(own, rounded(own.data)), layout))

    below = [*(level.A for level in built.levels[1:]), built.bottom]
    for level, matrix in zip(built.levels, below, strict=False):
        for (_, weights), span in zip(parts, itertools.pairwise(bounds), strict=True):
            weights.append(rounded(level.weights[slice(*span)]).copy())
        coarse = tuple(int(np.count_nonzero(level.is_coarse[:top])) for top in bounds)
        if matrix.nnz < _LEAST_SHARED * ranks:
            coarse = (0, *[coarse[-1]] * ranks)
        add(level.P, Layout(bounds, coarse))
        bounds = coarse
        if matrix is not built.bottom:
            add(matrix, Layout(bounds, bounds))
    add(built.bottom, Layout(bounds, bounds))
    return parts


def _local_matrices(context: Context, matrices: Sequence[_Rows]) -> list[LocalMatrix]:
    """Plan each matrix's halo, and make its `LocalMatrix`. A collective."""
    comm, local = context.comm, context.local
    own = [halo.needs([x.block], [0], x.block.shape[1], False) for x in matrices]
    needs = objects_to_all(comm, "is planning multigrid's halos", [own] * comm.count)
    names = ("nodes", "on_device", "narrow", "overlaps", "may_map")
    settings = {name: getattr(local, name) for name in names} | {"expected": 0}
    return [
        LocalMatrix.direct(
            comm.rank,
            {rank: each[n] for rank, each in enumerate(needs)},
            settings | {"layout": layout, "dtype": block.data.dtype},
        )
        for n, (block, layout) in enumerate(matrices)
    ]


class Multigrid:
    """One V-cycle, with one step of damped Jacobi on the way down and one on the way up.

    So it is symmetric and definite if A is. Making it and calling it are collectives.
    """

    def __init__(self, A: Share, dtype: np.dtype[Any], room: float) -> None:
        """``room`` is the host memory that rank 0 may use to build the hierarchy."""
        make = functools.partial(_Levels, A, dtype, room)
        kept, context = kept_by_all(A, (Multigrid, dtype), make), context_of(A)
        *shares, self.bottom = [
            Share(
                Context(local, [rows.block], context.comm, context.watch, context.team)
            )
            for local, rows in kept.matrices
        ]
        each = ([A, *shares[1::2]], kept.weights, shares[::2])
        self.levels = [(A, w, P, P.T) for A, w, P in zip(*each, strict=False)]
        self.kernels, self.nbytes = backend(context.local.on_device), kept.nbytes
        self.spare = spare_bytes()

    def __call__(self, B: Any, depth: int = 0) -> Any:
        """An approximation of ``inv(A) @ B``, for a matrix B in C order."""
        if depth == len(self.levels):
            return self.bottom @ B
        A, weights, P, R = self.levels[depth]
        kernels, X = self.kernels, self.kernels.empty(B.shape, B.dtype, self.spare)
        kernels.weigh_rows(X, B, weights)
        residual = A @ X
        X += P @ self(R @ np.subtract(B, residual, out=residual), depth + 1)
        kernels.smooth(X, B, A @ X, weights)
        return X
