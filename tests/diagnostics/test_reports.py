"""What the page is fed stays right when products are shared, cut short or run again."""

import threading

import pytest
from distributed import futures_of, wait

import dask_distspmm as dsp
from dask_distspmm.diagnostics.reports import chains, runs
from dask_distspmm.diagnostics.reports.plugin import Reports
from tests.diagnostics.helpers import EVERY_STEP, GATE, M, X, operands
from tests.helpers import assert_close
from tests.waiting import until


@pytest.fixture
def client(start):
    client = start(dashboard=False)
    yield client
    GATE.set()
    plugin = Reports.of(client.cluster.scheduler)
    assert not plugin.pending
    assert not plugin.readers
    assert not plugin.read
    assert not plugin.running
    assert not any(run.keys or run.left or run.outputs for run in plugin.history.recent)


def under_way(client, count=1):
    def begun():
        reports = dsp.reports(client)
        return len(reports) == count and reports[0].progress > 0

    until(begun)


def states(client):
    return [report.state for report in dsp.reports(client)]


def test_every_run_has_a_report_and_history_is_bounded(start, monkeypatch):
    monkeypatch.setattr(chains, "MOST_REPORTS", 2)
    monkeypatch.setattr(runs, "MOST_SPANS", 3)
    client = start(dashboard=False)
    A, B = operands()
    GATE.set()
    C, plan = dsp.matmul(A, B, **EVERY_STEP), dsp.plan(A, B, **EVERY_STEP)
    tasks = client.cluster.scheduler.tasks
    for _ in range(3):
        C.compute()
        until(lambda: not any(C.name in key for key in list(tasks)))
    assert states(client) == ["finished"] * 2
    for report in dsp.reports(client):
        assert report.measured.traffic.tolist() == plan.traffic.tolist()
        assert len(report.spans) == 3
        assert min(report.busy) > 0


def test_letting_go_of_some_chunks_does_not_cancel_the_rest(client):
    A, B = operands()
    chunks = futures_of(dsp.matmul(A, B, **EVERY_STEP).persist())
    under_way(client)
    key = chunks[0].key
    chunks.pop(0).release()
    until(lambda: key not in client.cluster.scheduler.tasks)
    assert states(client) == ["running"]
    GATE.set()
    wait(chunks)
    assert states(client) == ["finished"]


def test_what_a_cancelled_run_shared_counts_for_the_other(client):
    A, B = operands()
    C = dsp.matmul(A, B, **EVERY_STEP)
    first = C.blocks[0].persist()
    under_way(client)
    second = C.blocks[1:].persist()
    under_way(client, 2)
    client.cancel(first)
    until(lambda: states(client) == ["cancelled", "running"])
    GATE.set()
    assert_close(second.compute(), (M @ X)[C.chunks[0][0] :])
    assert states(client) == ["cancelled", "finished"]
    assert dsp.reports(client)[0].progress < 1
    assert [r.measured.traffic.any() for r in dsp.reports(client)] == [False, True]


def test_a_worker_that_the_plan_does_not_know_is_counted(client):
    _, B = operands()
    GATE.set()
    C = dsp.matmul(dsp.from_scipy(M, 25), B, granularity="fine", stages=1, move="rows")
    cluster, spec = client.cluster, client.cluster.worker_spec
    old, new = set(client.nthreads()), dict(enumerate(spec.values()))
    while old & set(client.nthreads()):  # again, if a new worker gets an old one's port
        cluster.scale(0)  # first, since only a later worker inherits a place
        until(lambda: not (cluster.scheduler.workers or cluster.workers))
        spec.update(new)
        cluster.scale(4)
        until(lambda: {w.name for w in cluster.scheduler.running.copy()} == set(spec))
    assert_close(C.compute(), M @ X)
    (report,) = dsp.reports(client)
    assert report.measured.topology.sizes == (4, 4), (old, report.workers)
    assert [busy > 0 for busy in report.busy] == [False, False, True, True] * 2
    assert report.measured.traffic.sum() > 0


def test_lost_tasks_are_awaited_and_counted_again(client):
    _, B = operands()
    C = dsp.matmul(dsp.from_scipy(M, 25), B, **EVERY_STEP).persist()
    scheduler = client.cluster.scheduler

    def holders():
        tasks = [
            t for t in list(scheduler.tasks.values()) if t.prefix.name == "spmm-tile"
        ]
        return [next(iter(t.who_has)).address for t in tasks if t.who_has]

    until(lambda: len(holders()) == 3)
    lost = holders()[0]
    (worker,) = (w for w in client.cluster.workers.values() if w.address == lost)
    client.sync(worker.close)
    GATE.set()
    assert_close(C.compute(), M @ X)
    (report,) = dsp.reports(client)
    assert (report.state, report.progress) == ("finished", 1)
    assert sum(span.step == "tile" for span in report.spans) > 4
    assert (report.lost, report.bound) == ((worker.name,), "loss")


def test_a_restart_cancels(client):
    A, B = operands()
    C = (A @ B).persist()
    under_way(client)
    (timer := threading.Timer(0.3, GATE.set)).start()  # a worker waits for its thread
    client.restart(wait_for_workers=False)
    timer.join()  # or it would open the next test's gate
    assert [(r.name, r.state) for r in dsp.reports(client)] == [(C.name, "cancelled")]
