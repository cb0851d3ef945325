"""Edges that look like comments, and headers, indexes and weights that look like edges."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_distspmm as dsp
from tests.io.helpers import followed, gathered, saved


def edges(result):
    A, ids = result if isinstance(result, tuple) else (result, range(result.shape[0]))
    M = gathered(A).tocoo()
    rows, columns = ids if isinstance(ids, tuple) else (ids, ids)
    triples = zip(M.row, M.col, M.data, strict=True)
    return sorted((rows[i], columns[j], w) for i, j, w in triples)


FORMS = [
    "{} {}",
    "{} {} 1",
    "{}\t{}\t1",
    "{},{}",
    "{};{};1",
    '"{}","{}",1',
    "{} {} {{}}",
    "{} {} {{'weight': 1, 'kind': 'a b'}}",
    "{},{},{{'weight': 1}}",
]


@settings(max_examples=60)
@given(
    st.sampled_from(FORMS),
    st.sampled_from(["#cats", "%x", "//a", "##", "#1", "%"]),
    st.sampled_from([0, 1, 3, 250]),
    st.booleans(),
)
def test_no_edge_is_dropped_as_a_comment(size, tmp_path, form, name, at, has_header):
    pairs = [(f"n{n}", "hub") for n in range(max(at, 3))]
    pairs.insert(at, (name, "hub"))
    lines = [form.format(*pair) for pair in pairs]
    if has_header and "{{" not in form:
        lines.insert(0, form.replace("1", "weight").format("source", "target"))
    path = saved(tmp_path, "\n".join(lines) + "\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dask_distspmm.io.entries.LARGEST_PIECE", 1024)
        with pytest.raises(ValueError, match="comments=False") as caught:
            dsp.read(path, relabel=True)
        found = edges(followed(path, caught.value, 1, relabel=True))
    assert found == sorted((*pair, 1) for pair in pairs)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("source,target,weight\n#cats,#dogs,3\n", {"relabel": True}),
        ("source,target,weight\n#cats,#dogs,3\n", {"shape": (2, 2)}),
        ("#cats #dogs\n#dogs #pets\n", {}),
        ("src,dst\n% of all,zoe\na,b\n", {"relabel": True}),
        ("% of all,zoe,2\na,b,1\n", {"relabel": True}),
        ("#cats ann\nbob ann\n", {"relabel": True}),
        ("a b 1\n#cats b NA\n", {"relabel": True}),
        ("a b 1\n#cats b 2 # a note\n", {"relabel": True}),
        ("tag,src,dst\n#cats,0,1\ndogs,1,0\n", {}),
        ("tag,src,dst\ndogs,1,0\n#cats,0,1\n", {}),
        ("tag,src,dst\ndogs,a,b\n#cats,b,a\n", {"relabel": True}),
    ],
)
def test_other_lines_that_may_be_edges(size, tmp_path, content, options):
    with pytest.raises(ValueError, match=r"line \d: .* comments="):
        dsp.read(saved(tmp_path, content), **options).compute()


def test_a_failed_formula_is_no_comment(size, tmp_path):
    with pytest.raises(
        ValueError, match="line 3: the source id '#N/A' is not a number"
    ):
        dsp.read(saved(tmp_path, "u,v\n1,2\n#N/A,3\n")).compute()


@pytest.mark.parametrize(
    ("content", "relabel"),
    [
        ("#3 4\n1 2\n#5 6\n% 7 8\n//9 9\n2 1\n", False),
        (",u,v\n0,1,2\n#1,5,6\n2,2,1\n", False),
        ("# Nodes: 2 Edges: 2\n# FromNodeId\tToNodeId\n1\t2\n# 5\t6\n2\t1\n", True),
        ("% asym unweighted\n% 2 2 2\n1 2 1\n2 1 1\n", True),
        ("# people\n1 b\n# more\nb 1\n", True),
        ("# Made in May, by Ann\na,b\nb,a\n", True),
        ("#source target\na b\nb a\n", True),
        ("#gene partner score\n# Edges: 2\na b 1\n#TODO check this\nb a 1\n", True),
        ("# people\na b {}\n# two more words\nb a {}\n", True),
    ],
)
def test_comments_are_passed_over(size, tmp_path, content, relabel):
    (a, b, v), (c, d, w) = edges(dsp.read(saved(tmp_path, content), relabel=relabel))
    assert (a, b, v, w) == (d, c, 1, 1)


@pytest.mark.parametrize(
    "columns",
    [
        {"target": ["Bob Ray", "Cy"], "weight": [2.5, 1]},
        {"src": [3, 1], "value": [2, 1]},
        {"playCount": [2, 1], "user": [3, 1]},
        {"node": [3, 1], "Cost (EUR)": [2, 1]},
        {"dst": [3, 1], "year": [2, 1], "weight": [2, 1]},
        {"src": [3, 1], "weight": [2, 1], "score": [2, 1]},
        {"name": ["Bob Ray", "Cy"], "kg": [2.5, 1]},
    ],
)
def test_no_weight_becomes_an_id(tmp_path, columns):
    table = pd.DataFrame(columns)
    table.to_csv(tmp_path / "plain", sep="\t", index=False)
    table.to_csv(tmp_path / "indexed")
    table.to_parquet(tmp_path / "parquet")
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match="lack one end"):
            dsp.read(path, relabel=True)
    for frame in (table, dd.from_pandas(table, 1)):
        with pytest.raises(ValueError, match="lack one end"):
            dsp.from_edges(frame, relabel=True)
    assert (
        len(edges(dsp.from_edges(table, 0, 1, None, relabel=True, bipartite=True))) == 2
    )


@pytest.mark.parametrize("content", ["# target weight\n3 2\n", "Bob Ray\t2.5\nCy\t1\n"])
def test_a_lacking_end_with_no_header(tmp_path, content):
    with pytest.raises(ValueError, match="lack one end"):
        dsp.read(saved(tmp_path, content), relabel=True)


def test_ids_whose_names_only_resemble_a_weights():
    for names in (["account", "player"], ["value_id", "district"], ["w1", "w2"]):
        assert edges(dsp.from_edges(pd.DataFrame([[1, 0]], columns=names))) == [
            (1, 0, 1)
        ]


def test_a_header_that_is_one_name_short(tmp_path):
    path = saved(tmp_path, "source,target\n4,1,5\n")
    with pytest.raises(
        ValueError, match="which column the header leaves out"
    ) as caught:
        dsp.read(path)
    assert edges(followed(path, caught.value, 0)) == [(1, 5, 1)]
    assert edges(followed(path, caught.value, 1, weight=2)) == [(4, 1, 5)]


@settings(max_examples=100)
@given(
    st.lists(
        st.tuples(st.integers(0, 5), st.integers(0, 5), st.integers(1, 9)),
        min_size=2,
        max_size=25,
        unique_by=lambda edge: edge[:2],
    ),
    st.sampled_from([None, 1, 0.5]),
    st.sampled_from(",\t;"),
    st.booleans(),
    st.booleans(),
)
def test_what_pandas_writes_is_read_or_asked_about(
    tmp_path, rows, unit, mark, has_header, has_index
):
    expected = [(i, j, w * unit if unit else 1) for i, j, w in rows]
    table = pd.DataFrame([edge[: 3 if unit else 2] for edge in expected])
    table.to_csv(path := tmp_path / "A", sep=mark, header=has_header, index=has_index)
    columns = {"source": 0 + has_index, "target": 1 + has_index}
    answers = {
        "header=": {"header": has_header},
        "source=": {**columns, "weight": 2 + has_index if unit else None},
    }
    options = {}
    while True:
        try:
            A = dsp.read(path, **options)
            break
        except ValueError as error:
            (asked,) = [word for word in answers if word in str(error)]
            options |= answers.pop(asked)
    assert edges(A) == sorted(expected)


@pytest.mark.parametrize(
    ("content", "choice", "expected"),
    [
        ("0,1\n3,4\n", 0, [(3, 4, 1)]),
        ("0,1\n3,4\n", 1, [(0, 1, 1), (3, 4, 1)]),
        ("0 1\n5 4\n3 2\n", 0, [(3, 2, 1), (5, 4, 1)]),
        ("0,3,4\n1,5,2\n", 0, [(3, 4, 1), (5, 2, 1)]),
        ("0,3,4\n1,5,2\n", 1, [(0, 3, 4), (1, 5, 2)]),
        ("0,3,4,0.5\n1,5,2,1.5\n", 0, [(3, 4, 0.5), (5, 2, 1.5)]),
        (
            "0 3 4\n1 5 2\n2 3 3\n3 4 4\n",
            0,
            [(3, 3, 1), (3, 4, 1), (4, 4, 1), (5, 2, 1)],
        ),
    ],
)
def test_either_answer_about_pandas(tmp_path, content, choice, expected):
    with pytest.raises(ValueError, match=r"ambiguous.*pandas") as caught:
        dsp.read(path := saved(tmp_path, content))
    assert edges(followed(path, caught.value, choice)) == expected


@pytest.mark.parametrize(
    ("content", "options", "count"),
    [
        ("0,1,2\n3.0,4.0,2.5\n", {}, 1),
        ("0,1,2\n" + "3,4,2.5\n4,3,1.0\n" * 2, {}, 2),
        ("0,1\n" + "ann,5\n" * 20, {"relabel": True}, 1),
        ("0,1,2\n3,4,2.5\n4,3,7\n", {}, 3),
        ("0, 1\n3, 4\n", {}, 2),
        ("A title\n0, 1, 2\n" + "3, 4, 2.0\n" * 4, {}, 1),
        ("0 1 {}\na b {}\n", {"relabel": True}, 2),
        ("0 1\n0 2\n7 3\n4 5\n", {}, 4),
        ("# FromNodeId\tToNodeId\n0\t1\n7\t3\n4\t5\n", {}, 3),
        ("0,1\n3,4\n", {"format": "edges"}, 2),
        ("0,3,2.5\n1,4,1.0\n", {}, 2),
        ("0,3,4\n1,5,2\n1,6,2\n", {}, 3),
        ("0,3,4\n1,3,4\n", {"source": 1, "target": 2}, 1),
        ("0 1 4\n1 2 2\n2 3 7\n3 0 1\n", {}, 4),
    ],
)
def test_the_lines_below_settle_it(tmp_path, content, options, count):
    assert len(edges(dsp.read(saved(tmp_path, content), **options))) == count


PAIRS = [(7, 3), (2, 9), (2, 4), (0, 5), (8, 8), (6, 1), (3, 7), (5, 0), (9, 2)]
UNWEIGHTED = sorted((*pair, 1) for pair in PAIRS)


def numbered(form, index, pairs=PAIRS):
    rows = zip(index, pairs, strict=False)
    return "".join(form.format(n, *pair) + "\n" for n, pair in rows)


@pytest.mark.parametrize(
    ("form", "index"),
    [
        ('"{}" {} {}', range(1, 10)),
        ('"{}" {} {}', [5]),
        ('"{}",{},{}', [5, 2, 9]),
        ("{} {} {}", range(1, 5)),
        ("{}\t{}\t{}", range(1, 10)),
        ("{},{},{}", [0, 2, 3, 7, 8, 11, 12, 20]),
        ("{} {} {}", range(100, 109)),
    ],
)
def test_row_numbers_without_a_header(tmp_path, form, index):
    path = saved(tmp_path, numbered(form, index))
    with pytest.raises(ValueError, match="row names") as caught:
        dsp.read(path)
    pairs = PAIRS[: len(index)]
    assert edges(followed(path, caught.value)) == sorted((*p, 1) for p in pairs)
    weighted = [(n, *pair) for n, pair in zip(index, pairs, strict=True) if pair[1]]
    assert [e for e in edges(followed(path, caught.value, 1)) if e[2]] == sorted(
        weighted
    )


def test_row_names_before_weights_as_r_spells_them(tmp_path):
    path = saved(tmp_path, "1 7 3 2\n2 2 9 0.5\n3 2 4 1\n4 0 5 3\n")
    with pytest.raises(ValueError, match="row names") as caught:
        dsp.read(path)
    expected = [(0, 5, 3), (2, 4, 1), (2, 9, 0.5), (7, 3, 2)]
    assert edges(followed(path, caught.value)) == expected


def test_row_numbers_are_not_offered_as_weights(tmp_path):
    path = saved(tmp_path, numbered("{} {} {}", range(1, 10)))
    assert edges(dsp.read(path, source=1, target=2)) == UNWEIGHTED
    path = saved(tmp_path, numbered("{} {} {}", range(2, 20, 2)))
    with pytest.raises(ValueError, match="row names") as caught:
        dsp.read(path, source=1, target=2)
    assert edges(followed(path, caught.value, source=1, target=2)) == UNWEIGHTED


@pytest.mark.parametrize("mark", " ,")
@pytest.mark.parametrize(
    "rows",
    [
        [(1 + n // 2, n, 3) for n in range(30)],
        [(n, 7, n + 0.5) for n in range(1, 30)],
        [(n, n + 1, 3) for n in range(1, 30)],
        [(1, 5, 2), (3, 4, 2), (4, 1, 7), (8, 2, 1)],
    ],
)
def test_sorted_edges_are_no_row_numbers(tmp_path, rows, mark):
    content = "".join(mark.join(map(str, row)) + "\n" for row in rows)
    assert edges(dsp.read(saved(tmp_path, content))) == rows


@pytest.mark.parametrize("options", [{}, {"header": True}, {"relabel": True}])
@pytest.mark.parametrize("names", [[0, 1], [0, 1, 2], ["source", "target", "weight"]])
@pytest.mark.parametrize("mark", " ,")
def test_pandas_header_above_its_index(size, tmp_path, mark, names, options):
    rows = [(*pair, 4 if len(names) > 2 else 1) for pair in PAIRS]
    table = pd.DataFrame([row[: len(names)] for row in rows], columns=names)
    table[::-1].to_csv(path := tmp_path / "A", sep=mark)
    assert edges(dsp.read(path, **options)) == sorted(rows)


def test_an_indented_header_may_be_a_title(tmp_path):
    pd.DataFrame(PAIRS, columns=["user", "item"]).to_csv(
        path := tmp_path / "A", sep=" "
    )
    with pytest.raises(ValueError, match="title") as caught:
        dsp.read(path)
    assert edges(followed(path, caught.value)) == UNWEIGHTED


@pytest.mark.parametrize("keys", [["source", "target"], ["user", "item"]])
@pytest.mark.parametrize("ids", [[3, 1, 4, 2], ["ann", "bo", "cy", "di"]])
@pytest.mark.parametrize("has_index", [False, True])
def test_the_sizes_of_groups(tmp_path, keys, ids, has_index):
    a, b, c, d = ids
    sizes = pd.DataFrame([(a, b), (c, d), (a, b)], columns=keys).groupby(keys).size()
    sizes.reset_index().to_csv(path := tmp_path / "A", index=has_index)
    options = {"relabel": isinstance(a, str)}
    if options["relabel"] and keys[0] == "user":
        with pytest.raises(ValueError, match="header=True"):
            dsp.read(path, **options)
        options["header"] = True
    with pytest.raises(ValueError, match="weight='0'") as caught:
        dsp.read(path, **options)
    assert edges(followed(path, caught.value, **options)) == [(a, b, 2), (c, d, 1)]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("remark", ["# my graph", "% it's \"all of them", "#"])
def test_comments_beside_edges_that_look_like_them(size, tmp_path, form, remark):
    pairs = [("#cats", "ann"), ("ann", "bob"), ("bob", "ann")]
    first, *others = (form.format(*pair) for pair in pairs)
    path = saved(tmp_path, "\n".join([remark, first, remark, *others, remark]))
    with pytest.raises(ValueError, match="comments=False") as caught:
        dsp.read(path, relabel=True)
    found = edges(followed(path, caught.value, 1, relabel=True))
    assert found == [(*pair, 1) for pair in pairs]


@pytest.mark.parametrize("line", ["#cats ann", "#cats ann x", "# ann NA"])
def test_a_broken_edge_is_no_comment(tmp_path, line):
    path = saved(tmp_path, f"a b 1\nb a 1\n{line}\nb c 1\nc a 1\n")
    with pytest.raises(ValueError, match="line 3"):
        dsp.read(path, relabel=True, comments=False)


@pytest.mark.parametrize("keys", [["src"], ["dst"], ["src", "dst"]])
@pytest.mark.parametrize("is_described", [True, False])
@pytest.mark.parametrize(
    "ids",
    [
        np.array([2**62 + 1, 2**62 + 2, -(2**63)]),
        np.array([2**64 - 1, 2**64 - 2, 3], "u8"),
        np.array([2**53 + 1, 2**53, 2**63], "u8"),
        np.array(["7", "8", "007"], object),
        np.array(["a/b", "1e3", "c d=é"], object),
    ],
)
def test_keys_of_partitions_keep_their_values(tmp_path, ids, keys, is_described):
    table = pa.Table.from_pandas(pd.DataFrame({"src": ids[:2], "dst": ids[1:], "w": 2}))
    table = table if is_described else table.replace_schema_metadata()
    pq.write_to_dataset(table, tmp_path, keys)
    A, found = dsp.read(tmp_path, relabel=True)
    a, b, c = ids.tolist()
    assert edges((A, found.tolist())) == sorted([(a, b, 2), (b, c, 2)])
