"""Fast, distributed sparse-times-dense products for Dask arrays.

Get a sparse Dask array, or save one
    from_scipy        From a SciPy matrix in memory
    read              From a file or URL: edge list, .mtx, .npz, .h5ad, zarr, ...
    from_edges        From a DataFrame of edges
    asarray           From any other Dask array or matrix
    diags             From a vector, as the diagonal
    to_zarr           Save it, for `read` to open at once
Multiply it: after this import, ``A @ B`` and ``da.matmul(A, B)`` just work
    matmul            The same product, with options and other reductions
    prepare           Keep A on the workers, for repeated products
    place             Put B's rows on the workers that need them
    reorder           Renumber a graph so that fewer rows move
    optimize          Rewrite products that were built before the import
    spmd              Run your own loop of products on the workers
Solve and decompose
    cg                A X = B, for a symmetric positive definite A
    gmres             A X = B, for any square A
    lsqr              Least squares and ridge regression
    eigsh             Eigenvalues and vectors of a symmetric matrix
    svd               The largest singular values and vectors; PCA
    aslinearoperator  Wrap A for SciPy's solvers
Work on a graph
    csgraph.pagerank              The PageRank of each vertex
    csgraph.connected_components  The component of each vertex
    csgraph.shortest_path         Distances from some vertices
    update            Add or replace entries of a prepared matrix
    sddmm             Score each edge by the vectors at its ends
    softmax           The softmax of each row's stored entries
Transform it: NumPy's functions and operators work too
    sum               Sums of rows or columns
    mean              Means of rows or columns
    scale             Scale rows and columns
    map_entries       Apply a function to the stored entries
    to_dense          Convert to dense chunks
    to_edges          Convert to a DataFrame of edges
    to_gpu            Move the chunks to GPUs
    to_cpu            Move the chunks back to host memory
    regrid            Regrid xarray data with a sparse matrix of weights
See where the time goes
    plan              Predict how a product will run, as a `Plan`
    reports           Measurements of recent runs, each a `Report`
    calibrate         Measure a cluster, for better plans
    Topology          Say which workers share a machine

Each has its own help, as in ``help(dask_distspmm.prepare)``.

Examples
--------
>>> import dask.array as da, scipy.sparse
>>> import dask_distspmm as dsp
>>> A = dsp.from_scipy(2 * scipy.sparse.eye_array(3))
>>> (A @ da.ones(3)).compute()
array([2., 2., 2.])
"""

# First, so that an unsupported Dask is refused before anything is patched.
from dask_distspmm.compat import supported

# isort: split
import importlib as _importlib
import typing as _typing

import distributed as _distributed

from dask_distspmm import csgraph
from dask_distspmm.array.conversion import map_entries, to_dense
from dask_distspmm.array.creation import from_scipy
from dask_distspmm.array.devices import to_cpu, to_gpu
from dask_distspmm.array.entries import diags, to_edges
from dask_distspmm.array.matmul import matmul
from dask_distspmm.array.optimize import optimize
from dask_distspmm.array.place import place
from dask_distspmm.array.prepare import prepare
from dask_distspmm.array.reorder import reorder
from dask_distspmm.array.spmd import spmd
from dask_distspmm.array.update import update
from dask_distspmm.diagnostics.calibration import calibrate
from dask_distspmm.diagnostics.inspection import plan, reports
from dask_distspmm.diagnostics.reports.report import Report
from dask_distspmm.grids.regrid import regrid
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

#: Functions that are imported on first use, each with its module in `io`.
_ON_DEMAND = {"read": "read", "from_edges": "tables", "to_zarr": "write"}

if not _typing.TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name not in _ON_DEMAND:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(
            _importlib.import_module(f"{__name__}.io.{_ON_DEMAND[name]}"), name
        )

    def __dir__() -> list[str]:
        return sorted({*globals(), *_ON_DEMAND})


def _install() -> None:
    """Make every change to other libraries that docs/importing.md lists for the import.

    The imports are local so that `help` doesn't list these modules.
    """
    import dask.array as da

    from dask_distspmm.array import dispatch, methods
    from dask_distspmm.array.fusion import submit
    from dask_distspmm.array.matmul import on_einsum, on_matmul, on_tensordot
    from dask_distspmm.compat import (
        anndata_patches,
        dask_patches,
        dask_private,
        sparse_patches,
    )
    from dask_distspmm.diagnostics.dashboard.plugin import Dashboard
    from dask_distspmm.diagnostics.reports.plugin import Reports
    from dask_distspmm.diagnostics.reports.workers import Watching
    from dask_distspmm.io import save_hooks
    from dask_distspmm.runtime import (
        matrix,
        options,
        scheduler_plugin,
        spill,
        worker_plugin,
    )
    from dask_distspmm.runtime.cluster import plugins, serialization

    dask_patches.divert(
        {
            da.matmul: on_matmul,
            da.tensordot: on_tensordot,
            da.einsum: on_einsum,
            da.store: save_hooks.on_store,
            dask_private.collections_to_expr: submit.on_submit,
            **dispatch.handlers(),
        }
    )
    options.register_defaults()
    sparse_patches.register_sparse_classes()
    serialization.register_types()
    scheduler_plugin.PARTS += [Reports, Dashboard]
    worker_plugin.PARTS += [Watching]
    matrix.ON_OURS += [methods.adopt]
    dask_patches.cull_exactly()
    dask_patches.watch_arrays(dispatch.on_array, anndata_patches.teach_anndata)
    dask_patches.watch_persist(matrix.on_persist)
    dask_patches.watch_local_runs(spill.results_for)
    dask_patches.watch_clients(plugins.greet)


_install()
del supported  # it was imported only for its checks


async def dask_setup(server: object) -> None:
    """For ``--preload dask_distspmm``: add the dashboard's page as a scheduler starts."""
    from dask_distspmm.runtime.scheduler_plugin import DistSpMMSchedulerPlugin

    if isinstance(server, _distributed.Scheduler):
        plugin = DistSpMMSchedulerPlugin()
        await server.register_scheduler_plugin(plugin, idempotent=True)
