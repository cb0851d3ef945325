"""Three workflows, from their files to their answers, beside stock Dask's best.

Run as ``python -m benchmarks.workflows``. Stock Dask gets what an expert would write:
``csr_matrix`` chunks of equal nonzeros, hand-written tasks, and nothing made dense.
"""

from __future__ import annotations

import argparse
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import scipy.io
import scipy.linalg
import scipy.sparse as sp
import scipy.sparse.linalg
import xarray as xr
from distributed import Client, wait

import dask_distspmm as dsp
from benchmarks.matrices import rmat
from benchmarks.products import two_workers
from benchmarks.timing import in_memory, race, rounded, speedup, table

OURS, STOCK = "dask_distspmm", "stock Dask"
#: A name, the contenders, and the right answer.
Case = tuple[str, dict[str, Callable[[], Any]], np.ndarray]
HOPS, FEATURES, COMPONENTS = 4, 128, 50
#: The relative error that a PCA's singular values may have.
ACCURACY = 1e-3


def cuts(indptr: np.ndarray, parts: int = 2) -> list[tuple[int, int]]:
    """Ranges of rows with about equal nonzeros."""
    inner = indptr.searchsorted(np.linspace(0, indptr[-1], parts + 1)[1:-1])
    return list(itertools.pairwise([0, *inner.tolist(), len(indptr) - 1]))


def normalised(edges: pd.DataFrame, nodes: int) -> sp.csr_matrix:
    u, v = edges.src.to_numpy(), edges.dst.to_numpy()
    ends = np.concatenate([u, v[u != v]]), np.concatenate([v, u[u != v]])
    A = sp.csr_matrix((np.ones(len(ends[0]), "f4"), ends), (nodes, nodes))
    d = np.maximum(A @ np.ones(nodes, "f4"), 1) ** -0.5
    A.data *= d.repeat(np.diff(A.indptr)) * d[A.indices]
    return A


def propagation(folder: Path, scale: int) -> Iterator[Case]:
    graph, nodes, path = rmat(scale).tocoo(), 1 << scale, folder / "edges"
    edges = pd.DataFrame({"src": graph.row, "dst": graph.col}).sample(
        frac=1, random_state=0, ignore_index=True
    )
    path.mkdir()
    for n, part in enumerate((edges[::2], edges[1::2])):
        part.to_parquet(path / f"{n}.parquet", index=False)
    rng = da.random.default_rng(0)
    features = in_memory(
        rng.random((nodes, FEATURES), np.float32, chunks=(nodes // 2, -1))
    )

    def ours() -> da.Array:
        options = {"shape": (nodes, nodes), "symmetric": True, "dtype": "f4"}
        A = dsp.from_edges(dd.read_parquet(path), **options).persist()
        d = da.maximum(dsp.sum(A, axis=1), 1) ** -0.5
        S, X = dsp.prepare(dsp.scale(A, rows=d, cols=d)), features
        for _ in range(HOPS):
            X = S @ X
        return in_memory(X)

    def stock() -> da.Array:
        # Gathering the table is quicker than Dask's shuffle, while it fits.
        M, X = normalised(pd.read_parquet(path), nodes), features
        spans = cuts(M.indptr)
        blocks = Client.current().scatter([M[a:b] for a, b in spans], hash=False)
        name = f"adjacency-{blocks[0].key}"
        layer = {(name, i, 0): block for i, block in enumerate(blocks)}
        chunks = (tuple(b - a for a, b in spans), (nodes,))
        S = da.Array(layer, name, chunks, meta=M[:0, :0])
        with dask.config.set({"distspmm.rewrite": False}):
            for _ in range(HOPS):
                X = S.dot(X).map_blocks(np.asarray, meta=features._meta)
        return in_memory(X)

    M, expected = normalised(edges, nodes).astype("f8"), features.compute()
    for _ in range(HOPS):
        expected = (M @ expected).astype("f4")
    yield (
        f"{HOPS} hops of {FEATURES} features on {nodes:,} vertices",
        {OURS: ours, STOCK: stock},
        expected,
    )


def write_cells(path: Path, cells: int, genes: int) -> sp.csr_array:
    """Logarithms of counts in cells of 30 types, which favour different genes."""
    rng, reads = np.random.default_rng(0), 300
    levels = rng.lognormal(0, 1.5, genes) * rng.lognormal(0, 0.7, (30, genes))
    kinds = rng.integers(len(levels), size=cells)
    drawn = np.empty((cells, reads), "i4")
    for kind, level in enumerate(levels):
        shape = (np.count_nonzero(kinds == kind), reads)
        drawn[kinds == kind] = rng.choice(genes, shape, p=level / level.sum())
    indptr = np.arange(cells + 1, dtype="i4") * reads
    X = sp.csr_array((np.ones(drawn.size, "f4"), drawn.ravel(), indptr), (cells, genes))
    X.sum_duplicates()
    X = X.log1p()
    with h5py.File(path, "w") as file:
        group = file.create_group("X")
        group.attrs.update({"encoding-type": "csr_matrix", "shape": X.shape})
        group.update(indptr=X.indptr, indices=X.indices, data=X.data)
    return X


def load_rows(path: Path, start: int, stop: int) -> sp.csr_matrix:
    with h5py.File(path) as file:
        X = file["X"]
        indptr = X["indptr"][start : stop + 1]
        arrays = (X[name][indptr[0] : indptr[-1]] for name in ("data", "indices"))
        shape = (stop - start, X.attrs["shape"][1])
        return sp.csr_matrix((*arrays, indptr - indptr[0]), shape)


def dense_gram(block: sp.csr_matrix) -> np.ndarray:
    slabs = (block[n : n + 4096].toarray() for n in range(0, block.shape[0], 4096))
    return sum(slab.T @ slab for slab in slabs)


def pca(folder: Path, scale: int) -> Iterator[Case]:
    for genes in (1 << scale) // 26, (1 << scale) // 262:
        yield pca_case(folder / f"{genes}.h5ad", (1 << scale) // 5, max(genes, 64))


def pca_case(path: Path, cells: int, genes: int) -> Case:
    X = write_cells(path, cells, genes).astype("f8")
    spans, mean = cuts(X.indptr), X.mean(axis=0, dtype="f8")

    def total(blocks: Any, function: Callable[..., Any], *args: Any) -> np.ndarray:
        args = tuple(dask.delayed(x, pure=False) for x in args)
        return sum(dask.compute(*(dask.delayed(function)(b, *args) for b in blocks)))

    def opened() -> tuple[Any, np.ndarray]:
        blocks = dask.persist(*(dask.delayed(load_rows)(path, *s) for s in spans))
        return blocks, total(blocks, lambda b: np.ones(b.shape[0], "f4") @ b) / cells

    def scores(blocks: Any, V: np.ndarray, m: np.ndarray) -> None:
        project = dask.delayed(lambda b, V: b @ V - m @ V)
        wait(dask.persist(*(project(b, V.astype("f4")) for b in blocks)))

    def by_power_iteration() -> np.ndarray:
        """Subspace iteration. It knows the answer, and stops as soon as it is close."""
        blocks, m = opened()
        Z = np.random.default_rng(0).standard_normal((genes, 64))
        for _ in range(500):
            Q = scipy.linalg.solve_triangular(
                scipy.linalg.cholesky(Z.T @ Z), Z.T, trans="T"
            ).T
            Z = total(blocks, lambda b, Q: b.T @ (b @ Q), Q.astype("f4", "C"))
            Z = Z - cells * np.outer(m, m @ Q)
            squares, turn = np.linalg.eigh(Q.T @ Z)
            if is_right(values := np.sqrt(squares[::-1][:COMPONENTS])):
                break
        scores(blocks, Q @ turn[:, -COMPONENTS:], m)
        return verdict(values)

    def by_covariance() -> np.ndarray:
        blocks, m = opened()
        covariance = total(blocks, dense_gram) - cells * np.outer(m, m)
        last = (genes - COMPONENTS, genes - 1)
        squares, V = scipy.linalg.eigh(covariance, subset_by_index=last)
        scores(blocks, V, m)
        return verdict(np.sqrt(squares[::-1]))

    def ours() -> np.ndarray:
        A = dsp.prepare(dsp.read(path))
        U, s, _ = dsp.svd(A, COMPONENTS, center=True, tol=ACCURACY**0.5)
        in_memory(U * s)
        return verdict(s.compute())

    def verdict(values: np.ndarray) -> np.ndarray:
        return np.array([is_right(values)], "f4")

    def is_right(values: np.ndarray) -> bool:
        return np.allclose(values, expected, rtol=ACCURACY, atol=0)

    gram = scipy.sparse.linalg.LinearOperator(
        (genes, genes),
        lambda x: X.T @ (X @ x) - cells * mean * (mean @ x),
        dtype="f8",
    )
    squares = scipy.sparse.linalg.eigsh(gram, COMPONENTS, tol=1e-4, v0=mean)[0]
    expected = np.sqrt(np.sort(squares)[::-1])
    # The covariance matrix, which scanpy uses on Dask, wins while genes are few.
    stock = by_covariance if genes <= 4000 else by_power_iteration
    title = f"PCA of {cells:,} cells and {genes:,} genes"
    return title, {OURS: ours, STOCK: stock}, np.ones(1, "f4")


def regridding(folder: Path, scale: int) -> Iterator[Case]:
    side, path = 2 << scale // 2 - 1, folder / "weights.nc"
    line = sp.diags_array(
        [1, 3, 3, 1], offsets=[-1, 0, 1, 2], shape=(side, side), dtype="f8"
    )
    W = sp.kron(*[line.tocsr()[::2] / 8] * 2, "coo")
    with scipy.io.netcdf_file(path, "w") as file:
        for name, length in zip(("n_b", "n_a", "n_s"), (*W.shape, W.nnz), strict=True):
            file.createDimension(name, length)
        for name, values in {"row": W.row + 1, "col": W.col + 1, "S": W.data}.items():
            values = values.astype("f8" if name == "S" else "i4")
            file.createVariable(name, values.dtype, ["n_s"])[:] = values
    shape, dims = (24, 10, W.shape[1]), ("time", "level", "cell")
    field = in_memory(da.random.default_rng(0).random(shape, chunks=(6, -1, -1)))

    def ours() -> da.Array:
        weights = xr.DataArray(dsp.prepare(dsp.read(path)), dims=("target", "cell"))
        return in_memory(xr.dot(xr.DataArray(field, dims=dims), weights).data)

    def load() -> sp.csr_matrix:
        with scipy.io.netcdf_file(path, mmap=False) as file:
            row, col, S = (file.variables[name].data for name in ("row", "col", "S"))
        return sp.csr_matrix((S.astype("f8"), (row - 1, col - 1)), W.shape)

    def apply(chunk: np.ndarray, M: sp.csr_matrix) -> np.ndarray:
        return (M @ chunk.reshape(-1, M.shape[1]).T).T.reshape(*chunk.shape[:2], -1)

    def stock() -> da.Array:
        # All the weights go to every task, and the field can't be chunked in space.
        chunks = (*field.chunks[:2], W.shape[0])
        M = dask.delayed(load)()
        return in_memory(field.map_blocks(apply, M, chunks=chunks, meta=field._meta))

    def whole(run: Callable[[], da.Array]) -> Callable[[], da.Array]:
        return lambda: run().rechunk({2: -1})  # lazily, for `check` to compare by rows

    contenders = {OURS: whole(ours), STOCK: whole(stock)}
    title = f"Regridding {shape[0] * shape[1]} fields of {shape[2]:,} cells"
    yield title, contenders, apply(field.compute(), W.tocsr())


WORKFLOWS = {"propagation": propagation, "pca": pca, "regridding": regridding}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=int, default=19, help="log2 of the nodes")
    parser.add_argument("--only", nargs="+", choices=WORKFLOWS, default=WORKFLOWS)
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    dask.config.set({"distributed.admin.large-graph-warning-threshold": "1GB"})
    rows = []
    with (
        tempfile.TemporaryDirectory() as folder,
        two_workers(),
    ):
        for workflow in options.only:
            cases = WORKFLOWS[workflow](Path(folder), options.scale)
            for name, contenders, expected in cases:
                times = race(
                    contenders, expected, options.repeats, lambda: time.sleep(0.3)
                )
                seconds = (rounded(times[who]) for who in (OURS, STOCK))
                rows.append([name, *seconds, speedup([times], OURS, STOCK)])
    table(["Workflow, seconds", "Ours", "Stock Dask", "Against stock"], rows)


if __name__ == "__main__":
    main()
