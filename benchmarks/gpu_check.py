"""Check the GPU path on a card, and time its kernels: python -m benchmarks.gpu_check.

Needs no install and no network. The suites run side by side, each in processes of its
own, so a crash or a hang costs only its line of the table. Then come the timings.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.isolation import UCX_ENVIRONMENT, isolator
from benchmarks.manual import code_of

ROOT = Path(__file__).parents[1]
SUITE_SECONDS, EXAMPLE_SECONDS, KERNEL_SECONDS, CLUSTER_SECONDS = 260, 45, 140, 80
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
    "tests/array/test_update.py",
    "tests/kernels/cuda/test_tensors.py",
]
EXCHANGE = [
    *(f"tests/runtime/spmd/test_{name}.py" for name in ("spmd", "weighted", "halos")),
    *("tests/linalg/test_backends.py", *LEARNING[2:], "-k", "distributed or a_nan"),
]
#: The line whose cluster is timed, once the others are done.
TIMED = "2 workers, loops and learning"
#: Each line's dask-cuda workers (none for the tests' own), protocol and tests.
SUITES: dict[str, tuple[int, str, list[str]]] = {
    "kernels": (0, "", [KERNELS, "-k", "not more_dense_columns"]),
    "1,048,584 dense columns": (0, "", [KERNELS, "-k", "more_dense_columns"]),
    "moves and errors": (0, "", ["tests/kernels/cuda/test_devices.py"]),
    "sending and spilling": (0, "", [SENDING]),
    "no cluster": (
        0,
        "",
        [*PRODUCTS, "tests/array/test_optimize.py", "-k", "not distrib"],
    ),
    "learning": (0, "", [*LEARNING, "-k", "not distributed"]),
    "every schedule": (0, "", ["tests/runtime/test_options.py"]),
    "1 worker": (1, "tcp", ON_A_CLUSTER),
    TIMED: (2, "tcp", EXCHANGE),
    "2 workers, loops over UCX": (2, "ucx", EXCHANGE),
    "3 workers, TCP": (3, "tcp", ON_A_CLUSTER),
    "3 workers, UCX": (3, "ucx", ON_A_CLUSTER),
}
#: Python's arguments. Each takes most of the card for its pool, so they run in turn.
EXAMPLES = {
    "the example": ["examples/gpu/workstation.py"],
    "the manual": ["-c", "\n".join(code_of(ROOT / "docs" / "gpu.md"))],
}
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
    """The verdict and the last line of output. Leaves no process behind."""
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, stdout=output, stderr=output, start_new_session=True
        )
        try:
            verdict = "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "TIMED OUT"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return verdict, (log.read_text().strip().splitlines() or [""])[-1][:70]


def suite(name: str, backend: str, instead: list[str], logs: Path) -> int:
    """Start a line's cluster, all on the first GPU, and run its tests. See `run`.

    ``instead`` may be the arguments of another Python program that takes ``--cluster``.
    """
    workers, protocol, tests = SUITES[name]
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--timeout=120"]
    pytest += ["-p", "no:cacheprovider", f"--backend={backend}", *tests]
    if not workers:
        return subprocess.call(pytest)
    if not importlib.util.find_spec("dask_cuda"):
        sys.exit("dask-cuda isn't installed")
    if protocol == "ucx":
        os.environ.update(UCX_ENVIRONMENT)
        if backend == "gpu":
            os.environ["DASK_DISTRIBUTED_UCXX__CREATE_CUDA_CONTEXT"] = "True"
    from distributed import Client

    kept = logs / f"workers-{'timed' if instead else list(SUITES).index(name)}.log"
    with tempfile.TemporaryDirectory() as folder, kept.open("w") as log:
        file = f"{folder}/scheduler.json"
        common = [
            "--scheduler-file",
            file,
            "--host",
            "127.0.0.1",
            "--protocol",
            protocol,
        ]
        common += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        scheduler = ["distributed.cli.dask_scheduler", "--port", "0", *common]
        worker = ["dask_cuda.cli", "--pre-import", "dask_distspmm", *common]
        for module, *arguments in (scheduler, *[worker] * workers):
            entry = "worker" if module == worker[0] else "main"
            start = [sys.executable, "-c", f"from {module} import {entry}; {entry}()"]
            subprocess.Popen([*start, *arguments], stdout=log, stderr=log)
        try:
            with Client(scheduler_file=file, timeout=90) as client:
                client.wait_for_workers(workers, timeout=90)
                address = client.scheduler.address
        except Exception:
            print(kept.read_text(), flush=True)
            raise
        command = [sys.executable, *instead] if instead else pytest
        return subprocess.call([*command, f"--cluster={address}"])


def attempt(name: str, options: argparse.Namespace) -> tuple[str, str]:
    prefix: tuple[str, ...] | None = ()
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
    if verdict != "passed":
        print(f"--- {name}: the end of {log}\n{log.read_text()[-1500:]}", flush=True)
    return verdict, summary


def timing_lines(options: argparse.Namespace) -> list[tuple[str, str, str]]:
    sizes = [f"--scale={options.scale}"]
    sizes += [f"--matrices={options.matrices.resolve()}"] if options.matrices else []
    cluster = ["-m", "benchmarks.gpu_check", f"--logs={options.logs}"]
    cluster += ["--suite", TIMED, "--instead"]
    lines, times = [], {}
    for name, start, seconds in [
        ("kernels", [], KERNEL_SECONDS),
        ("cluster", cluster, CLUSTER_SECONDS),
    ]:
        command = [sys.executable, *start, "-m", f"benchmarks.gpu_{name}", *sizes]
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
    parser.add_argument("--instead", nargs="...", default=[], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.suite:
        return suite(options.suite, options.backend, options.instead, options.logs)

    began, paths = time.monotonic(), [ROOT, os.environ.get("PYTHONPATH")]
    if options.backend == "double":
        paths.insert(0, ROOT / "tests" / "double")
        os.environ["DASK_CUDA_TEST_DISABLE_DEVICE_SPECIFIC"] = "1"
    os.environ["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ.update(CUDA_VISIBLE_DEVICES=first, PYTHONUNBUFFERED="1")
    if options.matrices:
        os.environ["DISTSPMM_MATRICES"] = str(options.matrices.resolve())
    options.logs = Path(options.logs or tempfile.mkdtemp(prefix="gpu-check-")).resolve()
    options.logs.mkdir(parents=True, exist_ok=True)

    probe = (
        "from dask_distspmm.kernels.backends import require_gpu; require_gpu()\n"
        "import cupy; name = cupy.cuda.runtime.getDeviceProperties(0)['name'].decode()\n"
        "print(name, 'with CuPy', cupy.__version__)"
    )
    log = options.logs / "device.log"
    lines = [("device", *run([sys.executable, "-c", probe], 25, log))]
    if lines[0][1] != "passed":
        sys.exit(log.read_text().strip().rpartition("\n")[2] or "CuPy didn't answer")
    with ThreadPoolExecutor(len(SUITES)) as pool:
        results = pool.map(lambda name: attempt(name, options), options.only)
        lines += [(n, *result) for n, result in zip(options.only, results, strict=True)]
    if options.backend == "gpu":
        lines += [(name, *attempt(name, options)) for name in EXAMPLES]
    lines += timing_lines(options)

    print(f"\nTook {time.monotonic() - began:.0f} s. The logs are in {options.logs}.\n")
    print("| Check | Result | Details |\n|---|---|---|")
    for line in lines:
        print("| {:<36} | {:<9} | {} |".format(*line))
    return int(any(line[1] in ("FAILED", "TIMED OUT") for line in lines))


if __name__ == "__main__":
    sys.exit(main())
