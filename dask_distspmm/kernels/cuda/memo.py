"""The `Memo` for values derived from a matrix on a device, such as the rows to pack."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import cupy

from dask_distspmm.kernels.memo import Memo

T = TypeVar("T")

#: Dask can neither see nor spill this memory. docs/gpu.md tells users to leave room for
#: it.
_MOST_BYTES = 512 << 20
_memo, _ABSENT = Memo(most_entries=4096), object()


def remembered(owners: Sequence[Any], what: Hashable, make: Callable[[], T]) -> T:
    """``make()``, cached for this device while all the ``owners`` live. See `Memo`."""
    what = (what, cupy.cuda.runtime.getDevice())
    if (value := _memo.get(owners, what, _ABSENT)) is _ABSENT:
        _memo.put(owners, what, value := make(), _MOST_BYTES)
    return value
