"""The kernel for a matrix that is reused, on one thread, beside MKL's best."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from benchmarks import mkl
from benchmarks.matrices import walk
from benchmarks.timing import (
    Times,
    by_scipy,
    check,
    medians,
    operand,
    report,
    speedup,
    table,
)
from dask_distspmm.kernels import cpu
from dask_distspmm.kernels.blocks import Block, to_block
from dask_distspmm.kernels.cpu.panels import Panels, panels_of

OURS, ROWS, MKL, COPY, INSPECTING = "ours", "as CSR", "MKL", "copy", "inspecting"
#: A's values and type. A walk's rows each have one value, which tuning stores only once.
CASES = [("Random walks", "f4"), ("Random values", "f8")]


def _with_values(M: sp.csr_array, values: str, dtype: str) -> sp.csr_array:
    A = M.copy()
    A.data = operand(M.nnz, 1, dtype)[:, 0]
    if values == "Random walks":
        A.data[:] = 1
        A = walk(A)
    arrays = (A.data.astype(dtype), A.indices.astype("i4"), A.indptr.astype("i4"))
    return sp.csr_array(arrays, A.shape)


def _used(block: Block, B: np.ndarray, out: np.ndarray, products: int) -> Any:
    """The block after so many products. The second one tunes it."""
    form = cpu.Repeated(block, None, B.dtype, B.shape[1])
    for _ in range(products):
        form.times(B, out)
    return form


def _times(A: sp.csr_array, columns: int, repeats: int) -> tuple[Times, str]:
    """All contenders read one B and write one C, which start on cache lines."""
    B, out = (cpu.empty((length, columns), A.dtype) for length in A.shape[::-1])
    B[:], block = operand(*B.shape, A.dtype), to_block(A)
    tuned, plain = (_used(block, B, out, products) for products in (2, 0))
    plain.rule = None
    forms = {OURS: tuned, ROWS: plain}
    if mkl.library():
        forms[MKL] = mkl.Inspected(A, columns)
    # A copy reads and writes, so this moves as many bytes as A, B and C have.
    halves = np.ones((2, (block.nbytes + B.nbytes + out.nbytes) // 2), "u1")
    expected = by_scipy(A, B)
    for name, form in forms.items():
        out[:] = np.nan
        form.times(B, out)
        check(name, out, expected)
    contenders = {name: partial(form.times, B, out) for name, form in forms.items()}
    times = medians({**contenders, COPY: partial(np.copyto, *halves)}, repeats)
    times[INSPECTING] = 0
    if (rule := tuned.form_for(B.dtype, columns)).suits(block):
        times |= medians({INSPECTING: partial(panels_of, block, rule, None)}, 1)
    return times, _note(times, isinstance(tuned.form, Panels))


def _note(times: Times, has_panels: bool) -> str:
    """Each time over that of `COPY`, and how many products repay the tuning."""
    copies = (f"{times[x] / times[COPY]:.1f}" for x in (OURS, ROWS, MKL) if x in times)
    note, gain = f"in copies: {', '.join(copies)}", times[ROWS] - times[OURS]
    if not (cost := times[INSPECTING]):
        return note
    repaid = f"repaid after {cost / gain:.0f}" if gain > 0 else "never repaid"
    outcome = repaid if has_panels else "and keeps CSR"
    return f"{note}; inspecting takes {cost / times[ROWS]:.1f} products, {outcome}"


def run(matrices: Mapping[str, Any], repeats: int, widths: Sequence[int]) -> None:
    rows, peers = [], [MKL, ROWS] if mkl.library() else [ROWS]
    for values, dtype in CASES:
        given = {name: _with_values(M, values, dtype) for name, M in matrices.items()}
        for columns in widths:
            case, times, notes = f"{values}, {np.dtype(dtype)}", {}, {}
            for name, A in given.items():
                times[name], notes[name] = _times(A, columns, repeats)
            report(f"{case}, {columns} columns", times, [], 2, notes)
            rows.append(
                [case, columns, *(speedup(times.values(), OURS, x) for x in peers)]
            )
    headings = {MKL: "Against MKL", ROWS: "Against our untuned kernel"}
    table(["The tuned kernel", "Columns", *map(headings.get, peers)], rows)
