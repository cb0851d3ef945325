"""Whatever word a report or a plan shows, the manual explains."""

import json
import re
from pathlib import Path

import dask
import dask.array as da

import dask_distspmm as dsp
from dask_distspmm.diagnostics.reports import times
from dask_distspmm.diagnostics.reports.report import Times
from tests.diagnostics.helpers import EVERY_STEP, GATE, fetch, operands
from tests.runtime.test_options import hubs

DOCS = Path(__file__).parents[2] / "docs"
TEXT = (DOCS / "dashboard.md").read_text() + (DOCS / "api.md").read_text()
EXPLAINED = set(re.findall(r'`"?(\w+)["`\[]', TEXT))


def _keys(value):
    if isinstance(value, dict):
        return {*value, *_keys(list(value.values()))}
    return set().union(*map(_keys, value)) if isinstance(value, list) else set()


def test_the_fields_kinds_and_steps(start):
    client = start(dashboard=False)
    A, B = operands()
    GATE.set()
    dsp.matmul(A, A @ B, **EVERY_STEP).compute()
    dsp.spmd(lambda A, X: A @ X, A, B)
    records = json.loads(fetch(client, "distspmm.json"))
    records = records["products"] + records["chains"]
    words = {record[name] for record in records for name in ("kind", "state", "bound")}
    words |= {span["step"] for record in records for span in record["spans"]}
    assert {"chain", "loop", "relay"} <= words
    words |= _keys(records) | {*Times._fields, *times._KINDS}
    how_it_works = set(re.findall(r"`(\w+)`", (DOCS / "how-it-works.md").read_text()))
    assert not words - EXPLAINED - how_it_works


def test_the_choices():
    M, words = hubs(4000, 4000), set()
    for width, memory in [(4, "auto"), (128, "auto"), (40_000, "500MiB")]:
        for nodes in (dsp.Topology(1, 2), dsp.Topology.preset("dgx-h100", nodes=2)):
            B = da.empty((4000, width), chunks=(20, -1))
            with dask.config.set({"distspmm.memory": memory}):
                choices = dsp.plan(dsp.from_scipy(M, chunks=20), B, nodes).choices
            for name, (value, reason) in choices.items():
                words |= {name, value} if isinstance(value, str) else {name}
                assert re.fullmatch(r"[A-Z].*\.", reason)
    assert {"rounds", "disk", "memory"} <= words
    assert not words - EXPLAINED
