"""Recognise files that `read` doesn't support, and say how to load each.

Some of them, such as METIS graphs, would otherwise be misread as edge lists.
"""

from __future__ import annotations

import re

from dask_distspmm.io import dialect
from dask_distspmm.io.dialect import Head, shown
from dask_distspmm.io.text import Text

_EDGES = ", and pass it to from_edges"


def _loading(expression: str, then: str = ", and pass it to from_scipy") -> str:
    return f"load it with `{expression}`{then}"


def _networkx(function: str) -> str:
    return _loading(f"networkx.to_scipy_sparse_array(networkx.{function}(path))")


#: For each format, how to load it.
ADVICE = {
    "a MATLAB file": _loading("scipy.io.loadmat(path)[name]"),
    "a MATLAB 7.3 file": _loading(
        "scipy.sparse.csc_array(((m := h5py.File(path)[name])['data'], m['ir'], m['jc']), "
        "(int(m.attrs['MATLAB_sparse']), len(m['jc']) - 1))"
    ),
    "a BIOM table": _loading("biom.load_table(path).matrix_data"),
    "a Harwell-Boeing file": _loading("scipy.io.hb_read(path)"),
    "a Harwell-Boeing or Rutherford-Boeing file": "convert it to Matrix Market with "
    "SuiteSparse's RBio. The SuiteSparse collection offers each matrix in that form too",
    "a libsvm (SVMlight) file": _loading(
        "sklearn.datasets.load_svmlight_file(path)[0]"
    ),
    "a Pajek network": _loading(
        "(g := igraph.Graph.Read_Pajek(path))"
        ".get_adjacency_sparse('weight' if g.is_weighted() else None)"
    ),
    "a METIS graph": _loading(
        "networkit.algebraic.adjacencyMatrix("
        "networkit.graphio.METISGraphReader().read(path))"
    ),
    "a DIMACS flow problem": "load it with igraph.Graph.Read_DIMACS",
    "a GraphML file": _networkx("read_graphml"),
    "a GEXF file": _networkx("read_gexf"),
    "a GML file": _networkx("read_gml"),
    "an adjacency list of networkx": "load it with networkx.read_adjlist, or "
    "read_multiline_adjlist",
    "a Graphviz file": "load it with networkx.nx_pydot.read_dot",
    "a Delta Lake table": _loading("deltalake.DeltaTable(path).to_pandas()", _EDGES),
    "the output of a Spark stream": "only its log says which files are complete, so "
    "load it with PySpark, and write it as plain Parquet",
    "an Iceberg table": "load it with pyiceberg" + _EDGES,
    "a Hudi table": "load it with hudi" + _EDGES,
    "an Arrow (Feather) file": _loading("pandas.read_feather(path)", _EDGES),
    "an ORC file": _loading("pandas.read_orc(path)", _EDGES),
    "a spreadsheet": "save it as CSV, or load it with pandas.read_excel" + _EDGES,
    "JSON": "load it with pandas.read_json" + _EDGES,
    "an array of pydata sparse": _loading("sparse.load_npz(path)"),
    "a dense NumPy array": _loading("scipy.sparse.csr_array(numpy.load(path))"),
    "a PyTorch file": "load it with torch.load",
    "a PETSc binary file": "load it with petsc4py",
    "an R data file": "write it with Matrix::writeMM in R",
    "a pickle": "nothing is ever unpickled here, so save it with scipy.sparse.save_npz",
    "a tar archive": "unpack it, and read the file inside",
    "compressed with Zstandard or LZ4": "decompress it",
    "a web page or other XML": "is this the address of the file itself?",
    "a pointer of Git LFS": "fetch the file with `git lfs pull`",
}
#: For each format, a pattern that matches the start of its files. The first match wins.
_SIGNATURES = {
    "a MATLAB 7.3 file": rb"MATLAB 7\.3",
    "a MATLAB file": rb"MATLAB \d\.\d MAT",
    "a dense NumPy array": rb"\x93NUMPY",
    "an Arrow (Feather) file": rb"ARROW1|FEA1",
    "an ORC file": rb"ORC[^ -~]",
    "a spreadsheet": rb"\xd0\xcf\x11\xe0",
    "a PETSc binary file": rb"\0\x12\x7b\x50",
    "an R data file": rb"(RDX\d\n)?X\n\0\0\0",
    "a pickle": rb"\x80[\2-\5]",
    "a tar archive": rb"(?s:.{257})ustar",
    "compressed with Zstandard or LZ4": rb"\x28\xb5\x2f\xfd|\x04\x22\x4d\x18",
    "a pointer of Git LFS": rb"version https://git-lfs",
    "a BIOM table": rb"\s*\{(?s:.{0,999})(Biological Observation Matrix|biom-format)",
    "JSON": rb'\s*(\{\s*"|\[\s*[{\[])',
    "a GraphML file": rb"\s*(?=<)(?s:.{0,999})<graphml",
    "a GEXF file": rb"\s*(?=<)(?s:.{0,999})<gexf",
    "a web page or other XML": rb"(?i:\s*<(\?xml|!doctype|html))",
    "a GML file": rb"((Creator|Version|#).*\n)*\s*graph\s*\[",
    "a Graphviz file": rb"\s*(strict )?(di)?graph\b[^{\n]*\n?\{\s*\n",
    "an adjacency list of networkx": rb"#.*\n# GMT .*\n#",
    "a Pajek network": rb"(?i:((%.*|[ \t\r]*)\n)*[ \t]*\*(vertices|network)\b)",
    "a DIMACS flow problem": rb"((c.*|\r?)\n)*p +(max|min|asn) +\d+ +\d+",
    "a Harwell-Boeing file": rb".*\n[ \d\r]+\nRUA( +\d+){3}.*\n *\(",
    "a Harwell-Boeing or Rutherford-Boeing file": (
        rb"(?i:.*\n[ \d\r]+\n[rcpiq][suhzr][ae]( +\d+){3}.*\n *\()"
    ),
    "a libsvm (SVMlight) file": (
        rb"((#.*|[-+.,\d]*[ \t\r]*)\n)*[-+.,\de]*[ \t]+(qid:\d+ +)?\d+:[-+.\de]+(\s|$)"
    ),
}


def refusal(file: object, name: str) -> ValueError:
    return ValueError(f"{file} is {name}, which can't be read directly: {ADVICE[name]}")


def check_signature(file: object, start: bytes) -> None:
    for name, signature in _SIGNATURES.items():
        if re.match(signature, start):
            raise refusal(file, name)


def check_is_edge_list(text: Text, head: Head) -> None:
    """Refuse a file whose first line isn't an edge, but gives the sizes of the rest."""
    rows = [_numbers(line.text) for line in head.lines]
    if not rows or not rows[0] or len(rows[0]) not in (2, 3, 4) or not all(rows[1:]):
        return
    sizes = [int(x) for x in rows[0] if x.isdecimal() and len(x) < 19]
    if len(sizes) < len(rows[0]):
        return
    if _is_metis(head, sizes):
        cause = str(refusal(text, "a METIS graph"))
        raise ValueError(f"{cause}. If every line is an edge, pass format='edges'")
    ends = [[float(x) for x in row[:2] if x.isdecimal()] for row in rows[1:]]
    if len(sizes) > 3 or not ends or any(len(pair) < 2 for pair in ends):
        return
    first, *_, count = sizes
    if len(sizes) == 3:
        fits = all(0 < i <= first and 0 < j <= sizes[1] for i, j in ends)
        cause = (
            "the rows, columns and entries of a Matrix Market file that has lost its "
            "banner: pass format='mtx' if so, and the matrix is general"
        )
    else:
        fits = count > 1 and all(max(pair) <= first for pair in ends)
        cause = "the numbers of nodes and edges: pass header=True if so"
    if fits and count >= len(ends) and count == _lines_below(text, head, count):
        raise text.error(
            head.lines[0].start,
            f"it is ambiguous whether {shown(head.lines[0].text)} gives {cause}, or "
            "format='edges' if it is an edge",
        )


def _numbers(line: str) -> list[str]:
    fields = dialect.words(line)
    return fields if all(map(dialect.is_numeric, fields)) else []


def _lines_below(text: Text, head: Head, most: int) -> int:
    """Count the lines of numbers after the first, stopping once there are over ``most``."""
    count = 0
    for _, batch in text.windows(head.lines[0].stop):
        count += len(re.findall(rb'(?:^|[\n\r])[ \t"]*\d', batch))
        if count > most:
            break
    return count


def _is_metis(head: Head, sizes: list[int]) -> bool:
    """Whether the first lines form a METIS graph.

    After the header "nodes edges [flags [node weights]]", line i lists node i's
    neighbours.
    """
    nodes, edges, flags, weights = sizes + [0, 1][len(sizes) - 2 :]
    if flags not in (0, 1, 10, 11, 100, 101, 110, 111) or not edges:
        return False
    skipped, step = flags // 100 + flags // 10 % 10 * weights, 1 + flags % 10
    top, links = head.lines[0].number, set()
    for line in head.lines[1:]:
        node = (
            line.number - top - sum(top < c.number < line.number for c in head.comments)
        )
        neighbours = line.text.split()[skipped::step]
        if not all(x.isdecimal() and len(x) < 19 for x in neighbours):
            return False
        links |= {(node, int(x)) for x in neighbours}
    last = max(links, default=(0, 0))[0]
    degrees = {len(line.text.split()[skipped::step]) for line in head.lines[1:]}
    if head.is_all:
        adds_up = len(links) == 2 * edges
    else:  # lines of one length are like an edge list's, so the sizes must bear them out
        adds_up = len(degrees) > 1 or nodes * max(degrees) == 2 * edges
    return (
        adds_up
        and all(i != j and min(i, j) > 0 and max(i, j) <= nodes for i, j in links)
        and all((j, i) in links for i, j in links if j < last or head.is_all)
    )
