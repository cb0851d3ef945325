"""What `cg`, `gmres` and `lsqr` share: their arguments, batches, units and warning."""

from __future__ import annotations

import functools
import operator
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from dask_distspmm.array.loop_memory import ARGUMENT_COPIES, Needs
from dask_distspmm.array.shares import device_and_host_room
from dask_distspmm.array.solver_order import Solve
from dask_distspmm.array.spmd import dense_argument, run_loop
from dask_distspmm.kernels.backends import backend, namespace, on_host
from dask_distspmm.kernels.checks import computing_dtype, floating
from dask_distspmm.linalg import hierarchy
from dask_distspmm.linalg.budget import MemoryUse, RankBudget
from dask_distspmm.linalg.multigrid import CYCLE_VECTORS, Multigrid
from dask_distspmm.linalg.spaces import Space
from dask_distspmm.runtime.spmd.share import Share, context_of, kept_by_all

#: A C-ordered NumPy or CuPy matrix: a rank's rows, with a column for each right-hand side.
MultiVector = Any
#: ``apply(R)`` approximates ``inv(A) @ R``, and is linear in each column. It is a
#: collective. The one that `gmres` uses may overwrite R.
Preconditioner = Callable[[MultiVector], MultiVector]


#: With all rows scaled to the same size, the residual may be this many times ``rtol``.
#: Rows that differ by less than this factor need no such check.
SCALED_SLACK = 100


class Method(NamedTuple):
    """A solver's name and its costs, for planning and for the memory budget."""

    name: str
    #: The cost of an iteration's work on one row of the vectors, in nonzeros of a
    #: product.
    row_cost: float
    #: The number of vectors as long as X: for each column of a batch, and once for all.
    vectors: int
    other_vectors: int
    #: Vectors as long as B, for each column, where B's length may differ from X's.
    images: int = 0
    #: Whether it multiplies by A's transpose too.
    both_ways: bool = False
    random_vectors: int = 0
    #: What the caller can change if the vectors don't fit in memory.
    cure: str = "use fewer right-hand sides, or more workers"
    #: Whether it takes too few iterations for renumbering A to pay off.
    is_brief: bool = False


class Outcome(NamedTuple):
    """How the solve of one batch of right-hand sides ended."""

    iterations: int
    #: The relative residual of each column that hasn't converged.
    residuals: list[float]
    #: Why it stopped, and the cure, if not for ``maxiter`` or rounding.
    cure: str | None = None
    #: Whether some of ``residuals`` are of the scaled system, in which huge entries hide
    #: none.
    is_scaled: bool = False


@dataclass(frozen=True)
class Settings:
    """What every rank knows of a call."""

    method: Method
    dtype: np.dtype[Any]
    rtol: float
    atol: float
    maxiter: int
    #: The bytes that a rank may fill: where A is, and on the host.
    room: float
    host_room: float


class System(NamedTuple):
    """The operands of ``A X = B``, with their shapes checked."""

    A: da.Array
    B: da.Array
    x0: da.Array | None

    @classmethod
    def checked(cls, A: da.Array, B: Any, x0: Any) -> System:
        B = dense_argument(B, "B")
        if B.ndim not in (1, 2) or len(B) != A.shape[0]:
            raise ValueError(
                f"B must be a vector or a matrix of {A.shape[0]} rows, as A has, but its "
                f"shape is {B.shape}"
            )
        shape = (A.shape[1], *B.shape[1:])
        if x0 is not None and (x0 := dense_argument(x0, "x0")).shape != shape:
            raise ValueError(f"x0 has shape {x0.shape}, but the solution has {shape}")
        return cls(A, B, x0)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The solution's dtype."""
        dtype = np.result_type(*(x.dtype for x in self if x is not None))
        return computing_dtype(floating(dtype))

    def solve(
        self,
        method: Method,
        on_rank: Callable[..., tuple[Any, list[Outcome]]],
        rtol: float,
        atol: float,
        maxiter: int,
        *options: Any,
    ) -> da.Array:
        """Run ``on_rank(A, B, x0, settings, *options)``, and warn the solver's caller."""
        (A, B, x0), dtype, most = self, self.dtype, whole_number(maxiter, "maxiter")
        if not (rtol >= 0 and atol >= 0 and most >= 1):
            raise ValueError("rtol and atol must be at least 0, and maxiter at least 1")
        settings = Settings(method, dtype, rtol, atol, most, *device_and_host_room(A))
        args = (B, x0, settings, *options)
        count, given = _count(B), 1 + (x0 is not None)
        needs = Needs(
            method.both_ways, dtype.itemsize, A.shape[1] * count * dtype.itemsize
        )
        each = ARGUMENT_COPIES * given + 1 + method.vectors + method.images
        ends = (given + 1) * count + method.random_vectors
        solve = None
        if A.shape[0] == A.shape[1] and not method.is_brief:  # it may be renumbered
            solve = Solve(most, count, ends, each * count + method.other_vectors)
        solver = functools.partial(_judged, on_rank)
        X, [shortfall] = run_loop(
            method.name, solver, A, args, method.row_cost, needs, solve=solve
        )
        if shortfall:
            warnings.warn(shortfall, RuntimeWarning, stacklevel=3)
        return X


def _judged(
    on_rank: Callable[..., tuple[Any, list[Outcome]]],
    A: Share,
    B: Any,
    x0: Any,
    settings: Settings,
    *options: Any,
) -> tuple[Any, list[str]]:
    """A rank's part of the solution, and a warning if it has not converged."""
    X, batches = on_rank(A, B, x0, settings, *options)
    context_of(A).watch.shortfall = shortfall = _shortfall(batches, settings)
    return X, [shortfall]


def _shortfall(batches: list[Outcome], settings: Settings) -> str:
    if not (unmet := [batch for batch in batches if batch.residuals]):
        return ""
    residuals = [each for batch in unmet for each in batch.residuals]
    iterations = max(batch.iterations for batch in batches)
    rounding = f"rounding in {settings.dtype}, or in A, allows no better, so raise rtol"
    cures = {
        "raise maxiter" if x.iterations == settings.maxiter else x.cure or rounding
        for x in unmet
    }
    scaled = "scaled " * any(batch.is_scaled for batch in unmet)
    return (
        f"{settings.method.name} has not converged to rtol={settings.rtol} in {iterations} "
        f"iterations, for {len(residuals)} of the right-hand sides, whose "
        f"{scaled}relative residual is up to {max(residuals):.1e}: "
        + "; ".join(sorted(cures))
    )


def whole_number(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


def _count(B: Any) -> int:
    return B.shape[1] if B.ndim == 2 else 1


def preconditioned(method: Method, preconditioner: Any) -> Method:
    """Check the preconditioner's name, and add its costs to ``method``."""
    is_name = isinstance(preconditioner, str | None)
    if not (is_name and preconditioner in ("jacobi", "amg", None)):
        raise ValueError(
            f'preconditioner must be "jacobi", "amg" or None, not {preconditioner!r}'
        )
    if preconditioner != "amg":
        return method
    hierarchy.check_installed()
    return method._replace(vectors=method.vectors + CYCLE_VECTORS, is_brief=True)


def multigrid(A: Share, settings: Settings, name: str | None) -> Multigrid | None:
    """A `Multigrid` if ``name`` is "amg", else None. A collective."""
    return Multigrid(A, settings.dtype, settings.host_room) if name == "amg" else None


def jacobi_weights(entries: np.ndarray, missing: float = 1) -> np.ndarray:
    """The inverses of a diagonal's entries, with ``missing`` in the place of zeros."""
    return 1 / np.where(entries, entries, missing)


def row_scales(A: Share, space: Space, sizes: np.ndarray) -> Any:
    """A column of factors that even out the rows' ``sizes``. A collective.

    It returns None if the sizes are already within `SCALED_SLACK` of each other.
    """
    least = A.allreduce(sizes[sizes > 0].min(initial=np.inf), "min")
    if A.allreduce(sizes.max(initial=0), "max") <= SCALED_SLACK * least:
        return None
    return space.put((least / sizes.clip(least))[:, None], np.dtype("f8"))


def check_residuals(residuals: np.ndarray) -> None:
    if not np.isfinite(residuals).all():
        raise ValueError("B or x0 holds NaN or infinity, or x0 is far too large")


def column_norms(A: Share, R: MultiVector) -> np.ndarray:
    """The norm of each column of R, over all ranks. A collective."""
    return np.sqrt(
        A.allreduce(backend(context_of(A).local.on_device).column_dots(R, R))
    )


def quotients(a: Any, b: np.ndarray) -> np.ndarray:
    """``a / b``, and 0 where b is 0."""
    return a / np.where(b, b, np.inf)


class Batches:
    """A rank's right-hand sides, as many at a time as fit. Making it is a collective."""

    def __init__(
        self, A: Share, B: Any, x0: Any, settings: Settings, held: int = 0
    ) -> None:
        """The solver holds ``held`` bytes besides its method's vectors."""
        self.A, self.B, self.x0, self.settings = A, B, x0, settings
        method, dtype, count = settings.method, settings.dtype, _count(B)
        self.space = Space.of(A, dtype)
        held += ARGUMENT_COPIES * (B.nbytes + (0 if x0 is None else x0.nbytes))
        budget = RankBudget(
            method.name, method.cure, settings.room, A, method.both_ways, held
        )
        widths = [max(-(-count // 2**n), 1) for n in range(count.bit_length() + 1)]
        vectors = count + method.other_vectors
        options = [
            MemoryUse(dtype, vectors + method.vectors * w, method.images * w, w)
            for w in widths
        ]
        self.width = widths[budget.choice(options)]

    def solve(
        self, improve: Callable[[MultiVector, MultiVector, np.ndarray], Outcome]
    ) -> tuple[Any, list[Outcome]]:
        """Solve batch by batch. ``improve(B, X, atol)`` updates the guess X in place.

        Each column is first divided by about its largest entry, so that its squares stay
        in range.
        """
        A, space, count, dtype = self.A, self.space, _count(self.B), self.space.dtype
        B, length = self.B.reshape(len(self.B), count), A.columns.stop - A.columns.start
        x0 = None if self.x0 is None else self.x0.reshape(length, count)
        result, outcomes = backend(space.on_device).empty((length, count), dtype), []
        for start in range(0, count, self.width):
            batch = np.s_[:, start : start + self.width]
            sides = space.put(B[batch])
            own = (
                on_host(abs(sides).max(axis=0)) if len(B) else np.zeros(sides.shape[1])
            )
            largest = A.allreduce(own.astype("f8"), "max")
            units = _power_of_two(largest, dtype)
            sides = sides * space.put(1 / units)
            X = namespace(sides).zeros((length, sides.shape[1]), dtype)
            if x0 is not None:
                X += space.put(x0[batch]) * space.put((largest > 0) / units)
            outcomes.append(improve(sides, X, self.settings.atol / units))
            X *= space.put(units)
            result[batch] = X
        return result.reshape(length, *self.B.shape[1:]), outcomes


def matrix_scale(A: Share, function: str) -> float:
    """A power of two near A's largest entry, or 1 if all are zero. A collective."""
    largest = kept_by_all(A, _largest_entry, lambda: _largest_entry(A))
    if not np.isfinite(largest):
        raise ValueError(f"{function} can't use a matrix that holds NaN or infinity")
    return float(_power_of_two(largest or 1.0, np.dtype("f8")))


def _largest_entry(A: Share) -> np.float64:
    ends = [0.0]
    for block in context_of(A).blocks:
        values = block.data
        parts = (values.real, values.imag) if values.dtype.kind == "c" else (values,)
        ends += [float(end()) for x in parts if x.size for end in (x.min, x.max)]
    return A.allreduce(np.abs(ends).max(), "max")


def _power_of_two(sizes: Any, dtype: np.dtype[Any]) -> Any:
    """Round down to a power of two, but not so low that its inverse overflows."""
    return np.ldexp(1.0, np.frexp(sizes)[1].clip(np.finfo(dtype).minexp + 2) - 1)
