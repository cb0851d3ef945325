"""Each CuPy, cupyx and dask-cuda name that we use exists in the installed package."""

import ast
import importlib
import inspect
import json
import re
from pathlib import Path

import pytest

from benchmarks.manual import code_of
from tests.backends import DOUBLE
from tests.kernels.cuda.test_without_a_gpu import ROOT, python

PACKAGES = ("cupy", "cupyx", "dask_cuda")
#: What the source calls some modules once it has them in a variable.
VARIABLES = {
    "xp": "cupy",
    "cupy": "cupy",
    "api": "cupy.cuda.cusparse",
    "runtime": "cupy.cuda.runtime",
}
SOURCES = [
    *ROOT.glob("dask_distspmm/**/*.py"),
    *ROOT.glob("examples/gpu/*.py"),
    *ROOT.glob("benchmarks/gpu_[ckw]*.py"),  # those that run on a card
]


@pytest.fixture(autouse=True)
def installed(missing):
    try:
        importlib.import_module("dask_cuda")
        resolve("cupy.cuda").cusparse  # noqa: B018
    except ImportError as error:
        missing(f"CuPy, cuSPARSE or dask-cuda isn't installed: {error}")


def resolve(name):
    owner, _, last = name.rpartition(".")
    if owner and hasattr(parent := resolve(owner), last):
        return getattr(parent, last)
    return importlib.import_module(name)


def uses(source):
    """Each full name in some source, with the keywords if it is called."""
    nodes, names = list(ast.walk(ast.parse(source))), dict(VARIABLES)
    names["cupyx"] = "cupyx"
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] in PACKAGES:
            names.update({a.name: f"{node.module}.{a.name}" for a in node.names})
    for node in nodes:
        target = node.func if isinstance(node, ast.Call) else node
        if isinstance(target, ast.Attribute | ast.Name):
            head, dot, rest = ast.unparse(target).partition(".")
            if head in names and re.fullmatch(r"[\w.]*", rest):
                keywords = [k.arg for k in getattr(node, "keywords", ()) if k.arg]
                yield names[head] + dot + rest, keywords


def test_the_names_in_our_source():
    sources = [*(path.read_text() for path in SOURCES), *code_of(ROOT / "docs/gpu.md")]
    found = [use for source in sources for use in uses(source)]
    assert {"cupy.cuda.cusparse.spMM", "dask_cuda.LocalCUDACluster"} <= dict(
        found
    ).keys()
    for name, keywords in found:
        thing = resolve(name)
        if keywords and (inspect.isfunction(thing) or name.startswith("dask_cuda")):
            assert set(keywords) <= set(inspect.signature(thing).parameters), name


def test_the_double_has_nothing_that_cupy_lacks():
    """So the methods and attributes that work on it exist too."""
    program = """
import cupy, cupyx.scipy.sparse, inspect, json
found = {}
for name in ("cupy", "cupy.ndarray", "cupy.RawModule", "cupy.cuda.runtime",
             "cupy.cuda.cusparse", "cupy.cuda.Stream", "cupy.cuda.Event",
             "cupy.cuda", "cupyx",
             "cupyx.scipy.sparse", "cupyx.scipy.sparse.csr_matrix"):
    for member, x in inspect.getmembers(eval(name)):
        if not member.startswith("_") and not inspect.ismodule(x):
            bound = inspect.isfunction(x) and "cusparse" in name
            fact = len(inspect.signature(x).parameters) if bound else x
            counts = type(fact) is int and "cuda" in name
            found[f"{name}.{member}"] = fact if counts else None
print(json.dumps(found))
"""
    facts = json.loads(python("-c", program, PYTHONPATH=str(DOUBLE)))
    assert facts["cupy.cuda.cusparse.spMM"] == 11
    for name, fact in facts.items():
        thing = resolve(name)
        if fact is not None and callable(thing):  # Cython puts its signature in the doc
            thing = thing.__doc__.partition(")")[0].count(",") + 1
        assert fact is None or fact == thing, name


def test_the_algorithm_is_the_one_in_cusparses_header(missing):
    from dask_distspmm.kernels.cuda.library import CUSPARSE_SPMM_CSR_ALG2

    site = Path(resolve("cupy").__file__).parents[1]
    header = next(site.glob("nvidia/*/include/cusparse.h"), None)
    if header is None:
        missing("cuSPARSE's wheel isn't installed")
    (number,) = re.findall(r"CUSPARSE_SPMM_CSR_ALG2\s*= (\d+)", header.read_text())
    assert int(number) == CUSPARSE_SPMM_CSR_ALG2


def test_the_flags_in_the_slurm_script():
    script = (ROOT / "examples/gpu/slurm.sh").read_text().replace("\\\n", "")
    for command, function in [
        ("dask scheduler", "distributed.cli.dask_scheduler.main"),
        ("dask cuda worker", "dask_cuda.cli.worker"),
    ]:
        (line,) = re.findall(f"{command} (.*)", script)
        known = {flag for option in resolve(function).params for flag in option.opts}
        assert set() < set(re.findall(r"--[\w-]+", line)) <= known


def test_the_double_stacks_as_cupy_does():
    """CuPy's `bmat` needs a device, so its conditions are read."""
    source = inspect.getsource(resolve("cupyx.scipy.sparse.bmat"))
    assert "N == 1 and format in (None, 'csr')" in source
    assert "M == 1 and format in (None, 'csc')" in source
    assert source.rstrip().endswith("return A.asformat(format)")
    program = """
import cupyx.scipy.sparse as cs, scipy.sparse as sp
twice = sp.csr_array(([1.0, 2.0], [0, 0], [0, 2]))
rows, columns = [cs.csr_array(twice)] * 2, [cs.csc_array(twice.T)] * 2
made = [f(x) for x in (rows, columns) for f in (cs.vstack, cs.hstack)]
print(*(x.format for x in made), len(cs.hstack(rows, "csr").data))
"""
    assert python("-c", program, PYTHONPATH=str(DOUBLE)).split() == [
        *("csr", "coo", "coo", "csc", "2")
    ]
