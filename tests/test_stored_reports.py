"""Reports that saved notebooks hold. Add a sample for each new format version, and never change an old one."""

import json
from pathlib import Path

import pytest

from nbdist import Report

SAMPLES = sorted((Path(__file__).parent / "stored_reports").glob("*.json"))


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_a_stored_report_opens_whole(sample):
    stored = json.loads(sample.read_text())
    report = Report.from_json({**stored, "added_later": 1})
    assert holds(report.to_json(), stored)
    assert report.rows[0].history[0].title


def test_a_newer_format_is_refused_with_the_fix():
    with pytest.raises(ValueError, match="upgrade nbdist"):
        Report.from_json({"version": 2, "kind": "ok", "blame": [], "summary": ""})
