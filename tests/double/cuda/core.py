"""What UCXX calls to wait for the whole device, before Dask's comm moves a chunk."""

from cupy import _streams


class Device:
    def __init__(self, device_id=0):
        pass

    def set_current(self):
        pass

    def sync(self):
        _streams.wait_for_all("context")
