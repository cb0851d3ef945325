"""Importing this refuses a Dask that the package can't work with, and says why.

It comes first, so that a refusal leaves Dask as it was.
"""

from __future__ import annotations

import pkgutil

import dask
import dask.array
import distributed
from packaging.version import Version

OLDEST = "2026.7.1"
#: What `_dask` and the cluster's plugins use of Dask, other than its public interface.
_PRIVATE_NAMES = (
    "dask._task_spec:convert_legacy_graph",
    "dask.array.core:Array._rebuild",
    "dask.array.core:Array._vindex",
    "dask.array.core:_should_delegate",
    "dask.array.core:elemwise",
    "dask.array.core:getter_inline",
    "dask.array.core:handle_out",
    "dask.array.einsumfuncs:parse_einsum_input",
    "dask.array.routines:_matmul",
    "dask.array.routines:_tensordot",
    "dask.highlevelgraph:Layer.cull",
    "dask.local:start_state_from_dask",
    "dask.threaded:pools",
    "distributed.client:Client._instances",
    "distributed.scheduler:Scheduler.request_acquire_replicas",
    "distributed.scheduler:Scheduler.handle_worker_status_change",
    "distributed.scheduler:TaskState.add_dependency",
)


def refusal(reason: str) -> ImportError:
    return ImportError(
        f"dask_distspmm can't work with Dask {dask.__version__} here: {reason}"
    )


def _check() -> None:
    for library in (dask, distributed):
        if Version(library.__version__) < Version(OLDEST):
            raise refusal(
                f"it needs {library.__name__} {OLDEST} or newer, "
                f"but this is {library.__version__}"
            )
    if dask.array.array_expr_enabled():
        raise refusal(
            "its experimental array backend is on. Set array.query-planning to False "
            "before dask.array is first imported"
        )
    for name in _PRIVATE_NAMES:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            raise refusal(
                f"it has no {name.replace(':', '.')}. Install an older Dask, or a newer "
                "dask_distspmm"
            ) from error


_check()
