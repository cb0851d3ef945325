"""`Space`: linear algebra on vectors whose entries are divided among the ranks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dask_distspmm.kernels.backends import backend, namespace, on_host
from dask_distspmm.runtime.spmd.share import Share, context_of
from dask_distspmm.runtime.spmd.spread import Renumberer

#: The asymmetry that is tolerated, relative to A's norm. Scaling a symmetric matrix in
#: float32 leaves about a hundredth of this.
_MOST_ASYMMETRY = 1e-5
#: The number of random vectors that `check_symmetric` multiplies.
SYMMETRY_VECTORS = 2


def double_of(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """float64, or complex128 for a complex dtype."""
    return np.result_type(dtype, "f8")


@dataclass(frozen=True)
class Space:
    """The vectors that a solver works on, of which this rank has a slice.

    A *block* is an array with one vector in each row. Small matrices, such as inner
    products, are on the host and the same on every rank. Methods that combine ranks'
    entries are collectives. With the defaults, one process has whole vectors.
    """

    #: This rank's slice of each vector, and the length of a whole vector.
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
        """The space of X in ``A @ X``."""
        rng = np.random.default_rng([seed, A.rank])
        context = context_of(A)
        where = (context.local.on_device, A.rank, A.allreduce, context.renumberer)
        return cls(A.columns, A.shape[1], dtype, rng, *where)

    @property
    def eps(self) -> float:
        return float(np.finfo(self.dtype).eps)

    @property
    def is_single(self) -> bool:
        return bool(self.dtype != double_of(self.dtype))

    def in_double(self) -> Space:
        return replace(self, dtype=double_of(self.dtype))

    def put(self, x: Any, dtype: np.dtype[Any] | None = None) -> Any:
        """Convert ``x`` to the vectors' device and dtype, in C order."""
        convert = backend(True).to_device if self.on_device else np.ascontiguousarray
        return convert(x, dtype or self.dtype)

    def empty(self, count: int) -> Any:
        shape = (count, self.own.stop - self.own.start)
        return backend(self.on_device).empty(shape, self.dtype)

    def random(self, count: int) -> Any:
        """A block of random vectors.

        If A was renumbered this is a collective, so that each row gets the same numbers
        as in A's own order.
        """
        if self.renumberer:
            usual = self.rng.standard_normal((count, self.renumberer.height))
            return self.put(self.renumberer.inward(usual.T).T)
        shape = (count, self.own.stop - self.own.start)
        return self.put(self.rng.standard_normal(shape))

    def dots(self, left: Any, right: Any) -> np.ndarray:
        """The inner product of each vector of one block with each of another."""
        return self.allreduce(backend(self.on_device).inner_products(left, right))

    def project_out(self, basis: Any, block: Any, least: float = 0) -> np.ndarray:
        """Subtract a block's components along a basis in place, and return them.

        Components smaller than ``least`` are left in.
        """
        parts = self.dots(basis, block)
        parts[abs(parts) < least] = 0
        if np.isfinite(parts).all():
            backend(self.on_device).subtract_parts(basis, block, parts)
        return parts

    def orthogonalise(self, basis: Any, block: Any, times: int = 1) -> Any:
        """`project_out`, returning the block. A second time removes rounding errors."""
        for _ in range(times if len(basis) else 0):
            self.project_out(basis, block)
        return block

    def columns(self, block: Any) -> Any:
        """The block with its vectors as columns, in C order, as a product needs it."""
        if len(block) > 4:
            return self.put(block.T)
        out = backend(self.on_device).empty(block.shape[::-1], self.dtype)
        for n in range(len(block)):  # a copy's inner loop would be over these few
            out[:, n] = block[n]
        return out

    def gram(self, block: Any) -> np.ndarray:
        block = block.astype(double_of(self.dtype), copy=False)
        return self.dots(block, block)

    def norms(self, block: Any) -> np.ndarray:
        """Each vector's norm, even if its square would overflow or underflow."""
        norms, kernels = np.zeros(len(block)), backend(self.on_device)
        if block.size:
            norms = on_host(abs(block).max(axis=1)).astype("f8")
        units = self.allreduce(norms, "max").clip(1e-300)
        for n, unit in enumerate(units.tolist()):
            v = block[n : n + 1].astype(double_of(self.dtype)) * (1 / unit)
            norms[n] = kernels.inner_products(v, v).real.item()
        return np.sqrt(self.allreduce(norms)) * units

    def apply_to(self, operator: Callable[[Any], Any], block: Any) -> Any:
        """Apply an operator on columns to a block, and return a block."""
        return self.put(operator(self.columns(block)).T)

    def joined(self, *blocks: Any) -> Any:
        return namespace(blocks[0]).concatenate(blocks)

    def cholesky_qr(self, block: Any) -> Any:
        """Make nearly orthonormal vectors exactly so. Each mixes only with earlier ones."""
        factor = np.linalg.cholesky(self.gram(block))
        return self.put(self.broadcast(np.tril(np.linalg.inv(factor)).conj())) @ block

    def broadcast(self, x: Any) -> Any:
        """Rank 0's ``x``, so that all ranks decide alike even if they round differently."""
        return self.allreduce(x if self.rank == 0 else np.zeros_like(x))

    def eigh(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Eigenpairs of a small matrix, from its upper triangle.

        Rank 0 computes them for all, since another CPU might choose other eigenvectors.
        """
        both = np.zeros((len(matrix) + 1, len(matrix)), matrix.dtype)
        if self.rank == 0:
            both[0], both[1:] = np.linalg.eigh(matrix, "U")
        both = self.allreduce(both)
        return both[0].real, both[1:]


def check_symmetric(A: Share, space: Space, function: str) -> None:
    """Raise an error unless ``x' (A y) == (A x)' y`` for random x and y. A collective."""
    if not space.length:
        return
    X = space.random(SYMMETRY_VECTORS).astype(double_of(space.dtype))
    Y = space.apply_to(A.__matmul__, X).astype(X.dtype, copy=False)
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
