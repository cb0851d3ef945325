"""A report as plain values: what the JSON holds, and what the page draws."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from dask_distspmm.plan.plan import Plan
from dask_distspmm.run.cluster.measuring import Report, ReportsPlugin

if TYPE_CHECKING:
    from distributed.scheduler import Scheduler


def reports_plugin(scheduler: Scheduler) -> ReportsPlugin:
    return cast(ReportsPlugin, scheduler.plugins[ReportsPlugin.name])


def record_of(report: Report, scheduler: Scheduler) -> dict[str, Any]:
    planned, measured = report.planned, report.measured
    return {
        "name": report.name,
        "state": report.state,
        "started": report.started,
        "progress": report.progress,
        "planned": planned.to_dict() | {"traffic": planned.traffic.tolist()},
        "measured": measured.to_dict() | {"traffic": measured.traffic.tolist()},
        "all_gather": all_gather(planned),
        "workers": workers_of(report, scheduler),
        "spans": [span._asdict() for span in report.spans],
    }


def all_gather(plan: Plan) -> dict[str, int]:
    """What would move if every worker fetched all of B."""
    network = plan.topology
    neighbours = network.same_node.sum(1) - 1
    return {
        "bytes_between_nodes": plan.bytes_of_all_gather,
        "bytes_within_nodes": round((plan.holdings * neighbours).sum()),
    }


def workers_of(report: Report, scheduler: Scheduler) -> list[dict[str, Any]]:
    """A worker that has left goes by its address."""
    traffic, nodes = report.measured.traffic, report.measured.topology.node_of
    return [
        {
            "address": address,
            "name": str(getattr(scheduler.workers.get(address), "name", address)),
            "node": int(nodes[n]),
            "busy_seconds": report.busy[n],
            "bytes_sent": int(traffic[n].sum()),
            "bytes_received": int(traffic[:, n].sum()),
        }
        for n, address in enumerate(report.workers)
    ]
