"""Check the GPU path on a card, and time its kernels: python -m benchmarks.gpu_check.

Needs no install and no network. The suites run side by side, each in processes of its
own, so a crash or a hang costs only its line of the table. Then come the timings.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import gpu_workers
from benchmarks.isolation import UCX_ENVIRONMENT, isolator
from benchmarks.manual import code_of
from benchmarks.processes import ROOT, run_limited

#: Time limits on a card.
SUITE_SECONDS, EXAMPLE_SECONDS, KERNEL_SECONDS, CLUSTER_SECONDS = 250, 40, 120, 120
#: A rehearsal runs its kernels on the CPU, so its limits are multiplied by this.
REHEARSAL_SLOWDOWN = 5
PRODUCTS = [
    f"tests/array/test_{name}.py" for name in ("matmul", "prepare", "properties")
]
ON_A_CLUSTER = [
    *PRODUCTS,
    "tests/array/test_real_matrices.py",
    "-k",
    "distributed or real_m",
]
KERNELS, SENDING = (
    "tests/kernels/cuda/test_kernels.py",
    "tests/kernels/cuda/test_serialization.py",
)
LEARNING = [
    *("tests/kernels/test_edges.py", "tests/runtime/spmd/test_weighted.py"),
    *("tests/array/test_reduce.py", "tests/nn/test_attention.py"),
    *("tests/array/test_combine.py", "tests/array/test_update.py"),
    *(f"tests/linalg/test_{name}.py" for name in ("gmres", "lsqr", "multigrid")),
    "tests/csgraph/test_properties.py",
    "tests/kernels/cuda/test_tensors.py",
]
EXCHANGE = [
    *(f"tests/runtime/spmd/test_{name}.py" for name in ("spmd", "weighted", "halos")),
    *("tests/linalg/test_backends.py", *LEARNING[2:], "-k", "distributed or a_nan"),
]
IPC = [
    "tests/comm/test_cuda_ipc.py",
    "tests/array/fusion/test_properties.py::test_on_processes",
]
#: In place of a number of workers that share the first card: one on every card.
EVERY_CARD = -1
SANITIZED = "compute-sanitizer"
#: Each line's dask-cuda workers (none for the tests' own), protocol and tests.
SUITES: dict[str, tuple[int, str, list[str]]] = {
    "kernels": (0, "", [KERNELS, "-k", "not more_dense_columns"]),
    SANITIZED: (0, "", [KERNELS, "-k", "distspmm and widths or segment or pulled"]),
    "1,048,584 dense columns": (0, "", [KERNELS, "-k", "more_dense_columns"]),
    "moves and errors": (0, "", ["tests/kernels/cuda/test_devices.py"]),
    "sending and spilling": (0, "", [SENDING]),
    "no cluster": (
        0,
        "",
        [*PRODUCTS, "tests/array/test_optimize.py", "-k", "not distrib"],
    ),
    "learning": (0, "", [*LEARNING, "-k", "not distributed"]),
    "chains": (0, "", ["tests/array/fusion", "-k", "not on_processes"]),
    "every schedule": (0, "", ["tests/runtime/test_options.py"]),
    "1 worker": (1, "tcp", ON_A_CLUSTER),
    "2 workers, IPC and chains": (2, "tcp", IPC),
    "2 workers, loops and learning": (2, "tcp", EXCHANGE),
    "2 workers, loops over UCX": (2, "ucx", EXCHANGE),
    "3 workers, TCP": (3, "tcp", ON_A_CLUSTER),
    "3 workers, UCX": (3, "ucx", ON_A_CLUSTER),
    "3 workers, IPC and two nodes over UCX": (3, "ucx", IPC[:1]),
    "every card, IPC and chains": (EVERY_CARD, "tcp", IPC),
    "every card, loops and learning": (EVERY_CARD, "tcp", EXCHANGE),
}
#: Python's arguments. Each takes most of the card for its pool, so they run in turn.
EXAMPLES = {
    "the example": ["examples/gpu/workstation.py"],
    "the manual": ["-c", "\n".join(code_of(ROOT / "docs" / "gpu.md"))],
}
SANITIZER = [SANITIZED, "--error-exitcode", "1", "--report-api-errors", "no"]
#: Runs pytest with no pool, inside which a read out of bounds would go unseen.
UNPOOLED = "import cupy, pytest; cupy.cuda.set_allocator(None); exit(pytest.main())"
#: Columns, ours, the other, and the goal.
COMPARISONS = [
    (128, "distspmm", "cusparse", 1.5),
    (128, "distspmm in 2 steps", "cusparse in 2 steps", None),
    (128, "distspmm", "cupy @", 2),
    (128, "distspmm", "pytorch", None),
    (8, "distspmm", "cusparse", None),
    (1, "distspmm", "cusparse", None),
]


def run(command: list[str], seconds: int, log: Path) -> tuple[str, str]:
    """Run a command, and return its verdict and its last line of output."""
    seconds *= REHEARSAL_SLOWDOWN if gpu_workers.REHEARSING in os.environ else 1
    with log.open("w") as output:
        verdict = run_limited(command, seconds, output)
    return verdict, (log.read_text().strip().splitlines() or [""])[-1][:70]


def suite(name: str, backend: str, logs: Path) -> int:
    """Start a line's cluster, and run its tests. See `run`."""
    workers, protocol, tests = SUITES[name]
    cards = gpu_workers.visible_cards()
    pytest = ["-q", "--tb=short", "--timeout=120", "-p", "no:cacheprovider"]
    pytest += [f"--backend={backend}", *tests]
    if name == SANITIZED:
        return subprocess.call([*SANITIZER, sys.executable, "-c", UNPOOLED, *pytest])
    pytest = [sys.executable, "-m", "pytest", *pytest]
    if not workers:
        return subprocess.call(pytest)
    if protocol == "ucx":
        os.environ.update(UCX_ENVIRONMENT)
        if backend == "gpu":
            os.environ["DASK_DISTRIBUTED_UCXX__CREATE_CUDA_CONTEXT"] = "True"
        else:
            os.environ["DISTSPMM_DOUBLE_UCX"] = "1"
    cards = cards if workers == EVERY_CARD else cards[:1] * workers
    log = logs / f"workers-{list(SUITES).index(name)}.log"
    with gpu_workers.started(cards, protocol, log) as file:
        address = gpu_workers.address(file, len(cards), log)
        return subprocess.call([*pytest, f"--cluster={address}"])


def attempt(name: str, options: argparse.Namespace) -> tuple[str, str]:
    prefix: tuple[str, ...] | None = ()
    if name == SANITIZED and not (options.backend == "gpu" and shutil.which(name)):
        return "skipped", "it needs a card, and the CUDA toolkit on the PATH"
    is_on_every_card = name in SUITES and SUITES[name][0] == EVERY_CARD
    if is_on_every_card and len(gpu_workers.visible_cards()) == 1:
        return "skipped", "there is one card"
    if name in EXAMPLES or SUITES[name][1] == "ucx":
        if not importlib.util.find_spec("distributed_ucxx"):
            return "skipped", "distributed-ucxx isn't installed"
        prefix = () if options.ucx_on_host else isolator()
    if prefix is None:
        return "skipped", "no network namespace can be made: see --ucx-on-host"
    tests = ["-m", "benchmarks.gpu_check", "--suite", name]
    tests += [f"--backend={options.backend}", f"--logs={options.logs}"]
    command = [*prefix, sys.executable, *EXAMPLES.get(name, tests)]
    log = options.logs / f"suite-{[*SUITES, *EXAMPLES].index(name)}.log"
    seconds = EXAMPLE_SECONDS if name in EXAMPLES else SUITE_SECONDS
    verdict, summary = run(command, seconds, log)
    if name == SANITIZED and "Device not supported" in log.read_text():
        return "skipped", "it refuses this device"
    if verdict != "passed":
        print(f"--- {name}: the end of {log}\n{log.read_text()[-1500:]}", flush=True)
    return verdict, summary


def timing_lines(options: argparse.Namespace) -> list[tuple[str, str, str]]:
    sizes = [f"--scale={options.scale}"]
    sizes += [f"--matrices={options.matrices.resolve()}"] if options.matrices else []
    lines, times = [], {}
    for name, more, seconds in [
        ("kernels", [], KERNEL_SECONDS),
        ("cluster", [f"--logs={options.logs}"], CLUSTER_SECONDS),
    ]:
        command = [sys.executable, "-m", f"benchmarks.gpu_{name}", *sizes, *more]
        verdict, summary = run(command, seconds, log := options.logs / f"{name}.log")
        lines += (
            [] if verdict == "passed" else [(f"timing the {name}", verdict, summary)]
        )
        for line in log.read_text().splitlines():
            times.update(json.loads(line) if line.startswith('{"') else {})
    for case, row in times.items():
        cells = (f"{n} {t:.3f}" if t else f"{n} FAILED" for n, t in row.items())
        verdict = "passed" if all(row.values()) else "FAILED"
        lines.append((f"{case}, ms", verdict, ", ".join(cells)))
    for width, ours, other, goal in COMPARISONS:
        rows = [row for case, row in times.items() if case.endswith(f" x {width}")]
        if ratios := [x[other] / x[ours] for x in rows if x.get(other) and x[ours]]:
            mean = f"{statistics.geometric_mean(ratios):.2f}x"
            aim = f"; the goal on an H100 is {goal}x" if goal else ""
            lines.append((f"x {width}, against {other}", mean, f"geometric mean{aim}"))
    return lines + beside_one_worker(times)


def beside_one_worker(times: dict[str, Any]) -> list[tuple[str, str, str]]:
    """For each cluster, how much faster it is, as geometric means over the matrices."""
    ratios: dict[str, dict[str, list[float]]] = {}
    for case, row in times.items():
        matrix, _, cluster = case.partition(", ")
        alone = times.get(f"{matrix}, 1 worker", {})
        for what, milliseconds in row.items():
            if row is not alone and milliseconds and alone.get(what):
                each = ratios.setdefault(cluster, {}).setdefault(what, [])
                each.append(alone[what] / milliseconds)
    lines = []
    for cluster, found in ratios.items():
        cells = (f"{n} {statistics.geometric_mean(x):.2f}x" for n, x in found.items())
        lines.append((f"{cluster}, against 1 worker", "", ", ".join(cells)))
    return lines


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--matrices", type=Path, help="a folder with the timed set")
    parser.add_argument("--scale", type=int, default=20, help="of generated matrices")
    parser.add_argument("--logs", type=Path, help="a folder for each line's output")
    parser.add_argument("--only", nargs="*", choices=SUITES, default=list(SUITES))
    parser.add_argument(
        "--ucx-on-host",
        action="store_true",
        help="run UCX outside a network namespace, where it listens on every interface",
    )
    parser.add_argument(
        "--backend",
        choices=["gpu", "double"],
        default="gpu",
        help="double rehearses this script without a GPU; its times mean nothing",
    )
    parser.add_argument("--suite", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.suite:
        return suite(options.suite, options.backend, options.logs)

    began, paths = time.monotonic(), [ROOT, os.environ.get("PYTHONPATH")]
    if options.backend == "double":
        paths.insert(0, ROOT / "tests" / "double")
        os.environ[gpu_workers.REHEARSING] = "1"
    os.environ["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    os.environ["PYTHONUNBUFFERED"] = "1"
    if options.matrices:
        os.environ["DISTSPMM_MATRICES"] = str(options.matrices.resolve())
    options.logs = Path(options.logs or tempfile.mkdtemp(prefix="gpu-check-")).resolve()
    options.logs.mkdir(parents=True, exist_ok=True)

    probe = (
        "from dask_distspmm.kernels.backends import require_gpu; require_gpu()\n"
        "import cupy; name = cupy.cuda.runtime.getDeviceProperties(0)['name'].decode()\n"
        "count = cupy.cuda.runtime.getDeviceCount()\n"
        "print(count, 'x', name, 'with CuPy', cupy.__version__)"
    )
    log = options.logs / "device.log"
    lines = [("device", *run([sys.executable, "-c", probe], 25, log))]
    if lines[0][1] != "passed":
        sys.exit(log.read_text().strip().rpartition("\n")[2] or "CuPy didn't answer")
    count = int(lines[0][2].split()[0])
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
    # The stand-in's kernels take the CPU.
    at_once = len(SUITES) if options.backend == "gpu" else os.cpu_count()
    with ThreadPoolExecutor(at_once) as pool:
        results = pool.map(lambda name: attempt(name, options), options.only)
        lines += [(n, *result) for n, result in zip(options.only, results, strict=True)]
    if options.backend == "gpu":
        lines += [(name, *attempt(name, options)) for name in EXAMPLES]
    lines += timing_lines(options)

    print(f"\nTook {time.monotonic() - began:.0f} s. The logs are in {options.logs}.\n")
    print("| Check | Result | Details |\n|---|---|---|")
    for line in lines:
        print("| {:<40} | {:<9} | {} |".format(*line))
    return int(any(line[1] in ("FAILED", "TIMED OUT") for line in lines))


if __name__ == "__main__":
    sys.exit(main())
