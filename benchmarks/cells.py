"""Scaled PCA of many cells on 2 workers of 2 GiB, beside scanpy in memory on 2 threads.

Run as ``python -m benchmarks.cells``, on Linux. Ours is timed from opening the file until
the cells' scores are in the workers' memory. scanpy starts with the matrix already loaded.
Each contender has new processes, and a first run on a few cells that compiles its code.
"""

from __future__ import annotations

import argparse
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import psutil
import scipy.optimize
import scipy.sparse as sp
from distributed import Client, wait

import dask_distspmm as dsp
from benchmarks.timing import apart, peak_bytes, table
from benchmarks.workflows import load_rows

OURS, LIMIT, GIB = "dask_distspmm", 2 << 30, 1 << 30
#: scanpy's ways: ``zero_center`` of `sc.pp.scale`, and ``svd_solver`` of `sc.pp.pca`.
#: All give the same components, since `sc.pp.pca` centres anyway.
SCANPY = {
    "default": (True, None),
    "covariance": (True, "covariance_eigh"),
    "sparse": (False, None),
    "sparse-covariance": (False, "covariance_eigh"),  # slow, so only if asked for
}
#: What scanpy's default holds for each cell and gene: two copies in float64.
DENSE_BYTES = 16
#: Cells that are generated or checked at a time, and those whose scores are checked.
BATCH, SAMPLE = 20_000, 1000
TYPES, STATES, DEPTH_SPREAD, TICKETS = 30, 4, 0.4, 1 << 16


class Result(NamedTuple):
    seconds: float
    #: Bytes, of the fullest worker or of scanpy's process.
    peak: int
    variances: np.ndarray
    loadings: np.ndarray
    #: The scores of the first `SAMPLE` cells.
    scores: np.ndarray


def generated(cells: int, genes: int, per_cell: float) -> Iterator[sp.csr_array]:
    """Normalised logarithms of counts. Genes, types and depths are all skewed."""
    rng = np.random.default_rng(0)
    levels = rng.lognormal(0, 1.3, genes) * rng.lognormal(0, 0.7, (TYPES, genes))
    levels = levels.repeat(STATES, axis=0)
    levels *= rng.lognormal(0, 0.25, levels.shape)
    levels /= levels.sum(axis=1, keepdims=True)
    shares = rng.dirichlet(np.ones(TYPES)).repeat(STATES) / STATES
    # A read draws one of its state's tickets, each of which names a gene.
    tickets = np.array([np.sort(rng.choice(genes, TICKETS, p=p)) for p in levels], "i4")
    chances = np.array([np.bincount(row, minlength=genes) for row in tickets]) / TICKETS
    points, weights = np.polynomial.hermite_e.hermegauss(9)

    def excess(depth: float) -> float:
        reads = depth * np.exp(DEPTH_SPREAD * points)[:, None, None]
        seen = -np.expm1(-reads * chances).sum(axis=2)
        return weights @ seen @ shares / weights.sum() - per_cell

    depth = scipy.optimize.brentq(excess, 0, 1e3 * genes)
    for top in range(0, cells, BATCH):
        states = rng.choice(len(shares), min(BATCH, cells - top), p=shares)
        reads = rng.poisson(depth * rng.lognormal(0, DEPTH_SPREAD, len(states)))
        drawn = tickets[states.repeat(reads), rng.integers(TICKETS, size=reads.sum())]
        arrays = np.ones(len(drawn), "f4"), drawn, np.r_[0, reads.cumsum()].astype("i4")
        X = sp.csr_array(arrays, (len(states), genes))
        X.sum_duplicates()
        X.data = np.log1p(X.data * (depth / reads.clip(1)).repeat(np.diff(X.indptr)))
        yield X.astype("f4")


def write(path: Path, cells: int, genes: int, per_cell: float) -> int:
    """Write generated cells as AnnData's X, uncompressed, and return their nonzeros."""
    with h5py.File(path, "w") as file:
        group, ends = file.create_group("X"), [np.zeros(1, "i8")]
        group.attrs.update({"encoding-type": "csr_matrix", "shape": (cells, genes)})
        for name, dtype in ("data", "f4"), ("indices", "i4"):
            group.create_dataset(name, (0,), dtype, maxshape=(None,), chunks=(1 << 18,))
        for X in generated(cells, genes, per_cell):
            ends.append(X.indptr[1:] + (start := ends[-1][-1]))
            for name in "data", "indices":
                group[name].resize((start + X.nnz,))
                group[name][start:] = getattr(X, name)
        group["indptr"] = np.concatenate(ends)
    return int(ends[-1][-1])


def by_us(path: Path, few: Path, components: int) -> Result:
    with Client(
        n_workers=2,
        threads_per_worker=1,
        memory_limit=LIMIT,
        dashboard_address="127.0.0.1:0",
    ) as client:
        workers = set(client.nthreads())
        for each in few, path:
            start = time.perf_counter()
            X = dsp.read(each)
            U, s, Vt = dsp.svd(X, components, center=True, scale=True)
            wait(scores := (U * s).persist())
            seconds = time.perf_counter() - start
        if set(client.nthreads()) != workers:
            raise AssertionError("a worker was restarted")
        variances = s.compute().astype("f8") ** 2 / (X.shape[0] - 1)
        found = variances, Vt.compute().T, scores[:SAMPLE].compute()
        return Result(seconds, max(client.run(peak_bytes).values()), *found)


def by_scanpy(path: Path, few: Path, components: int, way: str) -> Result:
    import numba
    import scanpy as sc
    from threadpoolctl import threadpool_limits

    warnings.filterwarnings("ignore", "zero-centering a sparse")
    numba.set_num_threads(min(2, numba.config.NUMBA_NUM_THREADS))
    zero_center, solver = SCANPY[way]
    with threadpool_limits(2):
        for each in few, path:
            data = sc.AnnData(load_rows(each, 0, cells_in(each)))
            start = time.perf_counter()
            sc.pp.scale(data, zero_center=zero_center)
            sc.pp.pca(data, components, svd_solver=solver)
            seconds = time.perf_counter() - start
    found = data.uns["pca"]["variance"], data.varm["PCs"], data.obsm["X_pca"][:SAMPLE]
    return Result(seconds, peak_bytes(), *map(np.array, found))


def cells_in(path: Path) -> int:
    with h5py.File(path) as file:
        return int(file["X"].attrs["shape"][0])


def check_by_scipy(path: Path, result: Result) -> None:
    """Check that the loadings are the correlations' eigenvectors, and give the scores."""
    cells, V = cells_in(path), result.loadings.astype("f8")

    def batches() -> Iterator[sp.csr_matrix]:
        for top in range(0, cells, BATCH):
            yield load_rows(path, top, min(top + BATCH, cells)).astype("f8")

    both = sum(np.array([X.sum(0).A1, X.power(2).sum(0).A1]) for X in batches())
    means = both[0] / cells
    deviations = np.sqrt((both[1] - cells * means**2) / (cells - 1))
    deviations[deviations == 0] = 1
    W = V / deviations[:, None]
    images = sum(X.T @ (X @ W - means @ W) for X in batches()) / deviations[:, None]
    residuals = np.linalg.norm(images / (cells - 1) - V * result.variances, axis=0)
    np.testing.assert_array_less(residuals, 1e-3 * result.variances)
    np.testing.assert_allclose(V.T @ V, np.eye(V.shape[1]), atol=1e-4)
    scores = next(batches())[:SAMPLE] @ W - means @ W
    np.testing.assert_allclose(result.scores, scores, rtol=1e-4, atol=1e-3)


def check_alike(result: Result, other: Result) -> None:
    """Check that both have the same variances and the same leading component."""
    np.testing.assert_allclose(result.variances, other.variances, rtol=1e-3)
    first = (abs(x.scores[:, 0]) for x in (result, other))
    np.testing.assert_allclose(*first, rtol=1e-2, atol=1e-2)


def compare(
    folder: Path, cells: int, ways: list[str], options: argparse.Namespace
) -> None:
    path, few, genes = folder / "cells.h5ad", folder / "few.h5ad", options.genes
    per_cell = options.nonzeros / options.cells
    write(few, min(cells, 10 * genes), genes, per_cell)
    nonzeros = write(path, cells, genes, per_cell)
    print(f"\n{cells:,} cells, {genes:,} genes, {nonzeros:,} nonzeros", flush=True)
    first, rows = None, []
    for way in ways:
        if way == OURS:
            result = apart(by_us, path, few, options.components)
            check_by_scipy(path, result)
        else:
            result = apart(by_scanpy, path, few, options.components, way)
        ratio = ""
        if first:
            check_alike(result, first)
            ratio = f"{result.seconds / first.seconds:.1f}x" * (ways[0] == OURS)
        first = first or result
        name = "Ours" if way == OURS else f"scanpy, {way}"
        rows.append([name, f"{result.seconds:.1f}", f"{result.peak / GIB:.2f}", ratio])
    table(
        [f"{cells:,} cells", "Seconds", "A process's peak, GiB", "Ours against it"],
        rows,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=1_300_000)
    parser.add_argument("--nonzeros", type=float, default=200e6, help="of those cells")
    parser.add_argument("--genes", type=int, default=2000)
    parser.add_argument("--components", type=int, default=50)
    parser.add_argument(
        "--scanpy-cells",
        type=int,
        help="by default, what fills 90%% of the free memory",
    )
    parts, everyone = ["large", "scanpy"], [OURS, *SCANPY]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=everyone,
        default=everyone[:-1],
        help="in the second part",
    )
    options = parser.parse_args()
    if not 0 < (per_cell := options.nonzeros / options.cells) < options.genes / 2:
        parser.error("--nonzeros must be less than half of cells times genes")
    room = 0.9 * psutil.virtual_memory().available
    most = int(room / (DENSE_BYTES * options.genes + 8 * per_cell)) // 1000 * 1000
    with tempfile.TemporaryDirectory() as folder:
        if "large" in options.parts:
            compare(Path(folder), options.cells, [OURS], options)
        if "scanpy" in options.parts:
            cells = options.scanpy_cells or min(most, options.cells)
            ways = [way for way in everyone if way in options.only]
            compare(Path(folder), cells, ways, options)


if __name__ == "__main__":
    main()
