"""The matrices to measure on: generated ones, or a folder of ``.npz`` files."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import scipy.sparse as sp


def _weighted(
    rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]
) -> sp.csr_array:
    weights = np.random.default_rng(0).random(len(rows), "f4")
    return sp.csr_array((weights, (rows.astype("i4"), columns.astype("i4"))), shape)


def rmat(scale: int, edge_factor: int = 16) -> sp.csr_array:
    """A Graph500 R-MAT graph: quadrants 0.57, 0.19, 0.19, 0.05, vertices shuffled."""
    rng = np.random.default_rng(1)
    rows, columns = np.zeros((2, edge_factor << scale), "i4")
    for _ in range(scale):
        draw = rng.random(len(rows), "f4")
        rows = 2 * rows + (draw >= 0.76)
        columns = 2 * columns + (((draw >= 0.57) & (draw < 0.76)) | (draw >= 0.95))
    labels = rng.permutation(1 << scale)
    return _weighted(labels[rows], labels[columns], (1 << scale, 1 << scale))


def banded(size: int, per_row: int = 14, reach: int = 2000) -> sp.csr_array:
    """Like a mesh: every row's entries lie near the diagonal."""
    rows = np.arange(size).repeat(per_row)
    steps = np.random.default_rng(2).integers(-reach, reach, len(rows))
    return _weighted(rows, (rows + steps).clip(0, size - 1), (size, size))


def counts(size: int, words: int = 50_000, per_row: int = 150) -> sp.csr_array:
    """Like words in documents or genes in cells: long rows, a few common columns."""
    rows = np.arange(size).repeat(per_row)
    columns = words ** np.random.default_rng(3).random(len(rows)) - 1
    return _weighted(rows, columns, (size, words))


def graph(M: sp.csr_array) -> sp.csr_array:
    """The undirected, unweighted graph of M's nonzeros."""
    return sp.csr_array(abs(M) + abs(M.T) > 0, dtype="f8")


def walk(M: sp.csr_array) -> sp.csr_array:
    """A random walk on M, in float64: its absolute values, with rows that add up to 1."""
    M = abs(sp.csr_array(M, dtype="f8"))
    sums = M.sum(axis=1)
    scaled = sp.diags_array(1 / np.where(sums, sums, 1)) @ M
    return sp.csr_array(scaled).sorted_indices()


def load(
    folder: Path | None, only: Sequence[str], scale: int
) -> dict[str, sp.csr_array]:
    """The folder's matrices, or else generated ones; and an R-MAT graph either way."""
    if folder is None:
        found = {"banded": banded(1 << scale - 2), "counts": counts(1 << scale - 6)}
    else:
        paths = [folder / f"{name}.npz" for name in only] or sorted(
            folder.glob("*.npz")
        )
        if not paths:
            raise FileNotFoundError(f"there are no .npz files in {folder}")
        found = {p.stem: sp.csr_array(sp.load_npz(p), dtype="f4") for p in paths}
    return {**found, f"rmat{scale}": rmat(scale)}
