"""Give each product one of Dask's spans, inside the span that it was submitted in.

`distributed.span` works by annotating layers, which Dask drops when it optimizes a
graph, and it would fix the span when an array is built, not each time that it is run.
So the scheduler moves the product's groups of tasks, before any of them starts.
"""

from __future__ import annotations

import uuid
from collections.abc import Iterable

from dask.typing import Key
from distributed.scheduler import Scheduler

from dask_distspmm.plan.plan import Plan, shapes_of


def open_span(scheduler: Scheduler, plan: Plan, keys: Iterable[Key]) -> None:
    """Tagged by shapes, so that Dask lists an iteration's products under one tag."""
    if not (extension := scheduler.extensions.get("spans")):
        return
    samples = {task.group: task for task in map(scheduler.tasks.__getitem__, keys)}
    annotations = {}
    for group, task in samples.items():
        if group.start or not group.done or group.span_id is None:
            continue  # an earlier product's
        parent = extension.spans[group.span_id]
        if parent.name[-1].startswith("spmm ("):
            continue  # shared with another product of this graph
        if parent.id not in annotations:
            ids = parent.annotation["ids"] if parent.annotation else (parent.id,)
            annotations[parent.id] = {
                "name": (*parent.name, f"spmm {shapes_of(plan)}"),
                "ids": (*ids, str(uuid.uuid4())),
            }
        parent.groups.discard(group)
        group.span_id = None
        task.annotations = {**(task.annotations or {}), "span": annotations[parent.id]}
        extension.observe_tasks([task], code=(), span_metadata=None)
