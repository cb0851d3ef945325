"""What a product is expected to move and take, and why it is done that way."""

from __future__ import annotations

import dataclasses
import html
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from dask.utils import format_bytes, format_time

from dask_distspmm.plan.network import Network

if TYPE_CHECKING:
    from matplotlib.figure import Figure


#: The figures of memory and reading, each with its label.
USAGE = {
    "peak_memory": "peak memory",
    "bytes_read": "inputs read",
    "bytes_from_cache": "cache read",
}


class Choice(NamedTuple):
    value: Any
    reason: str


@dataclass(frozen=True, eq=False, repr=False)
class Figures:
    """A product's bytes, tasks and time, whether planned or measured."""

    topology: Network
    #: Bytes of B's rows and of partial sums, by sending and then receiving worker.
    traffic: np.ndarray
    n_tasks: int
    seconds: float
    _: KW_ONLY
    #: None where unknown. `Plan` documents them.
    peak_memory: int | None = None
    bytes_read: int | None = None
    bytes_from_cache: int | None = None

    @property
    def bytes_between_nodes(self) -> int:
        return round(self.traffic[~self.topology.same_node].sum())

    @property
    def bytes_within_nodes(self) -> int:
        return round(self.traffic[self.topology.same_node].sum())

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""
        return {
            "workers_per_node": list(self.topology.sizes),
            "bytes_between_nodes": self.bytes_between_nodes,
            "bytes_within_nodes": self.bytes_within_nodes,
            "n_tasks": self.n_tasks,
            "seconds": None if math.isnan(self.seconds) else self.seconds,
            **{name: getattr(self, name) for name in USAGE},
        }

    def _lines(self) -> list[tuple[str, str, str]]:
        between, within = self.topology.between, self.topology.within
        seconds = "unknown" if math.isnan(self.seconds) else format_time(self.seconds)
        return [
            ("between nodes", format_bytes(self.bytes_between_nodes), between.name),
            ("within nodes", format_bytes(self.bytes_within_nodes), within.name),
            *(
                (label, format_bytes(size), "")
                for name, label in USAGE.items()
                if (size := getattr(self, name))
            ),
            ("tasks", f"{self.n_tasks:,}", ""),
            ("time", seconds, ""),
        ]

    def __repr__(self) -> str:
        lines = (f"{a:<15}{b:>11}  {c}".rstrip() for a, b, c in self._lines())
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        cell = 'style="padding: 2px 8px; text-align: {}"'.format
        rows = "".join(
            f"<tr><th {cell('left')}>{name}</th><td {cell('right')}>{value}</td>"
            f"<td {cell('left')}>{note}</td></tr>"
            for name, value, note in (map(html.escape, line) for line in self._lines())
        )
        return f"<table>{rows}</table>"


@dataclass(frozen=True, eq=False, repr=False)
class Plan(Figures):
    """How a product will run. Made by `plan`; ``seconds`` is a prediction.

    Attributes
    ----------
    bytes_between_nodes, bytes_within_nodes : int
        Of dense values: B's rows and tiles, and partial rows of the result.
    bytes_of_all_gather : int
        What would cross between nodes if every worker fetched all of B.
    traffic : numpy.ndarray
        The same bytes by sending and receiving worker, numbered node by node.
    peak_memory : int or None
        Bytes of the fullest worker's process. None if sizes are unknown.
    bytes_read : int or None
        Of the operands' chunks that have to be loaded or computed, as they are in memory.
    bytes_from_cache : int or None
        What is read back from the cache on the workers' local disks.
    hops : int
        The products in a chain, whose figures are those of all of them.
    n_tasks : int
    seconds : float
    choices : dict
        For each option, a pair of its ``value`` and the ``reason`` in words.
    exact : bool
        Whether the bytes were counted rather than estimated.
    """

    #: A's rows and columns, and B's columns.
    shape: tuple[float, float, float]
    #: None without statistics.
    nnz: int | None
    choices: Mapping[str, Choice]
    exact: bool
    #: The part of ``traffic`` that moves B's tiles to their owners.
    relocation: np.ndarray
    #: Bytes of B on each worker.
    holdings: np.ndarray
    #: Nonzeros by worker and tile; the tiles' bounds, and their owners in the first panel.
    density: np.ndarray
    tile_bounds: np.ndarray
    owners: tuple[int, ...]
    #: The number of products in a chain. The other figures are totals over all of them.
    hops: int = 1
    #: The ``shape`` of each hop, if they differ. ``shape`` is then only one of them.
    hop_shapes: tuple[tuple[float, float, float], ...] = ()

    @property
    def bytes_of_all_gather(self) -> int:
        return round((self.holdings[:, None] * ~self.topology.same_node).sum())

    @property
    def reasons(self) -> dict[str, str]:
        return {name: choice.reason for name, choice in self.choices.items()}

    def to_dict(self) -> dict[str, Any]:
        return {
            "shape": _plain_shape(self.shape),
            "nnz": self.nnz,
            "hops": self.hops,
            "hop_shapes": [*map(_plain_shape, self.hop_shapes)],
            **super().to_dict(),
            "bytes_of_all_gather": self.bytes_of_all_gather,
            "exact": self.exact,
            "choices": {name: c._asdict() for name, c in self.choices.items()},
        }

    def plot(self) -> Figure:
        """Draw A's nonzeros by worker and tile, the tiles' owners, and the traffic.

        It needs Matplotlib.

        Returns
        -------
        matplotlib.figure.Figure
            A notebook shows it; elsewhere, call its ``savefig``.

        Examples
        --------
        >>> import dask.array as da, scipy.sparse
        >>> import dask_distspmm as dsp
        >>> A, B = scipy.sparse.eye_array(1000), da.empty((1000, 16))
        >>> dsp.plan(A, B, dsp.Topology(2, 2)).plot().savefig("a.png")  # doctest: +SKIP
        """
        try:
            from dask_distspmm.plan.picture import picture_of
        except ModuleNotFoundError as error:
            if not str(error.name).startswith("matplotlib"):
                raise
            raise ImportError(
                "Plan.plot needs Matplotlib: run `pip install matplotlib`"
            ) from error
        return picture_of(self, title_of(self))

    def _lines(self) -> list[tuple[str, str, str]]:
        *figures, (name, seconds, _) = super()._lines()
        note = "" if math.isnan(self.seconds) else "predicted"
        choices = [(k, str(c.value), c.reason) for k, c in self.choices.items()]
        return [*figures, (name, seconds, note), *choices]

    def __repr__(self) -> str:
        return f"{title_of(self)}\n{super().__repr__()}"

    def _repr_html_(self) -> str:
        return f"<div><b>{html.escape(title_of(self))}</b>{super()._repr_html_()}</div>"


def _plain_shape(shape: Sequence[float]) -> list[int | None]:
    return [None if math.isnan(n) else int(n) for n in shape]


def total_usage(figures: Sequence[Figures]) -> dict[str, int | None]:
    found: dict[str, int | None] = {}
    for name in USAGE:
        sizes = [getattr(each, name) for each in figures]
        total = max if name == "peak_memory" else sum
        found[name] = None if None in sizes else int(total(sizes))
    return found


def total_plan(plans: Sequence[Plan]) -> Plan:
    """The first hop's, with the figures of all that were planned for as many workers."""
    first = plans[0]
    plans = [plan for plan in plans if plan.topology.sizes == first.topology.sizes]
    counts = Counter(plans).items()
    totals: dict[str, Any] = total_usage(plans)
    shapes = [x for plan in plans for x in plan.hop_shapes or [plan.shape] * plan.hops]
    # By their text, since an unknown length is NaN, which equals nothing.
    totals["hop_shapes"] = tuple(shapes) if len({*map(repr, set(shapes))}) > 1 else ()
    for name in ("traffic", "relocation", "holdings", "n_tasks", "seconds", "hops"):
        totals[name] = sum(count * getattr(plan, name) for plan, count in counts)
    return dataclasses.replace(first, exact=all(p.exact for p in plans), **totals)


def shapes_of(plan: Plan, nonzeros: str = "") -> str:
    rows, inner, columns = ("?" if math.isnan(n) else f"{n:,.0f}" for n in plan.shape)
    matrix = f"({rows} x {inner}{nonzeros})"
    # A solver or `spmd` multiplies by operands of any width.
    return matrix if columns == "?" != inner else f"{matrix} @ ({inner} x {columns})"


def title_of(plan: Plan) -> str:
    nonzeros = "" if plan.nnz is None else f", {plan.nnz:,} nonzeros"
    workers, nodes = plan.topology.workers, plan.topology.nodes
    hops = f"{plan.hops:,} " + (
        "unlike hops, such as " if plan.hop_shapes else "hops of "
    )
    return (
        f"{hops * (plan.hops > 1)}"
        f"{shapes_of(plan, nonzeros)} on {workers} "
        f"worker{'s' * (workers > 1)} in {nodes} node{'s' * (nodes > 1)}"
    )
