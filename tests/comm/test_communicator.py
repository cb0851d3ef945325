"""Who talks to whom in a loop, over what, and how a disagreement comes to light."""

import operator
import socket
import time
from collections import Counter

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from distributed import Client, LocalCluster
from hypothesis import given
from hypothesis import strategies as st

import dask_distspmm as dsp
from dask_distspmm.comm import communicator, transport
from dask_distspmm.comm.communicator import Communicator
from dask_distspmm.runtime.spmd.share import context_of
from tests.helpers import assert_close, dense, tiled
from tests.runtime.test_options import hubs

LOCAL = {"processes": False, "dashboard_address": "127.0.0.1:0", "silence_logs": 50}


def grid(height, width):
    def line(n):
        return sp.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(n, n))

    return sp.csr_array(sp.kronsum(line(width), line(height)))


@pytest.fixture
def messages(monkeypatch):
    """Count the sends of this process's workers, by sender, receiver and collective."""
    counts, send = Counter(), Communicator.send

    def counted(self, peer, array):
        counts[self.rank, peer, self.history[1][-1].partition(",")[0]] += 1
        send(self, peer, array)

    monkeypatch.setattr(Communicator, "send", counted)
    return counts


@pytest.mark.slow
def test_64_ranks_on_a_mesh_talk_to_their_neighbours(messages):
    def hops(A, x):
        for _ in range(10):
            x = A @ x
        return x, A.allreduce(A.rank)

    M, x = grid(256, 8) / 4, dense(2048)
    expected = np.linalg.matrix_power(M.toarray(), 10) @ x
    with Client(n_workers=64, threads_per_worker=1, memory_limit=0, **LOCAL):
        A = dsp.prepare(M, chunks=32)
        for nodes in (64, 8):
            messages.clear()
            topology = dsp.Topology(nodes, 64 // nodes)
            with dask.config.set(
                {"distspmm.topology": topology, "distspmm.move": "auto"}
            ):
                found, total = dsp.spmd(hops, A, tiled(x, 32))
            assert_close(found.compute(), expected, scale=10)
            assert total == sum(range(64))
            rows = {k[:2]: n for k, n in messages.items() if k[2] == "is at A @ X"}
            lasts = range(64 // nodes - 1, 63, 64 // nodes)
            assert rows == {p: 10 for r in lasts for p in [(r, r + 1), (r + 1, r)]}
            rounds = Counter(k[0] for k in messages.elements() if "allreduce" in k[2])
            assert list(rounds.values()) == [np.log2(nodes)] * nodes


@given(st.lists(st.integers(1, 3), min_size=1, max_size=20))
def test_every_group_hears_of_all_in_logarithmic_rounds(sizes):
    ends = np.cumsum(sizes).tolist()
    groups = [range(end - size, end) for size, end in zip(sizes, ends, strict=True)]
    known = {group[0]: set(group) for group in groups}
    plans = {first: communicator._rounds(first, groups) for first in known}
    assert {len(plan) for plan in plans.values()} == {int(np.ceil(np.log2(len(sizes))))}
    for rounds in zip(*plans.values(), strict=True):
        now, before = dict(zip(plans, rounds, strict=True)), dict(known)
        for rank, (receiver, sent, _, _) in now.items():
            assert set(sent) <= before[rank]
            assert (now[receiver][2], now[receiver][3].tolist()) == (
                rank,
                sent.tolist(),
            )
            known[receiver] = known[receiver] | set(sent)
    assert all(rows == set(range(ends[-1])) for rows in known.values())


@pytest.fixture(scope="module")
def _four_nodes():
    with LocalCluster(n_workers=4, threads_per_worker=1, **LOCAL) as cluster:
        yield cluster


@pytest.fixture
def four_nodes(_four_nodes):
    with (
        Client(_four_nodes),
        dask.config.set({"distspmm.topology": dsp.Topology(4, 1)}),
    ):
        yield


@pytest.mark.usefixtures("four_nodes")
@pytest.mark.parametrize("pattern", ["diagonal", "triangular", "mesh"])
@pytest.mark.parametrize("fault", ["another", "one more", "one fewer"])
def test_ranks_that_disagree_though_they_never_talk(pattern, fault):
    def hops(A, x):
        count = 5 + (A.rank == 2) * {"one more": 1, "one fewer": -1}.get(fault, 0)
        for n in range(count):
            x = (A.T if (fault, A.rank, n) == ("another", 2, 3) else A) @ x
        return x

    M = {"diagonal": sp.eye_array(64), "triangular": sp.tril(grid(16, 4))}
    A = dsp.prepare(M.get(pattern, grid(16, 4)), chunks=16)
    words = {"another": "is at A.T @ Y", "one more": "is at A @ X"}
    with pytest.raises(
        RuntimeError, match=f"rank 2 {words.get(fault, 'has returned')}"
    ):
        dsp.spmd(hops, A, da.ones(64))


@pytest.mark.usefixtures("four_nodes")
def test_a_rank_that_is_only_slow_and_a_history_that_stays_short(monkeypatch):
    def hops(A, x):
        for n in range(50):
            time.sleep(1.3 * ((A.rank, n) == (1, 20)))
            x = A @ x
        return x, A.allreduce(len(context_of(A).comm.history[1]), "max")

    monkeypatch.setattr(communicator, "_LONGEST_HISTORY", 8)
    M, x = grid(16, 4) / 4, dense(64)
    found, longest = dsp.spmd(hops, M, tiled(x))
    assert longest <= 8
    assert_close(found.compute(), np.linalg.matrix_power(M.toarray(), 50) @ x, scale=10)


@pytest.mark.parametrize("way", ["tcp", "tls", "comm"])
def test_rows_of_any_size_over_any_connection(monkeypatch, way):
    """Also larger than any socket holds, both ways at once, and to a rank that is late."""

    def hops(A, X):
        found = []
        for width in (1, 30_000, 2):
            time.sleep(0.2 * A.rank)
            found.append((A @ np.tile(X, width))[:, -1:])
        (channel,) = context_of(A).comm.channels.values()
        connection = getattr(channel, "socket", None)
        option = getattr(socket, "TCP_USER_TIMEOUT", None)
        assert not (option and connection and connection.getsockopt(6, option))
        return np.hstack(found), [type(connection).__name__]

    if way == "tls":
        pytest.importorskip("cryptography", reason="it makes the certificates")
    if way == "comm":  # as for UCX
        monkeypatch.setattr(transport, "_channel_of", transport.CommChannel)
    settings = (
        {"protocol": "tls", "security": True} if way == "tls" else {"protocol": "tcp"}
    )
    M, X = hubs(200, 200), dense((200, 1))
    with (
        dask.config.set({"distspmm.topology": dsp.Topology(2, 1)}),
        Client(n_workers=2, host="127.0.0.1", **settings, **LOCAL),
    ):
        A = dsp.prepare(M)
        found, (kind,) = dsp.spmd(hops, A, tiled(X))
        assert_close(found.compute(), np.tile(M @ X, 3), scale=100)
        assert_close(dsp.spmd(operator.matmul, A, tiled(X)).compute(), M @ X, scale=100)
    assert kind == {"tcp": "socket", "tls": "SSLSocket", "comm": "NoneType"}[way]
