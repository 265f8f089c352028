"""Reports that saved notebooks hold. Add a sample for each new format version, and never change an old one."""

import json
from pathlib import Path

import pytest

from nbdist import Report
from nbdist._views.report_html import report_html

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


def test_a_row_that_was_stored_with_doing_alone_is_shown_whole():
    doing = "all_reduce #3 (FSDP, group 1 of ranks 0-1)   float32 [4], not contiguous"
    rows = [{"ranks": [0], "state": "waiting", "doing": doing}]
    report = Report.from_json({"kind": "mismatch", "blame": [0], "summary": "", "rows": rows})
    (row,) = report.rows
    assert (row.doing, row.activity, row.context) == (doing, "all_reduce #3", "FSDP, group 1 of ranks 0-1")
    assert f'{row.title} <code class="nbd-arguments">float32 [4], not contiguous<' in report_html(report)
    assert Report.from_json(report.to_json()) == report


def test_a_newer_format_is_refused_with_the_fix():
    with pytest.raises(ValueError, match="upgrade nbdist"):
        Report.from_json({"version": 2, "kind": "ok", "blame": [], "summary": ""})
