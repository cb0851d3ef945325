"""The kernels for CuPy chunks. `cpu` documents what each function means.

Work goes to CuPy's current stream, and `synchronize` waits for it. `to_device` and
`to_matrix` make CuPy's own chunks. They and `device_memory` have no counterpart in `cpu`.
"""

from dask_distspmm.kernels.cuda.arrays import (
    device_memory,
    empty,
    meta,
    occupied_rows,
    synchronize,
    to_block,
    to_device,
    to_host,
    to_matrix,
)
from dask_distspmm.kernels.cuda.bases import inner_products, subtract_parts
from dask_distspmm.kernels.cuda.bfloat16 import narrow, widen
from dask_distspmm.kernels.cuda.cg import (
    column_dots,
    step_direction,
    step_residual,
)
from dask_distspmm.kernels.cuda.edges import extreme_gradients, sample, softmax
from dask_distspmm.kernels.cuda.packing import add_rows, pack, rows_needed_by, take_rows
from dask_distspmm.kernels.cuda.spmm import Repeated, multiply
from dask_distspmm.kernels.cuda.totals import line_sums

__all__ = [
    "Repeated",
    "add_rows",
    "column_dots",
    "device_memory",
    "empty",
    "extreme_gradients",
    "inner_products",
    "line_sums",
    "meta",
    "multiply",
    "narrow",
    "occupied_rows",
    "pack",
    "rows_needed_by",
    "sample",
    "softmax",
    "step_direction",
    "step_residual",
    "subtract_parts",
    "synchronize",
    "take_rows",
    "to_block",
    "to_device",
    "to_host",
    "to_matrix",
    "widen",
]
