"""Products that don't fit. Most tests tell the planner of a limit that isn't enforced."""

import dataclasses

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
import zarr
from distributed import Client, WorkerPlugin
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_distspmm as dsp
from dask_distspmm.api import contraction_of
from dask_distspmm.plan.memory import wave_size
from dask_distspmm.run import situation
from dask_distspmm.run.cluster.survey import Survey
from dask_distspmm.run.graph import Builder
from dask_distspmm.run.options import Options
from tests.helpers import assert_close, dense, steps
from tests.test_options import cases

N = 4000
X = dense((N, 32), "f4")  # 512 kB
SCATTERED = sp.random_array((N, N), density=8 / N, format="csr", dtype="f4", rng=0)
BANDED = sp.diags_array(
    [1, 2, 3], offsets=[-30, 0, 9], shape=(N, N), dtype="f4"
).tocsr()
#: Of which the planner uses 15%.
LIMIT = 800_000


@pytest.fixture
def short_of_memory(monkeypatch):
    real = situation.survey

    def survey(*args):
        return dataclasses.replace(real(*args), memory=(LIMIT,))

    monkeypatch.setattr(situation, "survey", survey)


@pytest.mark.filterwarnings("ignore:placement=.hsdma. needs")
@given(cases(), st.sampled_from([(1,), (2,), (2, 1)]), st.integers(8_000, 30_000))
@settings(max_examples=30)
def test_any_options_in_little_memory(case, sizes, limit):
    operands, options, expected = case
    cluster = Survey.imagining(dsp.Topology(len(sizes), sizes))
    product, chosen = contraction_of(*operands()), Options.resolve(options)
    problem, _ = situation.assess(product, chosen, cluster)
    problem = dataclasses.replace(problem, memory=limit, a_is_held=limit % 2 == 0)
    C = Builder(product, problem, cluster, chosen).array()
    assert_close(C.compute(scheduler="sync"), *expected)


class Peak(WorkerPlugin):
    name = "peak"

    def setup(self, worker):
        self.worker, self.bytes = worker, 0

    def transition(self, *args, **kwargs):
        self.bytes = max(self.bytes, self.worker.state.nbytes)


def stores(folder, M):
    dsp.to_zarr(dsp.from_scipy(M, 100), folder / "A.zarr")
    da.from_array(X, chunks=(100, -1)).to_zarr(folder / "B.zarr")
    return dsp.read(folder / "A.zarr"), da.from_zarr(folder / "B.zarr")


@pytest.mark.usefixtures("short_of_memory")
@pytest.mark.parametrize("M", [SCATTERED, BANDED], ids=["scattered", "banded"])
def test_from_zarr_to_zarr_no_operand_is_ever_held(client, tmp_path, M):
    A, B = stores(tmp_path, M)
    client.register_plugin(Peak())
    (A @ B).to_zarr(tmp_path / "C.zarr")
    peaks = client.run(lambda dask_worker: dask_worker.plugins["peak"].bytes)
    client.unregister_worker_plugin("peak")
    assert_close(zarr.open_array(tmp_path / "C.zarr")[:], M @ X)
    assert max(peaks.values()) < X.nbytes / 2
    assert dsp.reports(client)[-1].planned.choices["rounds"].value > 1


@pytest.mark.parametrize(("M", "packed"), [(SCATTERED, True), (BANDED, False)])
def test_waves_are_packed_only_where_that_spares_readings_of_b(tmp_path, M, packed):
    cluster, options = Survey.imagining(dsp.Topology(1, 2)), Options.resolve({})
    product = contraction_of(*stores(tmp_path, M))
    problem, _ = situation.assess(product, options, cluster)
    problem = dataclasses.replace(problem, memory=LIMIT, a_is_held=False)
    schedule = Builder(product, problem, cluster, options).schedule
    assert schedule.packed == packed
    assert (len(schedule.rounds[0].waves[0].jobs) > wave_size(problem)) == packed


@pytest.mark.usefixtures("short_of_memory")
def test_a_slice_of_a_stream_computes_only_its_own_round(client, tmp_path):
    A, B = stores(tmp_path, BANDED)
    assert_close((A @ B)[-10:].compute(), (BANDED @ X)[-10:])
    report = dsp.reports(client)[-1]
    assert report.measured.n_tasks < report.planned.n_tasks / 3


@pytest.mark.usefixtures("short_of_memory")
def test_a_stream_spends_no_task_on_packing_a_tiny_tile(client, tmp_path):
    A, B = stores(tmp_path, BANDED)
    for operand in (A, A.map_blocks(sp.csr_array)):
        tasks = steps(operand @ B)
        assert "spmm-receive" in tasks
        assert "spmm-pack" not in tasks


@pytest.mark.usefixtures("short_of_memory")
@pytest.mark.slow
def test_a_chain_of_streams_does_not_wait_for_itself(client, tmp_path):
    A, B = stores(tmp_path, BANDED)
    for operand in (A, A.map_blocks(sp.csr_array)):
        result = client.compute(operand @ (operand @ (B + 1))).result(120)
        assert_close(result, BANDED @ (BANDED @ (X + 1)))


@pytest.mark.usefixtures("short_of_memory")
@pytest.mark.parametrize("known", [True, False])
@pytest.mark.slow
def test_a_transposed_product_too_large_for_one_chunk_gets_several(client, known):
    A = dsp.from_scipy(BANDED, 250)
    A = A if known else A.map_blocks(sp.csr_array)
    C = A.T @ da.from_array(X, chunks=(250, -1))
    assert C.numblocks[0] > 1
    assert (steps(C).count("spmm-piece") < 3 * C.numblocks[0]) == known
    assert_close(C.compute(), BANDED.T @ X)


@pytest.mark.usefixtures("short_of_memory")
def test_a_chunk_that_fits_no_worker_is_named(client):
    A = dsp.from_scipy(SCATTERED, 100)
    with pytest.raises(
        ValueError, match=r"dense operand takes 0.95 MiB.*smaller chunks"
    ):
        A @ da.ones((N, 250), "f8", chunks=(500, -1))
    with pytest.raises(ValueError, match=r"the result takes .* than 781.25 kiB"):
        dsp.from_scipy(SCATTERED, -1) @ da.ones((N, 64), chunks=(10, -1))


@pytest.mark.slow
def test_a_real_limit_on_one_worker_process(tmp_path):
    rows, limit = 1 << 20, 900e6
    order = np.arange(rows)[::-1]
    A = dsp.from_scipy(sp.eye_array(rows, dtype="f4", format="csr")[order], rows // 64)
    B = zarr.create_array(
        tmp_path / "B.zarr",
        shape=(rows, 224),
        chunks=(rows // 64, 224),
        dtype="f4",
        fill_value=1,
    )
    B[:5] = 3
    assert B.nbytes > limit
    settings = {"threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=1, memory_limit=limit, **settings) as client:
        workers = set(client.nthreads())
        sums = (A @ da.from_zarr(B)).sum(axis=1).compute()
        assert set(client.nthreads()) == workers
    np.testing.assert_array_equal(sums, np.where(order < 5, 672, 224))
