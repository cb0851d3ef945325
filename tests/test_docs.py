"""The examples, the manual's code and the benchmarks all run."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp

from benchmarks import bed
from benchmarks.manual import code_of
from benchmarks.matrices import banded
from benchmarks.timing import race

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])


def python(*args, folder=ROOT):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, cwd=folder, check=True, stdout=-1, text=True).stdout


@pytest.mark.parametrize(
    "script",
    sorted({*ROOT.glob("examples/*.py")} - {ROOT / "examples/gcn.py"}),
    ids=lambda p: p.name,
)
def test_example(script):
    assert "match SciPy" in python(script)


def test_the_gcn_learns_as_one_process_of_pytorch_does(tmp_path):
    torch = pytest.importorskip("torch")
    from benchmarks import training

    rng = np.random.default_rng(0)
    labels, pairs = rng.integers(3, size=300), rng.integers(300, size=(4000, 2))
    pairs = np.unique(pairs[np.ptp(labels[pairs], axis=1) == 0], axis=0)
    features = rng.standard_normal((300, 8), "f4") + np.eye(8, dtype="f4")[labels]
    files = [tmp_path / name for name in ("edges.txt", "features.npy", "labels.npy")]
    np.savetxt(files[0], pairs, "%d")
    np.save(files[1], features)
    labels[::2] = -1
    np.save(files[2], labels)
    output = python(
        *(ROOT / "examples/gcn.py", files[0], "--features", files[1]),
        *("--labels", files[2], "--workers", 3, "--epochs", 20),
    )

    links = np.eye(300, dtype="f4")
    links[*pairs.T] = links[*pairs.T[::-1]] = 1
    links /= np.sqrt(np.outer(links.sum(1), links.sum(1)))
    expected = training.by_pytorch(torch.tensor(links), features, labels, 20)[0]
    np.testing.assert_allclose([*map(float, output.split()[3::4])], expected, 1e-4)
    assert expected[-1] < expected[0] / 3


# gpu.md's code is run by tests/kernels/cuda, and by `make gpu-check`.
@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if code_of(p) and p.name != "gpu.md"],
    ids=lambda p: p.name,
)
def test_code_in_the_manual(page, tmp_path):
    python("-c", "\n".join(code_of(page)), folder=tmp_path)


def test_no_code_in_the_manual_is_left_out():
    kinds = {kind for p in PAGES for kind in re.findall(r"```(\w+)", p.read_text())}
    assert kinds == {"python", "sh"}


def test_the_benchmark_prints_ratios():
    output = python("-m", "benchmarks", "--scale", 8, "--parts", "threads")
    assert "persist against SciPy: " in output


@pytest.mark.parametrize(
    ("part", "line"),
    [
        ("loops", "plain Dask against spmd: "),
        ("selector", "over the best forced choice's: "),
        ("building", "5 hops"),
    ],
)
def test_the_benchmark_of_chains_runs(part, line, tmp_path):
    sp.save_npz(tmp_path / "mesh.npz", banded(500, reach=20))
    options = ("--scale", 8, "--repeats", 1, "--columns", 2, "--hops", 3)
    options += ("--lengths", 5, "--matrices", tmp_path, "--parts", part)
    assert line in python("-m", "benchmarks.chains", *options)


def test_two_nodes_in_namespaces_move_what_was_planned():
    if reason := bed.unavailable():
        pytest.skip(reason)
    nodes, planned, counted = python("-c", TWO_NODES).split()
    assert nodes == "2"
    assert int(planned) <= int(counted) < 1.05 * int(planned) + 1e6
    assert int(planned) > 2e6


TWO_NODES = """
from benchmarks import bed
bed.enter()
from benchmarks import matrices, nodes, timing
import dask_distspmm as dsp

network = bed.Bed(2)
with network.cluster(2) as client:
    track = nodes.Track(network, client, 1)
    M, X = matrices.rmat(14), timing.operand(1 << 14, 128)
    A, B = dsp.prepare(M), track.cut(X)
    product = nodes.ours(A, B, move="both")
    timing.check("the product", product(), timing.by_scipy(M, X))
    nodes.settle(client)
    plan = dsp.plan(A, B, move="both")
    nodes.settle(client)
    print(plan.topology.nodes, plan.bytes_between_nodes, track.counted(product))
    C = dsp.spmd(lambda A, X: A @ X, A, B)
    timing.check("the loop", C, timing.by_scipy(M, X))
"""


def test_the_benchmark_refuses_a_wrong_result():
    right = np.ones((4, 2), "f4")
    for wrong in (right * 1.001, right * np.nan, right[:3]):
        with pytest.raises(AssertionError, match="wrong"):
            race({"wrong": wrong.copy}, right, 1)
