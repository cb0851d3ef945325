"""Time contenders side by side, check what they return, and print the ratios."""

from __future__ import annotations

import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

Times = dict[str, float]
Contenders = Mapping[str, Callable[[], Any]]


def operand(rows: int, columns: int, dtype: str = "f4") -> np.ndarray:
    return np.random.default_rng(4).random((rows, columns), np.dtype(dtype))


class Expected(NamedTuple):
    values: np.ndarray
    #: Each entry's error is relative to the sum of the sizes of its terms.
    sizes: np.ndarray


def by_scipy(M: Any, X: np.ndarray) -> Expected:
    values = M @ X
    signed = M.data.min(initial=0) < 0 or X.min(initial=0) < 0
    return Expected(values, abs(M) @ abs(X) if signed else values)


def check(name: str, result: Any, expected: Expected | np.ndarray) -> None:
    """Allowing for SciPy's own rounding. Without sizes, the largest entry serves."""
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
    """Call it in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def peak_bytes() -> int:
    """The most memory that this process has had resident, on Linux."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def race(
    contenders: Contenders,
    expected: Expected | np.ndarray,
    repeats: int,
    settle: Callable[[], None] = lambda: None,
    warmed_up: Callable[[], None] = lambda: None,
) -> Times:
    """Median seconds. A first round warms up and is checked; then they take turns.

    Quick contenders get more rounds, up to five times ``repeats`` within two seconds.
    ``settle`` runs untimed after each result is dropped, and ``warmed_up`` once.
    """
    for name, run in contenders.items():
        check(name, run(), expected)
        settle()
    warmed_up()
    return medians(contenders, repeats, settle)


def medians(
    contenders: Contenders, repeats: int, settle: Callable[[], None] = lambda: None
) -> Times:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    began = time.perf_counter()
    for turn in range(5 * repeats):
        if turn >= repeats and time.perf_counter() - began > 2:
            break
        for name, run in contenders.items():
            start = time.perf_counter()
            result = run()
            times[name].append(time.perf_counter() - start)
            del result
            settle()
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def report(
    title: str,
    times: Mapping[str, Times],
    ratios: Sequence[tuple[str, str]],
    digits: int = 1,
    notes: Mapping[str, str] | None = None,
) -> None:
    """A table of milliseconds, then for each (ours, other) how much faster ours is.

    ``notes`` has the text that ends each row.
    """
    names = list(next(iter(times.values())))
    first = max(map(len, times)) + 2
    print(f"\n{title}\n{'ms':<{first}}" + "".join(f"{n:>{len(n) + 7}}" for n in names))
    for matrix, row in times.items():
        cells = (f"{1e3 * row[n]:>{len(n) + 7}.{digits}f}" for n in names)
        note = f"   {notes[matrix]}" if notes else ""
        print(f"{matrix:<{first}}" + "".join(cells) + note)
    for ours, other in ratios:
        if other in names:
            each = [row[other] / row[ours] for row in times.values()]
            mean = statistics.geometric_mean(each)
            spread = f"{min(each):.2f} to {max(each):.2f}"
            print(f"  {ours} against {other}: {mean:.2f}x ({spread})", flush=True)
