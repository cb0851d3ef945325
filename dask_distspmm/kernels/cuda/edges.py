"""Products in other semirings, the gradients of extremes, `sddmm` and softmax on a GPU.

Each kernel is first compared with the CPU's on a `trial`. cuSPARSE has no equivalent of
most of them. So if one fails, the CPU's kernel does its work, on copies.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from dask_distspmm.kernels import algebra, cpu
from dask_distspmm.kernels.backends import on_host
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cuda import choice, own
from dask_distspmm.kernels.cuda.arrays import check_arithmetic, to_block, to_device
from dask_distspmm.kernels.cuda.choice import trial
from dask_distspmm.kernels.cuda.launch import kernel, launch
from dask_distspmm.kernels.cuda.own import Variant
from dask_distspmm.kernels.cuda.soundness import is_sound
from dask_distspmm.kernels.cuda.tiles import tiles_in
from dask_distspmm.kernels.rows import Rows, TileFormat


def semiring_product(
    block: Block,
    offset: int,
    rows: Rows,
    out: Any,
    accumulate: bool,
    reduce: str,
    combine: str,
) -> Any:
    """As `own.multiply`, for every semiring but the plain sum of products."""
    variant = Variant.of(block, offset, rows, out)
    name = reduce if combine == "multiply" else f"{reduce}-{combine}"
    if is_sound(name, variant, functools.partial(_check_product, reduce, combine)):
        return own.multiply(block, offset, rows, out, accumulate, reduce, combine)
    product = functools.partial(
        cpu.multiply, accumulate=accumulate, reduce=reduce, combine=combine
    )
    return _in_place_on_the_host(product, block, offset, rows, out)


def sample(
    block: Block, offset: int, rows: Rows, left: Any, out: Any, team: Any = None
) -> Any:
    check_arithmetic(out.dtype)
    if not (block.nnz and any(len(view) for view in rows.views)):
        return 0
    if is_sound("sddmm", _sddmm_variant(block, offset, rows, left), _check_sample):
        return _sample(to_block(block), offset, rows, left, out)
    return _in_place_on_the_host(cpu.sample, block, offset, rows, left, out)


def extreme_gradients(block: Block, X: Any, result: Any, gradient: Any) -> list[Any]:
    operands = (block, X, result, gradient)
    variant = Variant(X.dtype, block.indices.dtype, X.itemsize)
    if is_sound("gradients", variant, _check_gradients):
        return _gradients(*operands)
    return [to_device(x) for x in cpu.extreme_gradients(*map(_to_host, operands))]


def softmax(block: Block) -> Any:
    """As `cpu.softmax`.

    Each row's maximum and sum are computed as products with a 1 x 1 matrix of ones, so
    that long rows are cut into segments too.
    """
    if not block.nnz:
        return block.data.copy()
    height, dtype = block.shape[0], block.data.dtype
    column = cupy.zeros(block.nnz, block.indices.dtype)
    lines = Block(block.indptr, column, block.data, (height, 1))
    one, found = Rows.of(cupy.full((1, 1), 1, dtype)), cupy.empty((height, 1), dtype)
    rows = block.entry_rows()
    semiring_product(lines, 0, one, found, False, "max", "multiply")
    values = cupy.exp(block.data - found[rows, 0])
    choice.multiply(algebra.with_values(lines, values), 0, one, found, False)
    return values / found[rows, 0]


def _sddmm_variant(block: Block, offset: int, rows: Rows, left: Any) -> Variant:
    """The variant of the `sddmm` kernel for these operands."""
    variant = Variant.of(block, offset, rows, left)
    return variant._replace(size=min(variant.size, 16), is_narrow=False)


def _sample(block: Block, offset: int, rows: Rows, left: Any, out: Any) -> Any:
    tiles, row_bytes = tiles_in(rows, out.dtype), left.shape[1] * out.itemsize
    size = _sddmm_variant(block, offset, rows, left).size
    options = own.macros(out.dtype, block.indices.dtype, size)
    addresses, *strided, used = own.locate(block, offset, tiles, rows.wanted)
    entries = (block.indptr, block.indices, out, addresses, block.shape[0], block.nnz)
    function = kernel("edges.cu", "sample", options)
    launch(function, block.nnz, 1, *entries, *strided, left, row_bytes // size)
    return used


def _gradients(block: Block, X: Any, result: Any, gradient: Any) -> list[Any]:
    shares = gradient.copy()
    of_values, of_X = cupy.empty(block.nnz, X.dtype), cupy.empty(X.shape, X.dtype)
    passes: list[tuple[Any, ...]] = [
        ("share_out", block, shares.size),
        ("to_values", block, block.nnz, of_values, block.nnz),
        ("to_rows", block.transposed(), X.size, of_X),
    ]
    for name, terms, threads, *outputs in passes:
        options = own.macros(X.dtype, terms.indices.dtype, X.itemsize)
        arrays = (terms.indptr, terms.indices, terms.data, terms.shape[0], X.shape[1])
        function = kernel("edges.cu", name, options)
        launch(function, threads, 1, *arrays, X, result, shares, *outputs)
    return [of_values, of_X]


def _to_host(x: Any) -> Any:
    """Copy a `Rows`, a `Block` or an array to the host. Anything else is returned as is."""
    if isinstance(x, Rows):
        layout = TileFormat(0, x.layout.panel, x.layout.dtype)
        return Rows([*map(_to_host, x.views)], x.spans, x.total, layout, x.wanted)
    return x.to_host() if isinstance(x, Block) else on_host(x)


def _in_place_on_the_host(function: Callable[..., int], *operands: Any) -> int:
    """Run a CPU kernel on copies, and copy back its last operand, which it changes."""
    copies = [_to_host(x) for x in operands]
    used = function(*copies)
    operands[-1][...] = to_device(copies[-1])
    return used


def _compare(result: Any, expected: np.ndarray, used: int = 0, nnz: int = 0) -> None:
    if used != nnz or not np.allclose(result.get(), expected, 1e-5, 1e-4):
        raise ArithmeticError("its result differs from the CPU's")


def _on_the_cpu(block: Block, dense: Any, reduce: str, combine: str) -> np.ndarray:
    out = np.empty((block.shape[0], dense.shape[1]), dense.dtype)
    operands = (block.to_host(), 0, Rows.of(dense.get()), out)
    cpu.multiply(*operands, accumulate=False, reduce=reduce, combine=combine)
    return out


def _check_product(reduce: str, combine: str, variant: Variant) -> None:
    block, dense, steps = trial(variant)
    expected, used = _on_the_cpu(block, dense, reduce, combine), 0
    out = cupy.full(expected.shape, np.nan, variant.dtype)
    for n, rows in enumerate(steps):
        used += int(own.multiply(block, 0, rows, out, n > 0, reduce, combine))
    _compare(out, expected, used, block.nnz)


def _check_sample(variant: Variant) -> None:
    block, dense, steps = trial(variant)
    left, out = dense[: block.shape[0]], block.data.copy()
    expected = block.to_host().data
    cpu.sample(block.to_host(), 0, Rows.of(dense.get()), left.get(), expected)
    used = sum(int(_sample(block, 0, rows, left, out)) for rows in steps)
    _compare(out, expected, used, block.nnz)


def _check_gradients(variant: Variant) -> None:
    block, dense, _ = trial(variant)
    result = to_device(_on_the_cpu(block, dense, "max", "multiply"))
    operands = (block, dense, result, dense[: len(result)])
    expected = cpu.extreme_gradients(*map(_to_host, operands))
    for pair in zip(_gradients(*operands), expected, strict=True):
        _compare(*pair)
