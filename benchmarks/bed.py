"""A two-tier network on one Linux machine: real Dask processes in network namespaces.

The calling program runs again in namespaces of its own, as the first process there, so
that however it ends the kernel removes every process, link and namespace. It holds the
scheduler and a bridge. Each node is joined to the bridge by a veth pair, whose two ends
are limited by a token bucket; workers of one node talk over its loopback.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from distributed import Client

_INSIDE = "DISTSPMM_BED"
_HUB = "10.77.0.254"
#: A prefix for a node's command that looks for network interfaces in /sys, as UCX does.
OWN_DEVICES = (
    "unshare",
    "--mount",
    "sh",
    "-c",
    'mount -t sysfs - /sys && exec "$@"',
    "-",
)


def unavailable() -> str | None:
    """Why the bed can't be made here, if so."""
    for program in ("unshare", "nsenter", "ip", "tc"):
        if not shutil.which(program):
            return f"the test bed needs {program}, from Linux's util-linux or iproute2"
    probe = subprocess.run([*_unshare(), "true"], capture_output=True, text=True)
    return f"namespaces can't be made: {probe.stderr}" if probe.returncode else None


def _unshare() -> list[str]:
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    return ["unshare", *as_root, "--net", "--pid", "--mount-proc", "--kill-child"]


def enter() -> None:
    """Start this program again inside the namespaces, unless it is there."""
    if os.environ.get(_INSIDE) and os.getpid() == 1:
        return
    if reason := unavailable():
        sys.exit(reason)
    command = [*_unshare(), sys.executable, *sys.orig_argv[1:]]
    os.execvpe(command[0], command, {**os.environ, _INSIDE: "1"})


def _run(command: str, *prefix: str) -> str:
    words = [*prefix, *command.split()]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


class Bed:
    def __init__(self, nodes: int) -> None:
        if os.getpid() != 1:
            raise RuntimeError(
                "call enter() first, so that the real network is left alone"
            )
        _run("ip link set lo up")
        _run("ip link add hub type bridge")
        _run(f"ip address add {_HUB}/24 dev hub")
        _run("ip link set hub up")
        #: For each node, the words that run a command on it.
        self.on: list[list[str]] = []
        for n in range(nodes):
            holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
            while os.readlink(f"/proc/{holder.pid}/ns/net") == os.readlink(
                "/proc/1/ns/net"
            ):
                time.sleep(0.01)
            self.on.append(["nsenter", "--target", str(holder.pid), "--net"])
            _run(f"ip link add node{n} type veth peer name uplink netns {holder.pid}")
            _run(f"ip link set node{n} master hub up")
            _run(f"ip address add 10.77.0.{n + 1}/24 dev uplink", *self.on[n])
            _run("ip link set uplink up", *self.on[n])
            _run("ip link set lo up", *self.on[n])

    def limit(self, megabits: float | None) -> None:
        """Each node's rate in each direction; None for no limit."""
        queue = (
            f"tbf rate {megabits}mbit burst 512kb latency 50ms" if megabits else "pfifo"
        )
        for n, prefix in enumerate(self.on):
            _run(f"tc qdisc replace dev node{n} root {queue}")
            _run(f"tc qdisc replace dev uplink root {queue}", *prefix)

    def bytes_sent(self) -> int:
        """The bytes that all nodes have sent so far, as their interfaces count them."""
        links = json.loads(_run("ip -json -statistics link show type veth"))
        return sum(link["stats64"]["rx"]["bytes"] for link in links)

    @contextlib.contextmanager
    def cluster(self, workers_per_node: int) -> Iterator[Client]:
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            log = stack.enter_context(Path(folder, "log").open("w+"))
            # So that workers can import the benchmarks' functions, as local ones can.
            paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
            env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}

            def start(words: str, *prefix: str) -> None:
                command = [*prefix, sys.executable, "-m", "dask", *words.split()]
                process = subprocess.Popen(
                    command, stdout=log, stderr=log, cwd=folder, env=env
                )
                stack.callback(process.wait)
                stack.callback(process.kill)

            address = f"tcp://{_HUB}:8786"
            start(f"scheduler --host {address} --dashboard-address 127.0.0.1:0")
            for n, prefix in enumerate(self.on):
                for _ in range(workers_per_node):
                    start(
                        f"worker {address} --host 10.77.0.{n + 1} --nthreads 1 --no-nanny "
                        "--no-dashboard --memory-limit 0 --local-directory .",
                        *prefix,
                    )
            try:
                client = stack.enter_context(Client(address, timeout=60))
                client.wait_for_workers(workers_per_node * len(self.on), timeout=60)
            except OSError:
                print(Path(log.name).read_text(), file=sys.stderr)
                raise
            yield client
