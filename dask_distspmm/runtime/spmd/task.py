"""What one rank does from start to end, in a task on a worker or in the caller's thread."""

from __future__ import annotations

import contextlib
import itertools
import pickle
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from dask.typing import Key
from distributed.protocol.pickle import dumps

from dask_distspmm.comm.communicator import Communicator
from dask_distspmm.kernels.backends import backend
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import is_tensor
from dask_distspmm.runtime.local import LocalMatrix
from dask_distspmm.runtime.records import OTHER
from dask_distspmm.runtime.resources import (
    current_team,
    keep_freed_memory,
    keeping_freed_memory,
    team_of_the_caller,
)
from dask_distspmm.runtime.spmd import outlines
from dask_distspmm.runtime.spmd.attempt import Attempt, attempting
from dask_distspmm.runtime.spmd.outlines import Returned, is_dense, items
from dask_distspmm.runtime.spmd.share import Context, Share, tensors
from dask_distspmm.runtime.spmd.spread import Renumberer
from dask_distspmm.runtime.spmd.stopwatch import Stopwatch
from dask_distspmm.runtime.spmd.weighted import SparseShare

if TYPE_CHECKING:
    from distributed import Worker


class Body(NamedTuple):
    #: For its report.
    name: str
    function: Callable[..., Any]
    #: The arguments, with None at the ``places`` of those that are cut to each rank's
    #: rows.
    args: Sequence[Any]
    places: Sequence[int]
    #: The names of the last ``args``, which are passed by keyword.
    keywords: Sequence[str] = ()
    #: The number of axes of each array that it returns, if that is known.
    ndims: Sequence[int] = ()


def on_worker(
    name: str,
    client: str,
    body: bytes,
    key: Key,
    local: LocalMatrix,
    blocks: Sequence[Block],
    order: Sequence[Any] | None,
    *tiles: Any,
) -> Returned:
    """``body`` is unpickled afresh for each attempt, since the function may change it.

    ``key`` is that of ``local``. If that is renumbered, ``order`` is for a `Renumberer`.
    """
    with running(name, [key], [local]) as attempt:
        return _returned(attempt, client, pickle.loads(body), blocks, order, tiles)


def _returned(
    attempt: Attempt,
    client: str,
    body: Body,
    blocks: Sequence[Block],
    order: Sequence[Any] | None,
    tiles: Sequence[Any],
) -> Returned:
    local, comm = attempt.local, attempt.join()
    context = Context(local, blocks, comm, attempt.watch, current_team(), attempt)
    if order:
        context.renumberer = Renumberer(comm, attempt.watch, *order)
    result = _run(body, context, tiles)
    whole = [x.shape for x in body.args if is_dense(x) or is_tensor(x)]
    shapes = [*whole, *(tile.shape[1:] for tile in tiles), *context.reduced]
    outline = outlines.outline(result, local.rank, set(itertools.chain(*shapes)))
    prints = outline.fingerprints()
    has_others = len(prints) > max(len(body.ndims), 1)
    attempt.finish(dumps(outline), prints, client if has_others else None)
    return Returned.of(
        result, prints, prints if attempt.first is None else attempt.first
    )


@contextlib.contextmanager
def running(
    name: str, keys: Sequence[Key], matrices: Sequence[LocalMatrix]
) -> Iterator[Attempt]:
    """The context of a rank's work, on the local ``matrices`` that have these ``keys``."""
    local, sizes = matrices[0], [each.grown_bytes() for each in matrices]
    with attempting(name, local) as attempt, keeping_freed_memory(), _freeing_locals():
        try:
            yield attempt
            keep_freed_memory()  # for the next call, and so as not to delay this one
        except SystemExit as error:  # which would end the worker
            why = f"rank {local.rank} called sys.exit({error.code!r})"
            raise RuntimeError(why) from error
        except Exception as error:
            where = f"{local.rank} of {local.layout.ranks}, {attempt.worker.address}"
            error.add_note(f"Raised on rank {where}.")
            raise
    for key, each, size in zip(keys, matrices, sizes, strict=True):
        if each.grown_bytes() != size:
            loop = attempt.attempts.loop
            loop.call_soon_threadsafe(_weigh, attempt.worker, key, each)


def _weigh(worker: Worker, key: Key, local: LocalMatrix) -> None:
    """Have a worker count what a loop has added to its `LocalMatrix`."""
    if key in worker.data and worker.data[key] is local:
        worker.data[key] = local


@contextlib.contextmanager
def _freeing_locals() -> Iterator[None]:
    """A traceback would hold a failed attempt's arrays until garbage is collected."""
    try:
        yield
    except BaseException as error:
        link: BaseException | None = error
        while link is not None:
            traceback.clear_frames(link.__traceback__)
            link = link.__context__
        raise


def here(context: Context, body: Body, tiles: Sequence[Any]) -> Any:
    return _run(body._replace(args=[*map(_own, body.args)]), context, tiles)


def _own(x: Any) -> Any:
    """A copy of an array or a tensor, as a worker would get."""
    if is_tensor(x):
        return x.detach().clone().requires_grad_(x.requires_grad)
    return x.copy() if isinstance(x, np.ndarray) else x


def alone(
    local: LocalMatrix, blocks: Sequence[Block], show: Callable[[str], None]
) -> Context:
    """The only rank, where there is no cluster."""
    team = team_of_the_caller()
    return Context(local, blocks, Communicator(), Stopwatch(), team, show=show)


def _run(body: Body, context: Context, tiles: Sequence[Any]) -> Any:
    args, renumberer = list(body.args), context.renumberer
    for place, tile in zip(body.places, tiles, strict=True):
        tile = renumberer.inward(tile) if renumberer else tile
        args[place] = tile.copy()  # Dask's own must stay as it is
    count = len(args) - len(body.keywords)
    args, kwargs = args[:count], dict(zip(body.keywords, args[count:], strict=True))
    context.watch.switch(OTHER)
    result = _without_tensors(body.function(SparseShare(context), *args, **kwargs))
    if any(isinstance(x, Share) for x in items(result)):
        raise TypeError(
            "a rank's share of a matrix can't leave spmd: return dense arrays, or call "
            "sddmm, softmax or map_entries outside it"
        )
    if renumberer:
        moved = [renumberer.outward(x) if is_dense(x) else x for x in items(result)]
        result = outlines.packed(outlines.kind_of(result), moved)
    backend(context.local.on_device).synchronize()
    return result


def _without_tensors(result: Any) -> Any:
    """Turn returned tensors into arrays, which can be joined. Scalars are only detached."""

    def plain(x: Any) -> Any:
        return (
            x if not is_tensor(x) else tensors().to_array(x) if x.ndim else x.detach()
        )

    if not any(map(is_tensor, items(result))):
        return result
    return outlines.packed(outlines.kind_of(result), [*map(plain, items(result))])
