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

from dask_distspmm.linalg.budget import Holding
from dask_distspmm.linalg.eigenpairs import Pairs
from dask_distspmm.linalg.lanczos import Operator
from dask_distspmm.linalg.spaces import Space

#: Vectors beyond the wanted ones, which keep the last of those from converging slowly.
_SPARE = 3
#: A row is *stiff* if its diagonal entry is this far above the values, and twice the rest.
_STIFF = 1e3
#: It gives up after so many steps without progress, or a quarter of all, if that is more.
_PATIENCE = 50


def holding(count: int, held: int, space: Space) -> Holding:
    width = count + _SPARE
    return Holding(space.dtype, 16 * width + held, 0, 2 * width, 3 * width)


def lowest_pairs(
    space: Space,
    operator: Operator,
    diagonal: np.ndarray,
    row_sizes: np.ndarray,
    modest: float,
    count: int,
    locked: Any,
    goals: Callable[[Pairs], np.ndarray],
    most: int,
    show: Callable[[str, float], None],
) -> Pairs:
    """At right angles to ``locked``, in at most ``most`` steps.

    ``goals`` gives the residuals that are good enough for some pairs.
    """
    width = min(count + _SPARE, space.length - len(locked))
    sizes, level = abs(diagonal), modest
    X = _added(
        space, space.random(width) * space.put(level / sizes.clip(level)), locked
    )
    changes, lowest, best, last_gain = X[:0], np.inf, np.inf, 0
    for step in range(most + 1):
        AX = space.image(operator, X)
        values = space.dots(X, AX).diagonal().real
        R = _without(space, AX - space.put(values[:, None]) * X, locked)
        pairs, level = Pairs(values[:count], X[:count]), max(abs(values).max(), modest)
        errors, limits = space.norms(R[:count]), goals(pairs)
        worst, total = (errors / limits).max(), values[:count].sum()
        found = f"{(errors <= limits).sum()} of {count} found"
        show(f"eigsh: refining step {step}, {found}", errors.max() / level)
        if worst < best / 2 or total < lowest - limits.sum():
            best, lowest, last_gain = min(best, worst), min(lowest, total), step
        if worst <= 1 or step - last_gain > max(_PATIENCE, step / 4) or step == most:
            break
        R *= space.put(level / sizes.clip(level))
        Z = _added(space, space.joined(R, changes), space.joined(locked, X))
        basis, images = X, AX
        if len(Z):
            basis = space.joined(X, Z)
            images = space.joined(AX, space.image(operator, Z))
        values, axes = space.eigh(space.dots(basis, images))
        ritz_vectors, values = space.put(axes.T[: len(X)]), values[: len(X)]
        changes = space.put(axes.T[: len(X), len(X) :]) @ Z
        X, AX = ritz_vectors @ basis, ritz_vectors @ images
        del basis, images, Z
        # What is wrong in a stiff row hardly changes the values, so the step can't see it.
        is_stiff = (sizes > _STIFF * level) & (1.5 * sizes > row_sizes)
        inverses = np.divide(1, diagonal, out=np.zeros(len(sizes)), where=is_stiff)
        X -= (AX - space.put(values[:, None]) * X) * space.put(inverses)
        X = space.straightened(_without(space, X, locked))
    return pairs


def _without(space: Space, block: Any, basis: Any) -> Any:
    if len(basis):
        space.remove(basis, block)
    return block


def _added(space: Space, block: Any, basis: Any) -> Any:
    """Orthonormal vectors for what ``block`` adds to ``basis``, less what is rounding.

    Unlike `lanczos.orthonormal`, it never makes up a vector, which would not be scaled.
    """
    for _ in range(2):
        if not len(block):
            break
        norms = space.norms(block)
        block = _without(
            space, block * space.put(1 / norms.clip(1e-300)[:, None]), basis
        )
        weights, axes = space.eigh(space.gram(block))
        kept = weights > 1e-13
        block = space.put((axes[:, kept] / np.sqrt(weights[kept])).T) @ block
    return block
