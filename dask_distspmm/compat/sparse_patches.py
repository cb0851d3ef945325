"""Mend what Dask and dask-cuda do with other libraries' sparse classes.

Dask takes GCXS, cupyx's matrices, and in 2026.7.1 SciPy's sparse arrays, for a few dozen
bytes, so it neither spills them nor counts their transfer.
"""

from __future__ import annotations

import copy
import functools
import importlib
from collections.abc import Sequence
from typing import Any

import scipy.sparse
from dask.array.dispatch import concatenate_lookup
from dask.sizeof import sizeof
from distributed.protocol import cuda_deserialize, cuda_serialize, register_generic

from dask_distspmm.compat.supported import checked


@functools.cache
def cupyx_classes() -> tuple[type, ...]:
    """cupyx's sparse classes; none without CuPy. Dask has tried this import already."""
    try:
        module = importlib.import_module("cupyx.scipy.sparse")
    except ImportError:
        return ()
    names = (f"{f}_{k}" for f in ("csr", "csc", "coo") for k in ("matrix", "array"))
    return tuple(getattr(module, name) for name in names if hasattr(module, name))


def register_sparse_classes() -> None:
    """Teach Dask the sizes of sparse chunks, and how to send and concatenate cupyx's."""
    # Dask remembers its choice for each class, so a base class would come too late.
    arrays = (scipy.sparse.csr_array, scipy.sparse.csc_array, scipy.sparse.coo_array)
    sizeof.register(
        (*arrays, *cupyx_classes()), lambda x: sum(map(sizeof, vars(x).values()))
    )

    @sizeof.register_lazy("sparse")
    def register_pydata() -> None:
        import sparse

        sizeof.register((sparse.COO, sparse.GCXS), lambda x: int(x.nbytes))

    # Dask knows cupyx's matrices, but not its arrays.
    for kind in cupyx_classes():
        if kind.__name__.endswith("_array"):
            register_generic(kind, "cuda", cuda_serialize, cuda_deserialize)
        # Dask's own concatenation turns CSR chunks that lie side by side into COO.
        if kind.__name__.endswith("_array") or kind.__name__ == "csr_matrix":
            concatenate_lookup.register(kind, _concatenate)
    if cupyx_classes():
        _keep_spilled_headers()


def _concatenate(chunks: Sequence[Any], axis: int = 0) -> Any:
    from cupyx.scipy.sparse import hstack, vstack

    return (vstack, hstack)[axis](chunks, format=chunks[0].format)


def _keep_spilled_headers() -> None:
    """Make dask-cuda hand out copies of a spilled chunk's header.

    Dask's deserialization removes keys from the header, which dask-cuda reads again
    later.
    """
    try:
        importlib.import_module("dask_cuda")
    except ImportError:
        return
    checked("dask_cuda.device_host_file:DeviceSerialized").header = property(
        lambda self: copy.deepcopy(vars(self)["header"]),
        lambda self, header: vars(self).update(header=header),
    )
