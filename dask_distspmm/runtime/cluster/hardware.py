"""The links and the device of the machine that a worker runs on."""

from __future__ import annotations

import contextlib
import importlib
import os
from pathlib import Path
from typing import Any

from dask_distspmm.plan.network import Link, rated

#: Bytes a second in one direction: of one NVLink, and of one lane by PCIe generation.
_NVLINK, _FIRST_NVLINK = 25e9, 20e9
_PCIE_LANE = {1: 0.25e9, 2: 0.5e9, 3: 0.985e9, 4: 1.969e9, 5: 3.938e9, 6: 7.563e9}
#: How the names of UCX's transports over InfiniBand's own protocol begin.
_VERBS = ("rc_", "dc_", "ud_")


def links(sysfs: Path = Path("/sys")) -> dict[str, Link]:
    """Those ``between`` nodes and between ``devices`` for which UCX has a transport.

    Its wheel has none for InfiniBand, and ``UCX_TLS`` can leave out any. Call this where
    UCX is in use.
    """
    try:
        transports = importlib.import_module("ucxx").get_active_transports()
    except ImportError:
        return {}
    has_verbs = any(name.startswith(_VERBS) for name in transports)
    found = {
        "between": infiniband(sysfs) if has_verbs else None,
        "devices": between_gpus() if "cuda_ipc" in transports else None,
    }
    return {tier: link for tier, link in found.items() if link}


def device_memory(dask_worker: Any) -> tuple[int, int]:
    """The bytes at which dask-cuda spills, and the whole device's; 0 for unknown."""
    total = max(dask_worker.monitor.gpu_memory_total or 0, 0)  # -1 or None if unknown
    limit = getattr(getattr(dask_worker.data, "device_buffer", None), "n", 0)
    return int(limit or total), int(total)


def infiniband(sysfs: Path) -> Link | None:
    """All active ports. Their files read ``4: ACTIVE`` and ``400 Gb/sec (4X NDR)``."""
    total = 0.0
    for port in sysfs.glob("class/infiniband/*/ports/*"):
        with contextlib.suppress(OSError, ValueError, IndexError):
            if (port / "state").read_text().split()[-1] == "ACTIVE":
                total += float((port / "rate").read_text().split()[0]) * 1e9 / 8
    return rated("InfiniBand", total) if total else None


def between_gpus() -> Link | None:
    try:
        nvml = importlib.import_module("pynvml")
    except ImportError:
        return None
    try:
        nvml.nvmlInit()
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        gpu = nvml.nvmlDeviceGetHandleByIndex(int(first) if first.isdigit() else 0)
        if rate := sum(
            _nvlink(nvml, gpu, n) for n in range(nvml.NVML_NVLINK_MAX_LINKS)
        ):
            return rated("NVLink", rate)
        lane = _PCIE_LANE.get(nvml.nvmlDeviceGetMaxPcieLinkGeneration(gpu))
        return (
            rated("PCIe", lane * nvml.nvmlDeviceGetMaxPcieLinkWidth(gpu))
            if lane
            else None
        )
    except nvml.NVMLError:
        return None


def _nvlink(nvml: Any, gpu: Any, n: int) -> float:
    try:
        if not nvml.nvmlDeviceGetNvLinkState(gpu, n):
            return 0
        return (
            _FIRST_NVLINK if nvml.nvmlDeviceGetNvLinkVersion(gpu, n) == 1 else _NVLINK
        )
    except nvml.NVMLError:  # the card has no such link
        return 0
