"""Time contenders side by side, check what they return, and print the ratios."""

from __future__ import annotations

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from distributed import wait

#: Seconds, by the contender's name.
Times = dict[str, float]
Contenders = Mapping[str, Callable[[], Any]]
#: Takes a contender's name and its result, and raises if the result is wrong.
Verify = Callable[[str, Any], None]


def operand(rows: int, columns: int, dtype: str = "f4") -> np.ndarray:
    return np.random.default_rng(4).random((rows, columns), np.dtype(dtype))


def in_memory(array: da.Array) -> da.Array:
    """Persist the array, and wait until it has been computed."""
    wait(array := array.persist())
    return array


class Expected(NamedTuple):
    values: np.ndarray
    #: Each entry's error is relative to the sum of the sizes of its terms.
    sizes: np.ndarray


def by_scipy(M: Any, X: np.ndarray) -> Expected:
    values = M @ X
    signed = M.data.min(initial=0) < 0 or X.min(initial=0) < 0
    return Expected(values, abs(M) @ abs(X) if signed else values)


def check(name: str, result: Any, expected: Expected | np.ndarray) -> None:
    """Raise unless the result is the expected one, allowing for SciPy's own rounding.

    If ``expected`` is a plain array, errors are relative to its largest entry.
    """
    if not isinstance(expected, Expected):
        largest = np.abs(expected).max(initial=0)
        expected = Expected(expected, np.broadcast_to(largest, expected.shape))
    values, sizes = expected
    blocks = result.blocks.ravel() if isinstance(result, da.Array) else [result]
    tolerance, end = 1e3 * np.finfo(values.dtype).eps, 0
    for block in map(np.asarray, blocks):
        start, end = end, end + len(block)
        if not (abs(block - values[start:end]) <= tolerance * sizes[start:end]).all():
            raise AssertionError(
                f"{name} disagrees with SciPy in rows {start} to {end}"
            )
    if end != len(values):
        raise AssertionError(f"{name} gave {end} rows, not {len(values)}")


def apart(function: Callable[..., Any], *args: Any) -> Any:
    """Call the function in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def peak_bytes() -> int:
    """The most memory that this process has had resident, on Linux."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def once(name: str, run: Callable[[], Any], verify: Verify) -> float:
    """The seconds of one call, whose result is then checked."""
    start = time.perf_counter()
    result = run()
    seconds = time.perf_counter() - start
    verify(name, result)
    return seconds


def against(expected: Expected | np.ndarray) -> Verify:
    return lambda name, result: check(name, result, expected)


def race(
    contenders: Contenders,
    expected: Expected | np.ndarray | Verify,
    repeats: int,
    settle: Callable[[], None] = lambda: None,
    warmed_up: Callable[[], None] = lambda: None,
) -> Times:
    """Each contender's median seconds, after a round that warms up. See `medians`.

    ``expected`` is the right result, or a function that checks one. ``warmed_up`` is
    called once, before the first timed round.
    """
    for run in contenders.values():
        run()
        settle()
    warmed_up()
    verify = expected if callable(expected) else against(expected)
    return medians(contenders, repeats, settle, verify)


def medians(
    contenders: Contenders,
    repeats: int,
    settle: Callable[[], None] = lambda: None,
    verify: Verify = lambda name, result: None,
) -> Times:
    """Each contender's median seconds, over rounds in which they take turns.

    There are ``repeats`` rounds, or up to five times as many within about two seconds.
    ``settle`` runs untimed after each result is dropped. ``verify`` gets the results of
    the last round, since a first call may run other code than the later ones do.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    began = time.perf_counter()
    for turn in range(1, 5 * repeats + 1):
        is_late = time.perf_counter() - began > 2
        is_last = turn == 5 * repeats or (turn >= repeats and is_late)
        for name, run in contenders.items():
            times[name].append(once(name, run, verify if is_last else lambda *_: None))
            settle()
        if is_last:
            break
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def rounded(x: float) -> str:
    """To three digits, but with all of a whole part and at most two decimals."""
    decimals = 2 if x < 9.995 else 1 if x < 99.95 else 0
    return f"{x:,.{decimals}f}"


def speedup(rows: Iterable[Times], ours: str, other: str) -> str:
    """The geometric mean of the other's time over ours, and its range over the rows."""
    ratios = [times[other] / times[ours] for times in rows]
    mean, low, high = map(
        rounded, (statistics.geometric_mean(ratios), min(ratios), max(ratios))
    )
    return f"{mean}x ({low} to {high})" if len(ratios) > 1 else f"{mean}x"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table in Markdown, as docs/benchmarks.md has it."""
    first, *others = (f"| {' | '.join(map(str, row))} |" for row in (header, *rows))
    rule = "|---|" + "--:|" * (len(header) - 1)
    print("", first, rule, *others, "", sep="\n", flush=True)


def side_by_side(
    title: str, times: Mapping[str, Times], peers: Mapping[str, str], heading: str
) -> None:
    """Print milliseconds, with a row for each contender and a column for each matrix.

    ``peers`` maps each row of ours to the contender that the last column, which is named
    ``heading``, compares it with. A peer whose name begins with "_" gets no row.
    """
    rows = [
        [
            name,
            *(rounded(1e3 * each[name]) for each in times.values()),
            speedup(times.values(), name, peers[name]) if name in peers else "",
        ]
        for name in next(iter(times.values()))
        if not name.startswith("_")
    ]
    table([f"{title}, ms", *times, heading], rows)


def report(
    title: str,
    times: Mapping[str, Times],
    ratios: Sequence[tuple[str, str]],
    digits: int = 1,
    notes: Mapping[str, str] | None = None,
) -> None:
    """Print milliseconds with a row for each matrix, then each (ours, other) speed-up.

    ``notes`` has the text that ends each row.
    """
    names = list(next(iter(times.values())))
    rows = [
        [matrix, *(f"{1e3 * row[name]:.{digits}f}" for name in names)]
        + ([notes[matrix]] if notes else [])
        for matrix, row in times.items()
    ]
    print(f"\n{title}")
    table(["ms", *names, *(["Note"] if notes else [])], rows)
    for ours, other in ratios:
        if other in names:
            print(f"- {ours} against {other}: {speedup(times.values(), ours, other)}")
