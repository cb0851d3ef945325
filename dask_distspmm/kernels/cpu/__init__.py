"""The kernels for NumPy chunks, in Numba."""

from dask_distspmm.kernels.cpu.memory import empty
from dask_distspmm.kernels.cpu.packing import pack, rows_needed_by
from dask_distspmm.kernels.cpu.product import Team, multiply

__all__ = ["Team", "empty", "multiply", "pack", "rows_needed_by"]
