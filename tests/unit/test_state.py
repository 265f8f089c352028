"""A rank's state is an enum, which users can take for a string."""

import json
import pickle

import pytest

from nbdist._protocol.report import RankState, Report, Row
from nbdist._protocol.state import State


@pytest.mark.parametrize("show", [str, repr, hash, json.dumps, "{:>12}".format, "is %s".__mod__, "is-".__add__])
def test_a_state_looks_like_its_string(show):
    assert show(State.WAITING) == show("waiting")


def test_a_report_stores_plain_strings_and_reads_any():
    report = Report(
        "ok", [], "", [RankState(0, State.IDLE), RankState(1, "of a later release")], [Row([0], State.IDLE)]
    )
    data = report.to_json()
    assert {type(entry["state"]) for entry in data["ranks"] + data["rows"]} == {str}
    for again in (Report.from_json(data), pickle.loads(pickle.dumps(report))):
        assert again == report
        assert again.ranks[0].state is again.rows[0].state is State.IDLE
