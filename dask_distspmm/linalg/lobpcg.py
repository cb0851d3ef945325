"""The lowest eigenpairs of a matrix whose diagonal has many huge entries, by LOBPCG.

Such entries, as penalties for a boundary, are too many to lock, and their rounding swamps
Lanczos's values. But the low eigenvectors are tiny just where the diagonal is huge. Every
direction here is divided by the diagonal, so it is tiny there too, and no product is large.

Each step takes the best vectors among the current ones, their scaled residuals, and the
last step's changes (Knyazev's locally optimal block preconditioned conjugate gradients).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from dask_distspmm.linalg.budget import MemoryUse
from dask_distspmm.linalg.eigenpairs import Eigenpairs, EigenProblem
from dask_distspmm.linalg.spaces import Space

#: Vectors beyond the wanted ones, which keep the last of those from converging slowly.
_SPARE = 3
#: A row is *stiff* if its diagonal entry is this many times the wanted values, and twice
#: the sum of the row's other entries.
_STIFF = 1e3
#: Stop after this many steps without progress, or a quarter of all steps if that is more.
_PATIENCE = 50
#: Converts ``maxiter`` to steps: this many take about as many products as one restart.
_STEPS_PER_RESTART = 10


def memory_use(count: int, held: int, space: Space) -> MemoryUse:
    width = count + _SPARE
    return MemoryUse(space.dtype, 16 * width + held, 0, 2 * width, 3 * width)


def lowest_pairs(
    problem: EigenProblem,
    diagonal: np.ndarray,
    row_sizes: np.ndarray,
    low_decile: float,
    count: int,
    locked: Any,
    goals: Callable[[Eigenpairs], np.ndarray],
) -> Eigenpairs:
    """The ``count`` lowest eigenpairs that are orthogonal to ``locked``.

    ``goals(pairs)`` returns the residual that each pair has to reach.
    """
    space, operator = problem.space, problem.operator
    most = _STEPS_PER_RESTART * problem.wanted.restarts
    width = min(count + _SPARE, space.length - len(locked))
    sizes, level = abs(diagonal), low_decile
    X = space.random(width) * space.put(level / sizes.clip(level))
    X = _new_directions(space, X, locked)
    changes, lowest, best, last_gain = X[:0], np.inf, np.inf, 0
    for step in range(most + 1):
        AX = space.apply_to(operator, X)
        values = space.dots(X, AX).diagonal().real
        R = space.orthogonalise(locked, AX - space.put(values[:, None]) * X)
        pairs, level = (
            Eigenpairs(values[:count], X[:count]),
            max(abs(values).max(), low_decile),
        )
        errors, limits = space.norms(R[:count]), goals(pairs)
        worst, total = (errors / limits).max(), values[:count].sum()
        found = f"{(errors <= limits).sum()} of {count} found"
        problem.show(f"eigsh: refining step {step}, {found}", errors.max() / level)
        if worst < best / 2 or total < lowest - limits.sum():
            best, lowest, last_gain = min(best, worst), min(lowest, total), step
        if worst <= 1 or step - last_gain > max(_PATIENCE, step / 4) or step == most:
            break
        R *= space.put(level / sizes.clip(level))
        Z = _new_directions(space, space.joined(R, changes), space.joined(locked, X))
        basis, images = X, AX
        if len(Z):
            basis = space.joined(X, Z)
            images = space.joined(AX, space.apply_to(operator, Z))
        values, axes = space.eigh(space.dots(basis, images))
        ritz_vectors, values = space.put(axes.T[: len(X)]), values[: len(X)]
        changes = space.put(axes.T[: len(X), len(X) :]) @ Z
        X, AX = ritz_vectors @ basis, ritz_vectors @ images
        del basis, images, Z
        # An error in a stiff row hardly changes the values, so the step above can't see
        # it. A Jacobi step on those rows removes it.
        is_stiff = (sizes > _STIFF * level) & (1.5 * sizes > row_sizes)
        inverses = np.divide(1, diagonal, out=np.zeros(len(sizes)), where=is_stiff)
        X -= (AX - space.put(values[:, None]) * X) * space.put(inverses)
        X = space.cholesky_qr(space.orthogonalise(locked, X))
    return pairs


def _new_directions(space: Space, block: Any, basis: Any) -> Any:
    """An orthonormal basis of the part of ``block`` outside ``basis``.

    Directions that are only rounding are dropped. Unlike `lanczos.orthonormal`, this adds
    no random vectors, which would not be small where the diagonal is huge.
    """
    for _ in range(2):
        if not len(block):
            break
        norms = space.norms(block).clip(1e-300)
        block = space.orthogonalise(basis, block * space.put(1 / norms[:, None]))
        weights, axes = space.eigh(space.gram(block))
        kept = weights > 1e-13
        block = space.put((axes[:, kept] / np.sqrt(weights[kept])).T) @ block
    return block
