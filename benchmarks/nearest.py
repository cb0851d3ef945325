"""Each row's ten nearest, on 2 workers, beside sparse_dot_topn on 2 threads.

Run as ``python -m benchmarks.nearest``, on Linux. Each side starts from a TF-IDF matrix in
its own memory, transposes it, and ends with the sorted values and places at the client.
"""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np
import scipy.sparse as sp
from sparse_dot_topn import sp_matmul_topn

import dask_distspmm as dsp
from benchmarks.matrices import counts, load
from benchmarks.products import two_workers
from benchmarks.timing import peak_bytes, race, side_by_side

OURS, PEER, K = "Ours", "`sparse_dot_topn`", 10
#: For so many rows, SciPy checks that the values are those at the places.
_CHECKED = 200


def tf_idf(M: sp.csr_array) -> sp.csr_array:
    idf = 1 + np.log((1 + M.shape[0]) / (1 + M.count_nonzero(axis=0)))
    T = sp.csr_array(abs(M) * idf)
    return sp.csr_array(T / sp.linalg.norm(T, axis=1).clip(1e-30)[:, None], dtype="f4")


def names(size: int, trigrams: int = 50_000, each: int = 15) -> sp.csr_array:
    """Like the letter triples of company names: short rows, and a sparse product."""
    columns = trigrams * np.random.default_rng(5).random(size * each) ** 2
    places = np.arange(size, dtype="i4").repeat(each), columns.astype("i4")
    return sp.csr_array((np.ones(size * each, "f4"), places), (size, trigrams))


def ours(T: da.Array) -> tuple[np.ndarray, np.ndarray]:
    cosines = T @ T.T
    values, places = dask.compute(cosines.topk(K), cosines.argtopk(K))
    return values, places


def peer(T: sp.csr_matrix) -> sp.csr_matrix:
    return sp_matmul_topn(T, T.T.tocsr(), K, sort=True, n_threads=2)


def check(T: sp.csr_array, other: sp.csr_matrix, name: str, found: Any) -> None:
    """Compare our result with ``other``, which is the peer's, and some rows with SciPy."""
    if name != OURS:
        return
    values, places = found
    expected = np.zeros_like(values)
    expected[np.arange(K) < np.diff(other.indptr)[:, None]] = other.data
    np.testing.assert_allclose(values, expected, atol=1e-4)
    rows = np.linspace(0, len(values) - 1, _CHECKED).astype(int)
    exact = np.take_along_axis((T[rows].astype("f8") @ T.T).toarray(), places[rows], 1)
    np.testing.assert_allclose(values[rows], exact, atol=1e-5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--matrices", type=Path, help="a folder with bow_20news.npz")
    parser.add_argument("--scale", type=int, default=18, help="of generated matrices")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    cases = {
        "counts": counts(1 << options.scale - 4),
        "names": names(1 << options.scale),
    }
    if options.matrices:
        cases["bow_20news"] = load(options.matrices, ["bow_20news"], 1)["bow_20news"]
    times = {}
    with two_workers() as client:
        for name, M in cases.items():
            T = tf_idf(M)
            runs = {
                OURS: partial(ours, dsp.prepare(T)),
                PEER: partial(peer, sp.csr_matrix(T)),
            }
            times[name] = race(runs, partial(check, T, runs[PEER]()), options.repeats)
        peaks = client.run(peak_bytes)
    side_by_side(f"The {K} nearest", times, {OURS: PEER}, f"Against {PEER}")
    print(f"  the most memory in a worker: {max(peaks.values()) / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
