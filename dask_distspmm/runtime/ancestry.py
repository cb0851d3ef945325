"""Track which entries `update` changed, so that ``previous=`` can reuse an old result."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dask_distspmm.runtime.matrix import Ancestor
from dask_distspmm.runtime.operands import Operand

#: Bounds on the history that a matrix carries: the number of earlier versions whose names
#: it keeps, and the number of changed positions.
_MOST_ANCESTORS, MOST_CHANGES = 1024, 1 << 19
NO_PLACES = np.zeros((2, 0), "i4")


class Changes(NamedTuple):
    rows: np.ndarray
    columns: np.ndarray

    def both_ways(self) -> Changes:
        return Changes(np.concatenate(self), np.concatenate(self[::-1]))


def ancestors_after(A: Operand, places: np.ndarray | None) -> tuple[Ancestor, ...]:
    """The ancestors of a new matrix that differs from A only at ``places``.

    ``places`` is as in `Ancestor`. Ancestors beyond `MOST_CHANGES` keep only their names.
    """
    kept, count = [], 0.0
    for each in (Ancestor(A.name, places), *_ancestors(A)[: _MOST_ANCESTORS - 1]):
        count += np.inf if each.places is None else each.places.shape[1]
        kept.append(each if count <= MOST_CHANGES else Ancestor(each.name, None))
    return tuple(kept)


def _ancestors(A: Operand) -> tuple[Ancestor, ...]:
    history = A.known and A.known.history
    return history.ancestors if history and history.name == A.name else ()


def changes_between(old: Operand, new: Operand) -> Changes | None:
    """The positions at which ``new`` may differ from its ancestor ``old``.

    Returns None if the changes were too many, or too long ago, to be remembered. The two
    matrices may both be transposes.
    """
    plain = [x.untransposed() for x in (old, new)]
    if is_turned := all(transposed for _, transposed in plain):
        old, new = (x for x, _ in plain)
    ancestors = _ancestors(new)
    names = [new.name, *(each.name for each in ancestors)]
    if old.name not in names:
        if len(ancestors) == _MOST_ANCESTORS and old.shape == new.shape:
            return None
        raise ValueError(
            "A didn't come from the matrix in previous by dsp.update: pass the very "
            "matrix that was updated, or leave previous out"
        )
    since = [each.places for each in ancestors[: names.index(old.name)]]
    known = [places for places in since if places is not None]
    if len(known) < len(since):
        return None
    both = np.concatenate([NO_PLACES, *known], axis=1)
    return Changes(*both[:: -1 if is_turned else 1])
