"""`update` gives SciPy's sum, and stays as small and as even as `prepare` would be."""

import os
import signal

import dask
import numpy as np
import pytest
import scipy.sparse as sp
from distributed import Client, futures_of
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_distspmm as dsp
from dask_distspmm.array import update
from dask_distspmm.runtime.cluster.state import state_of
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


def plus(M, delta):
    """SciPy's sum, but with every entry of either that hasn't cancelled."""
    stored, total = np.zeros(M.shape, bool), (M + delta).toarray()
    for term in (M, delta):
        stored[term.tocoo().coords] = True
    stored &= (total != 0) | (delta.toarray() == 0)
    return sp.csr_array((total[stored], stored.nonzero()), M.shape)


def keys(A):
    return [future.key for future in futures_of(A)]


def lose(client, A):
    """As if the workers that hold it had died."""

    def drop(keys, dask_scheduler):
        dask_scheduler.transitions(dict.fromkeys(keys, "released"), "test")

    client.run_on_scheduler(drop, keys(A))


def remembered(keys, dask_scheduler):
    recipes = [dask_scheduler.tasks[key].run_spec.args[0] for key in keys]
    return sum(len(patch.places) for recipe in recipes for patch in recipe.patches)


@pytest.mark.parametrize("form", ["coo", "duplicates", "lazy", "grid"])
def test_it_equals_scipy(backend, scheduler, form):
    M = sp.csr_array(np.ceil(matrix(60, 50, 0.2).toarray()))
    delta = changes(M, 20, np.random.default_rng(0))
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
            delta = made(n, dtypes[1])
            delta.data[n::7] = 0
            A, expected = dsp.update(A, delta), plus(expected, delta)
            assert_same_entries(A.compute(), expected)


def test_only_touched_blocks_and_routes_are_new(client):
    band = sp.csr_array(sp.eye_array(400))
    A, delta = dsp.prepare(band, 100), entries(band, [5], [399], [7])
    changed = dsp.update(A, delta)
    assert len(set(keys(A)) & set(keys(changed))) == 3
    old, new = (update._known(x)[0].needs.values() for x in (A, changed))
    assert [a.key == b.key for a, b in zip(old, new, strict=True)] == [False, True]
    assert dsp.update(changed, band * 0 + band * 0).name == changed.name
    x = tiled(dense((400, 2)), (100, -1)).persist()
    del A
    for move in ("rows", "sums"):
        C = dsp.matmul(changed, x, move=move, granularity="fine")
        assert_close(C.compute(), (band + delta) @ x.compute())
    looped = dsp.spmd(lambda A, x: A @ x, changed.persist(), x)
    assert_close(looped.compute(), (band + delta) @ x.compute())


def test_other_values_in_a_prepared_pattern(client):
    delta = entries(M, [0], [0], [1])
    changed = dsp.update((0 * dsp.prepare(M)).persist(), delta)
    assert_same_entries(changed.compute(), plus(0 * M, delta))


def test_duplicates_that_cancel_leave_no_entry(scheduler):
    def row(columns, values):
        return sp.csr_array((values, columns, [0, len(values)]), (1, 6))

    A = dsp.prepare(row([0, 0, 1, 1, 2], [1.0, -1, 0, 0, 0]))
    changed = dsp.update(A, row([2, 2, 3, 3, 4, 4], [1.0, -1, 1, -1, 0, 0]))
    assert_same_entries(changed.compute(), row([1, 2, 4], [0.0, 0, 0]))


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
    assert max(tasks) < 50
    assert (
        max(client.run(lambda dask_worker: len(dask_worker.state.tasks)).values()) < 20
    )
    lose(client, A)
    assert_same_entries(A.compute(), expected)


def test_a_delta_made_from_the_matrix_is_forgotten_too(client):
    expected = matrix(40, 40, 0.5)
    A = dsp.prepare(expected)
    before = task_count(client)
    for _ in range(5):
        A, expected = dsp.update(A, -0.1 * A.T), expected - 0.1 * expected.T
    until(lambda: task_count(client) <= before + A.numblocks[0])
    lose(client, A)
    assert_close(A.compute().toarray(), expected.toarray())


@pytest.mark.parametrize("chunks", ["auto", 50])
def test_new_cuts_are_even_and_take_after_the_first(scheduler, chunks):
    expected = matrix(1000, 200, 0.02)
    first = A = dsp.prepare(expected, chunks)
    for n in range(1, 4):  # each crowds other rows
        crowded = (np.arange(1000) // 250 == n)[:, None]
        delta = sp.csr_array(matrix(1000, 200, 0.1 * 2**n, seed=n).toarray() * crowded)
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
    for _ in range(8):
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


@settings(max_examples=12)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["few", "crowd", "undo", "lazy", "large", "cast", "lose"]),
            st.integers(0, 99),
        ),
        min_size=3,
        max_size=10,
    )
)
def test_a_lost_matrix_is_made_again_to_the_bit_after_any_updates(
    client, monkeypatch, history
):
    monkeypatch.setattr(update, "_MOST_LAZY", 0)
    monkeypatch.setattr(update, "_MOST_LAZY_EACH", 1000)
    first = matrix(200, 120, 0.03, "f4")
    A = dsp.prepare(with_duplicates(first), 40)
    for step, seed in history:
        rng, now = np.random.default_rng(seed), A.compute()
        crowded = (np.arange(200) // 50 == seed % 4)[:, None]
        deltas = {
            "few": changes(first, 5, rng),
            "crowd": sp.csr_array(
                matrix(200, 120, 0.5, "f4", seed).toarray() * crowded
            ),
            "undo": sp.csr_array(-now.multiply(crowded).toarray()),
            "lazy": dsp.from_scipy(changes(first, 5, rng), 70) / np.float32(3),
            "large": dsp.from_scipy(matrix(200, 120, 1, "f4", seed)),
            "cast": matrix(200, 120, 0.001, "f8", seed),
        }
        if step == "lose":
            lose(client, A)
        else:
            A = dsp.update(A, deltas[step])
    before = A.compute()
    lose(client, A)
    after = A.compute()
    for part in ("indptr", "indices", "data"):
        np.testing.assert_array_equal(getattr(after, part), getattr(before, part))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_lazy_delta_need_not_be_readable_again(client, tmp_path, dtype):
    expected = matrix(300, 300, 0.01, "f4")
    A = dsp.prepare(expected)
    for batch in (matrix(300, 300, 0.5, dtype, seed) for seed in range(2)):
        dsp.to_zarr(dsp.from_scipy(batch), tmp_path / "batch.zarr", overwrite=True)
        A, expected = dsp.update(A, dsp.read(tmp_path / "batch.zarr")), expected + batch
    lose(client, A)
    assert_same_entries(A.compute(), expected)


def test_entries_that_came_and_went_are_not_remembered(client):
    A, window = dsp.prepare(band := sp.csr_array(sp.eye_array(1000))), []
    for n in range(40):
        window.append(entries(band, range(0, 1000, 100), [n + 1] * 10, [1] * 10))
        A = dsp.update(A, window[-1] - window.pop(0) if n > 1 else window[-1])
    assert client.run_on_scheduler(remembered, keys(A)) <= 3 * 20
    lose(client, A)
    assert_same_entries(A.compute(), band + sum(window))


@pytest.mark.slow
@pytest.mark.parametrize("leaving", ["one is killed", "all but one retire", "all go"])
def test_every_version_outlives_its_workers(leaving):
    local = {"dashboard_address": "127.0.0.1:0", "silence_logs": 60}
    rng = np.random.default_rng(0)
    with Client(n_workers=3, threads_per_worker=1, **local) as client:
        A, expected, kept = dsp.prepare(M), M, []
        for n in range(30):
            delta = changes(expected, 3, rng)
            A, expected = dsp.update(A, delta), expected + delta
            kept += [(A, expected)] * (n % 10 == 9)
        if leaving == "one is killed":
            os.kill(min(client.run(os.getpid).values()), signal.SIGKILL)
        else:
            client.cluster.scale(int(leaving != "all go"))
            until(lambda: len(client.nthreads()) == (leaving != "all go"))
            client.cluster.scale(1)
        for A, expected in kept:
            assert_same_entries(dsp.update(A, M).compute(), expected + M)
            assert_close((A @ X).compute(), expected @ X)
        client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.validate_state())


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
