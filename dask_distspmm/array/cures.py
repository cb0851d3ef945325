"""The advice in error messages, for each operation that our arrays refuse.

A "cure" is the part of a message that says what to write instead.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from types import FrameType

import scipy.sparse

#: SciPy matrices to look attributes up on, to tell SciPy's names from typing mistakes.
_EMPTY = scipy.sparse.csr_matrix((0, 0)), scipy.sparse.coo_array((0, 0))
DENSE = (
    "if a dense array is what you want, and its chunks will fit in memory, make it with "
    "dsp.to_dense(A) first"
)
UPDATE = (
    'dsp.update(A, changes, how="set") gives the matrix with the entries of a sparse '
    "matrix of changes; to drop entries, multiply, as in A * (A > 2) or A * keep[:, None]"
)
ENTRIES = (
    "dsp.to_edges(A) lists the entries with their values, and A.nonzero() gives their "
    "places"
)
MASK = f"A * (A > 2) keeps the entries that pass a test; {ENTRIES}"
TEST = f"to drop small entries, write A * (abs(A) >= t); {DENSE}"
_IN_MEMORY = "pass A.compute(), which is SciPy's sparse matrix, if it fits this machine"
_OPERATOR = (
    "pass dsp.aslinearoperator(A) to a solver that only multiplies, or else A.compute() "
    "if it fits this machine; dsp.cg, gmres, lsqr, eigsh and svd run on the workers"
)
_LOADED = "load what fits this machine first, as with adata[:, genes].to_memory()"
_STACK = "write np.vstack([A, B]) or np.hstack([A, B]), which stay sparse and lazy"
_VALUES = "dsp.map_entries(A, lambda values, rows, cols: ...) gives A with other values"
#: Advice by the library through which the call came. The first match counts.
_FOR_CALLERS = {
    "scipy.sparse.linalg": _OPERATOR,
    "scipy.sparse._construct": f"{_STACK}, or else {_IN_MEMORY}",
    "scipy.sparse": _IN_MEMORY,
    "sklearn": _IN_MEMORY,
    "scanpy": _LOADED,
    "anndata": _LOADED,
    "pandas": f"for a product, write dsp.matmul(frame, A); {DENSE}",
}
#: Advice for those NumPy and Dask functions where a dense array is seldom what was meant.
FOR_FUNCTIONS = {
    "fill_diagonal": (
        "if A is square, A - dsp.diags(A.diagonal()) clears the diagonal, and adding "
        f"dsp.diags(v) sets it to a vector; or else {UPDATE}"
    ),
    "stack": f"for a matrix, {_STACK}; {DENSE}",
    "append": f"{_STACK}; {DENSE}",
    **dict.fromkeys(
        ("sort", "partition"), f"A.topk(k, axis) gives the largest in order; {DENSE}"
    ),
    **dict.fromkeys(
        ("argsort", "argpartition"),
        f"A.argtopk(k, axis) gives the places of the largest; {DENSE}",
    ),
    "store": f"save a sparse matrix with dsp.to_zarr(A, path); {DENSE}",
    "linalg.solve": _OPERATOR,
    "linalg.eigh": _OPERATOR,
    "linalg.eigvalsh": _OPERATOR,
}
_UFUNCS = "sin tan arcsin arctan sinh tanh arcsinh arctanh rint sign expm1 log1p"
_UFUNCS += " deg2rad rad2deg floor ceil trunc sqrt"
#: Advice for each attribute of SciPy's matrices that our arrays lack.
SPELLINGS = {
    **{name: f"write np.{name}(A)" for name in _UFUNCS.split()},
    **{name: f"write np.{name}(A, other)" for name in ("maximum", "minimum")},
    **dict.fromkeys(("indices", "indptr", "row", "col", "coords"), ENTRIES),
    **dict.fromkeys(
        ("sum_duplicates", "sort_indices", "sorted_indices", "prune"),
        "leave it out: every operation takes entries in any order, and adds up duplicates",
    ),
    "data": f"{_VALUES}, and dsp.to_edges(A).weight reads them",
    "A": "write A.toarray()",
    "H": "write A.conj().T",
    "getH": "write A.conj().T",
    "conjugate": "write A.conj()",
    "format": "the chunks are CSR after A.tocsr()",
    "asfptype": "write A.astype(float)",
    "count_nonzero": "write np.count_nonzero(A, axis)",
    "getnnz": "write A.nnz, or np.count_nonzero(A, axis) for each row or column",
    "getrow": "write A[[i]]",
    "getcol": "write A[:, [j]]",
    "get_shape": "write A.shape",
    "nanmax": "write np.nanmax(A, axis)",
    "nanmin": "write np.nanmin(A, axis)",
    "setdiag": FOR_FUNCTIONS["fill_diagonal"],
    "resize": f"slice it, as in A[:m, :n], or to make it larger {_STACK}",
}
#: The message for each attribute of SciPy's matrices that can't be assigned to.
READ_ONLY = {
    "data": f"a lazy sparse array's data can't be set: {_VALUES}",
    **{
        x: f"a lazy sparse array's {x} can't be set: {UPDATE}"
        for x in ("indices", "indptr")
    },
}


def missing(name: str) -> Exception:
    """The error for an attribute that our arrays lack."""
    cure = None if name.startswith("_") else for_caller() or _spelling(name)
    if cure is None:
        return AttributeError(f"'Array' object has no attribute {name!r}")
    return AttributeError(f"a lazy sparse array has no {name}: {cure}")


def _spelling(name: str) -> str | None:
    """Advice for a missing attribute, or None if SciPy's matrices lack it too."""
    found = [getattr(x, name) for x in _EMPTY if hasattr(x, name)]
    if name in SPELLINGS or not found:
        return SPELLINGS.get(name)
    return (
        f"write A.compute().{name}{'()' * callable(found[0])}, if A fits this machine"
    )


def check_reader(frame: FrameType, package: str = "scipy.sparse.linalg") -> None:
    """Raise `TypeError` if ``frame`` belongs to one of SciPy's solvers.

    They take our array for a dense one, and some make n x n arrays for it. Nearly all ask
    for its shape first. ``matrix_power`` only multiplies, which works.
    """
    is_solver = frame.f_globals.get("__name__", "").startswith(package)
    if is_solver and frame.f_code.co_name != "matrix_power":
        raise TypeError(f"scipy.sparse.linalg doesn't take a lazy array: {_OPERATOR}")


def for_caller() -> str | None:
    """Advice that suits the outermost library on the call stack, if there is any."""
    modules = reversed([*_callers()])
    fitting = (
        cure for x in modules for name, cure in _FOR_CALLERS.items() if _is_in(x, name)
    )
    return next(fitting, None)


def is_called_by(package: str) -> bool:
    return any(_is_in(module, package) for module in _callers())


def _callers() -> Iterator[str]:
    """The modules on the stack, from the inside outwards."""
    frames = traceback.walk_stack(sys._getframe())
    return (frame.f_globals.get("__name__", "") for frame, _ in frames)


def _is_in(module: str, package: str) -> bool:
    return f"{module}.".startswith(f"{package}.")
