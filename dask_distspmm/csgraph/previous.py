"""``previous=``: start a graph algorithm from its result for an earlier matrix.

The earlier answer is only a head start, so the new tasks don't depend on it in Dask's
sense: each rank looks for its part on its own worker, and if any is missing, all start
afresh. Otherwise the scheduler would keep the tasks of every step of an endless stream.
"""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from distributed import get_worker

from dask_distspmm.array.blockwise import holds_sparse, square
from dask_distspmm.runtime.ancestry import Changes, changes_between
from dask_distspmm.runtime.matrix import ANSWER
from dask_distspmm.runtime.operands import Operand
from dask_distspmm.runtime.spmd.share import Share, context_of


class _Answer(NamedTuple):
    """What `remember` attaches to a result."""

    #: The Dask names of the result and of its matrix. Assigning to the result renames it.
    name: str
    matrix: str
    #: The function, and those of its arguments that have to stay the same.
    question: Hashable
    #: For each array that the ranks returned, its chunks or their futures; and each
    #: rank's number of rows.
    arrays: Sequence[Sequence[Any]]
    heights: tuple[int, ...]


class Start(NamedTuple):
    """What the ranks need to start from an earlier result."""

    #: The entries that changed between the two matrices, or None if they aren't known.
    changes: Changes | None
    #: As in `_Answer`, but with keys in place of futures.
    arrays: Sequence[Sequence[Any]]
    heights: tuple[int, ...]


def remember(
    result: da.Array, A: da.Array, question: Hashable, *parts: da.Array
) -> Any:
    """Note on ``result`` what it answers, and the persisted arrays to go on from."""
    chunks = [[*map(x.peek, x.keys())] for x in map(Operand.of, parts)]
    answer = _Answer(result.name, A.name, question, chunks, parts[0].chunks[0])
    vars(result)[ANSWER] = answer
    return result


def pair(previous: Any) -> tuple[Any, Any]:
    """Validate ``previous``, and return its matrix and its result."""
    is_pair = isinstance(previous, tuple | list) and len(previous) == 2
    if not (
        is_pair and (holds_sparse(previous[0]) or isinstance(previous[0], da.Array))
    ):
        raise TypeError(
            "previous must be a pair: the matrix that A was updated from, and the result "
            "for that matrix"
        )
    return tuple(previous)


def start_from(
    old: Any, result: Any, A: da.Array, question: Hashable, shape: tuple[int, ...]
) -> Start | None:
    """Check that ``result`` answers ``question`` for ``old``, and return its `Start`.

    It returns None if ``result`` is a copy, such as a NumPy array, with no `_Answer`.
    """
    old = square(old, "previous=")
    changes = changes_between(Operand.of(old), Operand.of(A))
    if not holds_sparse(old):  # `update` has made edges of any dense infinities
        changes = None
    if getattr(result, "shape", None) != shape:
        found = getattr(result, "shape", type(result).__name__)
        raise ValueError(
            f"the result in previous must be an array of shape {shape}, as this call's "
            f"is, and not {found}"
        )
    answer: _Answer | None = getattr(result, "__dict__", {}).get(ANSWER)
    if not answer or answer.name != result.name:
        return None
    if answer.matrix != old.name:
        raise ValueError(
            "the result in previous is for another matrix: pair it with the very matrix "
            "that it was computed from"
        )
    if answer.question != question:
        raise ValueError(
            "the result in previous is of another function, or for other arguments: "
            "leave previous out"
        )
    keys = [[getattr(x, "key", x) for x in chunks] for chunks in answer.arrays]
    return Start(changes, keys, answer.heights)


def repair_from(old: Any, result: Any, *about: Any) -> Start | None:
    """`start_from`, for a search that needs the exact changes and the original result."""
    if (start := start_from(old, result, *about)) is None:
        warnings.warn(
            "the search starts afresh, since the result in previous is a copy or has been "
            "changed: pass the Dask array that was returned",
            RuntimeWarning,
            stacklevel=3,
        )
    return start if start and start.changes else None


def own_parts(start: Start | None, A: Share) -> list[Any] | None:
    """This rank's rows of each earlier array, if every rank has its own. A collective."""
    context = context_of(A)
    if not start or start.heights != tuple(np.diff(context.local.layout.rows)):
        return None
    held = get_worker().data if context.attempt else {}
    parts = [chunks[A.rank] for chunks in start.arrays]
    parts = [held.get(x) if isinstance(x, tuple) else x for x in parts]
    return None if A.allreduce(any(x is None for x in parts)) else parts
