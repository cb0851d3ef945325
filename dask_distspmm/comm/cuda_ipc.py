"""The GPUs of a node read each other's rows through CUDA IPC, which is what uses NVLink.

Each rank has an *outbox* on its device, which the others have mapped. Like a `Window`'s
buffer, it has two halves that hops use in turn. In a hop a rank writes to one half, waits
for its device, meets the others at the host's barrier, and then pulls rows from their
outboxes. The wait also covers its pulls of the hop before, so after the barrier the other
half is free.

No stream ever waits for another process. So a rank that dies can't hang a device.
"""

from __future__ import annotations

import logging
import pickle
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_distspmm.comm.communicator import Communicator
from dask_distspmm.kernels.backends import backend
from dask_distspmm.kernels.shared_memory import DeviceLoan

logger = logging.getLogger(__name__)

#: The bytes reserved for a pickled `DeviceLoan`, and the alignment of each half.
_NOTE_BYTES, _ALIGNMENT = 2048, 512
_BYTE = np.dtype("u1")


class Outboxes:
    """One rank's view of its node's outboxes. All ranks call `fit` with the same sizes."""

    def __init__(self, members: int) -> None:
        self.own: Any = None
        #: By member: its segment as it is mapped here, and the bytes of a half.
        self.mapped: Sequence[Any] = ()
        self.sizes = [-1] * members
        self.hops, self.has_failed = 0, False
        #: Each user's cached views of the present segments. A view keeps its segment
        #: alive.
        self.views: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    @property
    def nbytes(self) -> int:
        return len(self.own) if self.own else 0

    def fit(self, comm: Communicator, sizes: Sequence[int]) -> bool:
        """Grow each outbox's halves to ``sizes``. If one rank fails, all get False."""
        if self.has_failed or all(map(int.__le__, sizes, self.sizes)):
            return not self.has_failed
        assert comm.window
        self.views.clear()
        kernels, member = backend(True), comm.window.member
        notes = comm.shared((len(sizes), _NOTE_BYTES + 1), _BYTE)
        verdicts, loan = notes[:, -1], None
        try:
            if sizes[member] > self.sizes[member]:
                self.own = kernels.DeviceSegment(2 * (sizes[member] + _ALIGNMENT))
            loan = self.own.loan(self.own.array((1,), _BYTE))
        except OSError as error:
            _report(error)
        notes[member, :-1] = _note(loan)
        comm.meet()
        loans, verdicts[member] = [pickle.loads(x.tobytes()) for x in notes], False
        try:
            if all(loans):
                self.mapped = [kernels.mapped(each) for each in loans]
                self.sizes = [x.size // (2 * _ALIGNMENT) * _ALIGNMENT for x in loans]
                verdicts[member] = True
        except OSError as error:
            _report(error)
        comm.meet()
        if not verdicts.all():
            self.own, self.mapped, self.has_failed = None, (), True
        return not self.has_failed

    def half(self, side: int, member: int, shape: tuple[int, ...], dtype: Any) -> Any:
        """One half of this rank's own outbox, as an array."""
        return self.own.array(shape, dtype, side * self.sizes[member])

    def addresses(self, side: int) -> list[int]:
        """The device address of one half of each member's outbox."""
        return [
            x.address + side * n for x, n in zip(self.mapped, self.sizes, strict=True)
        ]


def _note(loan: DeviceLoan | None) -> np.ndarray:
    return np.frombuffer(pickle.dumps(loan).ljust(_NOTE_BYTES), _BYTE)


def _report(error: OSError) -> None:
    logger.warning(
        "Rows between this node's GPUs will be sent, and not mapped: %s", error
    )


def neighbours(comm: Communicator) -> range:
    """The ranks whose device memory this one can read. Call it inside a collective."""
    outboxes = comm.outboxes
    return (
        comm.group
        if outboxes and outboxes.fit(comm, [0] * len(comm.group))
        else range(0)
    )


def hand_over(
    comm: Communicator,
    sent: Sequence[tuple[int, Any]],
    wanted: Sequence[tuple[int, Any]],
) -> None:
    """Copy whole arrays to and from `neighbours`, which must all call this.

    Only IPC handles go over the channels.
    """
    kernels = backend(True)
    sent, wanted = ([x for x in pairs if x[1].size] for pairs in (sent, wanted))
    try:
        copies = kernels.shared_together([array for _, array in sent]) if sent else []
        for (rank, _), copy in zip(sent, copies, strict=True):
            comm.send(rank, _note(kernels.segment_of(copy).loan(copy)))
        notes = np.empty((len(wanted), _NOTE_BYTES), _BYTE)
        for (rank, _), note in zip(wanted, notes, strict=True):
            comm.receive(rank, note)
        comm.wait()
        for (_, array), note in zip(wanted, notes, strict=True):
            kernels.fetched(pickle.loads(note.tobytes()), array)
    except OSError as error:  # the loop then restarts without shared memory
        comm.fail(comm.rank, error)
    comm.meet()
