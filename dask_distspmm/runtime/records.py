"""What the client and the workers tell the scheduler, for a run's report."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from dask_distspmm.plan.outlook import Outlook
from dask_distspmm.plan.plan import Plan

#: What a worker's time is spent on, in the order of a report's `Times`.
COMPILING, MULTIPLYING, PREPARING, EXCHANGING, WAITING, OTHER, IDLE = range(7)
#: Seconds between a worker's reports of work that is under way.
REPORT_SECONDS = 0.5


class Hop(NamedTuple):
    """A product of a chain, or the products ``first`` to ``last`` of a loop."""

    #: Counted from 1.
    first: int
    last: int
    #: As a report's, or ``"waiting"`` or ``"not run"`` if it hasn't begun.
    state: str
    seconds: float
    residual: float | None = None


class Note(NamedTuple):
    """What the client tells the scheduler of a product or a loop."""

    workers: Sequence[str]
    plan: Plan
    #: Of a loop: its name, and whether it serves a caller until it is closed.
    title: str = ""
    serves: bool = False
    #: Of a product.
    outlook: Outlook = Outlook()


class Sample(NamedTuple):
    """What a rank has done so far. Only the first rank has ``hops`` and words."""

    address: str
    #: By kind, without the idle ones.
    seconds: Sequence[float]
    #: Each receiver, with the bytes that were planned for it and those that were sent.
    traffic: Sequence[tuple[str, int, int]]
    memory: int
    hops: Sequence[Hop]
    text: str
    #: A solver's warning that its answer isn't as good as was asked, once it has one.
    shortfall: str
