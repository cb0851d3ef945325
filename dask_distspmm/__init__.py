"""Fast, distributed sparse-times-dense products for Dask arrays.

Once this package is imported, ``da.matmul``, ``@``, ``da.dot``, ``da.tensordot`` and
``da.einsum`` handle arrays of sparse chunks, and NumPy's functions work on the
arrays that it makes.
"""

from dask_distspmm.compat import supported  # noqa: F401

# isort: split
import importlib as _importlib
import typing as _typing

import dask.array as _da
import distributed as _distributed

from dask_distspmm import csgraph
from dask_distspmm.array import dispatch as _dispatch
from dask_distspmm.array import matmul as _api
from dask_distspmm.array import methods as _methods
from dask_distspmm.array.conversion import map_entries, to_dense
from dask_distspmm.array.creation import from_scipy
from dask_distspmm.array.devices import to_cpu, to_gpu
from dask_distspmm.array.entries import diags, to_edges
from dask_distspmm.array.fusion import submit as _submit
from dask_distspmm.array.matmul import matmul
from dask_distspmm.array.optimize import optimize
from dask_distspmm.array.place import place
from dask_distspmm.array.prepare import prepare
from dask_distspmm.array.reorder import reorder
from dask_distspmm.array.spmd import spmd
from dask_distspmm.array.update import update
from dask_distspmm.compat import anndata_patches as _anndata
from dask_distspmm.compat import dask_patches as _patches
from dask_distspmm.compat import dask_private as _private
from dask_distspmm.compat import sparse_patches as _sparse
from dask_distspmm.diagnostics.calibration import calibrate
from dask_distspmm.diagnostics.dashboard import plugin as _dashboard
from dask_distspmm.diagnostics.inspection import plan, reports
from dask_distspmm.diagnostics.reports import plugin as _reports
from dask_distspmm.diagnostics.reports import workers as _watching
from dask_distspmm.diagnostics.reports.report import Report
from dask_distspmm.grids.regrid import regrid
from dask_distspmm.io import save_hooks as _saving
from dask_distspmm.io.asarray import asarray
from dask_distspmm.linalg.cg import cg
from dask_distspmm.linalg.decomposition import svd
from dask_distspmm.linalg.eigen import eigsh
from dask_distspmm.linalg.gmres import gmres
from dask_distspmm.linalg.lsqr import lsqr
from dask_distspmm.linalg.operators import aslinearoperator
from dask_distspmm.linalg.reductions import mean, sum
from dask_distspmm.linalg.scaling import scale
from dask_distspmm.nn.attention import sddmm, softmax
from dask_distspmm.plan.plan import Plan
from dask_distspmm.runtime import matrix as _matrix
from dask_distspmm.runtime import options as _options
from dask_distspmm.runtime import scheduler_plugin as _scheduler_plugin
from dask_distspmm.runtime import spill as _spilling
from dask_distspmm.runtime import worker_plugin as _worker_plugin
from dask_distspmm.runtime.cluster import plugins as _plugins
from dask_distspmm.runtime.cluster import serialization as _serialization
from dask_distspmm.runtime.cluster.topology import Topology

if _typing.TYPE_CHECKING:
    from dask_distspmm.io.read import read
    from dask_distspmm.io.tables import from_edges
    from dask_distspmm.io.write import to_zarr

__all__ = [
    "Plan",
    "Report",
    "Topology",
    "asarray",
    "aslinearoperator",
    "calibrate",
    "cg",
    "csgraph",
    "diags",
    "eigsh",
    "from_edges",
    "from_scipy",
    "gmres",
    "lsqr",
    "map_entries",
    "matmul",
    "mean",
    "optimize",
    "place",
    "plan",
    "prepare",
    "read",
    "regrid",
    "reorder",
    "reports",
    "scale",
    "sddmm",
    "softmax",
    "spmd",
    "sum",
    "svd",
    "to_cpu",
    "to_dense",
    "to_edges",
    "to_gpu",
    "to_zarr",
    "update",
]
__version__ = "0.1.0"

#: What is imported when it is first used, and from which module of `io`.
_ON_DEMAND = {"read": "read", "from_edges": "tables", "to_zarr": "write"}

if not _typing.TYPE_CHECKING:  # which would take any name for one of ours

    def __getattr__(name: str) -> object:
        if name not in _ON_DEMAND:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(
            _importlib.import_module(f"{__name__}.io.{_ON_DEMAND[name]}"), name
        )

    def __dir__() -> list[str]:
        return sorted({*globals(), *_ON_DEMAND})


_patches.divert(
    {
        _da.matmul: _api.on_matmul,
        _da.tensordot: _api.on_tensordot,
        _da.einsum: _api.on_einsum,
        _da.store: _saving.on_store,
        _private.collections_to_expr: _submit.on_submit,
        **_dispatch.handlers(),
    }
)
_options.register_defaults()
_sparse.register_sparse_classes()
_serialization.register_types()
_scheduler_plugin.PARTS += [_reports.Reports, _dashboard.Dashboard]
_worker_plugin.PARTS += [_watching.Watching]
_matrix.ON_OURS += [_methods.adopt]
_patches.cull_exactly()
_patches.watch_arrays(_dispatch.on_array, _anndata.teach_anndata)
_patches.watch_persist(_matrix.on_persist)
_patches.watch_local_runs(_spilling.results_for)
_patches.watch_clients(_plugins.greet)


async def dask_setup(server: object) -> None:
    """For ``--preload dask_distspmm``: a scheduler then has the page from its start."""
    if isinstance(server, _distributed.Scheduler):
        plugin = _scheduler_plugin.DistSpMMSchedulerPlugin()
        await server.register_scheduler_plugin(plugin, idempotent=True)
