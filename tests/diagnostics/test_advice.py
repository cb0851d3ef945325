"""The sentence is true while a run goes on and afterwards, and its cure applies."""

import dataclasses
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from distributed import Client, LocalCluster, default_client, wait
from hypothesis import given
from hypothesis import strategies as st

import dask_distspmm as dsp
from benchmarks.cures import CASES
from dask_distspmm.comm.pull import PullServer
from dask_distspmm.comm.transport import SocketChannel
from dask_distspmm.diagnostics.dashboard import markup
from dask_distspmm.diagnostics.reports.cures import CURES
from dask_distspmm.diagnostics.reports.diagnosis import Clues, diagnose
from dask_distspmm.diagnostics.reports.plugin import Reports
from dask_distspmm.diagnostics.reports.report import Report, Times
from dask_distspmm.kernels import compile_time
from dask_distspmm.plan.outlook import SMALL_EXCHANGE, Outlook
from dask_distspmm.plan.plan import Figures
from dask_distspmm.runtime.lazy import steps
from dask_distspmm.runtime.records import Hop
from dask_distspmm.runtime.spmd.stopwatch import Stopwatch
from tests.diagnostics.helpers import GATE, gated_chain
from tests.helpers import dense
from tests.waiting import until

#: Each case has to last seconds, for the workers to report on it.
pytestmark = pytest.mark.slow
N = 30_000
M = sp.random_array((N, N), density=3e-4, rng=0, format="csr")
BAND = sp.diags_array([-1.0, 2.0001, -1.0], offsets=[-1, 0, 1], shape=(N, N)).tocsr()
#: `cg` needs only a few iterations for it, so they add little to a staged wait.
EASY = (BAND + 100 * sp.eye_array(N)).tocsr()
#: A staged case lasts this many times as long as whatever else the machine took.
OUTLASTING = 4


@pytest.fixture
def client(start):
    GATE.clear()
    with dask.config.set({"distspmm.topology": dsp.Topology(3, 1)}):
        yield start(["a", "b", "c"], dashboard=False)
    GATE.set()


@pytest.fixture
def meanwhile(client):
    """Runs a call that blocks, in a thread."""
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit
        GATE.set()


def warm_up(A, B):
    """Run a product, and see it forgotten, so that the same product then runs anew."""
    wait(C := (A @ B).persist())
    name, tasks = C.name, default_client().cluster.scheduler.tasks
    del C
    until(lambda: not any(name in key for key in list(tasks)))


def ready(matrix, width=16):
    """A and B, after a product that has compiled its kernels and found its routes."""
    A = dsp.prepare(matrix)
    B = dsp.place(da.from_array(dense((N, width)), (N // 3, -1)), A).persist()
    warm_up(A, B)
    return A, B


def latest(client):
    return dsp.reports(client)[-1]


def listed(client):
    return markup.entries(Reports.of(client.cluster.scheduler).history.entries, None)


def watch(client, earlier, bound, allowed=("",)):
    """The report after ``earlier`` others once it has ``bound``, which it must come to."""

    def found():
        if not (reports := dsp.reports(client)[earlier:]):
            return None
        assert reports[-1].state == "running"
        assert reports[-1].bound in (bound, *allowed), reports[-1]
        return reports[-1] if reports[-1].bound == bound else None

    # So that the staged part is still most of the time when the rest has run.
    time.sleep(OUTLASTING * (until(found).measured.seconds - 0.25))
    return until(found)


def ended(client):
    until(lambda: latest(client).state != "running")
    return latest(client)


def gate(monkeypatch, owner, name, when=lambda *args: True, around=lambda f: f):
    function = getattr(owner, name)

    def gated(*args):
        if when(*args):
            around(GATE.wait)(120)
        return function(*args)

    monkeypatch.setattr(owner, name, gated)


def at_hop(number):
    return lambda watch, *kind: watch.count == number


@pytest.mark.parametrize("end", ["finished", "cancelled"])
def test_a_long_product_is_multiplying(client, monkeypatch, end):
    A, B = ready(M)
    gate(monkeypatch, steps, "multiply")
    C = (A @ B).persist()
    report = watch(client, 1, "multiplying")
    assert report.diagnosis.startswith("Multiplying takes")
    assert "so far" in report.diagnosis
    assert all(times.multiplying > times.idle for times in report.times)
    assert {span.worker for span in report.spans} == {0, 1, 2}
    GATE.set() if end == "finished" else client.cancel(C)
    report = ended(client)
    assert (report.state, report.bound, report.cure) == (end, "multiplying", "cores")
    assert ("until it was cancelled" in report.diagnosis) == (end == "cancelled")
    if end == "finished":  # nothing that was reported early is counted twice
        assert (
            report.measured.traffic.tolist()
            == dsp.reports(client)[0].measured.traffic.tolist()
        )


def test_workers_that_say_nothing_give_no_verdict(client, monkeypatch):
    A, B = ready(M)
    gate(monkeypatch, steps, "multiply")
    for worker in client.cluster.workers.values():
        monkeypatch.setattr(worker, "log_event", lambda *_: None)
    C = (A @ B).persist()
    until(lambda: latest(client).name == C.name and latest(client).measured.seconds > 2)
    assert latest(client).diagnosis == "No verdict yet."
    client.cancel(C)
    assert ended(client).diagnosis == "It was cancelled before there was a verdict."


def _behind_the_gate(tile):
    assert GATE.wait(120)
    return tile


@pytest.mark.parametrize("is_persisted", [False, True])
def test_a_quick_a_that_queues_behind_a_slow_b_is_not_blamed(client, is_persisted):
    ready(M)
    B = da.ones((N, 16), chunks=(N // 6, -1))
    B = B.map_blocks(_behind_the_gate, meta=B._meta)
    if is_persisted:  # then A's blocks are sure to arrive last
        B = B.persist()
        until(lambda: all(client.processing().values()))
    C = (dsp.from_scipy(M, N // 3) @ B).persist()
    running = watch(client, 1, "waiting")
    GATE.set()
    wait(C)
    for report in (running, ended(client)):
        assert report.diagnosis.startswith("Waiting for B")
        assert report.cure == ("" if is_persisted else "persist")


def test_a_solve_that_stops_short(client, monkeypatch, meanwhile):
    A, b = dsp.prepare(BAND), dense((N,))
    gate(monkeypatch, Stopwatch, "begin_hop", at_hop(10))

    def solve():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            dsp.cg(A, b, maxiter=20)
        return [str(w.message) for w in caught if w.category is RuntimeWarning]

    call = meanwhile(solve)
    (running,) = until(lambda: [r for r in dsp.reports(client) if r.hops[9:]])
    assert running.state == "running"
    assert "converged" not in running.diagnosis + listed(client)
    GATE.set()
    (warning,), report = call.result(), ended(client)
    assert (report.bound, report.diagnosis) == ("convergence", f"{warning}.")
    assert "has not converged" in warning
    assert "not converged:" in repr(report)
    assert ">not converged<" in listed(client)
    dsp.cg(A, b, maxiter=N, rtol=0.1)
    assert ended(client).bound != "convergence"


@pytest.mark.parametrize(
    "solve",
    [
        lambda A, b: dsp.gmres(A, b, maxiter=3),
        lambda A, b: dsp.lsqr(A, b, maxiter=3),
        lambda A, b: dsp.svd(A, 2, tol=1e-12, max_passes=3),
    ],
    ids=["gmres", "lsqr", "svd"],
)
def test_other_solvers_that_stop_short(client, solve):
    with pytest.warns(RuntimeWarning, match="not converged"):
        solve(dsp.prepare(BAND), dense((N,)))
    assert [r.bound for r in dsp.reports(client) if r.kind == "loop"] == ["convergence"]


@pytest.mark.parametrize("hops", [1, 3])
@pytest.mark.usefixtures("unfused")
def test_a_restart_is_no_cancel(client, monkeypatch, hops):
    A, x = ready(M)
    x = x + 0  # a new B, so that it begins a chain of its own
    gate(monkeypatch, steps, "multiply")
    for _ in range(hops):
        x = A @ x
    x = x.persist()
    until(lambda: len(dsp.reports(client)) == 1 + hops)
    assert "restart" not in latest(client).diagnosis + listed(client)
    (timer := threading.Timer(0.3, GATE.set)).start()  # a worker waits for its thread
    client.restart(wait_for_workers=False)
    timer.join()  # or it would open the next test's gate
    report = latest(client).chain or latest(client)
    assert (report.state, report.bound) == ("cancelled", "restart")
    assert report.diagnosis == "It was ended by a restart of the cluster."
    assert ">restarted<" in listed(client)


def test_cg_on_a_band_is_not_told_to_reorder(client, monkeypatch, meanwhile):
    A, b = dsp.prepare(EASY), dense((N,))
    dsp.cg(A, b, rtol=0.1)
    gate(monkeypatch, SocketChannel, "send")
    call = meanwhile(dsp.cg, A, b, rtol=0.1)
    running = watch(client, 1, "exchanging")
    GATE.set()
    call.result()
    for report in (running, ended(client)):
        assert report.diagnosis.startswith("Exchanging small messages")
        assert report.cure == "one_worker"


def _exchanging(client, monkeypatch, A, B):
    """The reports of a product whose rows are held up, while it runs and afterwards."""
    warm_up(A, B)
    earlier, request = len(dsp.reports(client)), PullServer._request

    async def held_up(server, *args):
        await server.loop.run_in_executor(None, GATE.wait, 120)
        return await request(server, *args)

    with monkeypatch.context() as patch:
        patch.setattr(PullServer, "_request", held_up)
        GATE.clear()
        C = (A @ B).persist()
        running = watch(client, earlier, "exchanging")
        GATE.set()
        wait(C)
    return running, ended(client)


def test_place_is_named_only_for_a_b_that_is_misplaced(client, monkeypatch):
    A, B = _misplaced(client)
    assert [r.cure for r in _exchanging(client, monkeypatch, A, B)] == ["place"] * 2
    before = latest(client).measured.traffic.sum()
    wait(B := dsp.place(B, A))
    assert [r.cure for r in _exchanging(client, monkeypatch, A, B)] == [""] * 2
    assert latest(client).measured.traffic.sum() < before / 2


def predicted(client, A, B):
    """The cure that a product would name, if exchanging took its time."""
    wait(B)
    wait((A @ B).persist())
    return (
        Reports.of(client.cluster.scheduler).history.recent[-1].clues.outlook.fewer_rows
    )


def _misplaced(client):
    """A band, and a B that lies wholly on one worker."""
    (tile,) = client.scatter([dense((N, 64))], sorted(client.nthreads())[:1])
    return dsp.prepare(BAND), da.from_delayed(
        dask.delayed(tile), (N, 64), "f8"
    ).persist()


def test_reorder_is_named_only_for_an_order_that_is_no_use(client, monkeypatch):
    pytest.importorskip("pymetis", reason="reorder needs pymetis")
    order = np.random.default_rng(0).permutation(N)
    A, B = ready(BAND[order][:, order], 64)
    assert [r.cure for r in _exchanging(client, monkeypatch, A, B)] == ["reorder"] * 2
    before = latest(client).measured.traffic.sum()
    A, B = ready(dsp.reorder(A)[0], 64)
    assert [r.cure for r in _exchanging(client, monkeypatch, A, B)] == [""] * 2
    assert latest(client).measured.traffic.sum() < before / 2


@pytest.mark.parametrize(
    "topology", [dsp.Topology(1, 4), dsp.Topology(2, 2)], ids=["one node", "two nodes"]
)
@pytest.mark.parametrize("case", ["dense at random", "sparse but reordered"])
def test_neither_is_named_where_many_rows_must_move_anyway(start, topology, case):
    pytest.importorskip("pymetis", reason="reorder needs pymetis")
    with dask.config.set({"distspmm.topology": topology}):
        client, matrix = start(dashboard=False), M
        if case == "sparse but reordered":
            matrix = dsp.reorder(sp.random_array((N, N), density=3 / N, rng=0))[0]
        A = dsp.prepare(matrix)
        B = dsp.place(da.from_array(dense((N, 64)), (N // 4, -1)), A)
        wait(B := (B + 0).persist())  # as good as placed, though nothing says so
        assert predicted(client, A, B) == ""
    assert latest(client).planned.traffic.sum() > 4 * SMALL_EXCHANGE


def test_a_band_far_off_the_diagonal_is_misplaced_and_not_disordered(client):
    A, tiles = dsp.prepare(BAND[::-1]), np.split(dense((N, 64)), 3)
    homes = zip(tiles, sorted(client.nthreads()), strict=True)
    tiles = [client.scatter([tile], [home])[0] for tile, home in homes]
    B = da.concatenate(
        [da.from_delayed(dask.delayed(x), (N // 3, 64), "f8") for x in tiles]
    )
    wait(B := B.persist())
    assert predicted(client, A, B) == "place"
    assert predicted(client, A, dsp.place(B, A)) == ""


def test_a_short_use_of_an_operator_is_reported_once_it_is_closed(client):
    operator = dsp.aslinearoperator(dsp.prepare(BAND))
    for _ in range(3):
        operator @ dense((N,))
    del operator
    until(lambda: not Reports.of(client.cluster.scheduler).running)
    until(lambda: [hop.last for hop in latest(client).hops[-1:]] == [3])


def test_a_loop_is_compiling_before_that_has_ended(client, monkeypatch, meanwhile):
    A, b = dsp.prepare(EASY), dense((N,))
    dsp.cg(A, b, rtol=0.1)
    gate(monkeypatch, Stopwatch, "begin_hop", at_hop(1), compile_time.timed())
    call = meanwhile(dsp.cg, A, b, rtol=0.1)
    running = watch(client, 1, "compiling")
    GATE.set()
    call.result()
    assert [r.cure for r in (running, ended(client))] == ["again"] * 2


def test_a_product_is_compiling_before_that_has_ended(client, monkeypatch):
    A, B = ready(M)
    gate(monkeypatch, steps, "multiply", around=compile_time.timed())
    C = (A @ B).persist()
    running = watch(client, 1, "compiling")
    GATE.set()
    wait(C)
    assert [r.cure for r in (running, ended(client))] == ["again"] * 2


def test_the_first_cg_on_new_workers(tmp_path):
    settings = {"n_workers": 3, "threads_per_worker": 1, "dashboard_address": None}
    with (
        LocalCluster(env={"NUMBA_CACHE_DIR": str(tmp_path)}, **settings) as cluster,
        Client(cluster) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        call, seen = (
            pool.submit(dsp.cg, dsp.prepare(EASY), dense((N,)), rtol=0.1),
            set(),
        )
        while not call.done():
            seen |= {report.bound for report in dsp.reports(client)}
            time.sleep(0.1)
        call.result()
        # On a busy machine, one new worker may also be slow to join the others.
        assert seen - {"", "waiting"} == {"compiling"} == {ended(client).bound}


def test_a_slice_is_why_one_worker_works(client, monkeypatch):
    A, B = ready(M)
    gate(monkeypatch, steps, "multiply")
    C = (A @ B)[:10].persist()
    running = watch(client, 1, "imbalance")
    GATE.set()
    wait(C)
    for report in (running, ended(client)):
        assert report.diagnosis.endswith("needs only 1 of the result's 3 chunks.")
        assert not report.cure


@pytest.mark.parametrize("cause", ["a slice", "few blocks"])
def test_more_cores_are_no_cure_beside_an_idle_worker(client, monkeypatch, cause):
    A, B = ready(M)
    if cause == "few blocks":
        wait(A := dsp.from_scipy(M, N // 2).persist())
        warm_up(A, B)
    earlier = len(dsp.reports(client))
    gate(monkeypatch, steps, "multiply")
    C = dsp.matmul(A, B, move="rows")
    C = (C.blocks[:2] if cause == "a slice" else C).persist()
    running = watch(client, earlier, "imbalance", ("", "multiplying"))
    GATE.set()
    wait(C)
    for report in (running, ended(client)):
        assert report.diagnosis.startswith("Only 2 of 3 workers have work, since")
        assert report.cure == ("" if cause == "a slice" else "balance")


def test_products_that_share_a_slow_input_both_wait_for_it(client):
    (A, _), (other, _) = ready(M), ready(BAND)
    B = da.ones((N, 16), chunks=(N // 3, -1))
    B = B.map_blocks(_behind_the_gate, meta=B._meta)
    results = dask.persist(A @ B, other @ B)
    watch(client, 2, "waiting")
    GATE.set()
    wait(results)
    for report in dsp.reports(client)[2:]:
        assert report.diagnosis.startswith("Waiting for B")
        assert report.cure == "persist"


def test_a_loop_names_the_worker_that_it_waits_for(client, meanwhile):
    A = dsp.prepare(BAND)
    dsp.spmd(lambda A: 0, A)
    hog = client.submit(_behind_the_gate, 0, workers="b")
    until(lambda: any(hog.key in keys for keys in client.processing().values()))
    call = meanwhile(dsp.spmd, lambda A: 0, A)
    running = watch(client, 1, "waiting")
    GATE.set()
    call.result()
    for report in (running, ended(client)):
        assert report.diagnosis.startswith("Waiting for worker b to join the loop")


def _with_heavy_top():
    """Three quarters of its nonzeros are in its first 300 rows."""
    heavy = sp.random_array((300, N), density=0.03, rng=0, format="csr")
    return sp.vstack([heavy, BAND[300:]], format="csr")


@pytest.mark.parametrize("uneven", ["rows", "nonzeros"])
def test_uneven_shares_are_named(client, monkeypatch, uneven):
    A, B = ready(_with_heavy_top())
    if uneven == "nonzeros":
        wait(A := dsp.from_scipy(_with_heavy_top(), N // 3).persist())
        warm_up(A, B)
    earlier = len(dsp.reports(client))

    def is_largest(blocks, *_):
        if uneven == "rows":
            return sum(block.shape[0] for block in blocks) > N / 2
        return sum(len(block.data) for block in blocks) > 200_000

    gate(monkeypatch, steps, "multiply", is_largest)
    C = dsp.matmul(A, B, move="rows").persist()
    running = watch(client, earlier, "imbalance", ("", "multiplying"))
    GATE.set()
    wait(C)
    for report in (running, ended(client)):
        assert f"% of A's {uneven}" in report.diagnosis
        assert report.cure == ("balance" if uneven == "nonzeros" else "")


@pytest.mark.usefixtures("unfused")
def test_a_lost_worker_marks_only_the_hop_that_it_was_lost_in(start):
    client = start(dashboard=False)
    x = gated_chain(6, gate=3).persist()
    stages = ["finished"] * 2 + ["running"] + ["waiting"] * 3
    until(
        lambda: (
            (r := dsp.reports(client)) and [h.state for h in r[-1].chain.hops] == stages
        )
    )
    workers = client.cluster.workers.values()

    def is_at_the_gate(worker):
        keys = [task.key for task in worker.state.executing.copy()]
        return any("gated" in key[0] and key[1] == 3 for key in keys)

    until(lambda: any(map(is_at_the_gate, workers)))
    idle = next(worker for worker in workers if not is_at_the_gate(worker))
    client.sync(idle.close)
    GATE.set()
    wait(x)
    reports = dsp.reports(client)
    assert [bool(report.lost) for report in reports] == [n == 2 for n in range(6)]
    assert [report.bound == "loss" for report in reports] == [n == 2 for n in range(6)]
    assert reports[-1].chain.lost == (idle.name,)


def test_every_cure_has_a_benchmark():
    assert {case.cure for case in CASES} == set(CURES)


_PLAN = dsp.plan(BAND, da.empty((N, 4)), dsp.Topology(3, 1))
_SECONDS = st.sampled_from([0.0, 0.001, 0.03, 1.0, 20.0])
_SHARES = st.sampled_from([(), (1, 1, 1), (9, 1, 1), (0, 0, 9)])


def _some(kind, **fields):
    """The other fields keep their defaults, which `st.builds` would replace."""
    return st.fixed_dictionaries(fields).map(lambda given: kind(**given))


@given(
    st.lists(st.builds(Times, *[_SECONDS] * 7), min_size=3, max_size=3),
    st.sampled_from(["product", "chain", "loop"]),
    st.sampled_from(["running", "finished", "cancelled"]),
    st.sampled_from([0, 1 << 10, 1 << 30]),
    _some(
        Clues,
        outlook=_some(
            Outlook,
            rows=_SHARES,
            nonzeros=_SHARES,
            is_prepared=st.booleans(),
            keeps_routes=st.booleans(),
            fewer_rows=st.sampled_from(["", "place", "reorder"]),
        ),
        making=st.dictionaries(st.sampled_from(["A", "B", "inputs"]), _SECONDS),
        lazy=st.frozensets(st.sampled_from(["A", "B", "inputs"])),
        awaited=st.sampled_from(["", "", "client", "workers"]),
        is_silent=st.booleans(),
    ),
)
def test_any_times_give_a_sentence_whose_cure_is_not_in_use(
    times, kind, state, size, clues
):
    seconds = max(map(sum, times))
    times = [x._replace(idle=x.idle + seconds - sum(x)) for x in times]
    measured = Figures(_PLAN.topology, np.full((3, 3), size), 3, seconds)
    hops = (Hop(1, 10, "finished", seconds),) * (kind != "product")
    report = Report(
        "x", state, _PLAN, measured, ("",) * 3, 0, 0, (), (0,) * 3, kind=kind
    )
    report = dataclasses.replace(
        report, names=tuple("abc"), begun=0, times=times, hops=hops
    )
    bound, sentence, cure = diagnose(report, clues)
    assert sentence[0].isupper()
    assert sentence.endswith(".")
    assert cure not in {"place", "reorder"} - {clues.outlook.fewer_rows}
    if cure in ("prepare", "balance") and "A" not in clues.lazy:
        outlook = clues.outlook
        assert not (outlook.is_prepared if cure == "balance" else outlook.keeps_routes)
    if cure == "persist":
        assert clues.lazy
    if state != "finished" and seconds <= 1:
        assert (bound, cure) == ("", "")
