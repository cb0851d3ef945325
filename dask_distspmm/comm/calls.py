"""A call that is to be made where its inputs lie, and what its result may hold."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from dask.typing import Key

from dask_distspmm.kernels.partials import Partial

#: The topic on which a task says that its inputs may no longer be where it was told.
STALE = "distspmm-stale"
#: The annotation that tells one submitted graph's tasks from another's.
STAMP = "distspmm-stamp"
#: The metadata, and then its readers' annotation, that says where a result lies.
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
    #: Where it lies in shared memory, if its maker has said: see `shared_memory.post`.
    posted: bytes | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Call:
    #: Its name in reports. One with no name takes no time, and ``"lend"`` copies a tile
    #: to shared memory if need be.
    step: str
    function: Callable[..., Any]
    #: Any may be a `Call`, an `Elsewhere` or a list of these, which its value replaces.
    args: tuple[Any, ...]
    #: It is made where the first of these lies, at ``address`` if that has a copy.
    #: With none, or if the caller has them all, the caller makes it.
    at: tuple[Elsewhere, ...] = ()
    address: str = ""
    #: That worker's node. None if the result is no rows, to be neither mapped nor counted.
    node: int | None = None
    #: If it has one, it is made once for so many readers.
    name: Hashable = None
    readers: int = 1
    #: Whether its maker is short of memory, and so makes only a few such at a time.
    bulky: bool = False


def itself(x: Any) -> Any:
    return x


def made_here(x: Any, named: dict[Hashable, Any]) -> Any:
    """The value of an argument, where there are no workers and all inputs are at hand."""
    if type(x) is list:
        return [made_here(item, named) for item in x]
    if not isinstance(x, Call):
        return x
    if x.name is not None and x.name in named:
        return named[x.name]
    value = x.function(*made_here(list(x.args), named))
    return value if x.name is None else named.setdefault(x.name, value)


def has_calls(x: Any) -> bool:
    """Whether an argument has anything to be made or fetched."""
    return (
        any(map(has_calls, x)) if type(x) is list else isinstance(x, Call | Elsewhere)
    )


def map_rows(function: Callable[[Any], Any], message: Any) -> Any:
    """A message of rows or partial rows, with each of its arrays of values replaced."""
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
    """Blocks of A and routes have none, and the numbers of partial rows don't count."""
    return sum(x.nbytes for x in arrays_of(message) if hasattr(x, "strides"))
