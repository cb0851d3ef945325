"""Let a UCX that has no CUDA move the stand-in's arrays, as if it had.

UCX knows of no stream, so the host must have waited for all work that conflicts with it.
"""

import ucxx._lib_async.endpoint
from numpy.lib.array_utils import byte_bounds

from cupy import _streams
from cupy._array import ndarray

_network = _streams.Stream(non_blocking=True)


def _on_the_host(method, writes):
    async def call(self, buffer, *args, **options):
        array = getattr(buffer, "_array", buffer)  # an rmm.DeviceBuffer
        if isinstance(array, ndarray):
            buffer, allocation = array._values, array._allocation
            allocation.access(*byte_bounds(buffer), writes, _network)
            _network._finished = _streams.tick()
            if hasattr(allocation, "publish"):
                allocation.publish()
        return await method(self, buffer, *args, **options)

    return call


Endpoint = ucxx._lib_async.endpoint.Endpoint
Endpoint.send = _on_the_host(Endpoint.send, False)
Endpoint.recv = _on_the_host(Endpoint.recv, True)
