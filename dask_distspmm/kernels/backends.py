"""Which kernels run: `cpu` on NumPy chunks, or `cuda` on CuPy chunks.

Both packages export the same functions, which `cpu` documents. Row numbers and
`RowSet` are on the host for either; the values of blocks, tiles and sums are not.
"""

from __future__ import annotations

import importlib
from typing import Any


def is_on_device(x: Any) -> bool:
    """Whether a chunk or meta, sparse or dense, is in a GPU's memory."""
    return type(x).__module__.partition(".")[0] in ("cupy", "cupyx")


def backend(on_device: bool) -> Any:
    name = "cuda" if on_device else "cpu"
    return importlib.import_module(f"dask_distspmm.kernels.{name}")
