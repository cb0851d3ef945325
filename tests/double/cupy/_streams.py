"""Streams and events. Work is done as it is launched, but counts as unfinished until the
host, or another stream, has waited for it. `_memory` checks every access against that.
"""

import itertools
import threading
import time
from collections import Counter
from types import SimpleNamespace

#: The name of each call that would have waited for the device.
waits = []
#: Calls that only give the device work, by name.
calls = Counter()
#: Faults that were found where nothing can be raised. The next wait raises them.
faults = []
#: ``idle``: whether launches do nothing, so that only the host's time is left. ``seconds``:
#: how long the kernels of each name are taken to run. ``sticky``: an error that stays.
settings = SimpleNamespace(idle=False, seconds={}, sticky=None)
#: Called when the host has waited.
listeners = []
#: Numbers all accesses, records and waits of this process in their order.
tick = itertools.count(1).__next__
every = []


class _Local(threading.local):
    def __init__(self):
        self.streams = []


_local = _Local()


class CUDARuntimeError(RuntimeError):
    pass


class Stream:
    def __init__(self, non_blocking=False, priority=None):
        assert non_blocking, "a blocking stream would wait for the default one"
        self.ptr = len(every) and id(self)
        every.append(self)
        #: Up to this tick the host has seen its work finished.
        self._finished = 0
        #: By stream, the tick up to which that stream's work precedes this one's.
        self._after = {}
        #: When its work would end.
        self._until = 0.0

    def __enter__(self):
        _local.streams.append(self)
        return self

    def __exit__(self, *error):
        _local.streams.pop()

    def _follows(self, other, when):
        return other is self or when <= max(other._finished, self._after.get(other, 0))

    def _launch(self, name):
        calls[name] += 1
        if seconds := settings.seconds.get(name):
            self._until = max(self._until, time.perf_counter()) + seconds

    def record(self, event=None):
        (event := event or Event()).record(self)
        return event

    def wait_event(self, event):
        calls["wait_event"] += 1
        for stream, when in event._covers.items():
            self._after[stream] = max(self._after.get(stream, 0), when)
        self._until = max(self._until, event._time)

    def synchronize(self):
        self._wait("synchronize")

    def _wait(self, name):
        _finish(name, self._after | {self: tick()}, self._until)


class Event:
    def __init__(self, disable_timing=False):
        self._is_timed, self._covers, self._time = not disable_timing, {}, 0.0

    def record(self, stream=None):
        calls["record"] += 1
        stream = stream or get_current_stream()
        self._covers = stream._after | {stream: tick()}
        self._time = max(stream._until, time.perf_counter())

    @property
    def done(self):
        return self._time <= time.perf_counter()

    def synchronize(self):
        _finish("synchronize", self._covers, self._time)


default = Stream(non_blocking=True)


def get_current_stream():
    streams = _local.streams
    return streams[-1] if streams else default


def get_elapsed_time(start_event, end_event):
    is_timed = start_event._is_timed and end_event._is_timed
    if not (is_timed and start_event.done and end_event.done):
        raise CUDARuntimeError("cudaErrorNotReady")
    return 1e3 * (end_event._time - start_event._time)


def wait_for_all(name="device"):
    now = tick()
    _finish(name, dict.fromkeys(every, now), max(x._until for x in every))


def _finish(name, covered, until):
    waits.append(name)
    if settings.sticky:
        raise CUDARuntimeError(settings.sticky)
    if (seconds := until - time.perf_counter()) > 0:
        time.sleep(seconds)
    for stream, when in covered.items():
        stream._finished = max(stream._finished, when)
    if not settings.idle:
        for listener in listeners:
            listener()
    if faults:
        raise AssertionError(faults.pop())
