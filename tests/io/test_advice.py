"""Whoever does as an error says gets the right matrix."""

import json
import shutil
import tarfile

import h5py
import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
import sparse

import dask_distspmm as dsp
from tests.io.helpers import followed, gathered, saved

D = np.array([[0, 4, 0], [0, 0, 2.5], [7, 0, 0]])
PATTERN, M = D > 0, sp.csc_array(D)
EDGES = pd.DataFrame({"u": [0, 1, 2], "v": [1, 2, 0], "weight": [4, 2.5, 7]})
GRAPH = nx.from_numpy_array(D, create_using=nx.DiGraph)
BIOM = {
    "id": None,
    "format": "Biological Observation Matrix 1.0.0",
    "type": None,
    "generated_by": "",
    "date": "2026-01-01",
    "matrix_type": "sparse",
    "matrix_element_type": "float",
    "shape": [3, 3],
    "data": [[0, 1, 4], [1, 2, 2.5], [2, 0, 7]],
    "rows": (ids := [{"id": name, "metadata": None} for name in "abc"]),
    "columns": ids,
}


def check(path, message, expected, choice=0, **options):
    with pytest.raises(ValueError, match=message) as caught:
        dsp.read(path, **options).compute()
    A = followed(path, caught.value, choice, **options)
    found = gathered(A[0] if isinstance(A, tuple) else A).toarray()
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("content", "message", "expected"),
    [
        ("id,a,b,time,stars\n9,0,1,5,4\n9,1,2,5,2.5\n9,2,0,5,7\n", "the ends", D),
        ("user,item,timestamp\n0,1,5\n1,2,5\n2,0,5\n", "the ends", PATTERN),
        ("u,v,date,plays\n0,1,5,4\n1,2,5,2.5\n2,0,5,7\n", "weighted", D),
        ("u,v,time\n0,1,5\n1,2,5\n2,0,5\n", "weighted", PATTERN),
        ("0::1::4::978300760\n1::2::2.5::978300760\n2::0::7::97\n", "weighted", D),
        ("0 1 {'n': 4}\n1 2 {'n': 2.5}\n2 0 {'n': 7}\n", "weighted", D),
        ("0 1 1082040961\n1 2 1082155839\n2 0 1082414391\n", "times", PATTERN),
        ("0 1 1082040961000\n1 2 1082155839000\n2 0 1.1e12\n", "times", PATTERN),
        ("0,1,20240131\n1,2,20240201\n2,0,20240202\n", "times", PATTERN),
        ("0,1,2\n0,1,4.0\n1,2,2.5\n2,0,7.0\n", "ambiguous", D),
        ("a b\n1 0 1\n2 1 2\n3 2 0\n", "row numbers", PATTERN),
        ("3 3 3\n1 2 4\n2 3 2.5\n3 1 7\n", "lost its banner", D),
        ("3 3 3\n1 2\n2 3\n3 1\n", "lost its banner", PATTERN),
        ("3 3\n0 1 4\n1 2 2.5\n2 0 7\n", "nodes and edges", D),
        ("# Nodes: 3 Edges: 6\n0 1\n1 2\n2 0\n", "promises 6", PATTERN),
        ("% asym weighted\n% 6 3 3\n1 2 4\n2 3 2.5\n3 1 7\n", "promises 6", D),
        ("p sp 3 6\na 1 2 4\na 2 3 2.5\na 3 1 7\n", "promises 6", D),
        ("0;1;4,000\n1;2;2,500\n2;0;7,000\n", "decimal mark", D),
        ("ann bo 4\nbo cy 2.5\ncy ann 7\n", "names", D),
        ("from,to\nann,bo\nbo,cy\ncy,ann\n", "names", PATTERN),
        ("1 2 4\n2 x 2.5\nx 1 7\n", "name", D),
        ("1.5 2 4\n2 3 2.5\n3 1.5 7\n", "whole", D),
        ("-5 0 4\n0 3 2.5\n3 -5 7\n", "out of range", D),
        ("1 2 4\n2 300000000 2.5\n300000000 1 7\n", "over the limit", D),
        (f"1 2 4\n2 {2**70} 2.5\n{2**70} 1 7\n", "the limit", D),
        ("*Vertices 3\n*Arcs\n1 2 4\n2 3 2.5\n3 1 7\n", "Pajek", D),
        ("3 3\n2 3\n1 3\n1 2\n", "METIS", 1 - np.eye(3)),
        ("% a comment\n3 1 1\n2 5\n1 5\n\n", "METIS", [[0, 5, 0], [5, 0, 0], [0] * 3]),
        ("1 2:4\n0 3:2.5\n1 1:7\n", "libsvm", D),
        (json.dumps(BIOM), "BIOM", D),
    ],
)
def test_text(size, tmp_path, content, message, expected):
    check(saved(tmp_path, content), message, expected)


@pytest.mark.parametrize(
    ("content", "choice", "expected"),
    [
        ("0 1 1082040961\n", 1, [[0, 1082040961], [0, 0]]),
        ("0,1,2\n1,0,4.0\n", 1, [[0, 2], [4, 0]]),
        ("1 1 1\n1 1 5\n", 1, [[0, 0], [0, 6]]),
        ("2 2\n0 1\n1 0\n", 1, [[0, 1, 0], [1, 0, 0], [0, 0, 1]]),
    ],
)
def test_the_other_reading_of_what_is_ambiguous(tmp_path, content, choice, expected):
    check(saved(tmp_path, content), "ambiguous", expected, choice)


@pytest.mark.parametrize(
    ("content", "choice", "expected"),
    [
        ("gene,partner\nann,bo\n", 0, [[0, 1], [0, 0]]),
        ("a,b\nc,d\n", 1, np.diag([1, 0, 1], 1)),
        ("a b 1\n#c a 1\n", 0, [[0, 1], [0, 0]]),
        ("a b 1\n#c a 1\n", 1, [[0, 1, 0], [0, 0, 1], [0, 0, 0]]),
        ("node1,node2\nnode3,node4\n", 0, [[0, 1], [0, 0]]),
        ("a b\nfrom to\n", 1, np.diag([1, 0, 1], 1)),
        ("src,dst\nx,##y\n##y,x\n", 1, [[0, 1], [1, 0]]),
        ("src,dst\n1 2,3 4\n3 4,1 2\n", 0, [[0, 1], [1, 0]]),
        ("a|1 b|2\nb|2 a|1\n", 1, [[0, 1], [1, 0]]),
    ],
)
def test_among_names(tmp_path, content, choice, expected):
    check(saved(tmp_path, content), "ambiguous", expected, choice, relabel=True)


def matlab_7_3(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        file.update({"A/data": M.data, "A/ir": M.indices, "A/jc": M.indptr})
        file["A"].attrs["MATLAB_sparse"] = np.uint64(3)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")


def two_matrices(path):
    parts = ("data", "indices", "indptr", "shape")
    np.savez(
        path,
        **{f"adj_{part}": getattr(M.tocsr(), part) for part in parts},
        **{f"attr_{part}": getattr(2 * M.tocsr(), part) for part in parts},
    )


def delta(path):
    for table in (EDGES[:2], EDGES):
        pytest.importorskip("deltalake").write_deltalake(path, table, mode="overwrite")


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("A.mat", lambda path: scipy.io.savemat(path, {"A": M}), "MATLAB"),
        ("A.mat", matlab_7_3, "MATLAB 7.3"),
        ("A.rua", lambda path: scipy.io.hb_write(path, M), "Harwell-Boeing"),
        ("A.xml", lambda path: nx.write_graphml(GRAPH, path), "GraphML"),
        ("A.xml", lambda path: nx.write_gexf(GRAPH, path), "GEXF"),
        ("A.gml", lambda path: nx.write_gml(GRAPH, path), "GML"),
        ("A.npy", lambda path: np.save(path, D), "dense NumPy"),
        ("A.npz", lambda path: sparse.save_npz(path, sparse.COO(D)), "pydata"),
        ("A.npz", two_matrices, "holds the matrices"),
        (
            "A.mtx",
            lambda path: path.write_text("3 3 3\n1 2 4\n2 3 2.5\n3 1 7"),
            "banner",
        ),
        ("A.arrow", EDGES.to_feather, "Feather"),
        ("A.orc", EDGES.to_orc, "ORC"),
        ("A.parquet", EDGES.astype({"u": str, "v": str}).to_parquet, "not numbers"),
        (
            "A.parquet",
            EDGES.set_axis(["a", "b", "stars"], axis=1).to_parquet,
            "the ends",
        ),
        ("A", delta, "Delta Lake"),
    ],
)
def test_other_formats(tmp_path, name, write, message):
    write(path := tmp_path / name)
    check(path, message, D)


def test_naming_the_ends_does_not_drop_the_ratings(tmp_path):
    path = saved(tmp_path, "a,b,rating,timestamp\n0,1,4,9\n1,2,2.5,9\n2,0,7,9\n")
    check(path, "weighted", D, source="a", target="b")


def test_formats_that_are_only_named(tmp_path):
    EDGES.to_pickle(tmp_path / "pickle")
    EDGES.to_json(tmp_path / "JSON")
    nx.write_adjlist(GRAPH, tmp_path / "adjacency list")
    saved(tmp_path, "x\n 3 1 1 1\nrsa 3 3 3 0\n(4I4)", "Rutherford-Boeing")
    with tarfile.open(tmp_path / "tar archive", "w:gz") as archive:
        archive.add(tmp_path / "JSON")
    for path in list(tmp_path.iterdir()):
        with pytest.raises(ValueError, match=f"{path.name} is .*{path.name}"):
            dsp.read(path)
    with pytest.raises(ValueError, match=r"zip archive of .* unpack it"):
        dsp.read(shutil.make_archive(tmp_path.with_suffix(".all"), "zip", tmp_path))
