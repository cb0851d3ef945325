"""Files as their users save them, from the folder that DISTSPMM_SAVED names."""

import csv
import json
import os
from pathlib import Path

import pytest

import dask_distspmm as dsp
from tests.io.helpers import followed, gathered

DEFAULT = Path(__file__).parents[3] / "shared" / "saved"
FOLDER = Path(os.environ.get("DISTSPMM_SAVED", DEFAULT))
if not (FOLDER / "EXPECTED.tsv").exists():
    pytest.skip(f"there is no EXPECTED.tsv in {FOLDER}", allow_module_level=True)
CASES = list(
    csv.DictReader((FOLDER / "EXPECTED.tsv").read_text().splitlines(), delimiter="\t")
)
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
