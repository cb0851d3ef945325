import contextlib
import csv
import importlib
import os
import re
import sys
from pathlib import Path

import dask
import numpy as np
import pytest
import scipy.sparse as sp

import dask_distspmm as dsp


def shared_cases(name):
    """A folder of other programs' files, and its table. Without them a module skips."""
    default = Path(__file__).parents[3] / "shared" / name
    folder = Path(os.environ.get(f"DISTSPMM_{name.upper()}", default))
    if not (table := folder / "EXPECTED.tsv").exists():
        pytest.skip(f"there is no EXPECTED.tsv in {folder}", allow_module_level=True)
    return folder, list(csv.DictReader(table.read_text().splitlines(), delimiter="\t"))


def gathered(A):
    """An array's chunks as one matrix, each checked against what the array declares."""
    blocks = np.empty(A.numblocks, object)
    computed = dask.compute(*A.to_delayed().ravel())
    for (i, j), block in zip(np.ndindex(A.numblocks), computed, strict=True):
        assert type(block) is type(A._meta)
        assert (block.shape, block.dtype) == ((A.chunks[0][i], A.chunks[1][j]), A.dtype)
        block.check_format(full_check=True)
        blocks[i, j] = block
    return sp.block_array(blocks, format="csr")


def assert_same(A, M):
    assert (A.shape, A.dtype) == (M.shape, M.dtype)
    np.testing.assert_array_equal(gathered(A).toarray(), M.toarray())


def saved(folder, content, name="A.txt"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def followed(path, error, choice=0, **given):
    """What comes of doing as an error says: its code, or its n-th set of options."""
    if code := re.search(r"load it with `(.*)`(, and pass it to (\w+))?", str(error)):
        names = {"path": str(path), "name": "A"}
        for module in re.findall(
            r"(?<![\w.)])([a-z]\w+(?:\.[a-z]+)?)\.\w+[.(]", code[1]
        ):
            pytest.importorskip(top := module.partition(".")[0])
            with contextlib.suppress(ImportError):
                importlib.import_module(module)
            names[top] = sys.modules[top]
        return getattr(dsp, code[3])(eval(code[1], names))
    option = r"\w+=(?:'[^']*'|\w+)"
    advice = str(error)[str(error).index("pass ") :]
    options = re.findall(rf"{option}(?:, {option})*", advice)[choice]
    return dsp.read(path, **given, **eval(f"dict({options})"))
