"""Vectors against a basis, by cuBLAS."""

from __future__ import annotations

from typing import Any

import numpy as np

from dask_distspmm.kernels.cuda.arrays import to_device


def inner_products(basis: Any, block: Any) -> np.ndarray:
    return (basis @ block.conj().T).get().conj()


def subtract_parts(basis: Any, block: Any, parts: np.ndarray) -> None:
    block -= to_device(parts.T) @ basis
