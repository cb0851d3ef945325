"""What can be checked of the GPU path on any machine, each in a process of its own."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.isolation import UCX_ENVIRONMENT, isolator
from tests.backends import DOUBLE

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def python(*args, prefix=(), **environment):
    command = [*prefix, sys.executable, *map(str, args)]
    environment = {**os.environ, **environment}
    done = subprocess.run(
        command, cwd=ROOT, env=environment, stdout=-1, stderr=-2, text=True, timeout=550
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


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_the_cuda_source_compiles(needs, missing, architecture):
    needs("cupy")
    from cupy.cuda import nvrtc

    from dask_distspmm.kernels.cuda.launching import source
    from dask_distspmm.kernels.cuda.own import macros

    try:
        nvrtc.getVersion()
    except Exception as error:
        missing(f"NVRTC isn't installed: {error}")
    variants = [("bfloat16.cu", ())] + [
        ("spmm.cu", macros(np.dtype(dtype), np.dtype(index), size))
        for dtype, index, size in [
            *[("f4", "i4", 4), ("f4", "i8", 8), ("f4", "i4", 16)],
            *[("f8", "i4", 8), ("f8", "i8", 16), ("c8", "i8", 8)],
            *[("c8", "i4", 16), ("c16", "i4", 16)],
        ]
    ]
    for file, dtype, size, reduce in [
        *[("spmm.cu", "f4", 16, "max"), ("spmm.cu", "f8", 8, "min")],
        *[("edges.cu", "f4", 16, "sum"), ("edges.cu", "c16", 16, "sum")],
    ]:
        variants += [(file, macros(np.dtype(dtype), np.dtype("i4"), size, reduce))]
    for file, options in variants:
        program = nvrtc.createProgram(source(file), file, (), ())
        try:
            nvrtc.compileProgram(program, [f"-arch={architecture}", *options])
        finally:
            assert nvrtc.getProgramLog(program) == ""
        assert nvrtc.getCUBIN(program).startswith(b"\x7fELF")
        nvrtc.destroyProgram(program)


def test_the_suite_passes_on_the_double(needs, request):
    """Products on a cluster, which runs the whole schedule, and the kernels' source."""
    needs("g++")
    strict = ["--no-missing-tools"] * request.config.getoption("no_missing_tools")
    # A sample, to save time. `pytest --backend double` runs them all.
    sample = [
        "(test_cuda or test_devices or test_serialization) and not (GCXS or double-COO])",
        "distributed and (test_solvers or test_spmd and 45)",
        "svd_and_operator and True",
        "test_edges or test_reductions and every_route or test_attention and sync",
        "test_weighted and arrays_on_any or test_updating and equals_scipy and sync",
        "arrays and not (distributed or threads)",
        "every_combination and not auto",
        "stock_dask and csr_array-many",
        "distributed and (chunkings and csr_array or transposes and coo_matrix)",
        "distributed and (chains or nan or many_blocks and fine or same_matrix and grid)",
        "sync and (dtypes or duplicate or unknown or memory_layout or dense_vectors)",
        "sync and csr_array and (nd_dense or in_memory or from_array or zero_length)",
    ]
    arguments = ["-q", "-p", "no:cacheprovider", "--backend=double", *strict, "tests"]
    assert " passed" in python("-m", "pytest", *arguments, "-k", " or ".join(sample))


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


def test_a_product_on_a_local_cuda_cluster(needs):
    needs("dask_cuda")
    options = "device_memory_limit=None, pre_import='dask_distspmm', **local"
    start = f"LocalCUDACluster(CUDA_VISIBLE_DEVICES='0,1', {options})"
    program = f"{PRODUCT}\nfrom dask_cuda import LocalCUDACluster\nmultiply({start})"
    output = python("-c", program, DASK_CUDA_TEST_DISABLE_DEVICE_SPECIFIC="1")
    assert output.count("tcp://127.0.0.1") >= 2


def test_the_example_and_the_timing_run_on_the_double(needs):
    needs("g++", "dask_cuda")
    program = """
import runpy, sys
runpy.run_path("examples/gpu/workstation.py")["propagate"](800, 8)
sys.argv[1:] = ["--scale=8"]
runpy.run_module("benchmarks.gpu_kernels", run_name="__main__")
"""
    output = python("-c", program, PYTHONPATH=str(DOUBLE))
    assert "match SciPy" in output
    assert output.count('"cusparse": ') == 3
    assert "null" not in output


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
