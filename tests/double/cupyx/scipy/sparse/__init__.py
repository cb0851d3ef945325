from cupyx.scipy.sparse._classes import (
    coo_array,
    coo_matrix,
    csc_array,
    csc_matrix,
    csr_array,
    csr_matrix,
    hstack,
    sparray,
    spmatrix,
    vstack,
)

__all__ = [
    "coo_array",
    "coo_matrix",
    "csc_array",
    "csc_matrix",
    "csr_array",
    "csr_matrix",
    "hstack",
    "sparray",
    "spmatrix",
    "vstack",
]
