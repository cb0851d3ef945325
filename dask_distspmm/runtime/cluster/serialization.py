"""Let whatever holds device arrays travel from device to device, and spill.

Dask pickles a class that it doesn't know, which takes device arrays through the host.
Ours are pickled without their device arrays, and Dask's CuPy serializer handles those.
dask-cuda, for its part, spills only what it can tell to be on the device.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import io
import pickle
from collections.abc import Sequence
from typing import Any

from dask.array.dispatch import concatenate_lookup
from distributed.protocol import (
    cuda_deserialize,
    cuda_serialize,
    dask_deserialize,
    dask_serialize,
    deserialize,
    register_generic,
    serialize,
)

from dask_distspmm.kernels.backends import is_on_device
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import is_sparse
from dask_distspmm.kernels.partials import Partial, Piece
from dask_distspmm.kernels.rows import Rows


@functools.cache
def cupyx_classes() -> tuple[type, ...]:
    """cupyx's sparse classes; none without CuPy. Dask has tried this import already."""
    try:
        module = importlib.import_module("cupyx.scipy.sparse")
    except ImportError:
        return ()
    names = (f"{f}_{k}" for f in ("csr", "csc", "coo") for k in ("matrix", "array"))
    return tuple(getattr(module, name) for name in names if hasattr(module, name))


def register_device_types() -> None:
    """Register cupyx's matrices, and the kernels' classes."""
    if not cupyx_classes():
        return
    carriers = (Block, Partial, Piece, Rows)
    cuda_serialize.register(carriers, functools.partial(_dumps, "cuda"))
    dask_serialize.register(carriers, functools.partial(_dumps, "dask"))
    cuda_deserialize.register(carriers, _loads)
    dask_deserialize.register(carriers, _loads)

    # Dask knows cupyx's matrices, but not its arrays.
    for kind in cupyx_classes():
        if kind.__name__.endswith("_array"):
            register_generic(kind, "cuda", cuda_serialize, cuda_deserialize)
        # Dask's own gives COO for CSR side by side.
        if kind.__name__.endswith("_array") or kind.__name__ == "csr_matrix":
            concatenate_lookup.register(kind, _concatenate)

    with contextlib.suppress(ImportError):
        from dask_cuda.device_host_file import DeviceSerialized
        from dask_cuda.is_device_object import is_device_object

        is_device_object.register((*carriers, *cupyx_classes()), _holds_device_arrays)
        # Dask takes a dictionary's keys out of the header that it reads, and dask-cuda
        # reads the same header again for as long as a value stays spilled.
        DeviceSerialized.header = property(
            lambda self: copy.deepcopy(vars(self)["header"]),
            lambda self, header: vars(self).update(header=header),
        )


def _concatenate(chunks: Sequence[Any], axis: int = 0) -> Any:
    from cupyx.scipy.sparse import hstack, vstack

    return (vstack, hstack)[axis](chunks, format=chunks[0].format)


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
