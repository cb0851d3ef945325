"""Choose the kernels: `cpu` for NumPy chunks, or `cuda` for CuPy chunks.

Both packages export the same functions, which `cpu` documents. With either, row numbers
and `RowSet`s stay on the host. Only blocks, tiles and results move to the device.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

_WHAT_TO_INSTALL = (
    'run pip install ".[cuda12]" or pip install ".[cuda13]" in the dask_distspmm '
    "folder, whichever matches the CUDA version that nvidia-smi shows"
)


def is_device_module(name: str) -> bool:
    """Whether a module's name, or a class's full name, is one of CuPy's."""
    return name.partition(".")[0] in ("cupy", "cupyx")


def is_on_device(x: Any) -> bool:
    """Whether a chunk or meta, sparse or dense, is in a GPU's memory."""
    return is_device_module(type(x).__module__)


def namespace(array: Any) -> Any:
    """``cupy`` for a device array, and ``numpy`` for any other."""
    return sys.modules["cupy"] if is_on_device(array) else np


def on_host(x: Any) -> Any:
    """Copy a sparse or dense chunk from the GPU. Anything else is returned as it is."""
    return x.get() if is_on_device(x) else x


def mover(on_device: bool) -> Callable[..., Any]:
    """Return an ``np.asarray`` that puts arrays on the GPU if ``on_device``."""
    return backend(True).to_device if on_device else np.asarray


@functools.cache
def backend(on_device: bool) -> Any:
    """Return the package `cuda` if ``on_device``, and otherwise `cpu`."""
    if on_device and "dask_distspmm.kernels.cuda" not in sys.modules:
        _import_cupy()
    name = "cuda" if on_device else "cpu"
    return importlib.import_module(f"dask_distspmm.kernels.{name}")


def require_gpu() -> None:
    """Raise an error that says what is missing, if this process can't use a GPU."""
    cupy = _import_cupy()
    try:
        found, reason = cupy.cuda.runtime.getDeviceCount(), "CUDA lists no device"
    except cupy.cuda.runtime.CUDARuntimeError as error:
        found, reason = 0, str(error)
    if not found:
        raise RuntimeError(
            f"CuPy finds no GPU ({reason}). The client needs one, as the workers do: "
            "install NVIDIA's driver, and check nvidia-smi and CUDA_VISIBLE_DEVICES. "
            f"If CuPy was built for another CUDA, {_WHAT_TO_INSTALL}"
        )


def _import_cupy() -> Any:
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        raise ImportError(f"a GPU needs CuPy: {_WHAT_TO_INSTALL}") from error
