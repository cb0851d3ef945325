import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import dask_distspmm as dsp
from dask_distspmm.io import entries
from tests.helpers import assert_product, dense
from tests.io.helpers import assert_same

rng = np.random.default_rng(0)
EDGES = pd.DataFrame(
    {"dst": rng.integers(20, size=90), "src": rng.integers(15, size=90), "kind": "road"}
).assign(weight=rng.integers(1, 9, 90).astype("f8"))
M = sp.csr_array((EDGES.weight, (EDGES.src, EDGES.dst)), (20, 20))


@pytest.mark.parametrize(
    "table", [EDGES, dd.from_pandas(EDGES, 4)], ids=["pandas", "dask"]
)
def test_weights_shape_and_symmetry(table):
    assert_same(dsp.from_edges(table, chunks=2), M)
    assert_same(dsp.from_edges(table, "dst", "src", shape=(20, 15)), M.T[:, :15])
    both = M + M.T - sp.diags_array(M.diagonal())
    assert_same(dsp.from_edges(table, symmetric=True, chunks=7), both)
    options = {"symmetric": True, "duplicates": "max", "dtype": "f4"}
    assert_same(dsp.from_edges(table, weight=None, **options), (both > 0).astype("f4"))
    assert_same(
        dsp.from_edges(table[table.src > 99], shape=(3, 2)), sp.csr_array((3, 2))
    )


def test_no_task_has_the_whole_table(client):
    table = dd.from_pandas(EDGES.sort_values("src", ignore_index=True), 6).persist()
    A, B = dsp.from_edges(table, chunks=4), dense((20, 3))
    assert max(map(len, A.dask.get_all_dependencies().values())) <= 3
    assert_product(A @ B, M @ B)


def test_parquet_files_and_folders(tmp_path):
    EDGES.to_parquet(path := tmp_path / "edges.parquet")
    assert_same(dsp.read(path), M)
    dd.from_pandas(EDGES, 3).to_parquet(tmp_path / "parts")
    assert_same(dsp.read(tmp_path / "parts", source=0, target="src"), M.T)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match="truncated"):
        dsp.read(path)


@pytest.mark.parametrize("width", [2**31 - 1, 2**40])
@pytest.mark.parametrize("height", [2, 2**20, 2**23])
def test_ids_too_long_to_sort_as_one_number(height, width):
    table = pd.DataFrame(
        {"u": [height - 1, 0, 0, 0], "v": [5, width - 1, 7, width - 1]}
    )
    rules = entries.Rules("the table", np.dtype("f8"))
    share = entries.Entries.of(table.u.to_numpy(), table.v.to_numpy(), np.arange(4.0))
    block = entries._block([share], 0, (height, width), rules, "sum").tocoo()
    found = (block.row.tolist(), block.col.tolist(), block.data.tolist())
    assert found == ([0, 0, height - 1], [7, width - 1, 5], [2, 4, 0])


def test_column_types():
    table = pd.DataFrame(
        {
            "u": pd.Categorical([1, 1]),
            "v": [0.0, 0.0],
            "w": pd.array([100, 100], "Int8"),
        }
    )
    assert_same(dsp.from_edges(table), sp.csr_array([[0, 0], [200, 0]]))


@pytest.mark.parametrize(
    ("change", "options", "error", "message"),
    [
        ({"src": "ann"}, {}, TypeError, "ids in column 'src' are not numbers"),
        ({"src": -1}, {}, ValueError, "'src' has -1 at index 0, which is out of range"),
        ({"dst": 0.5}, {}, ValueError, "not a whole number"),
        ({"weight": np.nan}, {}, ValueError, "'weight' has nan .* missing"),
        ({"weight": 0.5}, {"dtype": int}, ValueError, "doesn't fit the dtype"),
        ({"dst": 10**12}, {}, ValueError, "over the limit"),
        ({}, {"shape": (15, 15)}, ValueError, "ids must be from 0 to 14"),
        ({}, {"weight": "cost"}, ValueError, "no column 'cost'"),
        ({}, {"shape": (15, 20), "symmetric": True}, ValueError, "must be square"),
    ],
)
def test_refusals(change, options, error, message):
    with pytest.raises(error, match=message):
        dsp.from_edges(EDGES.assign(**change), **options)
