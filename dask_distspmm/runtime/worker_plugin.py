"""A worker's one plugin, which passes Dask's hooks on to its parts.

`admission.installer` adds it, on those workers that can import this package.
"""

from __future__ import annotations

from typing import Any

from dask.typing import Key
from distributed import Worker, WorkerPlugin

from dask_distspmm.runtime.cluster.far_inputs import FarInputs
from dask_distspmm.runtime.cluster.lineage import Detaching
from dask_distspmm.runtime.out_of_core.cache import Cache
from dask_distspmm.runtime.parts import Parts, WorkerPart
from dask_distspmm.runtime.spmd.attempt import Attempts

#: In the order in which they are called. The package adds those of `diagnostics`.
PARTS: list[type[WorkerPart]] = [FarInputs, Cache, Attempts, Detaching]


class DistSpMMWorkerPlugin(Parts, WorkerPlugin):
    def setup(self, worker: Worker) -> None:
        self.assemble(WorkerPart, (kind(worker) for kind in PARTS))
        for part in self.parts.values():
            part.setup()

    def teardown(self, worker: Worker) -> None:
        self.tell("teardown")

    def transition(self, key: Key, start: str, finish: str, **kwargs: Any) -> None:
        self.tell("transition", key, start, finish)
