"""The network of ``examples/gcn.py``, timed: under `spmd`, and in plain PyTorch."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy

HIDDEN = 64
#: The loss of each epoch, and the median seconds of one.
Run = tuple[list[float], float]


def _train(
    A: Any, features: Any, labels: Any, classes: int, epochs: int, total: Callable
) -> Run:
    x, y = torch.from_numpy(features), torch.from_numpy(labels)
    torch.manual_seed(0)
    one, two = torch.nn.Linear(x.shape[1], HIDDEN), torch.nn.Linear(HIDDEN, classes)
    weights, losses, clock = [*one.parameters(), *two.parameters()], [], []
    adam, labelled = torch.optim.Adam(weights, lr=0.01), total((y >= 0).sum())
    for _ in range(epochs):
        adam.zero_grad()
        scores = A @ two((A @ one(x)).relu())
        loss = cross_entropy(scores, y, ignore_index=-1, reduction="sum") / labelled
        loss.backward()
        for weight in weights:
            weight.grad = total(weight.grad)
        adam.step()
        losses.append(float(total(loss.item())))
        clock.append(time.perf_counter())
    return losses, statistics.median(b - a for a, b in itertools.pairwise(clock))


def on_a_rank(A: Any, features: Any, labels: Any, classes: int, epochs: int) -> Run:
    losses, seconds = _train(A, features, labels, classes, epochs, A.allreduce)
    return losses, A.allreduce(seconds, "max")


def by_pytorch(A: Any, features: Any, labels: np.ndarray, epochs: int) -> Run:
    return _train(A, features, labels, labels.max() + 1, epochs, lambda x: x)


class Symmetric:
    """A CSR tensor that is its own transpose, so that no gradient has to make one."""

    def __init__(self, A: torch.Tensor) -> None:
        class Product(torch.autograd.Function):
            forward = backward = staticmethod(lambda _, x: A @ x)

        self.product = Product.apply

    def __matmul__(self, x: torch.Tensor) -> torch.Tensor:
        return self.product(x)
