"""Patches and private names are all in compat/, and a changed one fails loudly."""

import ast
import functools
import importlib.util
import sys
from pathlib import Path
from types import SimpleNamespace

import h5py
import pytest
from dask.highlevelgraph import Layer

import dask_distspmm
from dask_distspmm.compat import dask_patches, supported

ROOT = Path(dask_distspmm.__file__).parent
#: Public in spite of their underscore: those of named tuples, of Jupyter, and of `sys`.
DOCUMENTED = {"_asdict", "_fields", "_make", "_replace", "_repr_html_", "_getframe"}
CULL = "dask.highlevelgraph:Layer.cull"


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in DOCUMENTED


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name
        elif isinstance(node, ast.ClassDef):
            fields = [each for each in node.body if isinstance(each, ast.AnnAssign)]
            yield from (ast.unparse(each.target) for each in fields)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] * (ast.unparse(node.value) == "self")


def trespasses(tree, ours=frozenset()):
    """The lines that patch another library, or use a private name that isn't ``ours``."""
    nodes, foreign = list(ast.walk(tree)), set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(
                    "."
                )
                if path[0] != "dask_distspmm":
                    foreign.add(alias.asname or alias.name.partition(".")[0])
                    yield from [node.lineno] * any(map(is_private, path))
    for node in nodes:
        if isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value).partition(".")[0]
            is_named = owner in foreign and "(" not in ast.unparse(node.value)
            is_patch = isinstance(node.ctx, ast.Store) and is_named
            is_theirs = is_private(node.attr) and node.attr not in ours
            if is_patch or is_theirs or node.attr == "addFilter":
                yield node.lineno
        elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            is_handler = ast.unparse(node.value).endswith("handlers")
            if is_handler and not node.slice.value.startswith("distspmm"):
                yield node.lineno
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            texts = [x.value for x in node.args[1:2] if isinstance(x, ast.Constant)]
            is_lookup = node.func.id in ("getattr", "hasattr")
            is_theirs = is_lookup and any(
                is_private(x) and x not in ours for x in texts
            )
            if is_theirs or node.func.id in ("setattr", "delattr"):
                yield node.lineno


@pytest.mark.parametrize(
    "source",
    [
        "x._meta",
        "getattr(x, '_meta')",
        "from scipy.sparse._sparsetools import csr_matmat",
        "from dask.array.routines import _matmul",
        "import dask.array as da; da.Array.diagonal = None",
        "setattr(owner, name, method)",
        "worker.stream_handlers['compute-task'] = handler",
        "logger.addFilter(is_news)",
    ],
)
def test_a_trespass_is_found(source):
    assert list(trespasses(ast.parse(source))) == [1]


def test_there_is_none_outside_compat():
    paths = [path for path in ROOT.rglob("*.py") if path.parent.name != "compat"]
    trees = {path: ast.parse(path.read_text()) for path in paths}
    ours = {name for tree in trees.values() for name in defined_in(tree)}
    found = [
        f"{path.relative_to(ROOT)}:{line}"
        for path, tree in trees.items()
        for line in trespasses(tree, ours)
    ]
    assert found == []


@pytest.mark.parametrize("name", supported.EXPECTED)
def test_the_installed_libraries_are_as_expected(name):
    library = name.replace(":", ".").partition(".")[0]
    if library not in sys.modules and not importlib.util.find_spec(library):
        pytest.skip(f"{library} isn't installed")
    supported.checked(name)


@pytest.mark.parametrize(
    "cull",
    [
        lambda self, keys: None,
        lambda self, all_hlg_keys, keys: None,
        lambda self, keys, all_hlg_keys, another: None,
    ],
)
def test_another_signature_is_refused_and_not_patched(monkeypatch, cull):
    monkeypatch.setattr(Layer, "cull", cull)
    with pytest.raises(ImportError, match=r"with dask 2.*Layer.cull takes \(self, "):
        dask_patches.cull_exactly()
    assert Layer.cull is cull


@pytest.mark.parametrize(
    "cull", [lambda self, keys, all_hlg_keys, new=0: None, lambda *args, **kwargs: None]
)
def test_a_new_option_or_anothers_wrapper_is_accepted(monkeypatch, cull):
    monkeypatch.setattr(Layer, "cull", cull)
    assert supported.checked(CULL) is cull


def test_patching_again_replaces_the_patch(monkeypatch):
    monkeypatch.setattr(Layer, "cull", lambda self, keys, all_hlg_keys: [])
    for name in ("first", "second"):
        add = functools.partial(lambda name, cull, *args: [*cull(*args), name], name)
        supported.wrap(CULL, add)
    assert Layer.cull(None, None, None) == ["second"]


def test_an_optional_library_is_named(monkeypatch):
    monkeypatch.delattr(h5py, "File")
    with pytest.raises(ImportError, match=r"with h5py 3.* has no h5py.File"):
        supported.wrap("h5py:File.__init__", print)


def test_a_message_that_has_gone():
    with pytest.raises(ImportError, match=r"with distributed .* no compute-task"):
        dask_patches.intercept(
            SimpleNamespace(stream_handlers={}), "compute-task", print
        )
