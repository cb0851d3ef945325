"""Each variant of a kernel is checked on a small case before its first use on a device."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import cupy

from dask_distspmm.kernels import compile_time
from dask_distspmm.kernels.cuda.arrays import synchronize

V = TypeVar("V", bound=Hashable)

_verdicts: dict[tuple[Any, ...], bool] = {}
_lock = threading.Lock()


def is_sound(name: str, variant: V, check: Callable[[V], None]) -> bool:
    """Whether a kernel's variant passes ``check`` on this device. A failure warns once."""
    key = (name, variant, cupy.cuda.runtime.getDevice())
    if key not in _verdicts:
        with _lock:
            if key not in _verdicts:
                _verdicts[key] = _passes(name, variant, check)
    return _verdicts[key]


def _passes(name: str, variant: V, check: Callable[[V], None]) -> bool:
    synchronize()  # so that an earlier kernel's fault isn't blamed on this one
    try:
        with compile_time.timed():
            check(variant)
    except MemoryError:
        raise  # says nothing of the kernel
    except Exception as error:
        failure = f"the GPU kernel {name!r} failed its check for {variant}"
        cure = "restart the workers, or this process if there are none"
        if name in ("distspmm", "cusparse", "add_rows"):
            cure += ", with DASK_DISTSPMM__GPU_KERNEL=cupy"
        raise_if_sticky(failure, cure)
        warnings.warn(f"{failure} and won't be used: {error!r}", RuntimeWarning, 3)
        return False
    return True


def raise_if_sticky(failure: str, cure: str) -> None:
    """Raise if CUDA has had a sticky fault, such as an illegal address.

    After such a fault, every CUDA call in the process fails.
    """
    try:
        synchronize()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise RuntimeError(
            f"{failure}, with a fault after which CUDA runs nothing more in this "
            f"process ({error}): {cure}"
        ) from error


def dropped() -> list[str]:
    """The kernels that have failed a check in this process."""
    return sorted({name for (name, *_), passed in _verdicts.items() if not passed})
