"""Matrix Market files and edge lists: however they are spelled, and however broken."""

import bz2
import gzip
import io
import itertools
import lzma
import zipfile

import dask
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_distspmm as dsp
from dask_distspmm.io import entries as sorting
from dask_distspmm.io.location import Location
from dask_distspmm.io.records import Field, RecordFormat
from dask_distspmm.io.text import Text
from tests.helpers import assert_product, dense, matrix
from tests.io.helpers import assert_same, gathered, saved

BANNER = "%%MatrixMarket matrix coordinate real general\n"
ENTRIES = st.lists(
    st.tuples(st.integers(0, 6), st.integers(0, 6), st.floats(-1e300, 1e300)),
    min_size=1,
    max_size=12,
    unique_by=lambda entry: entry[:2],
)


@pytest.fixture(autouse=True)
def synchronous():
    with dask.config.set(scheduler="sync"):
        yield


def as_matrix(entries):
    rows, columns, values = zip(*entries, strict=True)
    return sp.csr_array((values, (rows, columns)), (7, 7))


@st.composite
def spellings(draw, entries, market):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    mark = pick(" ", "\t", "   ", ",", ", ", ";", "|")
    form, letter = pick("{!r}", "{:.16e}", "{:+.18E}", "{:.24e}"), pick("e", "D", "d")
    quote, end, indent = pick("", "", '"'), pick("", " ", mark), pick("", "  ")
    point = pick(".", ",") if mark in ";\t" else "."

    def line(*fields):
        return indent + mark.join(f"{quote}{field}{quote}" for field in fields) + end

    lines = []
    for row, column, value in entries:
        spelled = form.format(value).replace("e", letter).replace(".", point)
        lines += pick([], [], [""], [" \t"], ["% 1 2 3"], ["# a, b"], [mark * 2])
        lines.append(line(row + market, column + market, spelled))
    if market:
        head = [pick(str, str.lower, str.upper)(BANNER[:-1]), line(7, 7, len(entries))]
    else:
        head = pick([], [line("Source", "TARGET", "weight")], ["# u v w"])
    title = pick([], ["A graph of ours, exported on 1 May", ""])
    newline = pick("\n", "\r\n", "\r")
    text = newline.join(title + head + lines) + pick("", newline)
    pack = pick(bytes, bytes, gzip.compress, bz2.compress, lzma.compress)
    return pack(text.encode(pick("utf-8", "utf-8-sig", "utf-16"))), point


@settings(max_examples=80)
@given(ENTRIES, st.booleans(), st.data())
def test_any_spelling_gives_the_same_bits(size, tmp_path, entries, market, data):
    content, point = data.draw(spellings(entries, market))
    path, options = saved(tmp_path, content), {"shape": (7, 7), "chunks": 4}
    try:
        assert_same(dsp.read(path, **options), as_matrix(entries))
    except ValueError as error:
        if point == "." or "decimal=','" not in str(error):
            raise
        assert_same(dsp.read(path, decimal=",", **options), as_matrix(entries))


@settings(max_examples=50)
@given(ENTRIES, st.booleans(), st.booleans(), st.data())
def test_truncation_is_noticed(size, tmp_path, entries, market, zipped, data):
    lines = [f"{i + market} {j + market} {value!r}\n" for i, j, value in entries]
    head = (
        f"{BANNER}7 7 {len(lines)}\n" if market else f"# Nodes: 7 Edges: {len(lines)}\n"
    )
    content = (head + "".join(lines)).encode()
    # Nothing can tell a last value that is cut short from a shorter one.
    most = content.rindex(b" ") if market or len(lines) > 1 else len(head)
    if zipped:
        most = len(content := gzip.compress(content)) - 1
    cut = content[: data.draw(st.integers(0, most))]
    with pytest.raises(ValueError, match=r"truncated|line \d|no entries|not text"):
        dsp.read(saved(tmp_path, cut, "A.mtx" if market else "A.txt")).compute()


def parsed(layout, lot, tmp_path):
    text = Text.of(Location.of(saved(tmp_path, lot)).opened(), None)
    return [a.tolist() for a in layout.parse(text, 0, memoryview(lot.encode()))]


@pytest.mark.parametrize("remark", ["", "% line by line\n"])
def test_numbers_are_rounded_as_python_does(tmp_path, remark):
    layout, rng = (
        RecordFormat(None, ".", 1, (Field(0, "value"),)),
        np.random.default_rng(0),
    )
    values = rng.standard_normal(3000) * 10.0 ** rng.integers(-320, 300, 3000)
    lines = [
        f.format(x) for f in ("{!r}", "{:.18e}", "{:.5e}") for x in values.tolist()
    ]
    # Halfway between two doubles, or very nearly.
    lines += ["9007199254740993", "1.00000000000000011102230246251566"]
    lot = remark + "\n".join(lines)
    assert parsed(layout, lot, tmp_path) == [list(map(float, lines))]


@pytest.mark.parametrize("label", [None, ""], ids=["numbers", "names"])
@pytest.mark.parametrize("delimiter", [None, ",", "\t", ";"])
def test_the_quick_way_accepts_no_line_that_is_otherwise_read_differently(
    tmp_path, delimiter, label
):
    rng, accepted = np.random.default_rng(0), 0
    fields = (Field(1, "id", 0, 99), Field(2, "weight"))
    if label is not None:
        fields = (Field(0, "id", label=""), Field(1, "id", label=""), fields[1])
    layout = RecordFormat(delimiter, "," if delimiter == ";" else ".", 3, fields, True)
    parts = [*'0123456789.,;eD+- \t\r"#%/x\xa0', "", "", "e1", "000"]
    for _ in range(400):
        line = list((delimiter or " ").join(["ab", "12", f"3{layout.decimal}5"]))
        for at in rng.integers(len(line), size=rng.integers(1, 3)):
            line[at] = line[at] * rng.integers(2) + parts[rng.integers(len(parts))]
        text = "".join(line) + "\n"
        if (quick := layout._as_csv(memoryview(text.encode()))) is not None:
            accepted += 1
            slow = parsed(layout, "# a comment\n" + text, tmp_path)
            assert [a.tolist() for a in quick] == slow, text
    assert accepted > 40


@given(st.lists(st.sampled_from([b"a", b"bc", b"\n", b"\r\n", b"\r"])), st.data())
def test_ranges_share_out_the_lines(tmp_path, parts, data):
    content = b"".join(parts)
    zipped = data.draw(st.booleans())
    path = saved(tmp_path, gzip.compress(content) if zipped else content)
    text = Text.of(Location.of(path).opened(), "gzip" if zipped else None)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(content)), max_size=4)))
    size, lots = data.draw(st.integers(1, 9)), []
    for span in itertools.pairwise([0, *cuts, None]):
        for position, lot in text.windows(*span, size):
            assert position == sum(map(len, lots))
            lots.append(bytes(lot))
    assert b"".join(lots) == content
    assert all(lot.endswith((b"\n", b"\r")) for lot in lots[:-1])


@pytest.mark.parametrize(
    "form", [sp.coo_array, np.asarray], ids=["coordinate", "array"]
)
@pytest.mark.parametrize("dtype", ["f8", "c16", "i8", "u8"])
def test_every_field_and_symmetry_as_scipy_writes_it(size, tmp_path, form, dtype):
    D = matrix(5, 5, 0.6, dtype).toarray()
    lower, diagonal = np.tril(D, -1), np.diag(D.diagonal().real)
    cases = {"general": D[:4], "symmetric": lower + lower.T + diagonal}
    if dtype != "u8":
        cases["skew-symmetric"] = lower - lower.T
    if dtype == "c16":
        cases["hermitian"] = lower + lower.conj().T + diagonal
    for symmetry, expected in cases.items():
        scipy.io.mmwrite(file := io.BytesIO(), form(expected), symmetry=symmetry)
        A = dsp.read(saved(tmp_path, file.getvalue()), chunks=2)
        assert_same(A, sp.csr_array(expected))


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("0 1\n1 1\n0 1\n", {}, [[0, 2], [0, 1]]),
        ("0 1\n1 1\n1 0\n", {"symmetric": True}, [[0, 2], [2, 1]]),
        ("0 1 2\n1 0 3\n", {"symmetric": True, "duplicates": "max"}, [[0, 3], [3, 0]]),
        (",dst,label,src\n0,1,a b,0\n1,0,,1\n", {}, [[0, 1], [1, 0]]),
        ('"to","from"\n"1",1,0\n', {}, [[0, 1], [0, 0]]),
        ("name\tu\tv\nNew York\t1\t0\n", {}, [[0, 0], [1, 0]]),
        (
            "a b c\n0 1 7\n",
            {"source": "B", "target": 0, "weight": "c"},
            [[0, 0], [7, 0]],
        ),
        ("src,dst,w\n-,-,kg\n0,1,5\n", {}, [[0, 5], [0, 0]]),
        ("0 1 5 1700000000\n", {"weight": 2}, [[0, 5], [0, 0]]),
        ("0 1 5\n", {"weight": None, "shape": (1, 3)}, [[0, 1, 0]]),
        ("0.0e+00 1.000e+00 2.5 # heavy\n", {}, [[0, 2.5], [0, 0]]),
        ("0;1;1,250\n", {"decimal": ","}, [[0, 1.25], [0, 0]]),
        ("source,target\n", {"shape": (1, 2)}, [[0, 0]]),
        (BANNER + "1 2 2\n1 1 2.505D+02\n1 2 0.5-100\n", {}, [[250.5, 5e-101]]),
        (
            "0 1 {}\n1 0 {'a': {'weight': 9}, 'b': '#, }', 'weight': 2}\n",
            {},
            [[0, 1], [2, 0]],
        ),
        (
            "0,1,{'weight': np.float32(0.5), 'n': 3}\n",
            {"weight": "n"},
            [[0, 3], [0, 0]],
        ),
        ("0 1 {'weight': <a thing>}\n", {"weight": None}, [[0, 1], [0, 0]]),
        ("0 1 {'Weight': 4}\n1 0 {'weight': 2}\n", {}, [[0, 4], [2, 0]]),
        ('"V1" "V2"\n"1" 1 0\n"2" 0 0\n', {}, [[1, 0], [1, 0]]),
        ("u,v,w,attrs\n0,1,5,{}\n", {}, [[0, 5], [0, 0]]),
        ("src,dst,ip,day\n0,1,10.0.0.1,01.02.2020\n", {}, [[0, 1], [0, 0]]),
        ("a,b,stars\n0,1,5\n", {"weight": "stars"}, [[0, 5], [0, 0]]),
        ("0 0 {}\n" * 250 + "0 1 {'cost': 7}", {"weight": "cost"}, [[250, 7], [0, 0]]),
        ("0::1::2.5\n", {}, [[0, 2.5], [0, 0]]),
        ("0 -> 1\n", {"delimiter": "->"}, [[0, 1], [0, 0]]),
        (",0,1,2\n0,1,0,2.5\n", {}, [[0, 0], [2.5, 0]]),
        ("0 1\n1 1 \n", {"self_loops": False}, [[0, 1], [0, 0]]),
        ("0 1 3\n1 1 5\n", {"self_loops": "add"}, [[1, 3], [0, 5]]),
        ("0 0\n0 2\n", {"bipartite": True}, [[1, 0, 1]]),
        ("a,b,time\n0,1,5\n", {"source": "a", "target": "b"}, [[0, 1], [0, 0]]),
        ("% sym multiweighted\n1\t2 3 1100000000 \n", {}, [[0, 3], [3, 0]]),
        ("% bip unweighted\n% 1 2 3\n1 2\n", {}, [[0, 1, 0], [0, 0, 0]]),
        ("c x\np edge 2 2\ne 1 2\nc y\ne 2 1\n", {}, [[0, 1], [1, 0]]),
        ("p sp 2 1\na 2 1 7\n", {}, [[0, 0], [7, 0]]),
        (BANNER.replace("real", "float") + "1 1 1\n1 1 2\n", {}, [[2]]),
        (BANNER + "0 2 0\n", {}, np.zeros((0, 2))),
    ],
)
def test_forms(size, tmp_path, content, options, expected):
    A = dsp.read(saved(tmp_path, content), **options)
    assert_same(A, sp.csr_array(np.array(expected, "f8")))


SYMMETRIC, INTEGER = (
    BANNER.replace("general", "symmetric"),
    BANNER.replace("real", "integer"),
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (BANNER + "2 2 3\n1 1 1\n2 2 1\n", "truncated: line 2 promises 3 .* only 2"),
        (BANNER + "2 2 1\n1 1 1\n2 2 1\n", "too many entries"),
        (BANNER + "2 2 2\n1 1 1\n\n3 2 1\n", "line 5: the row index 3 is out of range"),
        (BANNER + "2 2 1\n1 0 1\n", "line 3: the column index 0 is out of range"),
        (BANNER + "2 2 1\n1 1 1.5x\n", "line 3: the value '1.5x' is not a number"),
        (BANNER + "2 2 1\n1 1 1 7\n", "line 3: .* 4 fields where 3"),
        (INTEGER + "2 2 1\n1 1 1.5\n", "line 3: .* not a whole number"),
        (INTEGER + f"2 2 1\n1 1 {2**63}\n", "line 3: .* out of range"),
        (BANNER + f"{10**12} 2 1\n1 1 1\n", "line 2, .* limit of 4,294,967,296"),
        (BANNER + f"2 2 {10**15}\n1 1 1\n", "line 2: .* over the limit"),
        (BANNER + f"2 2 {10**9}\n1 1 1\n", "line 2: the file is truncated"),
        (BANNER + "2 -2 1\n", "line 2: .* should be the numbers of rows"),
        (BANNER.replace("real", "text"), "line 1: the field 'text' is not one of"),
        (BANNER.replace("matrix", "vector"), "line 1: .* vector"),
        (SYMMETRIC + "2 3 0\n", "must be square"),
        (SYMMETRIC + "2 2 2\n2 1 5\n1 2 5\n", "ambiguous: .* row 1, column 2 twice"),
        ("ann bob\nbob cy\n", "line 2: .* relabel=True"),
        ("ann 1\n0 1\n1 2\n", "line 1: .* ids that are not numbers"),
        ("0 1\n" * 50 + "1 bob\n", "line 51: the target id 'bob' is not a number"),
        ("0 1\n-1 2\n", "line 2: the source id -1 is out of range"),
        (f"0 1\n1 {10**12}\n", "line 2: .* limit"),
        ("0 1 2\n1 2 3\n1 2\n", "line 3: .* 2 fields where 3"),
        ("9 7\n0 1 2\n1 2 3\n", "line 1: .* 2 fields where 3"),
        ("0,1,5\n1,,3\n", "line 2: the target id is missing"),
        ("0,1,5\n1,2,\n", "line 2: the weight is missing"),
        ("0 x\n0 1 2\n", "line 1: .* ids that are not numbers"),
        ('u,v,note\n0,1,"see\n1,2,too"\n', "line 2: .* quote that isn't closed"),
        ("0;1;1,250\n", "line 1: .* decimal=','"),
        ("0;1;1,5\n1;1;1.250\n", "line 2: .* decimal mark is a comma"),
        ("from,to,time\n0,1,5\n", "ambiguous whether the edges are weighted"),
        ("a,b,c\n0,1,5\n", "pass source='a', target='b', weight='c'"),
        ("0 1 {'weight': 2}\n1 0 {'weight': 'x'}\n", "line 2: the weight 'x' is not"),
        ("0 1 {'weight': f(}\n", "not a dictionary"),
        ("p edge 2 1\ne 1 2\nn 1 2\n", "line 3: .* should begin with 'e'"),
        ("% asym unweighted\n1 0\n", "line 2: the target id 0 is out of range"),
        ("from,to,cost\n0,1,$4.50\n", "ambiguous whether the edges are weighted"),
        ("0 0 {}\n" * 250 + "0 1 {'cost': 7}", "line 251: .* weight='cost'"),
        (INTEGER + f"2 2 1\n1 1 0x{'F' * 16}\n", "line 3: .* not a number"),
        ("0 1\n0x10 1\n", "line 2: .* not a number"),
        (
            "300 450 0\n"
            + "".join(
                f"{n % 300 + 1} {(n - 2) % 300 + 1} {(n + 149) % 300 + 1}\n"
                for n in range(1, 301)
            ),
            "METIS",
        ),
        ("", "no entries"),
        (b"\x00\x01\x02", "not text"),
    ],
)
def test_refusals_name_the_cause_and_the_line(size, tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        dsp.read(saved(tmp_path, content)).compute()


def test_options_that_do_not_fit(tmp_path):
    path = saved(tmp_path, BANNER + "2 2 0\n")
    for options, message in (
        ({"shape": (2, 3)}, r"has shape \(2, 2\), but shape= is \(2, 3\)"),
        ({"key": "X"}, "key= doesn't apply"),
        ({"symmetric": True}, "doesn't apply"),
        ({"chunks": 0}, "chunks must be"),
    ):
        with pytest.raises(ValueError, match=message):
            dsp.read(path, **options)
    with pytest.raises(ValueError, match="must begin with a banner"):
        dsp.read(saved(tmp_path, "2 2 1\n1 1 1\n", "A.mtx"))
    with pytest.raises(FileNotFoundError):
        dsp.read(tmp_path / "absent")


def test_text_in_a_zip_or_a_folder(tmp_path):
    content, expected = BANNER + "1 2 1\n1 2 5\n", sp.csr_array([[0, 5.0]])
    with zipfile.ZipFile(path := tmp_path / "A.zip", "w") as archive:
        for name, data in {"__MACOSX/._A": "\0", "d/": "", "d/A": content}.items():
            archive.writestr(name, data)
    assert_same(dsp.read(path), expected)
    saved(tmp_path, content[len(BANNER) :], "matrix.mtx.gz")
    assert_same(dsp.read(tmp_path, format="mtx"), expected)


def test_a_huge_empty_matrix_allocates_nothing(tmp_path):
    A = dsp.read(saved(tmp_path, f"{BANNER}{2**32} 3 1\n{2**32} 2 5\n"))
    assert A.shape == (2**32, 3)
    assert A.blocks[-1].compute()[-1:].toarray().tolist() == [[0, 5, 0]]


def test_workers_read_in_pieces_and_cut_by_nonzeros(client, tmp_path, monkeypatch):
    monkeypatch.setattr(sorting, "SMALL_BYTES", 1 << 16)
    rng, count = np.random.default_rng(0), 40_000
    rows = (3000 * rng.random(count) ** 3).astype(int)
    M = sp.coo_array((rng.random(count), (rows, np.arange(count))), (3000, count))
    scipy.io.mmwrite(path := tmp_path / "A.mtx", M)
    with dask.config.set(scheduler=client):
        A, B = dsp.read(path, chunks="256kB"), dense((count, 3))
        assert sum("read-split" in str(key) for key in A.dask) == 2
        assert_product(A @ B, M @ B)
        counts = np.diff(M.tocsr().indptr[np.cumsum([0, *A.chunks[0]])])
        assert len(counts) == 4
        assert counts.max() < 1.2 * counts.mean()
        path.write_bytes(path.read_bytes()[:-100])
        with pytest.raises(ValueError, match="changed since it was opened"):
            A.compute()


def test_a_file_in_row_order_streams(large, tmp_path, monkeypatch):
    monkeypatch.setattr(sorting, "fits", lambda *_: False)
    M = matrix(40, 5)
    scipy.io.mmwrite(path := tmp_path / "A.mtx", M)
    A = dsp.read(path, chunks=4)
    needed = dask.optimize(A.blocks[0])[0].dask
    assert len(needed) < len(A.dask) / 5
    assert (gathered(A) != M).nnz == 0
