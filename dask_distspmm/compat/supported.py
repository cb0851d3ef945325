"""What the package expects of other libraries, beyond their public interfaces.

Importing this module raises `ImportError` if Dask or SciPy differs, and says how. It is
imported before any patch is applied, so that a refusal leaves those libraries unchanged.
An optional library is checked when it is first needed.
"""

from __future__ import annotations

import functools
import inspect
import pkgutil
import sys
from typing import Any

import dask
import dask.array
import distributed
from packaging.version import Version

OLDEST = "2026.7.1"
#: Each name, with the names of its first parameters if they matter. Its further parameters
#: must be optional, unless the list ends in "...".
EXPECTED = {
    "dask._expr:HLGExpr.hlg": "",
    "dask._task_spec:convert_legacy_graph": "dsk",
    "dask.array.core:Array.__new__": "cls ...",
    "dask.array.core:Array._rebuild": "self dsk rename",
    "dask.array.core:Array._vindex": "self key",
    "dask.array.core:_should_delegate": "self other",
    "dask.array.core:elemwise": "op",
    "dask.array.core:getter_inline": "",
    "dask.array.core:handle_out": "out result",
    "dask.array.einsumfuncs:parse_einsum_input": "operands",
    "dask.array.routines:_matmul": "a b",
    "dask.array.routines:_tensordot": "a b axes ...",
    "dask.base:collections_to_expr": "collections optimize_graph",
    "dask.highlevelgraph:Layer.cull": "self keys all_hlg_keys",
    "dask.local:start_state_from_dask": "dsk ...",
    "dask.threaded:pools": "",
    "distributed:Client._instances": "",
    "distributed:Client.start": "self",
    "distributed:Scheduler._generate_taskstates": "self keys dsk ...",
    "distributed:Scheduler.handle_worker_status_change": "self status worker ...",
    "distributed:Scheduler.request_acquire_replicas": "self addr keys stimulus_id",
    "distributed.scheduler:TaskState.add_dependency": "self other",
    "distributed.worker:get_data_from_worker": "rpc keys worker",
    "distributed.worker_state_machine:ComputeTaskEvent": (
        "stimulus_id key run_id who_has nbytes priority run_spec ..."
    ),
    "scipy.sparse._sparsetools:csr_matmat": "",
    "anndata._io.specs.registry:_REGISTRY": "",
    "dask_cuda.device_host_file:DeviceSerialized": "header frames",
    "fsspec.asyn:AsyncFileSystem._find": "self path",
    "h5py:File.__init__": "self name mode",
    "numba.core.compiler:CompileResult._rebuild": "target_context ...",
    "numba.core.compiler:CompileResult._reduce": "self",
    "numba.core.compiler_lock:global_compiler_lock": "",
    "numba.core.serialize:dumps": "obj",
    "zarr.storage:FsspecStore.clear": "self",
    "zarr.storage:FsspecStore.delete_dir": "self prefix",
    "zarr.storage:LocalStore.clear": "self",
    "zarr.storage:LocalStore.delete_dir": "self prefix",
    "zarr.storage:ZipStore.__init__": "self path mode",
}
_ADVICE = "Install an older version of it, or a newer dask_distspmm"


def refusal(library: str, reason: str, advice: str = _ADVICE) -> ImportError:
    version = getattr(sys.modules.get(library), "__version__", "")
    return ImportError(
        f"dask_distspmm can't work with {library} {version} here: {reason}. {advice}"
    )


def checked(name: str) -> Any:
    """The object with one of the `EXPECTED` names. Raises `ImportError` if it changed."""
    expected, dotted = EXPECTED[name], name.replace(":", ".")
    library = dotted.partition(".")[0]
    try:
        target = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise refusal(library, f"it has no {dotted}") from error
    if expected and not _takes(signature := inspect.signature(target), expected):
        wanted = ", ".join(expected.split())
        raise refusal(library, f"{dotted} takes {signature}, and not ({wanted})")
    return target


def _takes(signature: inspect.Signature, expected: str) -> bool:
    """Whether a signature starts with the ``expected`` parameters: see `EXPECTED`."""
    names, every = expected.removesuffix("...").split(), signature.parameters.values()
    named = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    found, others = [p.name for p in named[: len(names)]], named[len(names) :]
    if any(
        p.kind is p.VAR_POSITIONAL for p in every
    ):  # as in another library's wrapper
        names = names[: len(found)]
    are_optional = all(p.default is not p.empty for p in others)
    return found == names and (are_optional or expected.endswith("..."))


def wrap(name: str, wrapper: Any, if_async: Any = None) -> None:
    """Have a function or method call ``wrapper(original, *args, **kwargs)`` instead.

    If the original is a coroutine function, ``if_async`` is called instead of ``wrapper``.
    """
    target = checked(name)
    original = getattr(target, "distspmm_original", target)  # if imported again
    if if_async and inspect.iscoroutinefunction(original):
        wrapper = if_async

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    vars(wrapped)["distspmm_original"] = original
    owner, _, attribute = name.replace(":", ".").rpartition(".")
    setattr(pkgutil.resolve_name(owner), attribute, wrapped)


def _check() -> None:
    for library in (dask, distributed):
        if Version(library.__version__) < Version(OLDEST):
            raise refusal(library.__name__, "it is too old", f"Use {OLDEST} or newer")
    if dask.array.array_expr_enabled():
        raise refusal(
            "dask",
            "its experimental array backend is on",
            "Set array.query-planning to False before dask.array is first imported",
        )
    for name in EXPECTED:
        if name.startswith(("dask.", "distributed", "scipy.")):
            checked(name)


_check()
