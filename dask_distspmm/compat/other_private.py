"""The private names of SciPy, fsspec and Numba, for the rest of the package."""

from __future__ import annotations

import pickle
from typing import Any

from dask_distspmm.compat.supported import checked

csr_matmat = checked("scipy.sparse._sparsetools:csr_matmat")


def has_own_find(fs: Any) -> bool:
    """Whether a file system overrides fsspec's general ``find``."""
    checked("fsspec.asyn:AsyncFileSystem._find")
    find = getattr(type(fs), "_find" if fs.async_impl else "find")
    return find.__module__ not in ("fsspec.spec", "fsspec.asyn")


def numba_code(jitted: Any, signature: Any) -> bytes:
    """Compile a ``numba.njit`` function, and return what Numba's own cache would save."""
    reduce = checked("numba.core.compiler:CompileResult._reduce")
    with checked("numba.core.compiler_lock:global_compiler_lock"):
        jitted.compile(signature)
        parts = reduce(jitted.overloads[signature])
        return bytes(checked("numba.core.serialize:dumps")(parts))


def load_numba_code(jitted: Any, code: bytes) -> None:
    """Give a ``numba.njit`` function the compiled ``code`` from `numba_code`."""
    rebuild = checked("numba.core.compiler:CompileResult._rebuild")
    with checked("numba.core.compiler_lock:global_compiler_lock"):
        jitted.targetctx.refresh()
        jitted.add_overload(rebuild(jitted.targetctx, *pickle.loads(code)))
