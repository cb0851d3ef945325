"""`sddmm` and `softmax`: the scores and weights of attention over a graph's edges.

Both give new values to a matrix's stored entries. The lazy versions are here, and those
for a rank's share inside `spmd` are in `runtime.spmd.weighted`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
from dask.blockwise import blockwise
from dask.tokenize import tokenize

from dask_distspmm.array.blockwise import (
    Form,
    as_our_matrix,
    check_dense,
    check_sizes,
    holds_sparse,
    meta_or_self,
    revalued,
)
from dask_distspmm.array.elementwise import apply
from dask_distspmm.array.matmul import matmul, plain_array
from dask_distspmm.compat import dask_private
from dask_distspmm.kernels.backends import backend, is_on_device, namespace
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import computing_dtype, is_sparse
from dask_distspmm.kernels.rows import Rows, TileFormat
from dask_distspmm.runtime.contraction import Contraction
from dask_distspmm.runtime.lazy import steps
from dask_distspmm.runtime.lazy.graph import build
from dask_distspmm.runtime.lazy.sddmm import Sampled
from dask_distspmm.runtime.matrix import ours
from dask_distspmm.runtime.operands import Operand
from dask_distspmm.runtime.options import Options
from dask_distspmm.runtime.spmd import weighted
from dask_distspmm.runtime.spmd.operations import softmax_dtype
from dask_distspmm.runtime.spmd.share import Share

_DENSE_SCORES = (
    "softmax takes a sparse matrix, since in a dense one nothing tells a score of zero "
    "from an absent entry: pass E * scores, where the sparse E has a one for each edge"
)


def sddmm(A: Any, X: Any, Y: Any) -> Any:
    """Compute ``A[i, j] * (X[i] @ Y[j])`` for each stored entry of A, lazily.

    This is the sampled dense-dense matrix product. The rows of Y travel as they would for
    ``A @ Y``, and the dense matrix ``X @ Y.T`` is never made.

    Parameters
    ----------
    A : Dask array of sparse chunks, or a sparse matrix in memory
        Inside `spmd`, it may be a rank's share. X and Y are then that rank's rows, and
        may be tensors.
    X, Y : dense matrices of equal width
        X has a row for each row of A, and Y a row for each column of A. Inside `spmd`
        both may have the shape (rows, heads, features). Each entry then has a score for
        each head, and a product takes a dense operand with as many heads.

    Returns
    -------
    dask.array.Array
        A matrix with A's chunks and stored entries, even where the value is zero. If A
        is prepared, it keeps A's statistics.

    Examples
    --------
    >>> import numpy as np, scipy.sparse
    >>> import dask_distspmm as dsp
    >>> A, X = scipy.sparse.csr_array([[0, 1], [2, 0]]), np.array([[1, 2], [3, 4]])
    >>> dsp.sddmm(A, X, X).compute().toarray()
    array([[ 0, 11],
           [22,  0]])
    """
    if isinstance(A, Share):
        return weighted.sddmm(A, X, Y)
    check_sizes(A := as_our_matrix(A, "sddmm"))
    X, Y = _dense(X, "X"), _dense(Y, "Y")
    weighted.check_factors(X, Y)
    sides = ("X", X, A.shape[0], "rows"), ("Y", Y, A.shape[1], "columns")
    for name, x, length, unit in sides:
        if len(x) != length:
            raise ValueError(
                f"{name} has {len(x)} rows, but the matrix has {length} {unit}"
            )
    if not X.shape[1]:  # the kernels take no empty rows
        X, Y = (np.zeros_like(meta_or_self(x), shape=(len(x), 1)) for x in (X, Y))
    if A.numblocks[1] > 1 and Operand.of(A).untransposed()[1]:
        return _sddmm(A.T, Y, X).T
    return _sddmm(A, X, Y)


def _dense(x: Any, name: str) -> Any:
    x = plain_array(x)
    if not (isinstance(x, da.Array) or is_on_device(x) or is_sparse(x)):
        x = np.asanyarray(x)
    check_dense(x, name)
    return x


def _in_rows(x: Any, rows: tuple[int, ...] | None) -> da.Array:
    """A dense matrix in chunks of full width, with the heights ``rows``.

    If ``rows`` is None, a Dask array keeps the heights that it has.
    """
    chunks = (rows, (x.shape[1],))
    if not isinstance(x, da.Array):
        # To name it by its hash would take longer than sddmm.
        return da.from_array(x, (rows or "auto", -1), name=False, asarray=False)
    if x.size:
        return x.rechunk(chunks, method="tasks")
    return da.zeros_like(x, chunks=(rows or -1, -1))  # Dask wouldn't rechunk it


def _sddmm(A: da.Array, X: Any, Y: Any) -> da.Array:
    by_rows, own = A.numblocks[1] == 1, Form.of(A)
    X, Y = _in_rows(X, A.chunks[0]), _in_rows(Y, None if by_rows else A.chunks[1])
    if by_rows:
        operands = (Operand.of(A), False, Operand.of(Y), 0, 0)
        product = Contraction(*operands, left=Operand.of(X), as_matrix=own.as_matrix)
        options = Options.resolve({"move": "rows", "wire": "exact"})
        return ours(build(product, options))
    on_device = any(Operand.of(x).on_device for x in (A, X, Y))
    dtype = computing_dtype(np.result_type(A.dtype, X.dtype, Y.dtype))
    form = Form(dtype, own.as_matrix, on_device)
    name = f"sddmm-{tokenize(A.name, X.name, Y.name)}"
    pairs = (A.name, "ij", X.name, "ik", Y.name, "jk")
    numblocks = {x.name: x.numblocks for x in (A, X, Y)}
    layer = blockwise(_Sampler(A.dtype, form), name, "ij", *pairs, numblocks=numblocks)
    return form.array(name, layer, A.chunks, A, X, Y)


@dataclass(frozen=True, eq=False)
class _Sampler:
    """The task of `sddmm` for one block, if A has several block columns."""

    dtype: np.dtype[Any]
    form: Form
    keeps_pattern = True

    def __call__(self, chunk: Any, X: list[Any], Y: list[Any]) -> Any:
        form = self.form
        layout = TileFormat(0, (X[0].shape[1],), form.dtype, form.on_device)
        block = form.block(chunk, self.dtype)
        block = Sampled.beside(block, X[0], layout, form.as_matrix)
        rows = Rows(Y, [(0, block.shape[1])], block.shape[1], layout)
        output = steps.Output(form.dtype, 0, form.on_device)
        return steps.multiply_at_once([block], [0], rows, output)


def softmax(A: Any) -> Any:
    """Compute the softmax of each row, over its stored entries, lazily.

    An absent entry stays absent, and a stored zero counts as a score. The row's largest
    score is subtracted first, so large scores don't overflow.

    Parameters
    ----------
    A : Dask array of sparse chunks, or a sparse matrix in memory
        Inside `spmd`, it may be a rank's share, such as `sddmm` returns. Each head then
        has its own softmax.

    Returns
    -------
    dask.array.Array
        A matrix of floats with A's chunks and stored entries. If A is prepared, it keeps
        A's statistics.

    Examples
    --------
    >>> import scipy.sparse
    >>> import dask_distspmm as dsp
    >>> dsp.softmax(scipy.sparse.csr_array([[9000, 9000], [0, -4]])).compute().toarray()
    array([[0.5, 0.5],
           [0. , 1. ]])
    """
    if isinstance(A, Share):
        return weighted.softmax(A)
    if isinstance(A, da.Array) and not holds_sparse(A):
        if not Operand.of(A).may_hide_sparse_chunks():
            raise TypeError(_DENSE_SCORES)
        A = A.map_blocks(_sparse_scores, meta=dask_private.meta_of(A))
    A = as_our_matrix(A, "softmax")
    form = Form.of(A, dtype=softmax_dtype(A.dtype))
    if A.numblocks[1] == 1:
        return revalued("softmax", _softmax, form, A)
    check_sizes(A)
    ones = da.ones((A.shape[1], 1), dtype=form.dtype, chunks=(A.chunks[1], 1))
    largest = matmul(A, ones, reduce="max", wire="exact")
    powers = apply("softmax", _power, [A, largest], A.shape, True, checks=False)
    return powers / powers.sum(axis=1, keepdims=True)


def _sparse_scores(chunk: Any) -> Any:
    if not is_sparse(chunk):
        raise TypeError(_DENSE_SCORES)
    return chunk


def _power(scores: Any, largest: Any) -> Any:
    with np.errstate(all="ignore"):
        return namespace(scores).exp(scores - largest)


def _softmax(block: Block) -> Any:
    return backend(block.on_device).softmax(block)
