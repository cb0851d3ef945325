"""Follow each cure that the dashboard can name, and see whether the run gets faster.

Each case is staged to be slow in one way. It fails unless its report names the expected
cure, the cured run is faster, and both give SciPy's result.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
import scipy.sparse as sp
from distributed import Client
from scipy.sparse.linalg import cg

import dask_distspmm as dsp
from benchmarks import bed
from benchmarks.products import row_chunks, settle
from benchmarks.timing import in_memory

ROWS, HOPS = 400_000, 40
#: Builds one way of doing a case on a cluster, and gives the call that is timed.
Way = Callable[[Client], Callable[[], Any]]


def local(workers: int = 2, **options: Any) -> Client:
    options |= {"dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    return Client(n_workers=workers, threads_per_worker=1, **options)


def one_worker() -> Client:
    return local(1)


@contextlib.contextmanager
def short_of_memory() -> Iterator[Client]:
    with dask.config.set({"distspmm.memory": "400MiB"}), local() as client:
        yield client


@functools.cache
def network() -> bed.Bed:
    return bed.Bed(2)


def two_nodes(megabits: float = 1000) -> contextlib.AbstractContextManager[Client]:
    """Of one worker each, and joined at this rate."""
    network().limit(megabits)
    return network().cluster(1)


class Case(NamedTuple):
    cure: str
    staged: str
    slow: Way
    cured: Way
    expected: Callable[[], np.ndarray]
    #: For the slow way, and for the cured one.
    clusters: tuple[Callable[[], Any], Callable[[], Any]] = (local, local)


def random(rows: int = ROWS, per_row: int = 20) -> sp.csr_array:
    return sp.random_array((rows, rows), density=per_row / rows, rng=0, format="csr")


def band(rows: int = ROWS) -> sp.csr_array:
    return sp.diags_array(
        [-1, 2.01, -1], offsets=[-1, 0, 1], shape=(rows, rows)
    ).tocsr()


def shuffled() -> sp.csr_array:
    order = np.random.default_rng(0).permutation(ROWS)
    return band()[order][:, order]


def top_heavy(rows: int = ROWS) -> sp.csr_array:
    """Nearly all of its nonzeros are in its first tenth."""
    heavy = sp.random_array((rows // 10, rows), density=200 / rows, rng=0, format="csr")
    return sp.vstack([heavy, band(rows)[rows // 10 :]], format="csr")


def dense(rows: int = ROWS, columns: int = 64) -> np.ndarray:
    return np.random.default_rng(1).random((rows, columns))


def placed(X: np.ndarray, A: da.Array) -> da.Array:
    return in_memory(dsp.place(da.from_array(X, (len(X) // 2, *X.shape[1:])), A))


def product(A: da.Array, B: da.Array) -> Callable[[], da.Array]:
    return lambda: in_memory(A @ B)


def prepared(M: sp.csr_array, X: np.ndarray) -> Callable[[], da.Array]:
    return product(A := dsp.prepare(M), placed(X, A))


def slowly(chunk: Any) -> Any:
    """Stands for reading it from slow storage."""
    time.sleep(0.5)
    return chunk


def slow_a(make: Callable[[da.Array], da.Array]) -> Way:
    def way(client: Client) -> Callable[[], Any]:
        A = dsp.from_scipy(random(50_000), 25_000)
        B = in_memory(da.from_array(dense(50_000), (25_000, -1)))
        return product(make(A.map_blocks(slowly, meta=A._meta)), B)

    return way


def slow_b(make: Callable[[da.Array], da.Array]) -> Way:
    def way(client: Client) -> Callable[[], Any]:
        B = da.from_array(dense(50_000), (25_000, -1))
        A = dsp.prepare(random(50_000))
        return product(A, make(B.map_blocks(slowly, meta=B._meta)))

    return way


def transposed(make: Callable[[da.Array], da.Array]) -> Way:
    def way(client: Client) -> Callable[[], Any]:
        A = dsp.prepare(random())
        return product(make(A.T), placed(dense(columns=1), A))

    return way


def in_equal_rows(client: Client) -> Callable[[], Any]:
    A = row_chunks(top_heavy(), 2, sp.csr_array, client)
    return product(A, row_chunks(dense(), 2, np.array, client))


def far_tiles(make: Callable[[da.Array, da.Array], da.Array]) -> Way:
    """Each worker has the half of B that the other needs."""

    def way(client: Client) -> Callable[[], Any]:
        A = dsp.prepare(row_chunks(band()[::-1], 2, sp.csr_array, client))
        return product(A, in_memory(make(row_chunks(dense(), 2, np.array, client), A)))

    return way


def reordered(client: Client) -> Callable[[], Any]:
    A, order = dsp.reorder(shuffled())
    run, inverse = prepared(A, dense()[order]), order.argsort()
    return lambda: InAnotherOrder(run(), inverse)


class InAnotherOrder(NamedTuple):
    """A result whose rows are put back only to be checked."""

    rows: da.Array
    inverse: np.ndarray

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return self.rows.compute()[self.inverse]


def in_chunks(rows: int) -> Way:
    def way(client: Client) -> Callable[[], Any]:
        A = dsp.from_scipy(band(20_000), rows)
        return product(A, da.ones((20_000, 4), chunks=(rows, -1)))

    return way


def hops(A: Any, x: Any, step: Callable[[Any], Any] = lambda x: x) -> Any:
    for _ in range(HOPS):
        x = step(A @ x / 4)
    return x


def chain(run: Callable[[da.Array, da.Array], da.Array]) -> Way:
    def way(client: Client) -> Callable[[], Any]:
        x = placed(dense(20_000, 4), A := dsp.prepare(band(20_000)))
        return lambda: in_memory(run(A, x))

    return way


def tiny_loop(client: Client) -> Callable[[], Any]:
    x = placed(dense(2000, 4), A := dsp.prepare(random(2000, 8)))
    return lambda: dsp.spmd(hops, A, x)


def unfusable(x: da.Array) -> da.Array:
    return x.map_blocks(lambda chunk: chunk * 1, meta=x._meta)


def solved(solve: Callable[[da.Array, np.ndarray], Any]) -> Way:
    def way(client: Client) -> Callable[[], Any]:
        A, b = dsp.prepare(band(2000)), dense(2000, 1)[:, 0]
        return lambda: solve(A, b)

    return way


def by_scipys_cg(A: da.Array, b: np.ndarray) -> np.ndarray:
    return cg(dsp.aslinearoperator(A), b, rtol=1e-12)[0]


def by_our_cg(A: da.Array, b: np.ndarray) -> da.Array:
    return dsp.cg(A, b, rtol=1e-12)


def solution() -> np.ndarray:
    return sp.linalg.spsolve(band(2000).tocsc(), dense(2000, 1)[:, 0])


def layer(A: Any, X: np.ndarray) -> np.ndarray:
    """Its work on each row outweighs the product."""
    for _ in range(10):
        X = np.sin(X)
    return A @ X


def with_row_cost(cost: float) -> Way:
    def way(client: Client) -> Callable[[], Any]:
        X = placed(dense(100_000), A := dsp.prepare(top_heavy(100_000)))
        return lambda: dsp.spmd(layer, A, X, row_cost=cost)

    return way


def beside_other_tasks(client: Client) -> Callable[[], Any]:
    run = prepared(random(50_000), dense(50_000))

    def call() -> Any:
        others = client.map(time.sleep, [1, 1], pure=False, priority=1)
        while not all(client.processing().values()) and not others[0].done():
            time.sleep(0.001)
        return run()

    return call


def _product_of(M: Callable[[], Any], X: Callable[[], Any]) -> Callable[[], Any]:
    return lambda: M() @ X()


def _prepared(M: Callable[[], Any], X: Callable[[], Any]) -> Way:
    return lambda client: prepared(M(), X())


_SMALL = (lambda: random(50_000), lambda: dense(50_000))
_DENSER = (lambda: random(50_000, 200), lambda: dense(50_000, 128))
_WIDE = (band, lambda: dense(columns=128))
CASES = [
    Case(
        "again",
        "A first product, with nothing compiled",
        *[_prepared(*_SMALL)] * 2,
        _product_of(*_SMALL),
    ),
    Case(
        "prepare",
        "An A that is slow to read",
        slow_a(lambda A: A),
        slow_a(dsp.prepare),
        _product_of(*_SMALL),
    ),
    Case(
        "prepare",
        "A transpose",
        transposed(lambda A: A),
        transposed(dsp.prepare),
        lambda: random().T @ dense(columns=1),
    ),
    Case(
        "persist",
        "A B that is slow to read",
        slow_b(lambda B: B),
        slow_b(in_memory),
        _product_of(*_SMALL),
    ),
    Case(
        "balance",
        "Equal rows, unequal nonzeros",
        in_equal_rows,
        _prepared(top_heavy, dense),
        _product_of(top_heavy, dense),
    ),
    Case(
        "memory",
        "Too little memory for B",
        *[_prepared(*_WIDE)] * 2,
        _product_of(*_WIDE),
        (short_of_memory, local),
    ),
    Case(
        "place",
        "B's tiles on the wrong nodes",
        far_tiles(lambda B, A: B),
        far_tiles(dsp.place),
        lambda: band()[::-1] @ dense(),
        (two_nodes, two_nodes),
    ),
    Case(
        "reorder",
        "A band in a random order",
        _prepared(shuffled, dense),
        reordered,
        _product_of(shuffled, dense),
        (two_nodes, two_nodes),
    ),
    Case(
        "chunks",
        "Chunks of 100 rows",
        in_chunks(100),
        in_chunks(10_000),
        lambda: band(20_000) @ np.ones((20_000, 4)),
    ),
    Case(
        "together",
        "Each hop persisted in turn",
        chain(lambda A, x: hops(A, x, in_memory)),
        chain(hops),
        lambda: hops(band(20_000), dense(20_000, 4)),
    ),
    Case(
        "spmd",
        "A step that does not fuse",
        chain(lambda A, x: hops(A, x, unfusable)),
        chain(lambda A, x: dsp.spmd(hops, A, x)),
        lambda: hops(band(20_000), dense(20_000, 4)),
    ),
    Case(
        "solver",
        "SciPy's cg on an operator",
        solved(by_scipys_cg),
        solved(by_our_cg),
        solution,
    ),
    Case(
        "row_cost",
        "Much work on each row, under spmd",
        with_row_cost(0),
        with_row_cost(200),
        lambda: layer(top_heavy(100_000), dense(100_000)),
    ),
    Case(
        "elsewhere",
        "Other tasks on the workers",
        beside_other_tasks,
        _prepared(*_SMALL),
        _product_of(*_SMALL),
    ),
    Case(
        "one_worker",
        "A tiny loop over a link of 10 Mbit/s",
        tiny_loop,
        tiny_loop,
        lambda: hops(random(2000, 8), dense(2000, 4)),
        (lambda: two_nodes(10), one_worker),
    ),
    Case(
        "cores",
        "One worker",
        *[_prepared(*_DENSER)] * 2,
        _product_of(*_DENSER),
        (one_worker, local),
    ),
]


def timed(
    client: Client, run: Callable[[], Any], expected: np.ndarray
) -> tuple[float, Any]:
    """The seconds of one run, and its report."""
    settle(client)
    start = time.perf_counter()
    result = run()
    seconds = time.perf_counter() - start
    time.sleep(0.3)  # for a closed operator's ranks to stop, and say what they did
    report = dsp.reports(client)[-1]
    np.testing.assert_allclose(np.asarray(result), expected, rtol=1e-7, atol=1e-9)
    return seconds, report.chain or report


def measure(case: Case, repeats: int) -> tuple[float, float, Any]:
    """The median seconds of the slow way and of the cured one, and a slow run's report."""
    expected, found = case.expected(), []
    if case.cure == "again":
        with (
            tempfile.TemporaryDirectory() as empty,
            local(env={"NUMBA_CACHE_DIR": empty}) as client,
        ):
            run = case.slow(client)
            found = [timed(client, run, expected) for _ in range(2)]
        return found[0][0], found[1][0], found[0][1]
    for way, cluster in zip((case.slow, case.cured), case.clusters, strict=True):
        with cluster() as client:
            run = way(client)
            # The first run compiles, and the second tunes a prepared matrix.
            _, _, *runs = (timed(client, run, expected) for _ in range(2 + repeats))
            found.append(
                (statistics.median(seconds for seconds, _ in runs), runs[-1][1])
            )
            del run
    return found[0][0], found[1][0], found[0][1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[case.cure for case in CASES])
    parser.add_argument("--repeats", type=int, default=3)
    args, failures = parser.parse_args(), []
    bed.enter()
    network()  # which also brings up the loopback
    warnings.filterwarnings("ignore", "Sending large graph")
    print("| Cure | Staged case | Before | After | Ratio |\n|---|---|--:|--:|--:|")
    for case in CASES:
        if args.only and case.cure not in args.only:
            continue
        before, after, report = measure(case, args.repeats)
        times = f"{before:.3f} s | {after:.3f} s | {before / after:.1f}x"
        print(f"| `{case.cure}` | {case.staged} | {times} |", flush=True)
        if report.cure != case.cure:
            failures.append(f"{case.staged}: the report says: {report.diagnosis}")
        if after >= before:
            failures.append(f"{case.staged}: {case.cure} did not help")
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
