"""PyTorch's tensors and autograd in a loop. It is imported only once a tensor is seen.

Converting between a tensor and the array that the kernels get copies nothing.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from dask_distspmm.kernels.backends import is_on_device
from dask_distspmm.kernels.checks import computing_dtype
from dask_distspmm.runtime.spmd.operations import Operation

_HALVES = (torch.float16, torch.bfloat16)
#: ``times(X, dtype, transposed)``, on arrays.
_Product = Callable[[Any, np.dtype[Any], bool], Any]


def check_dense(x: torch.Tensor) -> None:
    if x.layout != torch.strided:
        raise TypeError(f"a tensor must be dense, not {x.layout}: use SciPy's matrices")


def keep_gradients_on_this_thread() -> None:
    """Run backward passes on the calling thread, to avoid a deadlock.

    PyTorch has one thread for all backward passes on a GPU. Two loops that wait there for
    their peers, in different orders on two workers, would wait for ever. The setting is
    per thread, and a rank's thread ends with its task.
    """
    torch.autograd.set_multithreading_enabled(False)


def to_array(x: torch.Tensor) -> Any:
    """A tensor as a NumPy or CuPy array. bfloat16, which NumPy lacks, becomes float32."""
    check_dense(x)
    x = x.detach().resolve_conj().resolve_neg()
    x = x.float() if x.dtype == torch.bfloat16 else x
    return importlib.import_module("cupy").from_dlpack(x) if x.is_cuda else x.numpy()


def to_tensor(x: Any) -> torch.Tensor:
    return torch.from_dlpack(x) if is_on_device(x) else torch.as_tensor(x)


def _dtypes(constants: Sequence[Any], tensors: Sequence[Any]) -> np.dtype[Any]:
    """The dtype to compute in. A float64 A doesn't widen float32 tensors."""
    own = np.result_type(*(_numpy_dtype(x.dtype) for x in tensors))
    leads = own.kind in "fc" and all(
        np.can_cast(c, own, "same_kind") for c in constants
    )
    return own if leads else computing_dtype(np.result_type(own, *constants))


@functools.cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return computing_dtype(to_array(torch.empty(0, dtype=dtype, device="cpu")).dtype)


def _cast(x: Any, dtype: np.dtype[Any]) -> torch.Tensor:
    tensor = x if isinstance(x, torch.Tensor) else to_tensor(x)
    return tensor.to(getattr(torch, dtype.name)).contiguous()


def entries(made: torch.Tensor, count: int, dtype: Any) -> torch.Tensor:
    """The tensor that `map_entries`' function returned, cast, and expanded if a scalar."""
    if dtype is not None:
        is_own = isinstance(dtype, torch.dtype)
        made = made.to(dtype) if is_own else _cast(made, np.dtype(dtype))
    return made if made.ndim else made.expand(count)


def _like(result: torch.Tensor, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Cast a result back to half precision, if the operands were half precision."""
    given = functools.reduce(torch.promote_types, (x.dtype for x in tensors))
    return (
        result.to(given) if given in _HALVES and result.is_floating_point() else result
    )


def product(
    times: _Product, entries: np.dtype[Any], X: torch.Tensor, transposed: bool
) -> torch.Tensor:
    """Apply a constant linear map ``times``, with entries of that dtype, under autograd."""
    dtype = _dtypes([entries], [X])
    return _like(_Linear.apply(_cast(X, dtype), times, dtype, transposed), [X])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, X: torch.Tensor, *how: Any) -> torch.Tensor:
        times, dtype, transposed = how
        ctx.adjoint = (times, dtype, not transposed)
        return to_tensor(times(to_array(X), dtype, transposed))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return _Linear.apply(gradients[0].conj(), *ctx.adjoint).conj(), None, None, None


def apply(operation: Operation, values: Any, dense: Sequence[Any]) -> torch.Tensor:
    """Run an operation under autograd. If ``values`` is None, A's own are used."""
    edges = operation.edges
    given = [edges.whole.data if values is None else values, *dense]
    tensors = [x for x in given if isinstance(x, torch.Tensor)]
    constants = [x.dtype for x in given if not isinstance(x, torch.Tensor)]
    dtype = operation.dtype(_dtypes(constants, tensors))
    # the result will be float16: check that it may be
    if all(x.dtype == torch.float16 for x in tensors):
        operation.dtype(np.dtype("f2"))
    learns = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if dtype.kind == "c" and learns:
        raise TypeError(f"{operation.name} has no gradient for complex numbers")
    if learns:  # PyTorch wouldn't notice a change to an array before backward()
        given[1:] = (x if isinstance(x, torch.Tensor) else x.copy() for x in dense)
    given[0] = edges.values(dtype) if values is None else values
    return _like(
        _Operation.apply(operation, *(_cast(x, dtype) for x in given)), tensors
    )


class _Operation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Operation, *tensors: torch.Tensor) -> torch.Tensor:
        arrays = [to_array(x) for x in tensors]
        out, *kept = operation.forward(*arrays)
        ctx.operation, result = operation, to_tensor(out)
        # Save the original tensors, so that PyTorch notices if they are changed in place.
        known = dict(zip(map(id, (*arrays, out)), (*tensors, result), strict=True))
        ctx.save_for_backward(
            *(known[id(x)] if id(x) in known else to_tensor(x) for x in kept)
        )
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        # `once_differentiable` would let `autograd.grad` take second gradients to be
        # zero.
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"{ctx.operation.name} has no second gradient: leave out create_graph=True"
            )
        arrays = map(to_array, (gradients[0].contiguous(), *ctx.saved_tensors))
        found = ctx.operation.backward(ctx.needs_input_grad[1:], *arrays)
        return None, *(None if x is None else to_tensor(x) for x in found)


class Allreduce(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, allreduce: Callable[[Any], Any]
    ) -> torch.Tensor:
        return _like(to_tensor(allreduce(to_array(x.cpu()))), [x]).to(x.device)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        # The gradient is ambiguous: the identity if all ranks share one loss, or else a
        # sum.
        raise RuntimeError(
            "A.allreduce has no gradient: call backward() on each rank's own part of "
            "the loss, then sum each parameter's with p.grad = A.allreduce(p.grad)"
        )
