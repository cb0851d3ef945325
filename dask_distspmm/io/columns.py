"""Which columns of a table of edges are the source, the target and the weight."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

_ENDS = (
    ("source", "target"),
    ("source", "destination"),
    ("src", "dst"),
    ("src", "dest"),
    ("src", "tgt"),
    ("from", "to"),
    ("start", "end"),
    ("row", "col"),
    ("row", "column"),
    ("u", "v"),
    ("i", "j"),
)
_WEIGHTS = {"weight", "weights", "w", "wt", "value", "values", "val", "data"}
#: What pandas, R and people call a table's own row numbers.
_ROW_NUMBERS = {"", "unnamed0", "index", "id", "edge"}


@dataclass(frozen=True)
class EdgeOptions:
    source: Hashable | None = None
    target: Hashable | None = None
    weight: Hashable | None = "auto"
    symmetric: bool = False
    duplicates: str = "sum"

    def __post_init__(self) -> None:
        if self.duplicates not in ("sum", "max"):
            raise ValueError(
                f"duplicates must be 'sum' or 'max', not {self.duplicates!r}"
            )
        if self.symmetric not in (True, False):
            raise ValueError(f"symmetric must be True or False, not {self.symmetric!r}")
        if (self.source is None) != (self.target is None):
            raise ValueError("give both source= and target=, or neither")

    @property
    def symmetry(self) -> str:
        return "symmetric" if self.symmetric else "general"

    def check_shape(self, shape: tuple[int, int] | None) -> None:
        if self.symmetric and shape and shape[0] != shape[1]:
            raise ValueError(
                f"a symmetric matrix must be square, but shape= is {shape}"
            )

    def positions(self, names: Sequence[Any], numeric: Sequence[bool]) -> list[int]:
        """Of the source, the target and any weight. Unnamed columns are numbered."""
        if len(names) < 2:
            raise ValueError(f"edges need two columns, but there is only {list(names)}")
        if self.source is not None:
            ends = [_position(self.source, names), _position(self.target, names)]
        else:
            ends = named_ends(names) or _first_two(names)
        if self.weight != "auto" or "auto" in names:
            weights = [] if self.weight is None else [_position(self.weight, names)]
        else:
            weights = self._weights(names, numeric, ends)
        if len({*ends, *weights}) < len(ends + weights):
            raise ValueError("the source, target and weight must be different columns")
        return ends + weights

    def _weights(
        self, names: Sequence[Any], numeric: Sequence[bool], ends: list[int]
    ) -> list[int]:
        others = [n for n in range(len(names)) if n not in ends]
        named = [n for n in others if _plain(names[n]) in _WEIGHTS]
        if len(named) == 1:
            return named
        if (
            len(names) == 3
            and isinstance(names[others[0]], int)
            and self.source is None
        ):
            return others
        doubtful = named or [
            n for n in others if numeric[n] and _plain(names[n]) not in _ROW_NUMBERS
        ]
        if named or (doubtful and self.source is None):
            raise ValueError(
                f"it is ambiguous whether the edges are weighted: pass "
                f"weight={names[doubtful[0]]!r} or another column, or weight=None"
            )
        return []


def _plain(name: Any) -> str:
    """'FromNodeId' and 'from_id' as 'from'."""
    letters = re.sub(r"[\W_]", "", str(name).casefold())
    return re.sub(r"(?<=.)(node|vertex)?(ids?|idx|index)?$", "", letters, count=1)


def named_ends(names: Sequence[Any]) -> list[int] | None:
    plain = [_plain(name) for name in names]
    for pair in _ENDS:
        if all(plain.count(name) == 1 for name in pair):
            return [plain.index(name) for name in pair]
    return None


def _first_two(names: Sequence[Any]) -> list[int]:
    first = int(len(names) > 2 and names[0] in ("", "Unnamed: 0"))
    if len(names) - first > 2 and not isinstance(names[0], int):
        is_weighted = len(names) - first == 3 and _plain(names[-1]) in _WEIGHTS
        if not is_weighted or _plain(names[first]) in _ROW_NUMBERS:
            raise ValueError(
                f"it is ambiguous which of the columns {list(names)} are the ends of "
                "an edge: pass source= and target="
            )
    return [first, first + 1]


def _position(wanted: Any, names: Sequence[Any]) -> int:
    folded = [str(name).strip().casefold() for name in names]
    for haystack, needle in ((list(names), wanted), (folded, str(wanted).casefold())):
        if haystack.count(needle) > 1:
            raise ValueError(f"several columns are named {wanted!r}: give its number")
        if needle in haystack:
            return haystack.index(needle)
    if isinstance(wanted, int) and 0 <= wanted < len(names):
        return wanted
    raise ValueError(f"there is no column {wanted!r}: the columns are {list(names)}")
