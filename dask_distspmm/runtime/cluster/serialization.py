"""Let whatever holds device arrays travel from device to device, and spill.

Dask pickles a class that it doesn't know, which takes device arrays through the host.
Ours are pickled without their device arrays, and Dask's CuPy serializer handles those.
dask-cuda, for its part, spills only what it can tell to be on the device.
"""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
from collections.abc import Sequence
from typing import Any

from dask.sizeof import sizeof
from distributed.protocol import (
    cuda_deserialize,
    cuda_serialize,
    dask_deserialize,
    dask_serialize,
    deserialize,
    serialize,
)

from dask_distspmm.compat.sparse_patches import cupyx_classes
from dask_distspmm.kernels.backends import is_on_device
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import is_sparse
from dask_distspmm.kernels.partials import Partial, Piece
from dask_distspmm.kernels.rows import Rows
from dask_distspmm.kernels.rowsets import RowSet
from dask_distspmm.runtime.lazy.engine import Results
from dask_distspmm.runtime.local import LocalMatrix


def register_types() -> None:
    """Tell Dask the sizes of the kernels' classes, and how they leave a device."""
    sizeof.register((Block, Rows, RowSet), lambda x: int(x.nbytes))
    sizeof.register(Results, Results.partial_bytes)
    if not cupyx_classes():
        return
    carriers = (Block, Partial, Piece, Rows)
    cuda_serialize.register(carriers, functools.partial(_dumps, "cuda"))
    dask_serialize.register(carriers, functools.partial(_dumps, "dask"))
    cuda_deserialize.register(carriers, _loads)
    dask_deserialize.register(carriers, _loads)
    with contextlib.suppress(ImportError):
        from dask_cuda.is_device_object import is_device_object

        is_device_object.register((*carriers, *cupyx_classes()), _holds_device_arrays)
        # It is spilled by pickling, which leaves out its forms on the device.
        is_device_object.register(LocalMatrix, lambda local: local.on_device)


def _holds_device_arrays(x: Any) -> bool:
    if isinstance(x, list | tuple):
        return any(map(_holds_device_arrays, x))
    if isinstance(x, Rows):
        return _holds_device_arrays(x.tiles)
    if type(x).__module__.startswith("dask_distspmm."):
        return any(map(_holds_device_arrays, getattr(x, "__dict__", {}).values()))
    return is_on_device(x)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.arrays: list[Any] = []

    def persistent_id(self, obj: Any) -> int | None:
        if not (is_on_device(obj) and (is_sparse(obj) or hasattr(obj, "strides"))):
            return None
        self.arrays.append(obj)
        return len(self.arrays) - 1


class _Unpickler(pickle.Unpickler):
    def __init__(self, frame: Any, arrays: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(frame))
        self.arrays = arrays

    def persistent_load(self, pid: int) -> Any:
        return self.arrays[pid]


def _dumps(family: str, x: Any) -> tuple[dict[str, Any], list[Any]]:
    if not _holds_device_arrays(x):
        raise NotImplementedError  # which sends Dask on to its next serializer
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(x)
    header, frames = serialize(
        pickler.arrays, (family, "pickle"), on_error="raise", iterate_collection=True
    )
    return {"arrays": header}, [file.getvalue(), *frames]


def _loads(header: dict[str, Any], frames: Sequence[Any]) -> Any:
    return _Unpickler(frames[0], deserialize(header["arrays"], frames[1:])).load()
