"""Files as their users save them, from the folder that DISTSPMM_SAVED names."""

import json

import pytest

import dask_distspmm as dsp
from tests.io.helpers import followed, gathered, shared_cases

FOLDER, CASES = shared_cases("saved")
#: The table gives these ids as they are written.
RELABELLED = {"15_nine_digit_ids.txt": ("3", "3", "[[0, 2, 1], [2, 1, 1]]")}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["file"])
def test_it_is_read_or_the_advice_reads_it(case):
    path = FOLDER / case["file"]
    try:
        A = dsp.read(path)
    except ValueError as error:
        if case["outcome"] == "read":
            raise
        if "Rutherford-Boeing" in str(error) and path.suffix == ".rb":
            pytest.skip("its converter is no Python library")
        A = followed(path, error)
    M = gathered(A[0] if isinstance(A, tuple) else A).tocoo()
    M.eliminate_zeros()
    expected = RELABELLED.get(path.name, (case["rows"], case["cols"], case["entries"]))
    entries = sorted(map(list, zip(M.row, M.col, M.data, strict=True)))
    assert [*M.shape, entries] == list(map(json.loads, expected))
