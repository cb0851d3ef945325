"""CUDA tensors inside `spmd`. The stand-in has no DLPack, so these need a card."""

import pytest
import scipy.sparse as sp

import dask_distspmm as dsp
from tests.runtime.spmd.test_tensors import CASES, W, X, Y, torch, weighted

pytestmark = pytest.mark.device_only


def _trained(A, ours, learns_weights):
    inputs = [torch.tensor(x, device="cuda", requires_grad=True) for x in (X, Y, W)]
    x, y, w = inputs
    out = ours(weighted(A, w) if learns_weights else A, x[A.rows], y[A.rows])
    assert out.is_cuda
    gradients = torch.autograd.grad(out.square().sum(), inputs, materialize_grads=True)
    return out.detach(), [A.allreduce(gradient).cpu() for gradient in gradients]


@pytest.mark.parametrize("learns_weights", [False, True])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("scheduler", ["threads", "distributed"], indirect=True)
def test_values_and_gradients(backend, scheduler, case, learns_weights):
    if backend != "gpu" or not torch.cuda.is_available():
        pytest.skip("needs a GPU, and PyTorch built for it")
    ours, theirs = CASES[case]
    A = dsp.to_gpu(sp.csr_array(W))
    result, found = dsp.spmd(_trained, A, ours, learns_weights)
    inputs = x, y, w = [torch.tensor(each, requires_grad=True) for each in (X, Y, W)]
    out = theirs(w * (w != 0) if learns_weights else w.detach(), x, y)
    gradients = torch.autograd.grad(out.square().sum(), inputs, materialize_grads=True)
    found = [torch.tensor(dsp.to_cpu(result).compute()), *found]
    torch.testing.assert_close(found, [out, *gradients], rtol=1e-12, atol=1e-12)
