"""`update` gives SciPy's sum, and stays as small and as even as `prepare` would be."""

import dask
import numpy as np
import pytest
import scipy.sparse as sp
from distributed import Client, futures_of
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_distspmm as dsp
from dask_distspmm.ops import updating
from dask_distspmm.run.cluster.state import state_of
from tests.helpers import (
    assert_close,
    assert_same_entries,
    chunked,
    dense,
    matrix,
    put,
    tiled,
    with_duplicates,
)
from tests.waiting import task_count, until

M, X = matrix(60, 50, 0.2), dense((50, 3))


def entries(M, rows, columns, values):
    return sp.coo_array((np.asarray(values, M.dtype), (rows, columns)), M.shape)


def changes(M, count, rng, rows=None):
    """So many each of entries added, changed and removed."""
    old = M.tocoo()
    chosen = rng.choice(M.nnz, min(2 * count, M.nnz), replace=False)
    values = np.where(np.arange(len(chosen)) % 2, 1, -old.data[chosen])
    new = (
        rng.integers(length, size=count) for length in (rows or M.shape[0], M.shape[1])
    )
    return entries(M, old.row[chosen], old.col[chosen], values) + entries(
        M, *new, [2] * count
    )


def keys(A):
    return [future.key for future in futures_of(A)]


@pytest.mark.parametrize("form", ["coo", "duplicates", "lazy", "grid"])
def test_it_equals_scipy(backend, scheduler, form):
    delta = changes(
        M := sp.csr_array(matrix(60, 50, 0.2).ceil()), 20, np.random.default_rng(0)
    )
    given = {
        "coo": lambda: delta.tocoo(),
        "duplicates": lambda: with_duplicates(delta),
        "lazy": lambda: dsp.from_scipy(2 * delta, 7) / 2,
        "grid": lambda: chunked(delta, (25, 20), "csc_matrix"),
    }[form]()
    A = dsp.prepare(put(dsp.from_scipy(with_duplicates(M))), 15)
    changed = dsp.update(A, given)
    assert_same_entries(changed.compute(), M + delta)
    assert_close((changed @ tiled(X, 20)).compute(), (M + delta) @ X)
    assert_close((A @ tiled(X, 20)).compute(), M @ X)


@settings(max_examples=60)
@given(
    st.sampled_from([(1, 1), (0, 3), (3, 0), (9, 4), (20, 30)]),
    st.lists(st.sampled_from([0, 0.1, 1]), min_size=2, max_size=4),
    st.sampled_from([("i1", "i1"), ("f4", "f8"), ("?", "?"), ("c8", "i1")]),
    st.sampled_from([1, 4, "auto"]),
)
def test_any_changes(shape, densities, dtypes, chunks):
    def made(n, dtype):
        return matrix(*shape, densities[n], seed=n).sign().astype(dtype)

    expected = made(0, dtypes[0])
    expected.data[::5] = 0
    with dask.config.set(scheduler="sync"):
        A = dsp.prepare(expected, chunks)
        for n in range(1, len(densities)):
            A, expected = (
                dsp.update(A, made(n, dtypes[1])),
                expected + made(n, dtypes[1]),
            )
            assert_same_entries(A.compute(), expected)


def test_only_touched_blocks_and_routes_are_new(client):
    band = sp.csr_array(sp.eye_array(400))
    A, delta = dsp.prepare(band, 100), entries(band, [5], [399], [7])
    changed = dsp.update(A, delta)
    assert len(set(keys(A)) & set(keys(changed))) == 3
    old, new = (updating._known(x)[0].needs.values() for x in (A, changed))
    assert [a.key == b.key for a, b in zip(old, new, strict=True)] == [False, True]
    assert dsp.update(changed, band * 0 + band * 0) is changed
    x = tiled(dense((400, 2)), (100, -1)).persist()
    del A
    for move in ("rows", "sums"):
        C = dsp.matmul(changed, x, move=move, granularity="fine")
        assert_close(C.compute(), (band + delta) @ x.compute())
    looped = dsp.spmd(lambda A, x: A @ x, changed.persist(), x)
    assert_close(looped.compute(), (band + delta) @ x.compute())


def test_other_values_in_a_prepared_pattern(client):
    delta = entries(M, [0], [0], [1])
    assert_same_entries(
        dsp.update((0 * dsp.prepare(M)).persist(), delta).compute(), delta
    )


def test_many_updates_leave_few_tasks_and_even_blocks(client):
    rng, expected = np.random.default_rng(0), matrix(600, 600, 0.005)
    A, tasks = dsp.prepare(expected), []
    for n in range(60):
        delta = changes(expected, 2, rng) + changes(0 * expected, 60, rng, rows=100)
        A, expected = dsp.update(A, delta), expected + delta
        tasks += [task_count(client)]
        assert len(A.dask) == A.numblocks[0], n
    assert_same_entries(A.compute(), expected)
    sizes = np.diff(expected.indptr[np.cumsum([0, *A.chunks[0]])])
    assert sizes.max() < 1.25 * sizes.mean()
    assert max(tasks) < 100
    assert min(tasks[-10:]) < 15


def test_a_delta_made_from_the_matrix_is_forgotten_too(client, monkeypatch):
    monkeypatch.setattr(updating, "_REMEMBERED", 2)
    expected = matrix(40, 40, 0.5)
    first = entries(expected, [0], [0], [1])  # so that the blocks' ages differ
    A, expected = dsp.update(expected, first), expected + first
    for _ in range(5):  # the second and the fifth forget
        A, expected = dsp.update(A, -0.1 * A.T), expected - 0.1 * expected.T
    until(lambda: task_count(client) < 10)
    assert_close(A.compute().toarray(), expected.toarray())


@pytest.mark.parametrize("chunks", ["auto", 50])
def test_new_cuts_are_even_and_take_after_the_first(scheduler, chunks):
    expected = matrix(1000, 200, 0.02)
    first = A = dsp.prepare(expected, chunks)
    for n in range(1, 4):  # each crowds other rows
        crowded = (np.arange(1000) // 250 == n)[:, None]
        delta = sp.csr_array(matrix(1000, 200, 0.1 * 2**n, seed=n) * crowded)
        A, expected = dsp.update(A, delta), expected + delta
        sizes = np.diff(expected.indptr[np.cumsum([0, *A.chunks[0]])])
        assert sizes.max() < 1.5 * expected.nnz / first.numblocks[0]
        assert first.numblocks[0] <= A.numblocks[0] <= 2 * first.numblocks[0]
        assert chunks == "auto" or max(A.chunks[0]) <= chunks
    assert_same_entries(A.compute(), expected)


def test_blocks_go_home_after_dask_has_kept_their_copies_instead(client):
    def move(key, home, dask_scheduler):
        dask_scheduler.request_remove_replicas(home, [key], stimulus_id="test")

    A, step = dsp.prepare(M), sp.csr_array(np.ones(M.shape))
    for _ in range(updating._REMEMBERED):
        A = dsp.update(A, step)
    first = futures_of(A)[0]
    ((home,),) = client.who_has([first]).values()
    client.replicate([first])
    client.run_on_scheduler(move, first.key, home)
    until(
        lambda: (
            first.key not in client.run(lambda dask_worker: [*dask_worker.data])[home]
        )
    )
    assert_close((A := dsp.update(A, step)).sum().compute(), M.sum() + 9 * step.sum())
    assert len(set(state_of(client, keys(A)).homes.values())) == 2


@pytest.mark.slow
def test_a_lost_block_is_made_again_until_its_past_is_forgotten():
    local = {"dashboard_address": "127.0.0.1:0", "silence_logs": 60, "processes": False}
    step = sp.csr_array(np.ones(M.shape))
    with Client(n_workers=3, threads_per_worker=1, **local) as client:
        young = old = dsp.update(dsp.update(M, step), step)
        for _ in range(updating._REMEMBERED):
            old = dsp.update(old, step)
        (home,) = client.who_has(futures_of(old)[:1]).popitem()[1]
        (worker,) = (w for w in client.cluster.workers.values() if w.address == home)
        client.sync(worker.close)
        until(lambda: len(client.nthreads()) == 2)
        assert_same_entries(dsp.update(young, step).compute(), M + step + step + step)
        with pytest.raises(RuntimeError, match="last 8 updates are remembered"):
            old.compute()


def test_errors():
    A = dsp.prepare(M)
    for delta in (M.T, M[:59], sp.coo_array(np.ones(60)), dsp.from_scipy(M.T)):
        with pytest.raises(
            ValueError, match=r"delta has shape .* has shape \(60, 50\)"
        ):
            dsp.update(A, delta)
    for delta in (M.toarray(), 1, None):
        with pytest.raises(TypeError, match="delta must be a sparse matrix"):
            dsp.update(A, delta)
