"""The layer that holds a product's tasks."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from dask.base import clone_key
from dask.graph_manipulation import chunks
from dask.highlevelgraph import Layer, MaterializedLayer
from dask.task_spec import Task, TaskRef
from dask.typing import Key


class ProductLayer(MaterializedLayer):
    def clone(
        self, keys: set[Key], seed: Hashable, bind_to: Key | None = None
    ) -> tuple[Layer, bool]:
        """For `dask.graph_manipulation`. Dask's own misses references inside a `Task`."""
        cloned: dict[Key, Any] = {}
        bound = False
        for key, task in self.items():
            if key in keys:
                key = clone_key(key, seed)
                renamed = {k: clone_key(k, seed) for k in task.dependencies & keys}
                task = task.substitute(renamed, key=key)
                if bind_to is not None and not renamed:
                    task, bound = Task(key, chunks.bind, task, TaskRef(bind_to)), True
            cloned[key] = task
        return ProductLayer(cloned), bound
