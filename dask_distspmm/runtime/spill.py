"""Spill the results of a local scheduler to disk, in a graph that has a product.

Dask's local schedulers hold every result until its last use, so ``A @ B + B`` would hold
all of a lazy B. Here large results spill as they would on a worker. Graphs without a
product are left alone.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import zict
from dask.sizeof import sizeof
from dask.typing import Key

from dask_distspmm.kernels.backends import is_on_device
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.checks import is_sparse
from dask_distspmm.kernels.partials import Partial
from dask_distspmm.runtime.cluster.pins import call_of
from dask_distspmm.runtime.out_of_core.cache import File, own_folder

#: A smaller result isn't worth a file.
_LEAST_BYTES = 64 << 10


class SpilledResults(MutableMapping[Key, Any]):
    """Keeps ``room`` bytes of large chunks in memory, and older ones in files."""

    def __init__(self, others: dict[Key, Any], room: float) -> None:
        files = zict.Func(
            lambda value: File(value, own_folder()),
            lambda file: file.value(mapped=False),
            dict[Key, File](),
        )
        self.chunks: zict.Buffer[Key, Any] = zict.Buffer(
            {}, files, room, weight=lambda _, value: sizeof(value)
        )
        self.others = others

    def _of(self, key: Any) -> MutableMapping[Key, Any]:
        return self.chunks if key in self.chunks else self.others

    def __setitem__(self, key: Key, value: Any) -> None:
        (self.chunks if _is_large_chunk(value) else self.others)[key] = value

    def __getitem__(self, key: Key) -> Any:
        return self._of(key)[key]

    def __delitem__(self, key: Key) -> None:
        del self._of(key)[key]

    def __contains__(self, key: object) -> bool:
        return key in self._of(key)

    def __iter__(self) -> Iterator[Key]:
        return itertools.chain(self.others, self.chunks)

    def __len__(self) -> int:
        return len(self.others) + len(self.chunks)


def _is_large_chunk(x: Any) -> bool:
    if type(x) is np.ndarray:  # a broadcast array would be written out in full
        is_chunk = 0 not in x.strides and not x.dtype.hasobject
    else:
        is_chunk = isinstance(x, Block | Partial) or is_sparse(x) or is_on_device(x)
    return is_chunk and sizeof(x) >= _LEAST_BYTES


def results_for(graph: Mapping[Key, Any], results: Any) -> Any:
    """The mapping in which a local scheduler should keep a graph's results."""
    calls = filter(None, map(call_of, graph.values()))
    rooms = [call.room for call in calls if call.room is not None]
    if not rooms or type(results) is not dict:  # another type is the user's own cache
        return results
    return SpilledResults(results, min(rooms))
