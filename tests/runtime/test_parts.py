"""One plugin on each side, made of parts."""

from distributed import Client, Scheduler

import dask_distspmm as dsp
from dask_distspmm.runtime import scheduler_plugin
from dask_distspmm.runtime.parts import SchedulerPart, logger, plugin_of
from tests.helpers import assert_close, dense, matrix

M, X = matrix(40, 40), dense((40, 3))
LOCAL = {"processes": False, "n_workers": 2, "dashboard_address": "127.0.0.1:0"}


class Failing(SchedulerPart):
    def transition(self, task, start, finish, message):
        raise RuntimeError("a fault in one part")


class Counting(SchedulerPart):
    def start(self):
        self.finished = []

    def transition(self, task, start, finish, message):
        self.finished += [task.key] * (finish == "memory")


def ours(plugins):
    return sorted(name for name in plugins if "distspmm" in name)


def test_a_client_registers_one_plugin_once(monkeypatch):
    calls, register = [], Scheduler.register_scheduler_plugin

    async def counted(self, plugin, name=None, *, idempotent):
        calls.append(name)
        await register(self, plugin, name, idempotent=idempotent)

    monkeypatch.setattr(Scheduler, "register_scheduler_plugin", counted)
    with Client(**LOCAL) as client:
        workers = client.cluster.workers.values()
        assert not any(ours(worker.plugins) for worker in workers)
        assert_close((dsp.prepare(M) @ X).compute(), M @ X)
        assert calls == ours(client.cluster.scheduler.plugins) == ["distspmm"]
        for worker in workers:
            assert ours(worker.plugins) == ["distspmm", "distspmm-installer"]


def test_a_part_hears_only_its_own_hooks_and_outlives_anothers_fault(monkeypatch):
    parts = [Failing, *scheduler_plugin.PARTS, Counting]
    monkeypatch.setattr(scheduler_plugin, "PARTS", parts)
    logged = []
    monkeypatch.setattr(logger, "log", lambda *args, **_: logged.append(args[2]))
    with Client(**LOCAL) as client:
        scheduler = client.cluster.scheduler
        assert client.submit(abs, -1, key="one").result() == 1
        part = Counting.of(scheduler)
        assert part.finished == ["one"]
        listening = plugin_of(scheduler).listening
        assert {h for h in listening if part in listening[h]} == {"start", "transition"}
    assert set(logged) == {"transition"}
