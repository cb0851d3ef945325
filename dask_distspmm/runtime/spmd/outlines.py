"""Compare summaries, *outlines*, of what the ranks returned, and decide the call's result.

An array that has each rank's own rows is concatenated. Any other array, and any number,
must be the same on all ranks, and is returned once. So the result doesn't depend on the
number of ranks.
"""

from __future__ import annotations

import itertools
import numbers
import zlib
from collections.abc import Container, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from dask.tokenize import tokenize

from dask_distspmm.kernels.backends import is_on_device, namespace
from dask_distspmm.kernels.checks import is_pandas, is_sparse, is_tensor
from dask_distspmm.plan.layout import Layout
from dask_distspmm.runtime.spmd.share import tensors

#: `_checksum` sums an array in lines of this many 64-bit words. The sums wrap around, so
#: an even number of flipped signs cancels. A prime keeps any set of columns from always
#: doing so.
_LINE = 509


class MixedRuns(RuntimeError):
    """Parts of a result would come from two runs of the function, which differ."""

    #: The name of the ranks' tasks.
    loop = ""


class Returned(NamedTuple):
    """The result of a rank's task."""

    result: Any
    #: The positions of the arrays that are equal to those of the loop's first complete
    #: run.
    steady: frozenset[int]

    @classmethod
    def of(cls, result: Any, prints: Sequence[Any], first: Sequence[Any]) -> Returned:
        """Compare the arrays' fingerprints, ``prints``, with those of the ``first`` run."""
        pairs = itertools.zip_longest(prints or [None], first or [None])
        return cls(result, frozenset(n for n, (a, b) in enumerate(pairs) if a == b))


class Dense(NamedTuple):
    """The outline of a returned array."""

    length: int
    meta: Any
    fingerprint: Hashable = None
    #: Whether all its rows are equal; and whether its length is also that of an axis of
    #: some argument or `allreduce`, and so may have nothing to do with the rank's share.
    is_uniform: bool = False
    has_known_length: bool = False


class Other(NamedTuple):
    #: The returned value on rank 0, and None on the other ranks.
    value: Any
    #: None for a value that needn't be the same on all ranks.
    fingerprint: Hashable


class Outline(NamedTuple):
    #: The result's type if it is a tuple, and otherwise None.
    kind: type | None
    items: list[Dense | Other]

    def fingerprints(self) -> list[Hashable]:
        """The fingerprints of the arrays among the items."""
        return [x.fingerprint for x in self.items if isinstance(x, Dense)]


def packed(kind: Any, items: list[Any]) -> Any:
    """The inverse of `items` and `kind_of`: a tuple of this type, or the only item."""
    return items[0] if kind is None else getattr(kind, "_make", tuple)(items)


def items(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def kind_of(result: Any) -> type | None:
    return type(result) if isinstance(result, tuple) else None


def is_dense(x: Any) -> bool:
    """Whether it is an array with rows."""
    is_array = isinstance(x, np.ndarray) or (is_on_device(x) and not is_sparse(x))
    return is_array and bool(getattr(x, "ndim", 0))


def outline(result: Any, rank: int, lengths: Container[int]) -> Outline:
    """Summarize a rank's result. ``lengths`` are the axes of its arguments and sums."""

    def outlined(x: Any) -> Dense | Other:
        if not is_dense(x):
            return Other(x if rank == 0 else None, _fingerprint(x))
        is_uniform = all(
            _fingerprint(a) == _fingerprint(b)
            for a, b in [(x[:1], x[-1:]), (x[1:], x[:-1])]
        )
        return Dense(
            len(x), x[:0].copy(), _fingerprint(x), is_uniform, len(x) in lengths
        )

    return Outline(kind_of(result), [*map(outlined, items(result))])


def item(returned: Returned, n: int, loop: str, _: Any) -> Any:
    """A rank's n-th array, or None. The last argument only adds dependencies."""
    if n not in returned.steady:
        error = MixedRuns(
            "part of a loop's result was lost with a worker, and the function gave other "
            "values when it ran again, as it may with previous=, or with random numbers "
            "that aren't seeded. If you need this array, repeat the call that made it"
        )
        error.loop = loop
        raise error
    return next(iter([*filter(is_dense, items(returned.result))][n:]), None)


def _fingerprint(x: Any) -> Hashable:
    """Equal for equal numbers and arrays, also inside tuples. None for anything else."""
    x = tensors().to_array(x) if is_tensor(x) else x
    if isinstance(x, tuple):
        parts = tuple(map(_fingerprint, x))
        return None if all(part is None for part in parts) else parts
    if is_sparse(x) or is_pandas(x):
        return tokenize(x.get() if is_on_device(x) else x)
    if is_dense(x):
        is_bytes = not x.dtype.hasobject and not np.ma.isMaskedArray(x)
        return (x.dtype.str, x.shape, _checksum(x) if is_bytes else tokenize(x))
    if isinstance(x, np.generic | np.ndarray) or is_on_device(x):
        x = x.item()
    if isinstance(x, numbers.Number):
        return x if x == x else "nan"
    return None


def _checksum(x: Any) -> int:
    """A CRC of the array's sums along and across lines, so little has to leave a GPU."""
    data = namespace(x).ascontiguousarray(x).reshape(-1).view("u1")
    whole = len(data) - len(data) % (8 * _LINE)
    lines = data[:whole].view("u8").reshape(-1, _LINE)
    total = 0
    for part in (*(lines.sum(axis) for axis in (0, 1)), data[whole:]):
        total = zlib.crc32(part.get() if is_on_device(part) else part, total)
    return total


class Verdict(NamedTuple):
    """How one item of the result is returned to the caller."""

    #: Each rank's outline of the item.
    parts: Sequence[Any]
    #: True if the parts are concatenated; False if rank 0's stands for all.
    is_rows: bool
    #: Whether the parts may be as long as the ranks' shares only by chance.
    is_doubtful: bool = False


def judged(outlines: Sequence[Outline], layout: Layout) -> list[Verdict]:
    """A verdict on each item. Raises `ValueError` if one depends on the number of ranks."""
    first = outlines[0]
    if all(x.fingerprint is None for each in outlines for x in each.items):
        return [Verdict([x], False) for x in first.items]
    for rank, other in enumerate(outlines):
        if _described(other) != _described(first):
            raise ValueError(
                f"the ranks' results can't be joined: rank 0 returned {_described(first)}, "
                f"but rank {rank} returned {_described(other)}. Return the same on all "
                "ranks, from A.allreduce if need be"
            )
    shares = [np.diff(bounds).tolist() for bounds in layout]
    verdicts = []
    for n, parts in enumerate(zip(*(each.items for each in outlines), strict=True)):
        differing = [part.fingerprint != parts[0].fingerprint for part in parts]
        is_rows = [getattr(part, "length", None) for part in parts] in shares
        if any(differing) and not is_rows:
            what = f"item {n} of the result" if first.kind else "the result"
            raise ValueError(
                f"{what} differs between rank 0 and rank {differing.index(True)}, and "
                "doesn't have each rank's own rows. Combine the ranks' values with "
                "A.allreduce, or return it in a list to get the first rank's"
            )
        is_doubtful = is_rows and _may_be_chance(parts, not any(differing))
        verdicts.append(Verdict(parts, is_rows, is_doubtful))
    return verdicts


def _may_be_chance(parts: Sequence[Dense], are_equal: bool) -> bool:
    first, *others = parts
    if not (others and first.length) or any(x.length != first.length for x in others):
        return False
    return first.has_known_length or (are_equal and not first.is_uniform)


def _described(outline: Outline) -> str:
    words = [
        f"{type(x.meta).__module__} array of {x.meta.dtype} with rows of shape "
        f"{x.meta.shape[1:]}"
        if isinstance(x, Dense)
        else "no array"
        for x in outline.items
    ]
    return f"({', '.join(words)})" if outline.kind else words[0]
