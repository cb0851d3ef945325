"""What one rank does from start to end, in a task on a worker or in the caller's thread."""

from __future__ import annotations

import contextlib
import itertools
import pickle
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import dask.config
import numpy as np
import scipy.sparse
from dask.system import CPU_COUNT

from dask_distspmm.kernels.backends import backend
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import computing_dtype, is_tensor
from dask_distspmm.kernels.teams import Team
from dask_distspmm.runtime.records import OTHER
from dask_distspmm.runtime.resources import current_team, keeping_freed_memory
from dask_distspmm.runtime.spmd.mailboxes import Mailbox, open_mailbox
from dask_distspmm.runtime.spmd.outlines import Run, is_dense, items, kind_of, packed
from dask_distspmm.runtime.spmd.progress import Progress
from dask_distspmm.runtime.spmd.ranks import Ranks
from dask_distspmm.runtime.spmd.share import Context, Cuts, Share, tensors


class Body(NamedTuple):
    #: For its report.
    name: str
    function: Callable[..., Any]
    #: With None in the ``places`` of those that are cut to each rank's rows.
    args: Sequence[Any]
    places: Sequence[int]


def on_worker(
    name: str,
    rank: int,
    node: int | None,
    cuts: Cuts,
    body: bytes,
    blocks: Sequence[Block],
    *tiles: Any,
) -> tuple[Any, Run]:
    """``body`` is unpickled afresh for each attempt, since the function may change it."""
    count = len(cuts.rows) - 1

    def attempt(mailbox: Mailbox) -> tuple[Any, Run]:
        ranks, block = Ranks.gathered(mailbox, node), _stacked(blocks, cuts)
        context = Context(ranks, cuts, block, current_team())
        own = pickle.loads(body)
        result = _run(own, context, tiles)
        whole = [x.shape for x in own.args if is_dense(x) or is_tensor(x)]
        shapes = [*whole, *(tile.shape[1:] for tile in tiles), *context.reduced]
        return result, Run(ranks.peers[0][1], frozenset(itertools.chain(*shapes)))

    with (
        open_mailbox(name, rank, count) as mailbox,
        keeping_freed_memory(),
        _freeing_locals(),
    ):
        try:
            return attempt(mailbox)
        except SystemExit as error:  # which would end the worker
            raise RuntimeError(
                f"rank {rank} called sys.exit({error.code!r})"
            ) from error
        except Exception as error:
            error.add_note(f"Raised on rank {rank} of {count}, {mailbox.address}.")
            raise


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


def here(cuts: Cuts, body: Body, blocks: Sequence[Block], *tiles: Any) -> Any:
    with contextlib.ExitStack() as stack:
        context = alone(cuts, blocks, stack.enter_context(Progress()).show, stack)
        return _run(body._replace(args=[*map(_own, body.args)]), context, tiles)


def _own(x: Any) -> Any:
    """A copy of an array or a tensor, as a worker would get."""
    if is_tensor(x):
        return x.detach().clone().requires_grad_(x.requires_grad)
    return x.copy() if isinstance(x, np.ndarray) else x


def alone(
    cuts: Cuts,
    blocks: Sequence[Block],
    show: Callable[[str], None],
    stack: contextlib.ExitStack,
) -> Context:
    """The only rank, with as many threads as Dask's scheduler would use."""
    size, team = dask.config.get("num_workers", None) or CPU_COUNT, None
    if dask.config.get("scheduler", None) not in (
        "sync",
        "synchronous",
        "single-threaded",
    ):
        team = Team(stack.enter_context(ThreadPoolExecutor(size, "distspmm")), size)
    return Context(Ranks(), cuts, _stacked(blocks, cuts), team, show)


def _stacked(blocks: Sequence[Block], cuts: Cuts) -> Block:
    """On the host."""
    if len(blocks) == 1:
        return blocks[0].to_host()
    dtype = computing_dtype(cuts.dtype)
    none = scipy.sparse.csr_array((0, cuts.columns[-1]), dtype=dtype)
    rows = [none, *(block.to_scipy() for block in blocks)]
    return Block.of_valid_csr(scipy.sparse.vstack(rows, "csr"))


def _run(body: Body, context: Context, tiles: Sequence[Any]) -> Any:
    args, ranks = list(body.args), context.ranks
    for place, tile in zip(body.places, tiles, strict=True):
        args[place] = tile.copy()  # Dask's own must stay as it is
    ranks.watch.switch(OTHER)
    result = _without_tensors(body.function(Share(context), *args))
    if any(isinstance(x, Share) for x in items(result)):
        raise TypeError(
            "a rank's share of a matrix can't leave spmd: return dense arrays, or call "
            "sddmm, softmax or map_entries outside it"
        )
    backend(context.cuts.on_device).synchronize()
    ranks.allgather(ranks.to_all("has returned", (0,), np.dtype("u1")), 0)
    return result


def _without_tensors(result: Any) -> Any:
    """Those with rows become arrays, to be joined. A number drops its history."""

    def plain(x: Any) -> Any:
        return (
            x if not is_tensor(x) else tensors().to_array(x) if x.ndim else x.detach()
        )

    if not any(map(is_tensor, items(result))):
        return result
    return packed(kind_of(result), [*map(plain, items(result))])
