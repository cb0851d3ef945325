"""Imports point one way."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import dask_distspmm

ROOT = Path(dask_distspmm.__file__).parent
#: A folder may import only from itself, and from the levels before its own.
LEVELS = [
    {"compat"},
    {"kernels"},
    {"plan"},
    {"comm"},
    {"runtime"},
    {"array"},
    {"io", "linalg", "csgraph", "nn", "diagnostics"},
    {"grids"},
    {"__init__"},
    {"cli"},
]


def imports():
    """Each module's imports from the package, wherever in it they stand."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in ROOT.rglob("*.py")
    }

    def module(name):
        name = name.removeprefix("dask_distspmm").lstrip(".")
        return name if name in paths else name.rpartition(".")[0] or "__init__"

    found = {}
    for name, path in paths.items():
        names = []
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                names += [f"{node.module}.{alias.name}" for alias in node.names]
            elif isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
        found[name] = {module(n) for n in names if n.startswith("dask_distspmm")}
    return found


def folder_of(module):
    return module.partition(".")[0]


def test_there_is_no_cycle_of_files():
    graph = imports()
    assert "runtime.parts" in graph["runtime.scheduler_plugin"]
    TopologicalSorter(graph).prepare()


def test_there_is_no_cycle_of_folders():
    sorter = TopologicalSorter()
    for name, others in imports().items():
        sorter.add(folder_of(name), *set(map(folder_of, others)) - {folder_of(name)})
    sorter.prepare()


def test_imports_between_folders_point_downwards():
    levels = {name: n for n, names in enumerate(LEVELS) for name in names}
    wrong = [
        (name, other)
        for name, others in imports().items()
        for other in others
        if folder_of(other) != folder_of(name)
        and levels[folder_of(other)] >= levels[folder_of(name)]
    ]
    assert wrong == []


def test_nothing_heavy_is_imported_before_it_is_needed():
    program = """
import sys
sys.modules["sparse"] = sys.modules["cupy"] = None  # which Dask imports, and they Numba
import dask.array, numpy as np, scipy.sparse as sp
from distributed import Client
by_dask = set(sys.modules)
import dask_distspmm as dsp

def loaded():
    heavy = ["bokeh", "dask_distspmm.io.read", "llvmlite", "numba", "pyarrow", "torch"]
    return [name for name in heavy if name in sys.modules.keys() - by_dask]

assert loaded() == [], loaded()
assert set(dsp.__all__) <= set(dir(dsp)) and not hasattr(dsp, "reed")
with Client(processes=False, n_workers=2, dashboard_address=None):
    A = dsp.prepare(sp.random_array((300, 300), density=0.02))
    dsp.matmul(A, A @ np.ones((300, 3)), topology=dsp.Topology(2, 1)).compute()
assert "llvmlite" in loaded() and "numba" not in loaded()
from dask_distspmm import *
assert "dask_distspmm.io.read" in loaded() and read is dsp.read
"""
    subprocess.run([sys.executable, "-c", program], check=True)
