"""Say which input of a loop is gone, where Dask would name only a cancelled task."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError

from distributed import futures_of

from dask_distspmm.runtime.operands import Operand


@contextlib.contextmanager
def explaining_loss(
    A: Operand, arguments: Mapping[str, Operand] | None = None
) -> Iterator[None]:
    """The graphs are searched only once something has been cancelled."""
    try:
        yield
    except CancelledError as error:
        cures = [(A, "the matrix", "call prepare again, on the data that it came from")]
        cures += [(x, name, "make it again") for name, x in (arguments or {}).items()]
        for operand, name, cure in cures:
            if any(future.cancelled() for future in futures_of(dict(operand.graph))):
                raise RuntimeError(
                    f"the workers no longer have {name}, as happens after "
                    f"client.restart() or client.cancel(): {cure}"
                ) from error
        raise
