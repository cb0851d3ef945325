"""Gram-Schmidt against a basis for each column, by cuBLAS. Small arrays are on the host."""

from __future__ import annotations

from typing import Any

import cupy
import numpy as np

from dask_distspmm.kernels.cuda.arrays import to_device
from dask_distspmm.kernels.cuda.cg import column_dots


def basis_dots(bases: Any, counts: np.ndarray, W: Any) -> np.ndarray:
    dots = cupy.zeros(
        (2, len(counts), int(counts.max())), np.result_type(W.dtype, "f8")
    )
    for n, count in enumerate(counts.tolist()):
        if count > 0:
            pair = cupy.concatenate([W[None, :, n], bases[n, count - 1 : count]])
            dots[:, n, :count] = pair.conj() @ bases[n, :count].T
    return dots.get().conj()


def extend_bases(
    bases: Any, counts: np.ndarray, W: Any, scales: np.ndarray, parts: np.ndarray
) -> np.ndarray:
    W *= to_device(scales)
    moved = to_device(parts, W.dtype)
    for n, count in enumerate(counts.tolist()):
        if count < 0:
            W[:, n] = 0
            continue
        if count:
            W[:, n] -= moved[n, :count] @ bases[n, :count]
        bases[n, count] = W[:, n]
    wide = W.astype(np.result_type(W.dtype, "f8"), copy=False)
    return column_dots(wide, wide)
