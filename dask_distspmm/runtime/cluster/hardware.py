"""The links and the device of the machine that a worker runs on."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import pickle
import uuid
from pathlib import Path
from typing import Any

from distributed import Client

from dask_distspmm.kernels.backends import backend
from dask_distspmm.plan.network import Link, rated
from dask_distspmm.runtime.resources import is_on, spilling_limit

#: Bytes a second in one direction: of one NVLink, and of one lane by PCIe generation.
_NVLINK, _FIRST_NVLINK = 25e9, 20e9
_PCIE_LANE = {1: 0.25e9, 2: 0.5e9, 3: 0.985e9, 4: 1.969e9, 5: 3.938e9, 6: 7.563e9}
#: The prefixes of UCX's transports that use InfiniBand verbs.
_VERBS = ("rc_", "dc_", "ud_")
_lent: dict[str, Any] = {}


def between_nodes(sysfs: Path = Path("/sys")) -> dict[str, Link]:
    """The InfiniBand link, if UCX has a transport for it. Call this on a UCX worker.

    UCX's wheel has no such transport, and ``UCX_TLS`` can disable it.
    """
    try:
        transports = importlib.import_module("ucxx").get_active_transports()
    except ImportError:
        return {}
    has_verbs = any(name.startswith(_VERBS) for name in transports)
    return {"between": link} if has_verbs and (link := infiniband(sysfs)) else {}


def between_devices(client: Client, lender: str, reader: str) -> dict[str, Link]:
    """The link between two workers' GPUs, if one can really read the other's memory."""
    name = uuid.uuid4().hex
    try:
        loan = client.run(_lend, name, workers=[lender])[lender]
        link = loan and client.run(_link_to, loan, workers=[reader])[reader]
    finally:
        client.run(_take_back, name, workers=[lender])
    return {"devices": link} if link else {}


async def _lend(name: str) -> bytes | None:
    if not is_on("shared-memory"):
        return None
    try:
        segment = await asyncio.to_thread(lambda: backend(True).DeviceSegment(1))
    except OSError:
        return None
    _lent[name] = segment
    return pickle.dumps(segment.loan(segment.array((1,), "u1")))


def _take_back(name: str) -> None:
    _lent.pop(name, None)


async def _link_to(loan: bytes) -> Link | None:
    try:
        await asyncio.to_thread(lambda: backend(True).mapped(pickle.loads(loan)))
    except OSError:
        return None
    return between_gpus(backend(True).bus_id())


def device_memory(dask_worker: Any) -> tuple[int, int]:
    """The bytes at which dask-cuda spills, and the whole device's; 0 for unknown."""
    total = max(dask_worker.monitor.gpu_memory_total or 0, 0)  # -1 or None if unknown
    return int(spilling_limit(dask_worker) or total), int(total)


def infiniband(sysfs: Path) -> Link | None:
    """All active ports, whose files read ``4: ACTIVE`` and ``400 Gb/sec (4X)``."""
    total = 0.0
    for port in sysfs.glob("class/infiniband/*/ports/*"):
        with contextlib.suppress(OSError, ValueError, IndexError):
            if (port / "state").read_text().split()[-1] == "ACTIVE":
                total += float((port / "rate").read_text().split()[0]) * 1e9 / 8
    return rated("InfiniBand", total) if total else None


def between_gpus(bus_id: str) -> Link | None:
    """A GPU's NVLink or PCIe link, by bus id: CUDA's and NVML's numbers may differ."""
    try:
        nvml = importlib.import_module("pynvml")
    except ImportError:
        return None
    try:
        nvml.nvmlInit()
        gpu = nvml.nvmlDeviceGetHandleByPciBusId(bus_id)
        links = range(0 if _is_partitioned(nvml, gpu) else nvml.NVML_NVLINK_MAX_LINKS)
        if rate := sum(_nvlink(nvml, gpu, n) for n in links):
            return rated("NVLink", rate)
        lane = _PCIE_LANE.get(nvml.nvmlDeviceGetMaxPcieLinkGeneration(gpu))
        return (
            rated("PCIe", lane * nvml.nvmlDeviceGetMaxPcieLinkWidth(gpu))
            if lane
            else None
        )
    except nvml.NVMLError:
        return None


def _is_partitioned(nvml: Any, gpu: Any) -> bool:
    """Whether the GPU is split by MIG, which disables NVLink."""
    try:
        return bool(nvml.nvmlDeviceGetMigMode(gpu)[0] == nvml.NVML_DEVICE_MIG_ENABLE)
    except nvml.NVMLError:  # the card has no such mode
        return False


def _nvlink(nvml: Any, gpu: Any, n: int) -> float:
    try:
        if not nvml.nvmlDeviceGetNvLinkState(gpu, n):
            return 0
        return (
            _FIRST_NVLINK if nvml.nvmlDeviceGetNvLinkVersion(gpu, n) == 1 else _NVLINK
        )
    except nvml.NVMLError:  # the card has no such link
        return 0
