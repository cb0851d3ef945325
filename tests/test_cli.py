import json
import subprocess
import sys

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
import zarr
from click.testing import CliRunner

import dask_distspmm as dsp
from dask_distspmm.cli import distspmm
from tests.helpers import assert_close, dense, matrix

M, B = matrix(13, 9), dense((9, 3))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scipy.io.mmwrite("A.mtx", M)
    np.save("B.npy", np.asfortranarray(B))


@pytest.fixture
def run(two_workers):
    def run(line):
        where = ["--scheduler", two_workers.scheduler.address] * ("multiply" in line)
        return CliRunner().invoke(distspmm, line.split() + where)

    return run


@pytest.mark.slow
def test_dask_finds_the_command_and_it_starts_a_cluster():
    line = "-m dask distspmm multiply A.mtx B.npy -o C.npy --workers 1 --progress"
    done = subprocess.run(
        [sys.executable, *line.split()], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "Wrote C.npy: 13 x 3, float64\n")
    assert "100% Completed" in done.stderr
    assert_close(np.load("C.npy"), M @ B)


def test_from_zarr_to_zarr_and_back_through_the_transpose(run):
    dsp.to_zarr(dsp.from_scipy(M, ((2, 7, 4), -1)), "A.zarr")
    zarr.create_array("B.zarr", data=B, chunks=(4, 3))
    assert run("multiply A.zarr B.zarr -o C.zarr").exit_code == 0
    assert_close(zarr.open("C.zarr")[...], M @ B)
    assert run("multiply A.zarr C.zarr -o D.npy --transpose").exit_code == 0
    assert_close(np.load("D.npy"), M.T @ (M @ B))
    np.save("x.npy", B[:, 0])
    assert run("multiply A.zarr x.npy -o x.npy --overwrite").exit_code == 0
    assert_close(np.load("x.npy"), M @ B[:, 0])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("multiply A.mtx B.npy -o B.npy", "exists: pass --overwrite"),
        ("multiply A.mtx B.npy -o B.npy --overwrite --transpose", "don't fit"),
        ("multiply A.mtx A.mtx -o C.npy", "not a .npy file"),
        ("multiply A.mtx B.npy -o C.txt", "must end in .npy or .zarr"),
        ("multiply absent B.npy -o C.npy", "does not exist"),
        ("multiply A.mtx B.npy", "Missing option"),
        ("info B.npy", "dense NumPy array"),
        ("info A.mtx --shape 2 2", "but --shape= is (2, 2)"),
    ],
)
def test_an_error_is_one_line_and_changes_nothing(run, tmp_path, line, message):
    result = run(line)
    assert result.exit_code != 0
    (said,) = result.output.splitlines()
    assert message in said
    assert sorted(path.name for path in tmp_path.iterdir()) == ["A.mtx", "B.npy"]
    np.testing.assert_array_equal(np.load("B.npy"), B)


@pytest.mark.parametrize(
    "line", ["A.zarr B.npy -o ./A.zarr", "A.mtx A.zarr/B.npy -o A.zarr"]
)
def test_the_output_replaces_no_store_that_holds_an_input(run, line):
    dsp.to_zarr(M, "A.zarr")
    np.save("A.zarr/B.npy", B)
    result = run(f"multiply {line} --overwrite")
    assert "would replace the input" in result.output
    assert (dsp.read("A.zarr").compute() != M).nnz == 0


def test_absent_chunks(run):
    zarr.create_array("D.zarr", data=np.eye(4), chunks=(2, 2))
    assert "pass --absent-chunks='zeros'" in run("info D.zarr").output
    found = json.loads(run("info D.zarr --absent-chunks=zeros --json").output)
    assert found["nonzeros"] == 4


def test_info(run, tmp_path):
    facts = json.loads(run("info A.mtx --json").output)
    assert (facts["shape"], facts["nonzeros"]) == ([13, 9], M.nnz)
    assert "Matrix Market" in run("info A.mtx").output
    (tmp_path / "edges.csv").write_text(f"a,b,c\n0,{2**24},5\n")
    result = run(
        "info edges.csv --source a --target 1 --weight none --symmetric --json"
    )
    assert json.loads(result.output)["nonzeros"] == 2


def test_the_advice_of_an_error_is_in_options(run, tmp_path):
    (tmp_path / "edges").write_text("bo al\nal al\n")
    assert "pass --relabel to" in run("info edges").output
    facts = json.loads(run("info edges --relabel --self-loops false --json").output)
    assert (facts["ids"], facts["nonzeros"]) == (["al", "bo"], 1)


def test_plan(run):
    scipy.io.mmwrite("band.mtx", sp.eye_array(1000) + sp.eye_array(1000, k=1))
    line = "plan band.mtx --columns 16 --nodes 2 --workers-per-node 2"
    planned = json.loads(run(f"{line} --json").output)
    assert (planned["shape"], planned["workers_per_node"]) == ([1000, 1000, 16], [2, 2])
    assert 0 < planned["bytes_between_nodes"] < planned["bytes_of_all_gather"]
    assert "between nodes" in run(line).output
