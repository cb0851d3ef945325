"""Options for any table of edges, and finding its source, target and weight columns.

Text files, Parquet and DataFrames all come through here. An edge's *ends* are its source
and its target. Where a guess could be wrong, an error says what to pass.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_distspmm.io.entries import Rules, Source
from dask_distspmm.io.sizes import Shape

RELABEL = "pass relabel=True to number the ids from 0"
#: The usual names of the source and target columns, in order of preference.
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
#: Names that suggest a weight, and the numbers of unnamed columns.
_MEASURE = re.compile(
    r"weight|value|rating|score|count$|play|star|amount|cost|dist|freq|strength|prob|^\d+$"
)
#: A column whose name ends in one of these words, or begins with "weight", holds no ids.
_NO_IDS = re.compile(
    r"(^| )((weight|value|rating|score|count|cost|amount|distance)s?|dist|plays|stars|"
    r"freq(uency)?|prob(ability)?|strength|similarity)$|^weights? "
)
#: What pandas, R and people call a table's own row numbers.
_ROW_NUMBERS = {"", "unnamed0", "index", "id", "edge", "e"}
_TIMES = {"timestamp", "ts", "unixts", "unixtime", "date", "datetime", "time", "year"}
#: Ranges of numbers that look like times: dates as YYYYMMDD, and the years 1980 to 2100
#: as Unix time in seconds, milliseconds, microseconds and nanoseconds.
_CLOCKS = [
    (1900_01_01, 2100_12_31),
    *((3e8 * 1e3**n, 4.1e9 * 1e3**n) for n in range(4)),
]


@dataclass(frozen=True)
class EdgeOptions:
    """The options that `read` and `from_edges` share. `from_edges` documents them."""

    source: Hashable | None = None
    target: Hashable | None = None
    weight: Hashable | None = "auto"
    symmetric: bool = False
    duplicates: str = "sum"
    relabel: bool = False
    bipartite: bool = False
    self_loops: bool | str = True

    def __post_init__(self) -> None:
        check_choice("duplicates", self.duplicates, ("sum", "max"))
        for name in ("symmetric", "relabel", "bipartite"):
            check_choice(name, getattr(self, name), (True, False))
        check_choice("self_loops", self.self_loops, (True, False, "add"))
        if (self.source is None) != (self.target is None):
            raise ValueError("give both source= and target=, or neither")
        if self.bipartite and (self.symmetric or self.self_loops in (False, "add")):
            raise ValueError(
                "in a bipartite graph, sources and targets are different things, so "
                "symmetric= and self_loops= don't apply"
            )

    def check_shape(self, shape: Shape | None) -> None:
        if shape and self.relabel:
            raise ValueError("with relabel=True the ids give the shape: omit shape=")
        needs_square = self.symmetric or self.self_loops == "add"
        if shape and shape[0] != shape[1] and needs_square:
            raise ValueError(
                f"a symmetric matrix, or one that is given loops, must be square, but "
                f"shape= is {shape}"
            )

    def rules(self, source: object, dtype: np.dtype[Any]) -> Rules:
        symmetry = "symmetric" if self.symmetric else "general"
        loops = self.self_loops
        return Rules(str(source), dtype, self.duplicates, symmetry, self_loops=loops)

    def matrix(
        self,
        source: Source,
        shape: Shape | None,
        chunks: str | int,
        is_text: bool = False,
        least: Shape = (0, 0),
    ) -> Any:
        """Build the matrix. With ``relabel``, return the matrix and its ids."""
        if not self.relabel:
            square, cure = not self.bipartite, f"{RELABEL}, or "
            return source.array(shape, chunks, square=square, least=least, cure=cure)
        from dask_distspmm.io.relabel import relabelled

        A, ids = relabelled(source, self.bipartite, is_text, chunks)
        return A, tuple(ids) if self.bipartite else ids[0]

    def positions(
        self,
        names: Sequence[Any],
        numeric: Sequence[bool],
        sample: Callable[[int], Any],
        index: int = 0,
    ) -> list[int]:
        """The positions of the source, the target and any weight among the columns.

        A column with no name has its number in ``names``. ``sample(n)`` gives some values
        of column n. The last ``index`` names are the levels of pandas' index.
        """
        if len(names) < 2:
            raise ValueError(f"edges need two columns, but there is only {list(names)}")
        own = len(names) - index
        if self.source is not None:
            ends = [_position(self.source, names), _position(self.target, names)]
        elif found := named_ends(names[:own]) or named_ends(names):
            ends = found
        else:
            ends = self._guess_ends(names, numeric, own)
            numbers = (n for n in ends if self.relabel and n < own and numeric[n])
            reals = [names[n] for n in numbers if _has_fractions(sample(n))]
            _check_ends(names, ends, reals)
        if self.weight != "auto" or "auto" in names:
            weights = [] if self.weight is None else [_position(self.weight, names)]
        else:
            weights = self._guess_weight(names, numeric, ends, sample, own)
        if len({*ends, *weights}) < len(ends + weights):
            raise ValueError("the source, target and weight must be different columns")
        return ends + weights

    def _guess_ends(
        self, names: Sequence[Any], numeric: Sequence[bool], own: int
    ) -> list[int]:
        """Pick the source and target when neither options nor names identify them.

        The first ``own`` names are columns, and the rest are levels of the index. The
        index is used only if the columns can't supply both ends.
        """
        order = [n for n in range(own) if names[n] not in ("", "Unnamed: 0") or own < 3]
        if self.weight not in ("auto", None) and len(order) > 2:
            order.remove(_position(self.weight, names))
        is_weighted = bool(order) and _normalised(names[order[-1]]) in _WEIGHTS
        index = [n for n in range(own, len(names)) if not _is_row_number(names[n])]
        if len(order) - is_weighted < 2 and (index or own < 2):
            order, index = (index or list(range(own, len(names)))) + order, []
        index = [
            n
            for n in index
            if (numeric[n] or self.relabel)
            and _normalised(names[n]) not in (*_TIMES, "level0", "level1")
        ]
        if len(order) < 2:
            order = list(range(own))
        if len(order) == 3 and is_weighted and not _is_row_number(names[order[0]]):
            return order[:2]
        if (len(order) == 2 and not index) or isinstance(names[order[0]], int):
            return order[:2]
        examples: list[str] = []
        for reading in [index + order, order] if index else [order]:
            likely = [n for n in reading if not _is_row_number(names[n])]
            likely.sort(key=lambda n: _is_weight(names[n]))
            source, target, *others = likely if len(likely) > 1 else reading
            if not examples:
                _check_ends(names, [source, target], [])
            elif _is_weight(names[source]) or _is_weight(names[target]):
                continue
            example = f"source={names[source]!r}, target={names[target]!r}"
            if self.weight == "auto":
                numbers = (names[n] for n in others if numeric[n])
                untimed = (name for name in numbers if _normalised(name) not in _TIMES)
                example += f", weight={next(untimed, None)!r}"
            examples.append(example)
        raise ValueError(
            f"it is ambiguous which of the columns {list(names)[:20]} are the ends of an "
            f"edge, and which is its weight: pass {' or else '.join(examples)} if that "
            "is right"
        )

    def _guess_weight(
        self,
        names: Sequence[Any],
        numeric: Sequence[bool],
        ends: list[int],
        sample: Callable[[int], Any],
        own: int,
    ) -> list[int]:
        """For ``weight="auto"``: a list of the weight's position, or an empty one."""
        others = [n for n, name in enumerate(names) if n not in ends and name != ""]
        named = [n for n in others if _normalised(names[n]) in _WEIGHTS]
        if len(named) == 1:
            return named
        others = [n for n in others if n < own]
        if len(others) == 1 and isinstance(third := names[others[0]], int):
            if numeric[others[0]] and are_times(sample(others[0])):
                raise ValueError(
                    f"it is ambiguous whether column {third} holds times or weights: "
                    f"pass weight=None for times, or weight={third}"
                )
            if self.source is None:
                return others
        numbers = [n for n in others if numeric[n] and not _is_row_number(names[n])]
        doubtful = [names[n] for n in named or numbers]
        untimed = [name for name in doubtful if _normalised(name) not in _TIMES]
        measures = [name for name in untimed if _MEASURE.search(_normalised(name))]
        doubt = "it is ambiguous whether the edges are weighted: pass weight="
        if untimed:
            doubt += f"{(measures or untimed)[0]!r} or another column, or weight=None"
            if self.source is None or named or measures:
                raise ValueError(doubt)
            warning = f"every edge is given the weight 1, but {doubt}"
            warnings.warn(warning, stacklevel=5)
        elif doubtful and self.source is None:
            raise ValueError(f"{doubt}None, or weight={doubtful[0]!r}")
        return []


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if not isinstance(value, Hashable) or value not in choices:
        listed = ", ".join(map(repr, choices[:-1]))
        raise ValueError(f"{name} must be {listed} or {choices[-1]!r}, not {value!r}")


def _normalised(name: Any) -> str:
    """A column's name without case, punctuation or "id": 'FromNodeId' gives 'from'."""
    letters = re.sub(r"[\W_]", "", str(name).casefold())
    return re.sub(r"(?<=.)(node|vertex)?(ids?|idx|index)?$", "", letters, count=1)


def _is_row_number(name: Any) -> bool:
    return _normalised(name) in _ROW_NUMBERS


def _is_weight(name: Any) -> bool:
    """Whether a column is named like a weight.

    'edge_weight', 'playCount' and 'Cost (EUR)' are, but 'account' and 'value_id' are not.
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|[(\[].*", " ", str(name))
    words = " ".join(re.findall(r"[^\W_]+", spaced.casefold()))
    return words in _WEIGHTS or bool(_NO_IDS.search(words))


def _has_fractions(sample: Any) -> bool:
    values = np.asarray(sample, complex).real
    return bool(np.isfinite(values).all() and (values % 1).any())


def _check_ends(names: Sequence[Any], ends: list[int], reals: list[Any]) -> None:
    """Refuse ends that were only guessed, if one of them may be a weight."""
    source, target = (names[n] for n in ends)
    if weights := list(filter(_is_weight, (source, target))):
        cause = f"{weights[0]!r} is named like a weight"
    elif len(reals) == 1:
        cause = f"column {reals[0]!r} has fractions, like a weight"
    elif _end_named(source) == 1 or _end_named(target) == 0:
        cause = f"{source!r} and {target!r} aren't named like a source and its target"
    else:
        return
    raise ValueError(
        f"the columns {list(names)[:20]} seem to lack one end of an edge, since {cause}: "
        "add the missing column, or name those that hold the ids with source= and target="
    )


def _end_named(name: Any) -> int | None:
    """0 for a word that means a source, and 1 for a target."""
    pairs = (pair for pair in _ENDS if _normalised(name) in pair and len(pair[0]) > 1)
    return next((pair.index(_normalised(name)) for pair in pairs), None)


def names_columns(words: Sequence[str]) -> bool:
    """Whether some words, which may be a comment's, are plainly a header."""
    has_end = any(_end_named(word) is not None for word in words)
    return bool(named_ends(words)) or (has_end and any(map(_is_weight, words)))


def are_times(values: Any) -> bool:
    values = np.asarray(values).real
    return len(values) > 0 and any(
        ((first <= values) & (values <= last)).all() for first, last in _CLOCKS
    )


def named_ends(names: Sequence[Any]) -> list[int] | None:
    """The positions of a usual pair of names, such as "src" and "dst", if there is one."""
    plain = [_normalised(name) for name in names]
    for pair in _ENDS:
        if all(plain.count(name) == 1 for name in pair):
            return [plain.index(name) for name in pair]
    return None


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
