"""`LocalMatrix`: the state that a rank keeps for a matrix from one loop to the next.

It holds the rank's hops, its open channels, and its blocks converted to the kernels'
*forms*. A form is made on first use, since it depends on the dense operand's type and
width.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import scipy.sparse
import zict
from dask.sizeof import sizeof

from dask_distspmm.comm.communicator import Communicator
from dask_distspmm.kernels.blocks import Block, columns_of
from dask_distspmm.kernels.rowsets import RowSet
from dask_distspmm.plan.hop import Hop, direct_hops
from dask_distspmm.plan.layout import Layout
from dask_distspmm.runtime.resources import device_limit, spare_bytes

T = TypeVar("T")
#: Blocks are converted for the kernels in batches of about this many nonzeros. A GPU gets
#: larger batches, since each batch costs kernel launches in every hop.
_BATCH_NONZEROS, _DEVICE_BATCH_NONZEROS = 1 << 22, 1 << 25
#: Cached forms may fill this many tenths of the memory. The latest is always kept.
_TENTHS_FOR_FORMS = 2


@dataclass(eq=False)
class LocalMatrix:
    """It is a task's result, so Dask counts it, may spill it, and remakes it if lost."""

    rank: int
    #: ``product`` is the hop of ``A @ X``, and ``transposed`` that of ``A.T @ Y``.
    #: ``gather`` brings every row of X that the rank's nonzeros meet: it differs from
    #: ``product`` if the vertex cover has moved nonzeros.
    product: Hop
    gather: Hop
    transposed: Hop
    #: The nonzeros that the cover has moved here. Their columns index this rank's rows of
    #: X.
    moved: Block | None
    layout: Layout
    #: The ranks of each node.
    nodes: Sequence[range]
    dtype: np.dtype[Any]
    on_device: bool
    #: Whether float32 crosses between nodes as bfloat16.
    narrow: bool
    #: Whether the nonzeros that meet own rows are multiplied while other rows travel.
    overlaps: bool
    #: Whether the client allows shared memory. Each worker's setting must allow it too.
    may_map: bool
    #: The bytes of the rank's blocks, as an estimate of the first form before it is made.
    expected: int

    def __post_init__(self) -> None:
        self.forms: Any = zict.LRU(0, {}, weight=lambda _, form: form.nbytes)
        self.lock = threading.Lock()
        #: Results of `kept_by_all`. All ranks must make them together, so they aren't
        #: evicted.
        self.lasting: dict[Hashable, Any] = {}
        #: The last loop's communicator, while no loop is using it.
        self.idle: deque[Communicator] = deque(maxlen=1)

    @classmethod
    def direct(
        cls, rank: int, needs: Mapping[int, RowSet], settings: Mapping[str, Any]
    ) -> LocalMatrix:
        """With no relays or partial sums. ``settings`` has fields from ``layout`` on."""
        node = next(node for node in settings["nodes"] if rank in node)
        hops = direct_hops(rank, node, settings["layout"], needs)
        product = hops.product()
        return cls(rank, product, product, hops.transposed(), None, **settings)

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalMatrix, tuple(getattr(self, name) for name in self.__match_args__)

    def __sizeof__(self) -> int:
        hops = {self.product, self.gather, self.transposed}
        frozen = sizeof([self.moved, *(list(vars(hop).values()) for hop in hops)])
        return int(frozen + max(self.grown_bytes(), self.expected))

    def grown_bytes(self) -> int:
        """The bytes of the forms, buffers and other results that loops have cached here."""
        others = (*self.idle.copy(), *self.lasting.copy().values())
        return int(self.forms.total_weight + sum(each.nbytes for each in others))

    @property
    def own(self) -> range:
        """The rows of X that this rank has."""
        return range(*self.layout.columns[self.rank : self.rank + 2])

    def form(self, key: Hashable, make: Callable[[], T]) -> T:
        """The cached form under ``key``, or else ``make()``, which must have ``nbytes``."""
        with self.lock:
            if key not in self.forms:
                made: Any = make()
                spare = device_limit() // 10 if self.on_device else spare_bytes()
                self.forms.n = max(_TENTHS_FOR_FORMS * spare, made.nbytes)
                self.forms[key] = made
            return self.forms[key]

    def take_idle(self) -> Communicator | None:
        with contextlib.suppress(IndexError):
            return self.idle.pop()
        return None

    def renumbered(self, block: Block, needed: np.ndarray, places: np.ndarray) -> Block:
        """A block with local column numbers: the rank's own rows of X, then its halo.

        Global column ``needed[k]`` becomes ``len(own) + places[k]``. Nonzeros in any
        other column have been moved away by the cover, and are dropped.
        """
        (height, total), own = block.shape, self.own
        if len(own) == total:
            return block
        width = len(own) + int(places.max(initial=-1)) + 1
        kind = block.indices.dtype if width < 2**31 else np.dtype("i8")
        if total < 16 * block.nnz:
            table = np.full(total, -1, kind)
            table[own.start : own.stop] = np.arange(len(own), dtype=kind)
            table[needed] = len(own) + places
            indices = table[block.indices]
        else:
            indices = (block.indices - own.start).astype(kind, copy=False)
            far = np.flatnonzero((indices < 0) | (indices >= len(own)))
            found = needed.searchsorted(columns := block.indices[far])
            is_needed = np.append(needed, -1)[found] == columns
            indices[far] = np.where(
                is_needed, len(own) + np.append(places, 0)[found], -1
            )
        whole = Block.of(block.indptr, indices, block.data, (height, width))
        return whole if indices.min(initial=0) >= 0 else columns_of(whole, 0, width)


def stacked(blocks: Sequence[Block]) -> Block:
    """Blocks stacked vertically, on the host. Duplicate entries stay apart."""
    if len(blocks) == 1:
        return blocks[0].to_host()
    return Block.of_valid_csr(
        scipy.sparse.vstack([x.to_scipy() for x in blocks], "csr")
    )


def in_batches(
    blocks: Sequence[Block], on_device: bool
) -> Iterator[tuple[slice, Block]]:
    """Join small blocks and split large ones, on the host. Yields ``(rows, batch)``."""
    most = _DEVICE_BATCH_NONZEROS if on_device else _BATCH_NONZEROS
    top, above = 0, itertools.accumulate(block.nnz for block in blocks)
    for _, group in itertools.groupby(blocks, lambda _: next(above) // most):
        block = stacked(list(group))
        shares = np.linspace(0, block.nnz, block.nnz // most + 2)[1:-1]
        cuts = [0, *block.indptr.searchsorted(shares).tolist(), block.shape[0]]
        for start, stop in itertools.pairwise(cuts):
            yield slice(top + start, top + stop), block.rows(start, stop)
        top += block.shape[0]
