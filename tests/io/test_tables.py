from decimal import Decimal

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


@pytest.mark.parametrize("index", ["src", "dst", ["src", "dst"], "weight", "edge"])
def test_an_index_counts_among_the_columns(size, tmp_path, index):
    table = EDGES.assign(edge=range(90)).set_index(index)
    table.to_parquet(path := tmp_path / "edges", row_group_size=40)
    assert_same(dsp.read(path), M)
    assert_same(dsp.from_edges(table), M)
    if isinstance(index, str):
        assert_same(dsp.from_edges(dd.from_pandas(table, 2)), M)


def test_an_index_is_no_end_if_the_columns_will_do():
    table = EDGES[["src", "dst", "weight"]].set_axis(["a", "b", "weight"], axis=1)
    days = pd.date_range("2026", periods=90, name="when")
    ones = dsp.from_edges(EDGES, weight=None).compute()
    for indexed in (
        table.rename_axis("eid"),
        table.set_index(days),
        pd.concat({7: table}),
    ):
        assert_same(dsp.from_edges(indexed), M)
        assert_same(dsp.from_edges(indexed[["a", "b"]]), ones)
    with pytest.raises(ValueError, match="target='b', weight='n' or else source='b'"):
        dsp.from_edges(table.rename(columns={"weight": "n"}).set_index("a"))
    with pytest.warns(UserWarning, match="weight='layer'"):
        assert_same(dsp.from_edges(table[["a", "b"]].assign(layer=3), "a", "b"), ones)


def test_keys_of_partitions_and_decimals(tmp_path):
    prices = [Decimal("1.5"), Decimal("2.5")]
    table = pd.DataFrame({"user": ["007", "7"], "item": [5, 5], "weight": prices})
    table.to_parquet(tmp_path, partition_cols=["user"])
    options = {"relabel": True, "bipartite": True}
    with pytest.raises(ValueError, match="source='user', target='item', or the other"):
        dsp.read(tmp_path, **options)
    A, (users, _) = dsp.read(tmp_path, source="user", target="item", **options)
    assert users.tolist() == ["007", "7"]
    assert_same(A, sp.csr_array([[1.5], [2.5]]))


def test_an_index_that_pandas_only_describes(large, tmp_path):
    table = pd.DataFrame(
        {"dst": np.arange(9) % 3}, pd.RangeIndex(16, -1, -2, name="src")
    )
    table.to_parquet(path := tmp_path / "edges", row_group_size=2)
    expected = sp.csr_array((np.ones(9), (table.index, table.dst)), (17, 17))
    assert_same(dsp.read(path), expected)


def test_a_folder_has_partitions_and_files_that_are_not_data(tmp_path):
    EDGES.to_parquet(folder := tmp_path / "_edges", partition_cols=["src"], index=False)
    for name in ("_temporary/0/part.parquet", "src=1/.part.parquet"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        EDGES.to_parquet(folder / name)
    (folder / "src=3").rename(tmp_path / "elsewhere")
    (folder / "src=3").symlink_to(tmp_path / "elsewhere")
    (folder / "README").write_text("Roads")
    next(folder.glob("src=2/*")).rename(folder / "src=2" / "000000_0")
    assert_same(dsp.read(folder), M)
    (folder / "_delta_log").mkdir()
    (folder / "_delta_log" / "0.json").write_text("{}")
    with pytest.raises(ValueError, match="Delta Lake"):
        dsp.read(folder)


def test_a_column_that_only_some_files_have_is_not_dropped(tmp_path):
    EDGES[["src", "dst"]].to_parquet(tmp_path / "0.parquet")
    EDGES.to_parquet(tmp_path / "1.parquet")
    with pytest.raises(ValueError, match=r"'weight' has nan .* missing"):
        dsp.read(tmp_path)


def test_what_does_not_fit_in_memory_goes_through_dasks_shuffle(
    scheduler, large, tmp_path, monkeypatch
):
    monkeypatch.setattr(entries, "fits", lambda *_: False)
    table = EDGES.assign(weight=rng.random(90))
    table.to_parquet(path := tmp_path / "edges", row_group_size=15)
    A, B = dsp.read(path, chunks=4), dense((20, 3))
    assert not any("read-share-" in str(key) for key in A.dask)
    assert_same(A, dsp.from_edges(table).compute())
    assert_product(A[4:12] @ B, dsp.from_edges(table).compute()[4:12] @ B)


def test_ids_past_32_bits():
    height, width = 2**20, 2**40
    table = pd.DataFrame(
        {"u": [height - 1, 0, 0, 0], "v": [5, width - 1, 7, width - 1]}
    )
    rules = entries.Rules("the table", np.dtype("f8"))
    lot = entries.Entries.of(table.u.to_numpy(), table.v.to_numpy(), np.arange(4.0))
    block = entries._block([([lot], None)], 0, (height, width), rules, "sum").tocoo()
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
