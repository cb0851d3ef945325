"""`Report`: the frozen record of a product, a chain of products, or a loop."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from dask_distspmm.plan.plan import Figures, Plan
from dask_distspmm.runtime.records import Hop

#: By bound, what people are shown in place of a state that would mislead them.
ENDINGS = {"convergence": "not converged", "restart": "restarted"}


class Span(NamedTuple):
    """A stretch of a worker's time."""

    worker: int
    #: ``"transfer"``, or what was done: a step, or a task's name without ``spmm-``.
    step: str
    start: float
    stop: float


class Times(NamedTuple):
    """Where one worker's seconds went. A moment counts for the first that applies."""

    compiling: float
    multiplying: float
    preparing: float
    exchanging: float
    waiting: float
    other: float
    idle: float


@dataclass(frozen=True, repr=False)
class Report:
    """One run of a product, of a chain of products, or of a loop such as `spmd`'s.

    Attributes
    ----------
    name : str
        That of the result's array, or for a loop of its function.
    kind : {"product", "chain", "loop"}
        A fused chain is a loop, whose name is ``"chain"``.
    state : {"running", "finished", "failed", "cancelled"}
    diagnosis : str
        One sentence on what went wrong, or else on what bounds it and what would help.
    bound : str
        The same in a word, such as ``"waiting"`` or ``"imbalance"``. It is
        ``"convergence"`` for a solver that has not converged, ``"restart"`` if a restart
        cancelled it, and ``""`` if there is no verdict.
    cure : str
        The cure that the sentence names, in a word such as ``"prepare"``, or ``""``.
    times : tuple
        For each worker, its seconds of ``waiting`` for inputs, ``preparing``,
        ``compiling``, ``exchanging``, ``multiplying``, ``other`` work and being ``idle``.
    planned : Plan
        As the selector estimated it when the product was built.
    measured
        ``bytes_between_nodes``, ``bytes_within_nodes``, ``traffic``, ``n_tasks``,
        ``seconds``, ``peak_memory``, ``bytes_read`` and ``bytes_from_cache`` so far.
    workers, names : tuple of str
        The addresses by which the measured ``traffic`` is numbered: the plan's, and at
        the end of its node any other worker that took part. Dask's names for them.
    started, begun : float
        In seconds since 1970, when it was submitted and when its own time began. A hop
        begins as the one before it ends, and until then ``begun`` is None.
    progress : float
        The fraction of its tasks that is done, or for a fused chain of its hops.
    spans : tuple
        ``(worker, step, start, stop)`` of its last steps and transfers, up to 4,000.
        Those of messages are left out first, and a chain has whole hops.
    busy : tuple of float
        The seconds that each worker spent in its tasks.
    error : str or None
        Why it failed.
    lost : tuple of str
        The names of its workers that left while it ran.
    hops : tuple
        Of a chain or a loop: ``(first, last, state, seconds, residual)``.
    chain : Report or None
        That of the whole chain, if this product is a hop of one.
    """

    name: str
    state: str
    planned: Plan
    measured: Figures
    workers: tuple[str, ...]
    started: float
    progress: float
    spans: tuple[Span, ...]
    busy: tuple[float, ...]
    _: KW_ONLY
    kind: str = "product"
    names: tuple[str, ...] = ()
    begun: float | None = None
    times: tuple[Times, ...] = ()
    bound: str = ""
    cure: str = ""
    diagnosis: str = ""
    error: str | None = None
    lost: tuple[str, ...] = ()
    hops: tuple[Hop, ...] = ()
    chain: Report | None = None

    def __repr__(self) -> str:
        planned, measured = self.planned, self.measured

        def expected(size: int) -> str:
            return "" if self.kind == "loop" else f" (planned {size:,})"

        return (
            f"<Report of {self.name}, {ENDINGS.get(self.bound, self.state)}: "
            f"{measured.seconds:.3f} s, "
            f"{measured.bytes_between_nodes:,} bytes between nodes"
            f"{expected(planned.bytes_between_nodes)}, {measured.bytes_within_nodes:,} "
            f"within{expected(planned.bytes_within_nodes)}. {self.diagnosis}>"
        )
