"""Turn a cancelled future into an error that says which input the workers have lost."""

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
    """Raise if a persisted matrix in a graph is gone. Only one block of each is checked."""
    for layer in layers:
        first = next(iter(layer.values()), None) if type(layer) is MatrixLayer else None
        if isinstance(first, Future) and first.cancelled():
            raise _lost(*_MATRIX)


@contextlib.contextmanager
def explaining_loss(
    A: Operand, arguments: Mapping[str, Operand] | None = None
) -> Iterator[None]:
    """Around a blocking call: if it is cancelled, name the operand that was lost."""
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
