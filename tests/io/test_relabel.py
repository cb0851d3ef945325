import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import dask_distspmm as dsp
from tests.helpers import assert_product, dense
from tests.io.helpers import assert_same, gathered, saved

rng = np.random.default_rng(0)
U, V, W = rng.integers(12, size=60), rng.integers(5, 20, size=60), rng.random(60)
KINDS = {
    "large": lambda n: (n - 7) * 10**17 + 1,
    "unsigned": lambda n: n.astype("u8") + np.uint64(2**63),
    "names": lambda n: np.array([f"é {i}" for i in n], object),
    "categories": lambda n: pd.Categorical(
        n.astype(str), np.arange(20)[::-1].astype(str)
    ),
    "days": lambda n: n.astype("M8[D]").astype("M8[ns]"),
}


def expected(table, bipartite):
    u, v = (np.asarray(table[name]) for name in "uv")
    ids = [np.unique(x if bipartite else np.concatenate([u, v])) for x in (u, v)]
    places = (ids[0].searchsorted(u), ids[1].searchsorted(v))
    return sp.csr_array((table.w, places), tuple(map(len, ids))), ids


def check(result, table, bipartite):
    (A, ids), (M, wanted) = result, expected(table, bipartite)
    np.testing.assert_allclose(gathered(A).toarray(), M.toarray(), rtol=1e-14)
    for found, side in zip(ids if bipartite else [ids] * 2, wanted, strict=True):
        assert found.tolist() == side.tolist()


@pytest.mark.parametrize("bipartite", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_ids_of_any_kind(large, tmp_path, kind, bipartite):
    table = pd.DataFrame({"u": KINDS[kind](U), "v": KINDS[kind](V), "w": W})
    options = {"relabel": True, "bipartite": bipartite, "chunks": 7}
    check(dsp.from_edges(table, **options), table, bipartite)
    check(dsp.from_edges(dd.from_pandas(table, 10), **options), table, bipartite)
    table.to_parquet(path := tmp_path / "edges", row_group_size=25)
    check(dsp.read(path, **options), table, bipartite)
    if kind in ("large", "unsigned", "names"):
        table.to_csv(path, index=False)
        check(dsp.read(path, **options), table, bipartite)


@pytest.mark.parametrize(
    ("content", "ids"),
    [
        ("10 9\n9 10\n", [9, 10]),
        ("1.0e+01 9.0\n9 10\n", [9, 10]),
        ("007 7\n7 007\n", ["007", "7"]),
        ("1.10 1.1\n1.1 1.10\n", ["1.1", "1.10"]),
        ("1e+05 7\n7 100000\n", [7, 100000]),
        ("1.5e+00 1.0e+00\n1.0e+00 1.5e+00\n", ["1.0e+00", "1.5e+00"]),
        ("0,1\nal,bo\nbo,al\n", ["al", "bo"]),
        ("NA,null\nnull,NA\n", ["NA", "null"]),
        ("i j\nj i\n", ["i", "j"]),
        (
            "# Made in May\nsrc\tdst\nNew York\tC #1\nC #1\tNew York\n",
            ["C #1", "New York"],
        ),
        ('A title\n\nFrom;To\n"a;b";c\nc;"a;b"\n', ["a;b", "c"]),
        ("gene partner weight\na b 1\nb a 1\n", ["a", "b"]),
        ("a b {}\nb a {'weight': 1}\n", ["a", "b"]),
        ("% asym unweighted\n5 3\n3 5\n", [3, 5]),
        ("\ufeffa,b\r\n,\r\nb , a\r\n", ["a", "b"]),
    ],
)
def test_spellings(size, tmp_path, content, ids):
    A, found = dsp.read(saved(tmp_path, content), relabel=True)
    assert found.tolist() == ids
    assert_same(A, sp.csr_array([[0, 1.0], [1, 0]]))


@pytest.mark.parametrize("most", [0, 99])
def test_workers_number_pieces_of_which_only_one_has_a_name(
    client, large, tmp_path, monkeypatch, most
):
    monkeypatch.setattr("dask_distspmm.io.relabel.MOST_IN_GRAPH", most)
    monkeypatch.setattr("dask_distspmm.io.entries.LARGEST_PIECE", 160)
    table = pd.DataFrame({"u": [*U[1:].astype(str), "x"], "v": V.astype(str), "w": W})
    table.to_csv(path := tmp_path / "edges.csv", index=False)
    A, ids = result = dsp.read(path, relabel=True)
    check(result, table, False)
    with dask.config.set(scheduler="sync"):
        check(result, table, False)
    B = dense((len(ids), 3))
    assert_product(A @ B, expected(table, False)[0] @ B)


def test_a_node_stays_when_its_loop_goes():
    table = pd.DataFrame({"u": ["a", "z"], "v": ["b", "z"]})
    A, ids = dsp.from_edges(table, relabel=True, self_loops=False, symmetric=True)
    assert ids.tolist() == ["a", "b", "z"]
    assert_same(A, sp.csr_array([[0, 1.0, 0], [1, 0, 0], [0, 0, 0]]))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("src,dst\na,b\nc,\n", {}, "line 3: the target id is missing"),
        ("src,dst\na,b\nsrc,dst\n", {}, "line 3: the header is repeated"),
        ("a b 1\nb \xe9 1\n".encode("latin-1"), {}, "line 2: .* not UTF-8"),
        ("New York Ulm {}\n", {"weight": None}, "line 1: .* has 3 ids"),
        ("", {}, "no entries"),
        ("a b\n", {"shape": (2, 2)}, "omit shape="),
        ("a b\n", {"bipartite": True, "symmetric": True}, "don't apply"),
        ("a b\n", {"self_loops": "drop"}, "must be True, False or 'add'"),
        ("%%MatrixMarket matrix array real general\n", {}, "doesn't apply"),
    ],
)
def test_refusals(tmp_path, content, options, message):
    with pytest.raises(ValueError, match=message):
        dsp.read(saved(tmp_path, content), relabel=True, **options)


def test_ids_that_do_not_sort_together():
    table = pd.DataFrame({"u": ["a"], "v": [5]})
    with pytest.raises(TypeError, match="bipartite=True"):
        dsp.from_edges(table, relabel=True)
    assert dsp.from_edges(table, relabel=True, bipartite=True)[0].shape == (1, 1)
