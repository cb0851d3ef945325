"""`Plan.plot`: A's nonzeros with the tiles' owners, beside the traffic that follows."""

from __future__ import annotations

import io
from typing import Any

import numpy as np
from dask.utils import format_bytes
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from dask_distspmm.plan.network import Network

#: More lines between nodes than this would hide what lies between them.
_MOST_BORDERS = 16


class _Picture(Figure):
    """A figure that a notebook shows once, and that uses none of pyplot's global state."""

    def _repr_png_(self) -> bytes:
        self.savefig(image := io.BytesIO(), format="png")
        return image.getvalue()


def picture_of(plan: Any, title: str) -> Figure:
    picture = _Picture(figsize=(11, 4.8), layout="constrained")
    picture.suptitle(title)
    left, right = picture.subplots(1, 2)
    _density(left, plan)
    _traffic(right, plan)
    return picture


def _density(axes: Axes, plan: Any) -> None:
    if not plan.owners:
        text = "No tile of B has an owner:\n" + plan.reasons["placement"]
        axes.text(0.5, 0.5, text.replace(", ", ",\n"), ha="center", va="center")
        axes.set_axis_off()
        return
    bounds, workers = plan.tile_bounds, plan.topology.workers
    # Nonzeros per column, so that a wide tile doesn't look denser than a narrow one.
    density = np.ma.masked_less_equal(plan.density / np.maximum(np.diff(bounds), 1), 0)
    if density.count():
        scale = LogNorm(min(density.min(), density.max() / 10) / 2, density.max())
        edges = np.arange(workers + 1) - 0.5
        mesh = axes.pcolormesh(
            bounds, edges, density, norm=scale, cmap="Blues", rasterized=True
        )
        axes.figure.colorbar(mesh, label="nonzeros per column, estimated")
    ends = np.stack([bounds[:-1], bounds[1:]], 1)
    lines = np.stack([ends, np.repeat(plan.owners, 2).reshape(-1, 2)], 2)
    owners = LineCollection(list(lines), colors="#d55e00", label="owner of the tile")
    owners.set_linewidth(3 if workers <= 32 else 1.5)
    axes.add_collection(owners)
    axes.figure.legend(loc="outside lower left", frameon=False)
    known = "A's density" if plan.nnz is not None else "A's density, supposed even"
    axes.set(title=known, xlabel="column of A, and row of B", ylabel="worker")
    axes.set(xlim=(0, max(bounds[-1], 1)), ylim=(workers - 0.5, -0.5))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    _mark_nodes(axes.yaxis, axes.axhline, plan.topology)


def _traffic(axes: Axes, plan: Any) -> None:
    traffic = np.ma.masked_equal(plan.traffic, 0)
    most = max(plan.traffic.max(), 1)
    image = axes.imshow(traffic, cmap="viridis_r", vmin=0, vmax=most)
    axes.figure.colorbar(
        image,
        ticks=np.unique(np.linspace(0, most, 5).round()),
        format=FuncFormatter(lambda size, _: format_bytes(int(size))),
    )
    title = (
        f"{format_bytes(plan.bytes_between_nodes)} between nodes, "
        f"{format_bytes(plan.bytes_within_nodes)} within"
    )
    axes.set(title=title, xlabel="to worker", ylabel="from worker")
    _mark_nodes(axes.yaxis, axes.axhline, plan.topology)
    _mark_nodes(axes.xaxis, axes.axvline, plan.topology)


def _mark_nodes(axis: Any, line: Any, network: Network) -> None:
    ticks = range(network.workers) if network.workers <= 16 else network.firsts
    if network.nodes == 1:
        ticks = range(network.workers)
    axis.set_ticks(ticks[:: -(-len(ticks) // (16 if network.workers <= 16 else 8))])
    if network.nodes <= _MOST_BORDERS:
        for first in network.firsts[1:]:
            line(first - 0.5, color="#555555", linewidth=0.6)
