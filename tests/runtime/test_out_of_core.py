"""Products that don't fit. Most tests configure a limit that nothing enforces."""

import collections
import errno
import gc
import re
import subprocess
import sys
import time
import weakref
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
import zarr
from distributed import Client, Status, WorkerPlugin, wait
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_distspmm as dsp
from dask_distspmm.runtime import layer
from dask_distspmm.runtime.out_of_core import cache
from dask_distspmm.runtime.out_of_core.cache import Cache
from tests.helpers import (
    assert_close,
    assert_product,
    chunked,
    dense,
    fitting,
    lazily,
    put,
    steps,
)
from tests.runtime.test_options import cases
from tests.waiting import until

N = 4000
X = dense((N, 32), "f4")  # 512 kB
SCATTERED = sp.random_array((N, N), density=8 / N, format="csr", dtype="f4", rng=0)
BANDED = sp.diags_array(
    [1, 2, 3], offsets=[-30, 0, 9], shape=(N, N), dtype="f4"
).tocsr()
BOTH = pytest.mark.parametrize("M", [SCATTERED, BANDED], ids=["scattered", "banded"])
#: A memory limit in bytes, of which the planner uses 15%.
LIMIT = 1_600_000


@pytest.fixture(autouse=True)
def short_of_memory(tmp_path):
    folder = str(tmp_path / "cache")
    with dask.config.set({"distspmm.memory": LIMIT, "temporary-directory": folder}):
        yield


def stores(folder, M):
    dsp.to_zarr(dsp.from_scipy(M, 200), folder / "A.zarr")
    da.from_array(X, chunks=(200, -1)).to_zarr(folder / "B.zarr")
    return dsp.read(folder / "A.zarr"), da.from_zarr(folder / "B.zarr")


def lazy(values=X, chunks=(200, -1)):
    return lazily(da.from_array(values, chunks=chunks))


def choices(A, B, **options):
    return {name: c.value for name, c in dsp.plan(A, B, **options).choices.items()}


def files_in(tmp_path):
    return list((tmp_path / "cache").glob("*/*/distspmm-*"))


def cached(dask_worker):
    files = list(Path(dask_worker.local_directory).glob("distspmm-*"))
    return len(files) + len(Cache.of(dask_worker).entries)


@pytest.mark.filterwarnings("ignore:placement=.hsdma. needs")
@given(cases(), st.integers(4_096, 30_000), st.booleans())
@settings(max_examples=30)
def test_any_options_in_little_memory(scheduler, case, limit, unread):
    operands, options, expected = case
    with dask.config.set({"distspmm.memory": fitting(limit, *operands())}):
        left, right = (lazily(x) if unread else x for x in operands())
        assert_close(dsp.matmul(left, right, **options).compute(), *expected)


@BOTH
@pytest.mark.parametrize("transposed", [False, True])
def test_streams_on_any_scheduler_and_backend(
    scheduler, backend, tmp_path, M, transposed
):
    A, B = (put(x) for x in stores(tmp_path, M))
    A, M = (A.T, M.T) if transposed else (A, M)
    assert choices(A, B)["cache"] == "disk"
    assert_product(A @ B, M @ X, abs(M) @ abs(X))


@pytest.mark.parametrize("axes", ["vector", "panels", "left", "3-d"])
def test_any_dense_operand_passes_through_the_cache(scheduler, axes):
    A, Y = dsp.from_scipy(SCATTERED, 500), X.reshape(N, 4, 8).transpose(1, 0, 2)
    with dask.config.set({"distspmm.memory": 200_000 if axes == "vector" else LIMIT}):
        C, expected = {
            "vector": lambda: (
                A @ lazy(np.float64(X[:, 0]), 500),
                SCATTERED @ np.float64(X[:, 0]),
            ),
            "panels": lambda: (A @ lazy(X, (500, 20)), SCATTERED @ X),
            "left": lambda: (lazy(X.T, (-1, 500)) @ A.T, X.T @ SCATTERED.T),
            "3-d": lambda: (
                A @ lazy(Y, (3, 500, -1)),
                np.stack([SCATTERED @ y for y in Y]),
            ),
        }[axes]()
    assert_product(C, expected, 20)


def test_a_grid_of_blocks_with_repeated_entries(scheduler):
    A = lazily(chunked(SCATTERED, (500, 1500), "coo_array"))
    assert_product(A @ lazy(), SCATTERED @ X, 20)
    # Added up as int8 before the product, these would wrap around.
    twice = sp.csr_array(
        (np.full(2 * N, 100, "i1"), np.arange(N).repeat(2), np.arange(N + 1) * 2)
    )
    C = dsp.from_scipy(twice, 200).T @ lazy()
    assert "spmm-regroup" in steps(C)
    assert_product(C, 200 * X, 200 * abs(X))


@pytest.mark.slow
def test_other_processes_and_clusters_get_values_and_not_names(two_workers, tmp_path):
    A, B = stores(tmp_path, SCATTERED)
    for where in ("processes", two_workers):
        for C, M in ((A @ B, SCATTERED), (A.T @ B, SCATTERED.T)):
            assert_close(C.compute(scheduler=where, num_workers=1), M @ X, 20)


class Peak(WorkerPlugin):
    name = "peak"

    def setup(self, worker):
        self.worker, self.bytes = worker, 0

    def transition(self, *args, **kwargs):
        kept = sum(Cache.of(self.worker).sizes[0].copy().values())
        self.bytes = max(self.bytes, self.worker.state.nbytes + kept)


@BOTH
def test_from_zarr_to_zarr_no_operand_is_held_and_each_is_read_once(
    client, tmp_path, M
):
    A, B = stores(tmp_path, M)
    C = A @ B
    client.register_plugin(Peak())
    C.to_zarr(tmp_path / "C.zarr")
    peaks = client.run(lambda dask_worker: dask_worker.plugins["peak"].bytes)
    client.unregister_worker_plugin("peak")
    assert_close(zarr.open_array(tmp_path / "C.zarr")[:], M @ X)
    assert max(peaks.values()) < 0.6 * X.nbytes
    report = dsp.reports(client)[-1]
    planned, measured = report.planned, report.measured
    assert planned.choices["rounds"].value > 1
    assert planned.bytes_read == measured.bytes_read == X.nbytes + 8 * M.nnz + 4 * N
    assert planned.bytes_within_nodes == measured.bytes_within_nodes
    if M is SCATTERED:
        assert 0.7 < measured.bytes_from_cache / planned.bytes_from_cache < 1.1
    until(lambda: not any(client.run(cached).values()))


@pytest.mark.usefixtures("unfused")
def test_a_product_in_memory_reports_what_it_reads(client):
    with dask.config.set({"distspmm.memory": "auto"}):
        A, B = dsp.prepare(SCATTERED), lazy(X, (2000, -1))
        (A @ (A @ B)).compute()
        wait(B := B.persist())
        (A @ B).compute()
    for report, size in zip(
        dsp.reports(client)[-3:], [X.nbytes, X.nbytes, 0], strict=True
    ):
        assert report.planned.bytes_read == report.measured.bytes_read == size
        assert report.planned.bytes_from_cache == report.measured.bytes_from_cache == 0


def test_each_chunk_is_made_once_and_no_file_is_left(tmp_path):
    made, files = collections.Counter(), []

    def counted(chunk, name, block_id):
        made[name, block_id] += 1
        files.extend(files_in(tmp_path))
        return chunk

    A, B = (
        x.map_blocks(counted, name, meta=x._meta)
        for x, name in ((dsp.from_scipy(SCATTERED, 200), "A"), (lazy(), "B"))
    )
    assert_close((A.T @ (A @ B)).compute(), SCATTERED.T @ (SCATTERED @ X), 100)
    assert (len(made), set(made.values())) == (40, {1})
    gc.collect()
    assert files
    assert not files_in(tmp_path)


@pytest.mark.slow
def test_the_files_of_a_killed_process_are_cleared_by_the_next(tmp_path):
    program = (
        "import os, sys, dask, numpy;"
        "from dask_distspmm.runtime.out_of_core.cache import current_cache;"
        "dask.config.set({'temporary-directory': sys.argv[1]});"
        "kept = current_cache().keep(numpy.ones(9), 0); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "cache"], check=True)
    (left,) = files_in(tmp_path)
    assert_product(dsp.from_scipy(SCATTERED, 200) @ lazy(), SCATTERED @ X, 20)
    assert not left.exists()


def test_batches_are_large_only_where_that_spares_reading(tmp_path):
    rounds = {}
    for name, M in {"scattered": SCATTERED, "banded": BANDED}.items():
        rounds[name] = choices(*stores(tmp_path / name, M))["rounds"]
    assert rounds["scattered"] < rounds["banded"]


def test_the_plan_says_what_memory_has_overruled(client, tmp_path):
    A, B = stores(tmp_path, SCATTERED)
    found = dsp.plan(A, B, move="sums", granularity="coarse").choices
    assert (found["move"].value, found["granularity"].value) == ("rows", "fine")
    assert "Memory is short" in found["move"].reason
    assert "made once" in found["cache"].reason


def test_a_slice_of_a_stream_computes_only_its_own_batch(client, tmp_path):
    A, B = stores(tmp_path, BANDED)
    assert_close((A @ B)[-10:].compute(), (BANDED @ X)[-10:])
    report = dsp.reports(client)[-1]
    assert report.measured.bytes_read < report.planned.bytes_read / 3


@BOTH
@pytest.mark.slow
def test_a_chain_of_streams_gives_the_same_bits_each_time(
    client, tmp_path, monkeypatch, M
):
    monkeypatch.setattr(layer, "_EDGES", 0)  # so that there are directories
    A, B = stores(tmp_path, M)
    for operand in (A, lazily(A)):
        C = operand.T @ (operand @ (B + 1))
        first, second = (client.compute(C).result(120) for _ in range(2))
        assert_close(first, M.T @ (M @ (X + 1)), 200)
        np.testing.assert_array_equal(first, second)


def test_a_transposed_product_too_large_for_one_chunk_gets_several():
    heavy = sp.csr_array(
        sp.hstack([sp.csr_array(np.ones((N, 20), "f4")), SCATTERED[:, 20:]])
    )
    C = dsp.from_scipy(heavy, 200).T @ lazy()
    assert C.chunks[0][0] < 20 < C.chunksize[0] < N / 10
    assert_close(C.compute(), heavy.T @ X, abs(heavy.T) @ abs(X))


def test_column_blocks_too_tall_for_one_chunk_get_several(scheduler):
    for A in (
        dsp.from_scipy(SCATTERED, (-1, 200)),
        chunked(SCATTERED, (-1, 200), "csc_array"),
    ):
        C = A @ lazy()
        assert C.chunksize[0] < N / 10
        assert_product(C, SCATTERED @ X, 20)


def test_a_regrouped_product_is_planned_for_an_imagined_cluster():
    A = dsp.from_scipy(SCATTERED, 200)
    assert choices(A.T, lazy(), topology=dsp.Topology(2, 2))["cache"] == "disk"


def test_a_result_that_could_be_reduced_but_not_stored_gets_a_warning():
    with pytest.warns(UserWarning, match=r"no room to store .* pass chunks=\d+"):
        C = dsp.from_scipy(SCATTERED, -1) @ da.ones(
            (N, 34), dtype="f4", chunks=(50, -1)
        )
    assert_close(C.sum().compute(), 34 * SCATTERED.sum())


def test_one_row_that_fits_no_worker():
    M = sp.csr_array(np.ones((1, 200_000), "f4"))
    x = da.ones(200_000, dtype="f4", chunks=1000)
    with pytest.raises(ValueError, match=r"one row or column, so .* both axes"):
        dsp.from_scipy(M) @ x
    assert (dsp.from_scipy(M, (1, 2000)) @ x).compute() == [200_000]


def test_blocks_heavier_than_guessed_are_multiplied_a_few_at_a_time(monkeypatch):
    admitted, real = [], cache.Cache.admitting
    monkeypatch.setattr(
        cache.Cache, "admitting", lambda *a: admitted.append(a[1]) or real(*a)
    )
    M = sp.random_array((N, N), density=100 / N, format="csr", dtype="f4", rng=0)
    C = lazily(dsp.from_scipy(M, 50)) @ lazy()
    assert steps(C).count("spmm-run") < 20
    assert_close(C.compute(), M @ X, abs(M) @ abs(X))
    assert max(admitted) < 0.15 * LIMIT


def test_a_chunk_that_fits_no_worker_is_refused_with_advice_that_works(
    scheduler, tmp_path
):
    A = dsp.from_scipy(SCATTERED, 100)
    with pytest.raises(ValueError, match=r"dense operand takes 1.91 MiB.*of 4 rows"):
        A @ da.ones((N, 500), "f8", chunks=(500, -1))
    B = da.ones((N, 64), chunks=(100, -1))
    dsp.to_zarr(tall := dsp.from_scipy(SCATTERED, -1), tmp_path / "A.zarr")
    with pytest.raises(ValueError, match=r"the result takes .* 1.53 MiB") as error:
        tall @ B
    rows = int(re.search(r"chunks=(\d+)", str(error.value))[1])
    expected = SCATTERED @ np.ones(B.shape)
    for cut in (
        dsp.read(tmp_path / "A.zarr", chunks=rows),
        dsp.prepare(tall, chunks=rows),
    ):
        assert cut.chunksize[0] == rows
        assert_close((cut @ B)[:rows].compute(), expected[:rows])


@pytest.mark.parametrize("value", ["lots", 8, -1, True, [1]])
def test_a_budget_that_is_no_size(value):
    with (
        dask.config.set({"distspmm.memory": value}),
        pytest.raises(ValueError, match=r'distspmm.memory must be "auto" or a size'),
    ):
        dsp.matmul(BANDED, X)


def test_without_a_cluster_the_budget_is_a_share_of_the_machine():
    rows = 1 << 22
    A = dsp.from_scipy(sp.eye_array(rows, format="csr"), 1 << 12)
    with dask.config.set({"distspmm.memory": "auto"}):
        for columns, level in ((1, "memory"), (1 << 15, "disk")):  # 1 TiB
            B = da.empty((rows, columns), chunks=(1 << 12, -1))
            assert choices(A, B)["cache"] == level


def test_a_full_cache_names_its_disk(tmp_path, monkeypatch):
    def full(descriptor, mode):
        open(descriptor, mode).close()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(cache, "open", full, raising=False)
    with pytest.raises(
        OSError, match=r"No space .*cache.*: .*temporary-directory"
    ) as error:
        (dsp.from_scipy(SCATTERED, 200) @ lazy()).compute()
    assert error.value.errno == errno.ENOSPC
    until(lambda: not files_in(tmp_path))


def test_paused_workers_still_have_their_limits():
    def pause(dask_worker):
        dask_worker.status = Status.paused

    settings = {"processes": False, "dashboard_address": "127.0.0.1:0"}
    with (
        dask.config.set(
            {"distspmm.memory": "auto", "distributed.worker.memory.pause": False}
        ),
        Client(n_workers=2, memory_limit="2GB", **settings) as client,
    ):
        client.run(pause)
        until(lambda: not client.cluster.scheduler.running)
        found = dsp.plan(
            dsp.from_scipy(BANDED, 10), da.empty((N, 10**5), chunks=(10, -1))
        )
    assert (found.topology.workers, found.choices["cache"].value) == (2, "disk")


def test_a_cache_outlasts_the_spilling_of_its_names(client, tmp_path):
    def spill(dask_worker):
        while dask_worker.data.fast:
            dask_worker.data.evict()

    A, B = stores(tmp_path, SCATTERED)
    result = client.compute(A.T @ B)
    while not result.done():
        client.run(spill)
        time.sleep(0.02)
    assert_close(result.result(), SCATTERED.T @ X, 20)


@pytest.mark.slow
@pytest.mark.parametrize("transposed", [False, True])
def test_a_real_limit_on_one_worker_process(tmp_path, transposed):
    rows, limit = 1 << 20, 900e6
    order = np.arange(rows)[::-1]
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
    with (
        dask.config.set({"distspmm.memory": "auto"}),
        Client(n_workers=1, memory_limit=limit, **settings) as client,
    ):
        workers = set(client.nthreads())
        A = dsp.from_scipy(sp.eye_array(rows, dtype="f4", format="csr")[order])
        sums = ((A.T if transposed else A) @ da.from_zarr(B)).sum(axis=1).compute()
        assert set(client.nthreads()) == workers
        report = dsp.reports(client)[-1]
    assert 0.5 < report.measured.peak_memory / report.planned.peak_memory < 1.3
    np.testing.assert_array_equal(sums, np.where(order < 5, 672, 224))


def test_what_waits_around_a_product_goes_to_disk_with_no_cluster(tmp_path):
    values, alive, most = dense((N, 128), "f4"), [], [0]

    def make(block_id):
        tile = values[200 * block_id[0] :][:200].copy()  # 100 kB of 2 MB
        alive.append(weakref.ref(tile))
        most[0] = max(most[0], sum(each() is not None for each in alive))
        return tile

    B = da.map_blocks(make, chunks=((200,) * 20, (128,)), meta=values)
    A, expected = dsp.from_scipy(SCATTERED, 200), SCATTERED @ values
    for lazy_result, result in [
        (A @ B + B, expected + values),
        (A @ (B - B.mean(0)), SCATTERED @ (values - values.mean(0))),
    ]:
        found = lazy_result.max(axis=1).compute(scheduler="sync")
        assert_close(found, result.max(axis=1), scale=100)
    assert (len(alive), most[0] < 8) == (40, True)
    gc.collect()
    assert not files_in(tmp_path)

    (B - B.mean(0)).max().compute(scheduler="sync")  # which is none of our business
    assert most[0] == 20


@pytest.mark.parametrize("way", ["A @ x", "A.T @ x", "sddmm"])
def test_no_task_reads_more_of_a_prepared_matrix_than_fits(client, way):
    M = sp.random_array((N, N), density=0.02, format="csr", rng=0)  # 3.8 MB
    A, x = dsp.prepare(M, 50), X[:, :1].astype("f8")
    C, expected = {
        "A @ x": lambda: (A @ x, M @ x),
        "A.T @ x": lambda: (A.T @ x, M.T @ x),
        "sddmm": lambda: (dsp.sddmm(A, x, x), M.multiply(x).multiply(x.T)),
    }[way]()
    reads = [
        sum(key[0] == A.name for key in getattr(task, "dependencies", ()))
        for task in C.dask.layers[C.name].values()
    ]
    assert 0 < max(reads) * M.data.nbytes * 1.5 / A.numblocks[0] < LIMIT / 4
    assert_close(C.sum(axis=1).compute(), expected.sum(axis=1), scale=100)


def _ones(block_id):
    """A block of 24 MiB."""
    columns = np.tile(np.arange(128, dtype="i4") * 4096 + block_id[0], 1 << 14)
    indptr = np.arange(0, len(columns) + 1, 128, dtype="i4")
    return sp.csr_array((np.ones(len(columns)), columns, indptr), (1 << 14, 1 << 19))


@pytest.mark.slow
def test_a_prepared_matrix_larger_than_its_workers():
    chunks = ((1 << 14,) * 64, (1 << 19,))
    A = dsp.asarray(da.map_blocks(_ones, chunks=chunks, meta=sp.csr_array((0, 0))))
    local = {"dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        dask.config.set({"distspmm.memory": "auto"}),
        Client(n_workers=2, threads_per_worker=1, memory_limit="700MiB", **local) as c,
    ):
        workers, A = set(c.nthreads()), dsp.prepare(A)
        assert ((A @ da.ones(1 << 19)) == 128).all().compute()
        assert (A.T @ da.ones(1 << 20)).sum().compute() == 128 << 20
        assert set(c.nthreads()) == workers
