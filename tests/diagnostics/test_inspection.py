"""`plan`, `Topology` and `reports`."""

import json
import sys
from types import SimpleNamespace

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from distributed import Client, Event

import dask_distspmm as dsp
from dask_distspmm.diagnostics import calibration
from dask_distspmm.plan.network import rated
from dask_distspmm.runtime.cluster import hardware
from dask_distspmm.runtime.cluster.plugins import record_facts
from dask_distspmm.runtime.cluster.state import state_of
from dask_distspmm.runtime.cluster.topology import Worker, group, parse
from tests.helpers import chunked, dense, matrix
from tests.waiting import until

# Workers 0 and 1 are one node, 2 and 3 the other. Each has two rows of A and of B.
M = sp.csr_array(
    [
        [1.0, 0, 0, 0, 1, 0, 0, 0],
        [0, 0, 1, 0, 1, 0, 0, 0],
        [0, 0, 0, 0, 1, 0, 0, 0],
        [0, 0, 0, 1, 0, 0, 0, 0],
        [0, 0, 0, 0, 0, 0, 0, 0],
        [0, 0, 0, 0, 0, 1, 0, 0],
        [1, 1, 1, 1, 0, 0, 0, 0],
        [0, 0, 0, 0, 0, 0, 0, 1],
    ]
)
ROW = 80


def forbidden(*args, **kwargs):
    raise AssertionError("B was computed")


B = da.map_blocks(forbidden, chunks=((2,) * 4, (10,)), meta=np.empty((0, 0)))


@pytest.mark.parametrize(
    ("granularity", "stages", "move", "between", "within"),
    [
        # Row 4 goes to both of workers 0 and 1, and rows 0-3 to worker 3; row 2 next door.
        ("fine", 1, "rows", 6, 1),
        # Row 4 crosses once and is relayed. Worker 3 alone wants rows 0-3: no relay.
        ("fine", 2, "rows", 5, 2),
        ("coarse", 1, "rows", 8, 2),
        ("coarse", 2, "rows", 6, 4),
        # Row 6 of C comes back from each of two workers, or added up once.
        ("fine", 1, "both", 4, 1),
        ("fine", 2, "both", 2, 3),
        # Rows 0-2 of C come back too, in place of row 4 of B.
        ("fine", 1, "sums", 5, 1),
        ("fine", 2, "sums", 4, 2),
    ],
)
@pytest.mark.parametrize("make", [dsp.from_scipy, chunked])
def test_bytes_counted_by_hand(make, granularity, stages, move, between, within):
    options = {"granularity": granularity, "stages": stages, "move": move}
    plan = dsp.plan(
        make(M, (2, -1)), B, dsp.Topology(2, 2), placement="keep", **options
    )
    assert (plan.bytes_between_nodes, plan.bytes_within_nodes) == (
        between * ROW,
        within * ROW,
    )
    assert plan.bytes_of_all_gather == 16 * ROW
    assert plan.exact


def test_a_plan_explains_itself():
    plan = dsp.plan(M, B, dsp.Topology.preset("sxm-a800", 2), stages=2)
    assert plan.choices["stages"] == (2, "This was asked for.")
    assert all(reason and reason in str(plan) for reason in plan.reasons.values())
    assert "on 8 workers in 2 nodes" in str(plan)
    assert json.loads(json.dumps(plan.to_dict()))["n_tasks"] == plan.n_tasks > 0
    assert 0 < plan.seconds < 1
    assert dsp.plan(M, B).traffic.tolist() == [[0]]


@pytest.mark.parametrize("move", ["rows", "both"])
def test_tasks_grow_with_workers_times_nodes_plus_neighbours(move):
    A = matrix(400, 400, 0.3)
    options = {"granularity": "fine", "stages": 2, "move": move, "steps": 2}
    each = [
        dsp.plan(A, da.empty((400, 4)), dsp.Topology(n, n), **options).n_tasks
        / (2 * n**3)
        for n in (3, 6)
    ]
    assert each[1] <= 1.1 * each[0] < 8


def test_a_small_product_gets_few_tasks():
    A = matrix(40, 40)
    assert dsp.plan(A, da.empty((40, 4)), dsp.Topology(2, 2)).n_tasks <= 16


def test_the_plan_for_the_running_cluster_is_that_of_the_product(client):
    A, X = dsp.prepare(matrix(40, 40)), da.ones((40, 4), chunks=(10, -1))
    plan = dsp.plan(A, X, granularity="fine")
    dsp.matmul(A, X, granularity="fine").compute()
    report = dsp.reports(client)[-1]
    assert plan.topology == dsp.Topology.from_client(client) == dsp.Topology(1, 2)
    assert report.measured.n_tasks == report.planned.n_tasks == plan.n_tasks
    assert report.measured.bytes_within_nodes == plan.bytes_within_nodes > 0
    assert report.measured.seconds > 0


@pytest.mark.usefixtures("unfused")
def test_reports_tell_of_chains_failures_and_cancellations(client):
    A, X = dsp.prepare(matrix(40, 40)), da.ones((40, 4), chunks=(20, -1))
    first = A @ X
    second = A @ first
    second.sum().compute()
    assert [r.name for r in dsp.reports(client)[-2:]] == [first.name, second.name]

    with pytest.raises(AssertionError, match="B was computed"):
        (A @ X.map_blocks(forbidden, meta=X._meta)).compute()
    assert dsp.reports(client)[-1].state == "failed"

    def held_back(tile):
        Event("cancelled").wait(60)
        return tile

    running = client.compute(A @ X.map_blocks(held_back, meta=X._meta))
    until(lambda: dsp.reports(client)[-1].state == "running")
    running.cancel()
    until(lambda: dsp.reports(client)[-1].state == "cancelled")
    Event("cancelled").set()


NVLINK = rated("NVLink", 450e9)
WORKERS = [
    Worker(f"tcp://{host}:{n}", host, f"w{n}", 1, 0) for n, host in enumerate("baba")
]
B0, A1, B2, A3 = (worker.address for worker in WORKERS)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (None, [[A1, A3], [B0, B2]]),
        ([["w0", A1], ["w2", "gone"], []], [[A1, B0], [B2], [A3]]),
        ([["a", "b"]], [[A1, A3, B0, B2]]),
        ({"nodes": 2, "workers-per-node": [3, 1]}, [[A1, A3, B0], [B2]]),
        (dsp.Topology(2, 1), [[A1, B0], [A3, B2]]),
        ({"preset": "sxm-a800", "nodes": 2}, [[A1, A3, B0, B2]]),
    ],
)
def test_workers_by_node(setting, expected):
    assert group(WORKERS, parse(setting)) == expected


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: dsp.Topology(0, 2), ValueError, "nodes must be at least 1"),
        (lambda: dsp.Topology(2, 1.5), TypeError, "whole number"),
        (lambda: dsp.Topology(2, [1]), ValueError, "2 nodes, but"),
        (lambda: dsp.Topology(1, 1, bandwidth_within_nodes=0), ValueError, "positive"),
        (lambda: dsp.Topology.preset("dgx", 2), ValueError, "dgx-h100"),
        (lambda: dsp.Topology.from_client(None), TypeError, "Client"),
        (lambda: dsp.plan(M, B, "dgx-h100"), ValueError, "topology must be"),
        (lambda: dsp.plan(M, B, {"node": 2}), ValueError, "not valid"),
        (lambda: dsp.plan(M, M), TypeError, "sparse"),
        (lambda: dsp.place(M, B.T), TypeError, "dense operand first"),
        (lambda: dsp.matmul(M, B, stages=True), ValueError, "stages must be"),
        (lambda: dsp.matmul(M, B, steps=0), ValueError, "steps must be"),
        (lambda: dsp.matmul(M, B, wire="bfloat16"), ValueError, "is for float32"),
    ],
)
def test_errors(make, error, text):
    with pytest.raises(error, match=text):
        make()


def test_the_topology_can_be_set_in_the_configuration(client):
    with dask.config.set(
        {"distspmm.topology": [[address] for address in client.nthreads()]}
    ):
        assert dsp.Topology.from_client(client) == dsp.Topology(2, 1)
        dsp.matmul(chunked(M, (4, -1)), da.from_array(dense((8, 3)), 4)).compute()
    measured = dsp.reports(client)[-1].measured
    assert measured.bytes_between_nodes == measured.traffic.sum() > 0


def test_a_link_counts_only_if_ucx_has_a_transport_for_it(monkeypatch, tmp_path):
    ports = [("4: ACTIVE", "400 Gb/sec (4X NDR)")] * 2
    ports += [("1: DOWN", "10 Gb/sec (4X SDR)"), ("4: ACTIVE", "")]
    assert hardware.infiniband(tmp_path) is None
    for n, (state, rate) in enumerate(ports):
        port = tmp_path / f"class/infiniband/mlx5_{n}/ports/1"
        port.mkdir(parents=True)
        (port / "state").write_text(f"{state}\n")
        (port / "rate").write_text(f"{rate}\n")
    transports = {"self", "tcp", "posix", "sysv", "cma", "cuda_copy"}
    ucxx = SimpleNamespace(get_active_transports=lambda: transports)
    monkeypatch.setitem(sys.modules, "ucxx", ucxx)
    assert hardware.between_nodes(tmp_path) == {}
    transports.add("rc_mlx5")
    assert hardware.between_nodes(tmp_path)["between"][:2] == ("InfiniBand", 50e9)


def test_what_is_known_of_devices_outlasts_calibrating(monkeypatch):
    monkeypatch.setattr(
        calibration, "_scheduler_costs", lambda *_: (0.01, 0.004, 0.001)
    )
    monkeypatch.setattr(calibration, "_worker_costs", lambda *_: (1e-9, 1e-11, 4e9, 1))
    monkeypatch.setattr(calibration, "_link", lambda *_: (2e9, 1e-3))
    with Client(processes=False, n_workers=2, dashboard_address=None) as client:
        for worker in client.cluster.workers.values():
            worker.monitor.gpu_memory_total = 80 << 30
        worker.data.device_buffer = SimpleNamespace(n=40 << 30)
        record_facts(client, {"devices": NVLINK})
        assert dsp.calibrate(client).within == NVLINK
        assert state_of(client).network.within == ("measured", 2e9, 1e-3)
        on_devices = state_of(client, on_device=True)
        assert on_devices.network.within == NVLINK
        assert sorted(on_devices.memory) == [40 << 30, 80 << 30]
        assert on_devices.limits(True) == (40 << 30, 80 << 30)
        worker.monitor.gpu_memory_total = None  # a device with no memory of its own
        assert hardware.device_memory(worker) == (40 << 30, 0)


@pytest.mark.parametrize(
    ("links", "mig", "expected"),
    [
        (18, 0, ("NVLink", 225e9)),
        (0, 0, ("PCIe", 15.752e9)),
        (18, 1, ("PCIe", 15.752e9)),
    ],
)
def test_links_between_gpus_are_read_from_nvml(monkeypatch, links, mig, expected):
    """Of the second device here, however CUDA_VISIBLE_DEVICES names it."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-8932f937")
    nvml = pytest.importorskip("pynvml")

    def state(gpu, n):
        if n >= links * gpu:
            raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)
        return nvml.NVML_FEATURE_ENABLED

    answers = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByPciBusId": ["0000:18:00.0", "0000:2A:00.0"].index,
        "nvmlDeviceGetMigMode": lambda gpu: [mig, mig],
        "nvmlDeviceGetNvLinkState": state,
        "nvmlDeviceGetNvLinkVersion": lambda gpu, n: 4,
        "nvmlDeviceGetMaxPcieLinkGeneration": lambda gpu: 4,
        "nvmlDeviceGetMaxPcieLinkWidth": lambda gpu: 16,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(nvml, name, answer)  # which fails if NVML has no such name
    assert hardware.between_gpus("0000:2A:00.0")[:2] == expected


def test_a_plan_that_was_changed_does_not_change_the_next():
    first = dsp.plan(M, B, dsp.Topology(2, 2), move="rows")
    before = first.to_dict()
    first.traffic[:], first.choices["stages"] = 0, None
    assert dsp.plan(M, B, dsp.Topology(2, 2), move="rows").to_dict() == before


def test_topologies_that_print_alike_get_their_own_plans():
    rates = (1e6, 1.004e6)
    topologies = [dsp.Topology(2, 2, bandwidth_between_nodes=rate) for rate in rates]
    A = dsp.from_scipy(M, 2)
    assert (
        tuple(dsp.plan(A, B, t).topology.between.bandwidth for t in topologies) == rates
    )


@pytest.mark.parametrize("move", ["rows", "both"])
def test_a_plan_has_at_most_three_tasks_for_each_worker_and_one_for_each_chunk(move):
    options = {"granularity": "fine", "stages": 2, "move": move}
    A = matrix(720, 720, 0.05)
    plan = dsp.plan(A, da.empty((720, 4)), dsp.Topology(6, 6), **options)
    assert 36 < plan.n_tasks <= 3 * 36 + 36 + 4


@pytest.mark.parametrize("move", ["auto", "both"])
def test_many_workers_get_a_few_tasks_each_and_rows_cross_to_a_node_once(move):
    A = sp.random_array((4096, 4096), density=0.02, dtype="f4", rng=0)
    B, nodes = da.empty((4096, 4096), dtype="f4"), dsp.Topology.preset("dgx-h100", 4)
    plan = dsp.plan(A, B, nodes, move=move)
    assert plan.n_tasks <= 3 * 32 + 32 + 4
    assert 0 < plan.bytes_between_nodes <= 3 * B.nbytes
