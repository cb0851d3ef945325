"""Random matrices as other libraries write them, whole and mangled."""

import contextlib

import anndata
import dask
import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_distspmm as dsp
from tests.io.helpers import gathered

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def synchronous():
    with dask.config.set(scheduler="sync"):
        yield


def by_scipy(M, path, pick):
    if pick(True, False):
        form = pick("csr", "csc", "coo", "bsr", "dia")
        sp.save_npz(path := path / "A.npz", M.asformat(form), pick(True, False))
        return path, {}
    comment, precision = pick("", "made by\nus, 1 2 3"), pick(None, 17)
    M = pick(M, M.toarray())
    scipy.io.mmwrite(path := path / "A.mtx", M, comment, precision=precision)
    return path, {}


def by_pandas(M, path, pick):
    names = pick(["src", "dst", "weight"], ["Row", "Col", "Value"], ["a", "b", "w"])
    table = pd.DataFrame(dict(zip(names, (M.row, M.col, M.data), strict=True)))
    options = {"shape": M.shape}
    if names[0] != "a":
        table = pick(table, table.iloc[:, ::-1], table.assign(note='a "b", c'))
    table = pick(table, table.set_index(names[0]), table.set_index(names[:2]))
    if pick(True, False):
        table.to_parquet(path := path / "A.parquet", row_group_size=pick(3, 99))
        return path, options
    path = path / f"A.csv{pick('', '', '.gz', '.bz2', '.xz', '.zip')}"
    separator, decimal = pick(",.", "\t.", " .", ";,", "|.")
    table.to_csv(
        path,
        sep=separator,
        decimal=decimal,
        index=separator != " " or any(table.index.names),
        quoting=pick(0, 1),
        lineterminator=pick("\n", "\r\n"),
        encoding=pick("utf-8", "utf-8-sig"),
        float_format=pick(None, "%.17e"),
    )
    return path, options


def by_networkx(M, path, pick):
    graph, extra = nx.DiGraph(), pick({}, {"hops": 3}, {"kind": "a, 'weight': 9"})
    name, value = pick(int, "node{:02}".format), pick(float, np.float64)
    for i, j, weight in zip(M.row, M.col, M.data, strict=True):
        graph.add_edge(name(i), name(j), **extra, weight=value(weight))
    path = path / pick("A.edgelist", "A.txt.gz")
    delimiter, data = pick(" ", "\t", ","), pick(True, ["weight"])
    nx.write_edgelist(graph, path, delimiter=delimiter, data=data)
    return path, {"shape": M.shape} if name is int else {"relabel": True}


def by_anndata(M, path, pick):
    X = pick(sp.csr_matrix, sp.csc_matrix, sp.csr_array, lambda x: x.toarray())(M)
    key = pick(None, "counts")
    data = anndata.AnnData(layers={key: X}) if key else anndata.AnnData(X)
    if pick(False, False, False, True):
        data.write_zarr(path := path / "A.zarr")
    else:
        data.write_h5ad(path := path / "A.h5ad", compression=pick(None, "gzip"))
    return path, {"key": key}


WRITERS = pytest.mark.parametrize(
    "write", [by_scipy, by_pandas, by_networkx, by_anndata]
)


def written(write, folder, seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 12, 2).tolist()
    M = sp.random_array(shape, density=rng.uniform(0.5, 1), rng=rng, format="csr")
    M.data = (M.data - 0.3) * 10.0 ** rng.integers(-8, 8, M.nnz)
    M[0, 0] = 2.5
    return M, *write(M.tocoo(), folder, lambda *x: x[rng.integers(len(x))])


@WRITERS
@settings(max_examples=25)
@given(seed=st.integers(0, 2**32))
def test_what_is_written_is_read(size, tmp_path_factory, write, seed):
    M, path, options = written(write, tmp_path_factory.mktemp("whole"), seed)
    A, expected = dsp.read(path, chunks=5, **options), M.toarray()
    if options.get("relabel"):
        A, ids = A
        used = [int(name.removeprefix("node")) for name in ids]
        M.resize(12, 12)
        expected = M.toarray()[np.ix_(used, used)]
        assert np.count_nonzero(expected) == M.nnz
    np.testing.assert_array_equal(gathered(A).toarray(), expected)


def mangle(content, rng):
    at, other = rng.integers(len(content) + 1, size=2)
    junk = [
        rng.bytes(rng.integers(1, 9)),
        b"\xff" * 8,
        b"\0" * 8,
        b"\n",
        b'"',
        b"9" * 30,
    ]
    junk = junk[rng.integers(len(junk))]
    return [
        content[:at],
        content[:at] + junk + content[at:],
        content[:at] + junk + content[at + len(junk) :],
        content[:at] + junk + content[at + len(junk) :],
        content[:at] + content[other:],
    ][rng.integers(5)]


@WRITERS
@settings(max_examples=10)
@given(seed=st.integers(0, 2**32))
def test_a_mangled_file_is_a_valid_matrix_or_a_value_error(
    tmp_path_factory, write, seed
):
    _, path, options = written(write, tmp_path_factory.mktemp("mangled"), seed)
    files = sorted(f for f in path.rglob("*") if f.is_file()) or [path]
    rng = np.random.default_rng(seed)
    for _ in range(12):
        file = files[rng.integers(len(files))]
        file.write_bytes(mangle(content := file.read_bytes(), rng))
        blocks = []
        with contextlib.suppress(ValueError):
            A = dsp.read(path, **options)
            A = A[0] if options.get("relabel") else A
            blocks = dask.compute(*A.to_delayed().ravel())
        for block in blocks:
            block.check_format(full_check=True)
        file.write_bytes(content)
