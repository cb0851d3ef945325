"""Fast, distributed sparse-times-dense products for Dask arrays.

Once this package is imported, ``da.matmul``, ``@``, ``da.dot``, ``da.tensordot`` and
``da.einsum`` handle arrays of sparse chunks.
"""

from dask_distspmm import options as _options
from dask_distspmm import product as _product
from dask_distspmm.cluster import serialization as _serialization
from dask_distspmm.cluster import sizes as _sizes
from dask_distspmm.cluster import survey as _survey
from dask_distspmm.cluster.calibration import calibrate
from dask_distspmm.cluster.measuring import Report
from dask_distspmm.cluster.topology import Topology
from dask_distspmm.creation import from_scipy
from dask_distspmm.dashboard import plugin as _dashboard
from dask_distspmm.devices import to_cpu, to_gpu
from dask_distspmm.graph import accumulator as _accumulator
from dask_distspmm.graph import internals as _internals
from dask_distspmm.inspection import plan, reports
from dask_distspmm.io.reading import read
from dask_distspmm.io.tables import from_edges
from dask_distspmm.io.writing import to_zarr
from dask_distspmm.linalg.decomposition import svd
from dask_distspmm.linalg.operators import aslinearoperator
from dask_distspmm.linalg.reductions import mean, sum
from dask_distspmm.linalg.scaling import scale
from dask_distspmm.optimization import optimize
from dask_distspmm.placing import place
from dask_distspmm.planning.plan import Plan
from dask_distspmm.preparation import prepare
from dask_distspmm.product import matmul
from dask_distspmm.reordering import reorder

__all__ = [
    "Plan",
    "Report",
    "Topology",
    "aslinearoperator",
    "calibrate",
    "from_edges",
    "from_scipy",
    "matmul",
    "mean",
    "optimize",
    "place",
    "plan",
    "prepare",
    "read",
    "reorder",
    "reports",
    "scale",
    "sum",
    "svd",
    "to_cpu",
    "to_gpu",
    "to_zarr",
]
__version__ = "0.1.0"

_options.register_defaults()
_sizes.register_sizes()
_serialization.register_device_types(_accumulator.Accumulator)
_survey.PLUGINS.append(_dashboard.DashboardPlugin)
_internals.divert(_product.on_matmul, _product.on_tensordot, _product.on_einsum)
