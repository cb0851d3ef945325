"""True sizes for sparse chunks, so that Dask spills them and counts their transfer.

Dask takes GCXS, cupyx's matrices, and in 2026.7.1 SciPy's sparse arrays, for a few
dozen bytes.
"""

from __future__ import annotations

from typing import Any

import scipy.sparse
from dask.sizeof import sizeof

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.rows import Rows
from dask_distspmm.kernels.rowsets import RowSet
from dask_distspmm.runtime.cluster.serialization import cupyx_classes
from dask_distspmm.runtime.lazy.engine import Results


def _nbytes(x: Any) -> int:
    return int(x.nbytes)


def _attributes(x: Any) -> int:
    return sum(sizeof(value) for value in vars(x).values())


def register_sizes() -> None:
    sizeof.register((Block, Rows, RowSet), _nbytes)
    sizeof.register(Results, Results.partial_bytes)
    # Dask remembers its choice for each class, so a base class would come too late.
    arrays = (scipy.sparse.csr_array, scipy.sparse.csc_array, scipy.sparse.coo_array)
    sizeof.register((*arrays, *cupyx_classes()), _attributes)

    @sizeof.register_lazy("sparse")
    def register_pydata() -> None:
        import sparse

        sizeof.register((sparse.COO, sparse.GCXS), _nbytes)
