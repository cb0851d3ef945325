"""Vectors that are shared out among ranks, and what solvers ask of their matrix."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dask_distspmm.kernels.backends import backend, namespace, on_host
from dask_distspmm.runtime.spmd.share import Share, context_of
from dask_distspmm.runtime.spmd.spread import Renumberer

#: Of A's norm. A matrix that was scaled in float32 is about a hundredth of this.
_MOST_ASYMMETRY = 1e-5
#: The random vectors of `check_symmetric`.
SYMMETRY_VECTORS = 2


def precise(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.result_type(dtype, "f8")


@dataclass(frozen=True)
class Space:
    """A *block* has a vector in each row. Small matrices are on the host, on every rank."""

    #: Which entries this rank has, of how many.
    own: slice
    length: int
    dtype: np.dtype[Any]
    rng: np.random.Generator
    on_device: bool = False
    rank: int = 0
    allreduce: Callable[..., Any] = lambda x, op="sum": x
    renumberer: Renumberer | None = None

    @classmethod
    def of(cls, A: Share, dtype: np.dtype[Any], seed: int = 0) -> Space:
        """That of X in ``A @ X``."""
        rng = np.random.default_rng([seed, A.rank])
        context = context_of(A)
        where = (context.local.on_device, A.rank, A.allreduce, context.renumberer)
        return cls(A.columns, A.shape[1], dtype, rng, *where)

    @property
    def eps(self) -> float:
        return float(np.finfo(self.dtype).eps)

    @property
    def is_single(self) -> bool:
        return bool(self.dtype != precise(self.dtype))

    def in_double(self) -> Space:
        return replace(self, dtype=precise(self.dtype))

    def put(self, x: Any, dtype: np.dtype[Any] | None = None) -> Any:
        """Where the vectors are, in C order and their dtype."""
        convert = backend(True).to_device if self.on_device else np.ascontiguousarray
        return convert(x, dtype or self.dtype)

    def empty(self, count: int) -> Any:
        shape = (count, self.own.stop - self.own.start)
        return backend(self.on_device).empty(shape, self.dtype)

    def random(self, count: int) -> Any:
        """A collective, since a seed gives each row the same numbers in any order."""
        if self.renumberer:
            usual = self.rng.standard_normal((count, self.renumberer.height))
            return self.put(self.renumberer.inward(usual.T).T)
        shape = (count, self.own.stop - self.own.start)
        return self.put(self.rng.standard_normal(shape))

    def dots(self, left: Any, right: Any) -> np.ndarray:
        """The inner product of each vector of one block with each of another."""
        return self.allreduce(backend(self.on_device).inner_products(left, right))

    def remove(self, basis: Any, block: Any, least: float = 0) -> np.ndarray:
        """Take out, and give, a block's parts along a basis, if over ``least``."""
        parts = self.dots(basis, block)
        parts[abs(parts) < least] = 0
        if np.isfinite(parts).all():
            backend(self.on_device).subtract_parts(basis, block, parts)
        return parts

    def without(self, basis: Any, block: Any, times: int = 1) -> Any:
        """The block, after `remove`. A further time takes out the rounding of the last."""
        for _ in range(times if len(basis) else 0):
            self.remove(basis, block)
        return block

    def columns(self, block: Any) -> Any:
        """Its transpose, in C order."""
        if len(block) > 4:
            return self.put(block.T)
        out = backend(self.on_device).empty(block.shape[::-1], self.dtype)
        for n in range(len(block)):  # a copy's inner loop would be over these few
            out[:, n] = block[n]
        return out

    def gram(self, block: Any) -> np.ndarray:
        block = block.astype(precise(self.dtype), copy=False)
        return self.dots(block, block)

    def norms(self, block: Any) -> np.ndarray:
        """Also of vectors whose squares would be out of range."""
        norms, kernels = np.zeros(len(block)), backend(self.on_device)
        if block.size:
            norms = on_host(abs(block).max(axis=1)).astype("f8")
        units = self.allreduce(norms, "max").clip(1e-300)
        for n, unit in enumerate(units.tolist()):
            v = block[n : n + 1].astype(precise(self.dtype)) * (1 / unit)
            norms[n] = kernels.inner_products(v, v).real.item()
        return np.sqrt(self.allreduce(norms)) * units

    def image(self, operator: Callable[[Any], Any], block: Any) -> Any:
        """Of a block, under an operator that takes and gives vectors as columns."""
        return self.put(operator(self.columns(block)).T)

    def joined(self, *blocks: Any) -> Any:
        return namespace(blocks[0]).concatenate(blocks)

    def straightened(self, block: Any) -> Any:
        """Nearly orthonormal vectors made so, each mixed only with those before it."""
        factor = np.linalg.cholesky(self.gram(block))
        return self.put(self.agreed(np.tril(np.linalg.inv(factor)).conj())) @ block

    def agreed(self, x: Any) -> Any:
        """The first rank's, so that all decide alike though their CPUs round otherwise."""
        return self.allreduce(x if self.rank == 0 else np.zeros_like(x))

    def eigh(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """By its upper triangle. One rank's, since another CPU might choose other axes."""
        both = np.zeros((len(matrix) + 1, len(matrix)), matrix.dtype)
        if self.rank == 0:
            both[0], both[1:] = np.linalg.eigh(matrix, "U")
        both = self.allreduce(both)
        return both[0].real, both[1:]


def check_symmetric(A: Share, space: Space, function: str) -> None:
    """By ``x' (A y) == (A x)' y``, for a few random vectors. A collective."""
    if not space.length:
        return
    X = space.random(SYMMETRY_VECTORS).astype(precise(space.dtype))
    Y = space.image(A.__matmul__, X).astype(X.dtype, copy=False)
    largest = A.allreduce(float(abs(Y).max()) if Y.size else 0.0, "max")
    if not np.isfinite(largest):
        raise ValueError(f"{function} can't use a matrix that holds NaN or infinity")
    Y *= 1 / max(largest, 1e-300)
    forms, norm = space.dots(X, Y), np.sqrt(space.gram(Y).trace().real)
    if abs(forms - forms.conj().T).max() > _MOST_ASYMMETRY * norm:
        cure = "use dsp.gmres"
        if function == "eigsh":
            cure = "use scipy.sparse.linalg.eigs on dsp.aslinearoperator(A)"
        kind = "Hermitian" if A.dtype.kind == "c" else "symmetric"
        raise ValueError(
            f"{function} needs a {kind} matrix, and this one isn't: {cure}"
        )
