"""Let AnnData save Dask arrays whose chunks are SciPy's sparse arrays."""

from __future__ import annotations

import sys
from importlib import metadata
from typing import Any

import scipy.sparse

from dask_distspmm.compat.supported import checked

_is_taught = False


def teach_anndata(*_: Any) -> None:
    """Register AnnData's writers for Dask arrays of ``csr_array`` and ``csc_array``.

    Before 0.13 it has them only for ``csr_matrix`` and ``csc_matrix``. AnnData takes a
    second to import, so this doesn't import it. Instead it is called for each new Dask
    array, and acts once the user has imported AnnData.
    """
    global _is_taught
    if _is_taught or not hasattr(sys.modules.get("anndata"), "__all__"):
        return
    _is_taught = True
    if not metadata.version("anndata").startswith(("0.11.", "0.12.")):
        return
    registry = checked("anndata._io.specs.registry:_REGISTRY")
    kinds = {
        scipy.sparse.csr_matrix: scipy.sparse.csr_array,
        scipy.sparse.csc_matrix: scipy.sparse.csc_array,
    }
    for (group, source, modifiers), write in list(registry.write.items()):
        if isinstance(source, tuple) and source[-1] in kinds:
            ours = (source[0], kinds[source[-1]])
            registry.write[group, ours, modifiers] = write
            registry.write_specs[ours] = registry.write_specs[source]
