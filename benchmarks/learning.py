"""Training, `sddmm` and ``reduce=`` beside PyTorch's CSR, and `update` beside a product.

A lazy result is timed from building it until it is persisted, with its operands persisted.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
import scipy.sparse as sp
import torch

import dask_distspmm as dsp
from benchmarks import command, training
from benchmarks.matrices import banded
from benchmarks.products import two_workers
from benchmarks.timing import (
    Times,
    by_scipy,
    in_memory,
    operand,
    race,
    report,
    rounded,
    speedup,
    table,
)
from dask_distspmm.kernels import cpu
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.rows import Rows

OURS, KERNEL, TORCH = "Ours", "Our kernel alone", "PyTorch"
NO_TRANSPOSE = "PyTorch, told that A is symmetric"
#: Ends the name of a contender's time for one epoch after the first.
LATER = ", a later epoch"
FEATURES, CLASSES, EPOCHS, UPDATES = 128, 16, 5, 200
Matrices = dict[str, Any]


def as_tensor(M: Any) -> torch.Tensor:
    arrays = (M.indptr, M.indices, M.data)
    return torch.sparse_csr_tensor(*map(torch.from_numpy, arrays), M.shape)


def tiles(A: da.Array, X: np.ndarray) -> da.Array:
    rows = A.chunks[0] if len(X) == A.shape[0] else -(-len(X) // 2)
    return da.from_array(X, (rows, -1)).persist()


def _train(M: Any, repeats: int) -> Times:
    """Whole calls. Each of ours is the first on a newly prepared matrix, and sets it up."""
    links = (M + M.T + sp.eye_array(M.shape[0]) != 0).astype("f4")
    factors = sp.diags_array(links.sum(axis=1) ** -0.5)
    M = sp.csr_array(factors @ links @ factors).sorted_indices()
    x = operand(M.shape[0], FEATURES) - 0.5
    y = np.random.default_rng(0).integers(CLASSES, size=len(x))
    tensor, times = as_tensor(M), defaultdict(list)
    for _ in range(repeats):
        A, losses = dsp.prepare(M), {}
        data = (A, in_memory(tiles(A, x)), da.from_array(y), CLASSES, EPOCHS)
        contenders = {
            OURS: partial(dsp.spmd, training.on_a_rank, *data, row_cost=50),
            TORCH: partial(training.by_pytorch, tensor, x, y, EPOCHS),
            NO_TRANSPOSE: partial(
                training.by_pytorch, training.Symmetric(tensor), x, y, EPOCHS
            ),
        }
        for name, run in contenders.items():
            start = time.perf_counter()
            losses[name], epoch = run()
            times[name].append(time.perf_counter() - start)
            times[name + LATER].append(epoch)
        for name in OURS, NO_TRANSPOSE:
            np.testing.assert_allclose(losses[name], losses[TORCH], 1e-4)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def epochs(matrices: Matrices, repeats: int) -> None:
    torch.set_num_threads(2)
    square = {name: M for name, M in matrices.items() if M.shape[0] == M.shape[1]}
    with two_workers():
        _train(banded(20_000), 1)  # to import and compile
        times = {name: _train(M, repeats) for name, M in square.items()}
    rows = []
    for who in OURS, TORCH, NO_TRANSPOSE:
        ratio = "" if who == OURS else speedup(times.values(), OURS, who)
        rows.append([who, *(rounded(1e3 * x[who]) for x in times.values()), ratio])
    table([f"{EPOCHS} epochs, ms", *times, "Ours against it"], rows)
    ratio = speedup(times.values(), OURS + LATER, TORCH + LATER)
    print(f"- An epoch after the first, against PyTorch: {ratio}")


def sddmm(M: Any, width: int, repeats: int) -> Times:
    X, Y = (operand(length, width) for length in M.shape)
    A, block = dsp.prepare(M, -1), Block.of_valid_csr(M)
    ours, tensor = (A, tiles(A, X), da.from_array(Y, -1)), as_tensor(M)
    theirs = (tensor, torch.from_numpy(X), torch.from_numpy(Y).T)

    def kernel() -> np.ndarray:
        cpu.sample(block, 0, Rows.of(Y), X, values := M.data.copy())
        return values

    contenders = {
        OURS: lambda: dsp.sddmm(*ours).persist(),
        KERNEL: kernel,
        TORCH: lambda: torch.sparse.sampled_addmm(*theirs, beta=0),
    }
    expected = M.data * contenders[TORCH]().values().numpy()

    def verify(name: str, found: Any) -> None:
        if name != TORCH:
            values = found.compute().data if name == OURS else found
            np.testing.assert_allclose(values, expected, 1e-5)

    return race(contenders, verify, repeats)


def reducing(M: Any, reduce: str, repeats: int) -> Times:
    A, X, tensor = dsp.prepare(M, -1), operand(M.shape[1], 128) - 0.5, as_tensor(M)
    B = da.from_array(X, -1)
    contenders = {
        OURS: lambda: dsp.matmul(A, B, reduce=reduce).persist(),
        TORCH: lambda: torch.sparse.mm(tensor, torch.from_numpy(X), reduce),
    }
    return race(contenders, contenders[TORCH]().numpy(), repeats)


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
        B = in_memory(dsp.place(tiles(matrix, X), matrix))
        contenders[name] = lambda A=matrix, B=B: in_memory(A @ B)
    products = race(contenders, by_scipy(M, X), 2 * repeats, lambda: time.sleep(0.02))
    return {"update": statistics.median(seconds), **products}


def updates(matrices: Matrices, repeats: int) -> None:
    with two_workers():
        times = {name: updating(M, repeats) for name, M in matrices.items()}
    title = f"One of {UPDATES} updates, and then a product of 128 columns: 2 workers"
    report(title, times, [*itertools.product(["update", "updated"], ["fresh"])])


PARTS = {
    "epochs": epochs,
    "sddmm": on_one_thread(sddmm, 32, 128),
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
    for part in args.parts:
        PARTS[part](matrices, args.repeats)


if __name__ == "__main__":
    main()
