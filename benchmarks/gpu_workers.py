"""Start dask-cuda workers on given cards. `LocalCUDACluster` won't put two on one."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

_START_SECONDS = 90
#: In the environment, it lets dask-cuda start workers without a card.
REHEARSING = "DASK_CUDA_TEST_DISABLE_DEVICE_SPECIFIC"


def visible_cards() -> list[str]:
    """The cards in ``CUDA_VISIBLE_DEVICES``, which `gpu_check` sets."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")


@contextlib.contextmanager
def started(cards: Sequence[str], protocol: str, log: Path) -> Iterator[str]:
    """Start a scheduler and a worker for each card. Yields the file for `address`."""
    if not importlib.util.find_spec("dask_cuda"):
        sys.exit("dask-cuda isn't installed")
    with (
        tempfile.TemporaryDirectory() as folder,
        log.open("w") as output,
        contextlib.ExitStack() as processes,
    ):
        file = f"{folder}/scheduler.json"
        common = ["--scheduler-file", file, "--protocol", protocol, "--no-dashboard"]
        common += ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]

        def start(module: str, entry: str, cards: str, *arguments: str) -> None:
            program = f"from {module} import {entry}; {entry}()"
            process = subprocess.Popen(
                [sys.executable, "-c", program, *arguments, *common],
                env={**os.environ, "CUDA_VISIBLE_DEVICES": cards},
                stdout=output,
                stderr=output,
            )
            processes.callback(process.terminate)

        start("distributed.cli.dask_scheduler", "main", cards[0], "--port", "0")
        if protocol == "ucx" and REHEARSING in os.environ:  # dask-cuda's needs a driver
            for each in cards:
                start("distributed.cli.dask_worker", "main", each, "--nthreads", "1")
        else:  # one command starts a worker for each card that it sees
            is_shared = len(set(cards)) < len(cards)
            for each in cards if is_shared else [",".join(cards)]:
                start("dask_cuda.cli", "worker", each, "--pre-import", "dask_distspmm")
        yield file


def address(file: str, workers: int, log: Path) -> str:
    """The scheduler's address, once its workers have joined. Prints the log if not."""
    from distributed import Client

    try:
        with Client(scheduler_file=file, timeout=_START_SECONDS) as client:
            client.wait_for_workers(workers, timeout=_START_SECONDS)
            return str(client.scheduler.address)
    except Exception:
        print(log.read_text(), flush=True)
        raise
