"""`Call`: a function call that runs on the worker that holds its inputs. See `pull`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from dask.typing import Key

from dask_distspmm.kernels.partials import Partial

#: The event topic on which a task reports that a far input wasn't where it was said to
#: be.
STALE = "distspmm-stale"
#: The annotation that tells one submitted graph's tasks from another's.
STAMP = "distspmm-stamp"
#: The key under which a result's place in shared memory is passed on: first in its task's
#: metadata, and then in its readers' annotations.
POSTED = "distspmm-posted"
#: The metadata in which a task reports its steps and transfers.
RECORDS = "distspmm-records"

#: A kind of input, and the number of its tile or worker, such as ``("tile", 3)``.
Label = tuple[str, int]
#: A task's far inputs, each a value or an `Elsewhere`.
Far = Mapping[Label, Any]


@dataclass(frozen=True)
class Elsewhere:
    """Stands in for an input of a task that Dask has not brought to the task's worker."""

    key: Key
    holders: tuple[str, ...]
    #: Its place in shared memory, if its task posted that: see `shared_memory.post`.
    posted: bytes | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Call:
    """A function call, with the inputs that decide on which worker it runs."""

    #: The step's name in reports. A call with an empty name is instant, and runs on the
    #: event loop. So does ``"lend"``, which first copies its tiles to shared memory if
    #: need be.
    step: str
    function: Callable[..., Any]
    #: An argument may be a `Call`, an `Elsewhere` or a list of these, and is evaluated
    #: first.
    args: tuple[Any, ...]
    #: The call runs on a holder of ``at[0]``, preferably ``address``. It runs on the
    #: caller if ``at`` is empty, or if the caller holds all of it.
    at: tuple[Elsewhere, ...] = ()
    address: str = ""
    #: That worker's node. None if the result isn't rows, and so is never mapped or
    #: counted.
    node: int | None = None
    #: A call with a name is evaluated once, and its result kept for ``readers`` requests.
    name: Hashable = None
    readers: int = 1
    #: Whether memory is short, so that a worker answers only a few such calls at a time.
    bulky: bool = False


def itself(x: Any) -> Any:
    return x


def evaluate_locally(x: Any, named: dict[Hashable, Any]) -> Any:
    """Evaluate an argument in this process, for a local scheduler, which has all inputs."""
    if type(x) is list:
        return [evaluate_locally(item, named) for item in x]
    if not isinstance(x, Call):
        return x
    if x.name is not None and x.name in named:
        return named[x.name]
    value = x.function(*evaluate_locally(list(x.args), named))
    return value if x.name is None else named.setdefault(x.name, value)


def has_calls(x: Any) -> bool:
    """Whether an argument contains a `Call` or an `Elsewhere`."""
    return (
        any(map(has_calls, x)) if type(x) is list else isinstance(x, Call | Elsewhere)
    )


def map_rows(function: Callable[[Any], Any], message: Any) -> Any:
    """Apply a function to each array of values in a message of rows or partial rows."""
    if isinstance(message, Partial):
        return message._replace(values=function(message.values))
    if isinstance(message, dict):
        return {name: map_rows(function, part) for name, part in message.items()}
    if type(message) in (list, tuple):
        return [map_rows(function, part) for part in message]
    return function(message)


def arrays_of(message: Any) -> list[Any]:
    arrays: list[Any] = []
    map_rows(arrays.append, message)
    return arrays


def row_bytes(message: Any) -> int:
    """The bytes of dense values in a message, without sparse blocks or row numbers."""
    return sum(x.nbytes for x in arrays_of(message) if hasattr(x, "strides"))
