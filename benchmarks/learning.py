"""Training, `sddmm` and ``reduce=`` beside PyTorch's CSR, and `update` beside a product.

A lazy result is timed from building it until it is persisted, with its operands persisted.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import dask
import dask.array as da
import numpy as np
import scipy.sparse as sp
import torch
from distributed import wait

import dask_distspmm as dsp
from benchmarks import command, training
from benchmarks.products import two_workers
from benchmarks.timing import Times, by_scipy, check, medians, operand, report
from dask_distspmm.kernels import cpu
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.rows import Rows

OURS, TORCH, NO_TRANSPOSE = "dask_distspmm", "PyTorch", "no transposing"
KERNEL = "its kernel"
FEATURES, CLASSES, EPOCHS, UPDATES = 128, 16, 8, 200
Matrices = dict[str, Any]


def as_tensor(M: Any) -> torch.Tensor:
    arrays = (M.indptr, M.indices, M.data)
    return torch.sparse_csr_tensor(*map(torch.from_numpy, arrays), M.shape)


def persisted(array: da.Array) -> da.Array:
    wait(array := array.persist())
    return array


def tiles(A: da.Array, X: np.ndarray) -> da.Array:
    rows = A.chunks[0] if len(X) == A.shape[0] else -(-len(X) // 2)
    return da.from_array(X, (rows, -1)).persist()


def epoch(M: Any) -> Times:
    links = (M + M.T + sp.eye_array(M.shape[0]) != 0).astype("f4")
    factors = sp.diags_array(links.sum(axis=1) ** -0.5)
    M = sp.csr_array(factors @ links @ factors).sorted_indices()
    x = operand(M.shape[0], FEATURES) - 0.5
    y = np.random.default_rng(0).integers(CLASSES, size=len(x))
    A, tensor = dsp.prepare(M), as_tensor(M)
    data = (tiles(A, x), da.from_array(y), CLASSES, EPOCHS)
    contenders = {
        OURS: lambda: dsp.spmd(training.on_a_rank, A, *data, row_cost=50),
        TORCH: lambda: training.by_pytorch(tensor, x, y, EPOCHS),
        NO_TRANSPOSE: lambda: training.by_pytorch(
            training.Symmetric(tensor), x, y, EPOCHS
        ),
    }
    rounds = [{name: run() for name, run in contenders.items()} for _ in range(3)]
    for runs in rounds:
        np.testing.assert_allclose(runs[OURS][0], runs[TORCH][0], 1e-4)
    return {name: statistics.median(r[name][1] for r in rounds) for name in contenders}


def epochs(matrices: Matrices, repeats: int) -> None:
    torch.set_num_threads(2)
    with two_workers():
        times = {n: epoch(M) for n, M in matrices.items() if M.shape[0] == M.shape[1]}
    title = "An epoch of a GCN: 2 workers, and PyTorch on 2 threads"
    report(title, times, [(OURS, TORCH), (OURS, NO_TRANSPOSE)])


def sampling(M: Any, width: int, repeats: int) -> Times:
    X, Y = (operand(length, width) for length in M.shape)
    A, block = dsp.prepare(M, -1), Block.of_valid_csr(M)
    ours, tensor = (A, tiles(A, X), da.from_array(Y, -1)), as_tensor(M)
    theirs = (tensor, torch.from_numpy(X), torch.from_numpy(Y).T)
    contenders = {
        OURS: lambda: dsp.sddmm(*ours).persist(),
        KERNEL: lambda: cpu.sample(block, 0, Rows.of(Y), X, M.data.copy()),
        TORCH: lambda: torch.sparse.sampled_addmm(*theirs, beta=0),
    }
    expected = M.data * contenders[TORCH]().values().numpy()
    np.testing.assert_allclose(contenders[OURS]().compute().data, expected, 1e-5)
    return medians(contenders, repeats)


def reducing(M: Any, reduce: str, repeats: int) -> Times:
    A, X, tensor = dsp.prepare(M, -1), operand(M.shape[1], 128) - 0.5, as_tensor(M)
    B = da.from_array(X, -1)
    contenders = {
        OURS: lambda: dsp.matmul(A, B, reduce=reduce).persist(),
        TORCH: lambda: torch.sparse.mm(tensor, torch.from_numpy(X), reduce),
    }
    check(reduce, contenders[OURS](), contenders[TORCH]().numpy())
    return medians(contenders, repeats)


def on_one_thread(measure: Callable[..., Times], *cases: Any) -> Callable[..., None]:
    def part(matrices: Matrices, repeats: int) -> None:
        torch.set_num_threads(1)
        for case in cases:
            with dask.config.set(scheduler="sync"):
                times = {n: measure(M, case, repeats) for n, M in matrices.items()}
            ours = [x for x in (OURS, KERNEL) if x in next(iter(times.values()))]
            title = f"{measure.__name__}, {case}, on one thread"
            report(title, times, [(name, TORCH) for name in ours])

    return part


def random_delta(M: Any, rng: np.random.Generator) -> Any:
    """For a thousandth of the entries: a third each are added, changed and removed."""
    count = max(M.nnz // 3000, 1)
    old = rng.choice(M.nnz, 2 * count, replace=False)
    values = np.r_[-M.data[old[:count]], rng.random(2 * count, "f4")]
    rows = M.indptr.searchsorted(old, "right") - 1
    added = [rng.integers(length, size=count) for length in M.shape]
    places = np.c_[[rows, M.indices[old]], added].astype(M.indices.dtype)
    return sp.coo_array((values, places), M.shape)


def updating(M: Any, repeats: int) -> Times:
    rng, A, X = np.random.default_rng(0), dsp.prepare(M), operand(M.shape[1], 128)
    seconds = []
    for _ in range(UPDATES):
        delta, start = random_delta(M, rng), time.perf_counter()
        A = dsp.update(A, delta)
        seconds.append(time.perf_counter() - start)
        M = M + delta
    if (found := A.compute()).nnz != M.nnz or (found != M).nnz:
        raise AssertionError("the updated matrix isn't SciPy's")
    contenders = {}
    for name, matrix in {"updated": A, "fresh": dsp.prepare(M)}.items():
        B = persisted(dsp.place(tiles(matrix, X), matrix))
        contenders[name] = lambda A=matrix, B=B: persisted(A @ B)
        check(name, contenders[name](), by_scipy(M, X))
    products = medians(contenders, 2 * repeats, lambda: time.sleep(0.02))
    return {"update": statistics.median(seconds), **products}


def updates(matrices: Matrices, repeats: int) -> None:
    with two_workers():
        times = {name: updating(M, repeats) for name, M in matrices.items()}
    title = f"One of {UPDATES} updates, and then a product of 128 columns: 2 workers"
    report(title, times, [*itertools.product(["update", "updated"], ["fresh"])])


PARTS = {
    "epochs": epochs,
    "sddmm": on_one_thread(sampling, 32, 128),
    "reduce": on_one_thread(reducing, "mean", "max"),
    "updates": updates,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.learning", description=__doc__
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    args, matrices = command.start(parser, scale=18)
    warnings.filterwarnings("ignore", "Sparse (CSR|invariant)")
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "2GB"}):
        for part in args.parts:
            PARTS[part](matrices, args.repeats)


if __name__ == "__main__":
    main()
