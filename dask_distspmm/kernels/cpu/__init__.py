"""The kernels for NumPy chunks, in Numba."""

from dask_distspmm.kernels.blocks import to_block
from dask_distspmm.kernels.cpu.arrays import meta, occupied_rows, synchronize, to_host
from dask_distspmm.kernels.cpu.bases import inner_products, subtract_parts
from dask_distspmm.kernels.cpu.bfloat16 import narrow, widen
from dask_distspmm.kernels.cpu.descent import column_dots, step_direction, step_residual
from dask_distspmm.kernels.cpu.extremes import extreme_gradients
from dask_distspmm.kernels.cpu.memory import empty
from dask_distspmm.kernels.cpu.packing import add_rows, pack, rows_needed_by, take_rows
from dask_distspmm.kernels.cpu.product import Team, multiply
from dask_distspmm.kernels.cpu.repeated import Repeated
from dask_distspmm.kernels.cpu.sampling import sample
from dask_distspmm.kernels.cpu.softmax import softmax
from dask_distspmm.kernels.cpu.totals import line_sums

__all__ = [
    "Repeated",
    "Team",
    "add_rows",
    "column_dots",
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
    "to_host",
    "widen",
]
