"""The stand-in fails what would be a race on a GPU. Otherwise it would prove nothing."""

import multiprocessing

import numpy as np
import pytest

from dask_distspmm.kernels.backends import backend as kernels_for
from tests.helpers import dense, matrix, put

pytestmark = pytest.mark.device_only


@pytest.fixture(autouse=True)
def cupy(backend):
    if backend != "double":
        pytest.skip("it is about the stand-in")
    import cupy

    return cupy


def read_by_a_kernel(x):
    from dask_distspmm.kernels.cuda.exchange import Sources

    out = kernels_for(True).empty(x.shape, x.dtype)
    Sources.of([0], [x.data.ptr], x[0].nbytes).pull(put(np.arange(len(x))), out)


@pytest.mark.parametrize("order", ["none", "too early", "event", "host"])
@pytest.mark.parametrize("read", [np.sum, lambda x: x.get(), read_by_a_kernel])
def test_a_read_on_another_stream(cupy, order, read):
    x, stream = cupy.zeros((5, 4)), cupy.cuda.Stream(non_blocking=True)
    early = cupy.cuda.get_current_stream().record()
    with stream:
        stream.wait_event(early)
        x.fill(1)
        late = stream.record()
    if order == "host":
        late.synchronize()
    elif order != "none":
        cupy.cuda.get_current_stream().wait_event(late if order == "event" else early)
    if order in ("event", "host"):
        read(x)
    else:
        with pytest.raises(AssertionError, match="this read after the write"):
            read(x)
    stream.synchronize()


def test_a_write_before_a_read_has_finished(cupy):
    cuda, stream = kernels_for(True), cupy.cuda.Stream(non_blocking=True)
    x, block, out = put(dense((9, 4))), cuda.to_block(matrix(9, 9)), cupy.zeros((9, 4))
    times = cuda.Repeated(block.to_host(), None, x.dtype, 4).times
    times(x, out)
    cuda.synchronize()
    with stream:
        x.sum()
    with pytest.raises(AssertionError, match="this write after the read"):
        times(out, x)
    stream.synchronize()


def test_memory_that_goes_back_to_its_pool_too_soon(cupy):
    x = cupy.zeros(4)
    cupy.cuda.get_current_stream().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x.fill(1)
    del x
    with pytest.raises(AssertionError, match="while in use"):
        stream.synchronize()


def _neighbour(pipe):
    import cupy

    runtime, out = cupy.cuda.runtime, cupy.zeros(8)
    address = runtime.ipcOpenMemHandle(pipe.recv())
    pipe.send("mapped")
    while pipe.recv():
        try:
            runtime.memcpyAsync(out.data.ptr, address, 64, runtime.memcpyDefault, 0)
            pipe.send("read")
            pipe.recv()
            pipe.send(out.get().tolist())
        except AssertionError as error:
            pipe.send(str(error))


def test_between_processes(cupy):
    runtime, context = cupy.cuda.runtime, multiprocessing.get_context("spawn")
    with pytest.raises(runtime.CUDARuntimeError, match="not from cudaMalloc"):
        runtime.ipcGetMemHandle(cupy.zeros(8).data.ptr)
    handle = runtime.ipcGetMemHandle(address := runtime.malloc(64))
    with pytest.raises(runtime.CUDARuntimeError, match="this process made it"):
        runtime.ipcOpenMemHandle(handle)
    memory = cupy.cuda.UnownedMemory(address, 64, None)
    x = cupy.ndarray((8,), "f8", cupy.cuda.MemoryPointer(memory, 0))
    pipe, theirs = context.Pipe()
    (process := context.Process(target=_neighbour, args=(theirs,), daemon=True)).start()

    def ask(what=True):
        pipe.send(what)
        assert pipe.poll(60)
        return pipe.recv()

    assert ask(handle) == "mapped"
    x.fill(7)
    assert "this read after the write of another process" in ask()
    runtime.deviceSynchronize()
    assert ask() == "read"
    with pytest.raises(AssertionError, match="write after the read of another process"):
        x.fill(7)
    runtime.deviceSynchronize()
    assert ask() == [7] * 8
    runtime.free(address)
    with pytest.raises(AssertionError, match="freed while another process had it"):
        runtime.deviceSynchronize()
    pipe.send(False)
    process.join()
