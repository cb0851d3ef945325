"""The kernels for CuPy chunks. `cpu` documents what each function means.

Work goes to CuPy's current stream, and `synchronize` waits for it. `to_device` and
`to_matrix` make CuPy's own chunks. They, `bus_id`, `device_memory`, and the names from
`ipc`, `streams` and `exchange` have no counterpart in `cpu`.

A product enters at `spmm`. `choice` then picks our kernel (`own` and `spmm.cu`) or a
library's (`library`), after `soundness` has checked it on this device.
"""

from dask_distspmm.kernels.cuda.arrays import (
    bus_id,
    device_memory,
    meta,
    occupied_rows,
    synchronize,
    to_block,
    to_device,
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
from dask_distspmm.kernels.cuda.exchange import Sources
from dask_distspmm.kernels.cuda.gmres import basis_dots, extend_bases
from dask_distspmm.kernels.cuda.ipc import (
    DeviceSegment,
    empty,
    fetched,
    mapped,
    segment_of,
    shared_copy,
    shared_together,
)
from dask_distspmm.kernels.cuda.lsqr import advance, recur, recur_weighted
from dask_distspmm.kernels.cuda.multigrid import smooth, weigh_rows
from dask_distspmm.kernels.cuda.packing import (
    Terms,
    add_rows,
    pack,
    row_numbers,
    rows_needed_by,
    take_rows,
)
from dask_distspmm.kernels.cuda.spmm import Repeated, multiply
from dask_distspmm.kernels.cuda.streams import (
    aside,
    mark,
    seconds_between,
    start_download,
)
from dask_distspmm.kernels.cuda.totals import line_sums

__all__ = [
    "DeviceSegment",
    "Repeated",
    "Sources",
    "Terms",
    "add_rows",
    "advance",
    "aside",
    "basis_dots",
    "bus_id",
    "column_dots",
    "device_memory",
    "empty",
    "extend_bases",
    "extreme_gradients",
    "fetched",
    "inner_products",
    "line_sums",
    "mapped",
    "mark",
    "meta",
    "multiply",
    "narrow",
    "occupied_rows",
    "pack",
    "recur",
    "recur_weighted",
    "row_numbers",
    "rows_needed_by",
    "sample",
    "seconds_between",
    "segment_of",
    "shared_copy",
    "shared_together",
    "smooth",
    "softmax",
    "start_download",
    "step_direction",
    "step_residual",
    "subtract_parts",
    "synchronize",
    "take_rows",
    "to_block",
    "to_device",
    "to_matrix",
    "weigh_rows",
    "widen",
]
