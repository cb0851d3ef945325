"""The private names of SciPy and fsspec, for the rest of the package."""

from __future__ import annotations

from typing import Any

from dask_distspmm.compat.supported import checked

csr_matmat = checked("scipy.sparse._sparsetools:csr_matmat")


def has_own_find(fs: Any) -> bool:
    """Whether a file system overrides fsspec's general ``find``."""
    checked("fsspec.asyn:AsyncFileSystem._find")
    find = getattr(type(fs), "_find" if fs.async_impl else "find")
    return find.__module__ not in ("fsspec.spec", "fsspec.asyn")
