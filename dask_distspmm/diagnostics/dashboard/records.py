"""A report as plain values, for the JSON."""

from __future__ import annotations

import math
from typing import Any

from dask_distspmm.diagnostics.reports.report import Report
from dask_distspmm.plan.plan import Plan
from dask_distspmm.runtime.records import Hop

#: The fields of a report that are plain values already.
_AS_THEY_ARE = ("name", "kind", "state", "started", "begun", "progress")
_OUTCOME = ("bound", "cure", "diagnosis", "error", "lost")


def record_of(report: Report) -> dict[str, Any]:
    planned, measured = report.planned, report.measured
    return {
        **{field: getattr(report, field) for field in (*_AS_THEY_ARE, *_OUTCOME)},
        "planned": planned.to_dict() | {"traffic": planned.traffic.tolist()},
        "measured": measured.to_dict() | {"traffic": measured.traffic.tolist()},
        "all_gather": all_gather(planned),
        "workers": workers_of(report),
        "spans": [span._asdict() for span in report.spans],
        "hops": [*map(_hop, report.hops)],
        "chain": report.chain and report.chain.name,
    }


def _hop(hop: Hop) -> dict[str, Any]:
    """A hop as a dict. JSON has no NaN or infinity, so such a residual becomes None."""
    is_number = hop.residual is not None and math.isfinite(hop.residual)
    return hop._asdict() | {"residual": hop.residual if is_number else None}


def all_gather(plan: Plan) -> dict[str, int]:
    """The bytes that would move if every worker fetched all of B."""
    network = plan.topology
    neighbours = network.same_node.sum(1) - 1
    return {
        "bytes_between_nodes": plan.bytes_of_all_gather,
        "bytes_within_nodes": round((plan.holdings * neighbours).sum()),
    }


def workers_of(report: Report) -> list[dict[str, Any]]:
    traffic, nodes = report.measured.traffic, report.measured.topology.node_of
    return [
        {
            "address": address,
            "name": report.names[n],
            "node": int(nodes[n]),
            "busy_seconds": report.busy[n],
            "times": report.times[n]._asdict(),
            "bytes_sent": int(traffic[n].sum()),
            "bytes_received": int(traffic[:, n].sum()),
        }
        for n, address in enumerate(report.workers)
    ]
