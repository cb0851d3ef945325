"""Say which input is gone, where Dask would name only a cancelled task."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import CancelledError

from dask.highlevelgraph import Layer
from distributed import Future, futures_of

from dask_distspmm.runtime.matrix import MatrixLayer
from dask_distspmm.runtime.operands import Operand

_MATRIX = "the matrix", "call prepare again, on the data that it came from"


def check_held(layers: Iterable[Layer]) -> None:
    """Of a graph that is about to run. One block of each matrix tells, so this is quick."""
    for layer in layers:
        first = next(iter(layer.values()), None) if type(layer) is MatrixLayer else None
        if isinstance(first, Future) and first.cancelled():
            raise _lost(*_MATRIX)


@contextlib.contextmanager
def explaining_loss(
    A: Operand, arguments: Mapping[str, Operand] | None = None
) -> Iterator[None]:
    """For a call that waits. The graphs are searched once something has been cancelled."""
    try:
        yield
    except CancelledError as error:
        inputs = [(x, name, "make it again") for name, x in (arguments or {}).items()]
        for operand, name, cure in [(A, *_MATRIX), *inputs]:
            if any(future.cancelled() for future in futures_of(dict(operand.graph))):
                raise _lost(name, cure) from error
        raise


def _lost(name: str, cure: str) -> RuntimeError:
    return RuntimeError(
        f"the workers no longer have {name}, as happens after client.restart() or "
        f"client.cancel(): {cure}"
    )
