"""What can be checked of the GPU path on any machine, each in a process of its own."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import metadata
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

from benchmarks.gpu_check import suite
from benchmarks.isolation import UCX_ENVIRONMENT, isolator
from benchmarks.manual import code_of
from tests.backends import DOUBLE

#: Only to end a hang: on a busy machine, some of these take five minutes.
SECONDS = 1000
pytestmark = [pytest.mark.slow, pytest.mark.timeout(SECONDS + 50)]
ROOT = Path(__file__).parents[3]


def python(*args, prefix=(), **environment):
    command = [*prefix, sys.executable, *map(str, args)]
    environment = {**os.environ, **environment}
    done = subprocess.run(
        command,
        cwd=ROOT,
        env=environment,
        stdout=-1,
        stderr=-2,
        text=True,
        timeout=SECONDS,
    )
    assert done.returncode == 0, done.stdout[-6000:]
    return done.stdout


@pytest.fixture
def needs(missing):
    def check(*tools):
        for tool in tools:
            if not (
                shutil.which(tool) if tool == "g++" else importlib.util.find_spec(tool)
            ):
                missing(f"{tool} isn't installed: see `make test-gpuless`")

    return check


@pytest.fixture
def compiled(needs, missing):
    """What gives the PTX and the binary of a file, for an architecture."""
    needs("cupy")
    from cupy.cuda import nvrtc

    from dask_distspmm.kernels.cuda.launch import source

    try:
        nvrtc.getVersion()
    except Exception as error:
        missing(f"NVRTC isn't installed: {error}")

    def compile(file, architecture, options):
        program = nvrtc.createProgram(source(file), file, (), ())
        try:
            nvrtc.compileProgram(program, [f"-arch={architecture}", *options])
        finally:
            assert nvrtc.getProgramLog(program) == ""
        made = nvrtc.getPTX(program).decode(), nvrtc.getCUBIN(program)
        nvrtc.destroyProgram(program)
        return made

    return compile


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_the_cuda_source_compiles(compiled, architecture):
    from dask_distspmm.kernels.cuda import exchange
    from dask_distspmm.kernels.cuda.own import macros

    variants = [("bfloat16.cu", ())] + [
        ("spmm.cu", macros(np.dtype(dtype), np.dtype(index), size, "sum", narrow))
        for dtype, index, size, narrow in [
            *[("f4", "i4", 4, True), ("f4", "i8", 8, False), ("f4", "i4", 16, False)],
            *[("f8", "i4", 8, True), ("f8", "i8", 16, False), ("c8", "i8", 8, True)],
            *[("c8", "i4", 16, False), ("c16", "i4", 16, True)],
        ]
    ]
    for file, dtype, size, *how in [
        *[("spmm.cu", "f4", 16, "max"), ("spmm.cu", "f8", 8, "min", True)],
        *[("spmm.cu", "f4", 32, "sum"), ("spmm.cu", "f8", 32, "max", False, True)],
        *[("spmm.cu", "f4", 4, "sum", True, True), ("spmm.cu", "c16", 32, "sum")],
        ("spmm.cu", "f4", 16, "min", False, True, "add"),
        ("spmm.cu", "c8", 8, "sum", True, False, "add"),
        ("spmm.cu", "f8", 32, "sum", False, False, "second"),
        ("spmm.cu", "f8", 8, "max", True, True, "second"),
        *[("edges.cu", "f4", 16, "sum"), ("edges.cu", "c16", 16, "sum")],
    ]:
        variants += [(file, macros(np.dtype(dtype), np.dtype("i4"), size, *how))]
    for real, size in [("f4", 4), ("f4", 8), ("f4", 16), ("f8", 8), ("f8", 16)]:
        variants += [("exchange.cu", exchange.macros(np.dtype(real), size))]
    for file, options in variants:
        assert compiled(file, architecture, options)[1].startswith(b"\x7fELF")


def test_the_inner_loop_tests_for_the_end_once_in_a_group(compiled):
    from dask_distspmm.kernels.cuda.own import macros

    ptx, _ = compiled("spmm.cu", "sm_90", macros(np.dtype("f4"), np.dtype("i4"), 32))
    loops = re.findall(
        r"(?s)(\$L__\w+):\n(?=(.*?)bra \s*\1;)", ptx[ptx.index("sum_rows") :]
    )
    inner = min((body for _, body in loops if body.count("fma.") == 16), key=len)
    assert (inner.count("setp."), inner.count("selp.")) == (1, 0)
    assert inner.count(";") < 70


@pytest.mark.parametrize("cuda", ["12", "13"])
def test_the_extras_bring_what_dask_cuda_and_dasks_serializer_import(needs, cuda):
    needs("dask_cuda")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    given = map(Requirement, project["optional-dependencies"][f"cuda{cuda}"])
    extras = {each.name: each.extras for each in given}
    assert f"rmm-cu{cuda}" in extras
    assert extras["dask-cuda"] == {f"cu{cuda}"}
    assert f"cu{cuda}" in metadata("dask-cuda").get_all("Provides-Extra")


def test_the_suite_passes_on_the_double(needs, request):
    """Products on a cluster, which runs the whole schedule, and the kernels' source."""
    needs("g++")
    strict = ["--no-missing-tools"] * request.config.getoption("no_missing_tools")
    # A sample, to save time. `pytest --backend double` runs them all.
    sample = [
        "(test_kernels or test_devices or test_serialization)"
        " and not (GCXS or double-COO])",
        "distributed and (test_solvers or test_spmd and 45)",
        "svd_and_operator and True",
        "test_edges or test_reduce and every_route or test_attention and sync",
        "test_combine and (every_route or kernels)",
        "test_weighted and arrays_on_any or test_update and equals_scipy and sync",
        "(test_chains or test_dispatch or test_operations or test_patterns"
        " or test_spgemm or test_whole_rows) and not (distributed or threads)",
        "test_methods and (cover or types or stored_zeros or sync) or never_made and sync",
        "every_combination and not auto",
        "stock_dask and csr_array-many",
        "distributed and (chunkings and csr_array or transposes and coo_matrix)",
        "distributed and (chains or nan or many_blocks and fine or same_matrix and grid)",
        "sync and (dtypes or duplicate or unknown or memory_layout or dense_vectors)",
        "sync and csr_array and (nd_dense or in_memory or from_array or zero_length)",
    ]
    arguments = ["-q", "-p", "no:cacheprovider", "--backend=double", *strict, "tests"]
    assert " passed" in python("-m", "pytest", *arguments, "-k", " or ".join(sample))


def test_streams_and_ipc_on_the_double(needs):
    needs("g++")
    files = ["tests/kernels/cuda/test_double.py", "tests/comm/test_cuda_ipc.py"]
    sample = ["-k", "not (any_options or open or malloc or both)"]
    arguments = ["-q", "-p", "no:cacheprovider", "--backend=double", *files, *sample]
    assert " passed" in python("-m", "pytest", *arguments)


def test_the_double_refuses_implicit_conversions():
    program = """
import cupy, numpy as np, pytest, scipy.sparse
x = cupy.zeros(3)
for convert in (np.asarray, np.ascontiguousarray, memoryview, scipy.sparse.csr_array,
                lambda x: x + np.ones(3), lambda x: np.concatenate([np.ones(3), x])):
    with pytest.raises((TypeError, ValueError)):
        convert(x)
"""
    python("-c", program, PYTHONPATH=str(DOUBLE))


PRODUCT = """
import dask, dask.array as da, numpy as np, dask_distspmm as dsp
from distributed import Client
from tests.helpers import assert_close, assert_product, dense, matrix, placed
from tests.helpers import reported_steps

def multiply(cluster):
    with cluster, Client(cluster) as client:
        M, X = matrix(300, 300, 0.02), dense((300, 16))
        B = placed(client, da.from_array(X, chunks=(150, -1)), [0, 1])
        C = dsp.matmul(dsp.prepare(M), B, granularity="fine", move="rows")
        assert_product(C, M @ X)
        assert {"pack", "transfer"} <= set(reported_steps(client))
        # Large enough to be sent apart from the reply, and to be mapped on one host.
        Y = dense((300, 400))
        B = placed(client, da.from_array(Y, chunks=(150, -1)), [0, 1])
        for nodes in (dsp.Topology(2, 1), dsp.Topology(1, 2)):
            assert_product(dsp.matmul(dsp.prepare(M), B, topology=nodes), M @ Y)
            with dask.config.set({"distspmm.topology": nodes}):
                assert_close(dsp.spmd(lambda A, Y: A @ Y, M, B).compute(), M @ Y)
        print(*client.nthreads())
        if client.scheduler.address.startswith("ucx"):
            found = client.run(lambda: __import__("ucxx").get_active_transports())
            assert all("tcp" in names for names in found.values()), found

local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
"""


def test_a_product_over_ucx(needs, missing):
    needs("distributed_ucxx")
    if isolator() is None:
        missing("no network namespace can be made with unshare")
    start = "LocalCluster(n_workers=2, threads_per_worker=1, protocol='ucx', **local)"
    program = f"{PRODUCT}\nfrom distributed import LocalCluster\nmultiply({start})"
    ucx = {**UCX_ENVIRONMENT, "UCX_TLS": "tcp,sm"}
    assert python("-c", program, prefix=isolator(), **ucx).count("ucx://127.0.0.1") >= 2


DEVICE_ROWS = """
import dask, numpy as np, dask_distspmm as dsp
from distributed import Client, LocalCluster
from tests import backends
from tests.comm.test_cuda_ipc import M, X, configured, counted, walked

backends.current = "double"
local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": 0}
cluster = LocalCluster(n_workers=3, protocol="ucx", **local)
with cluster, Client(cluster) as client:
    with configured(client, [1, 2], move="rows"):
        found, counts = dsp.spmd(counted, dsp.prepare(dsp.to_gpu(M)), dsp.to_gpu(X))
    np.testing.assert_allclose(dsp.to_cpu(found).compute(), walked(M, X, 12))
    waits, downloads, uploads, sent, _ = counts
    assert (waits, downloads, uploads) == ([1] * 3, [0] * 3, [0] * 3), counts
    assert min(sent) > 0
"""


def test_ucx_takes_device_rows_with_one_wait_in_a_hop(needs, missing):
    needs("distributed_ucxx", "g++")
    if isolator() is None:
        missing("no network namespace can be made with unshare")
    ucx = {**UCX_ENVIRONMENT, "UCX_TLS": "tcp,sm", "PYTHONPATH": str(DOUBLE)}
    python("-c", DEVICE_ROWS, prefix=isolator(), **ucx, DISTSPMM_DOUBLE_UCX="1")


def test_a_product_on_a_local_cuda_cluster(needs):
    needs("dask_cuda")
    options = "device_memory_limit=None, pre_import='dask_distspmm', **local"
    start = f"LocalCUDACluster(CUDA_VISIBLE_DEVICES='0,1', {options})"
    program = f"{PRODUCT}\nfrom dask_cuda import LocalCUDACluster\nmultiply({start})"
    output = python("-c", program, DASK_CUDA_TEST_DISABLE_DEVICE_SPECIFIC="1")
    assert output.count("tcp://127.0.0.1") >= 2


def test_the_example_and_the_timings_run_on_the_double(needs, tmp_path):
    needs("g++", "dask_cuda")
    program = """
import runpy
runpy.run_path("examples/gpu/workstation.py")["propagate"](800, 8)
"""
    assert "match SciPy" in python("-c", program, PYTHONPATH=str(DOUBLE))
    # The manual's cluster needs a driver, so only its product runs.
    (example,) = code_of(ROOT / "docs" / "gpu.md")
    product = f"__name__ = 'manual'\n{example}\nmultiply()"
    assert python("-c", product, PYTHONPATH=str(DOUBLE)) == "(2000, 16)\n"
    options = ["--backend=double", "--scale=8", f"--logs={tmp_path}", "--only"]
    table = python("-m", "benchmarks.gpu_check", *options, CUDA_VISIBLE_DEVICES="0,1,2")
    assert table.count("distspmm in 2 steps") == 9
    assert (table.count("sddmm"), table.count("its gradient")) == (3, 3)
    for cluster in ("2 workers on one card", "3 cards"):
        assert re.search(rf"{cluster}, against 1 worker .*a chain .*x, cg .*x", table)
    assert "Start worker at" in (tmp_path / "workers-timed-0.log").read_text()


def test_the_check_says_at_once_that_dask_cuda_is_missing(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "dask_cuda", None)
    with pytest.raises(SystemExit, match="dask-cuda isn't installed"):
        suite("1 worker", "double", tmp_path)


def test_asking_for_a_gpu_says_what_to_install():
    program = """
import sys
sys.modules["cupy"] = sys.modules["cupyx"] = None
import dask_distspmm as dsp, numpy as np, pytest
assert "dask_cuda" not in sys.modules
with pytest.raises(ImportError, match=r"needs CuPy.*cuda12.*cuda13"):
    dsp.to_gpu(np.ones(3))
"""
    python("-c", program)
