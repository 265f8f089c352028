"""Steps, held ranks, buttons and curves, on simulated reports."""

import html
import json
import re
from unittest import mock

import pytest

from nbdist._protocol.durations import duration
from nbdist._protocol.facts import Curve
from nbdist._protocol.report import Report
from nbdist._protocol.report_text import report_text
from nbdist._views.buttons import Buttons
from nbdist._views.report_html import report_html
from support import simulated

HOSTILE = "<script>alert(1)</script>"


def text_of(markup):
    return " ".join(html.unescape(re.sub(r"<style>.*?</style>|<[^>]*>", " ", markup)).split())


def ended_with(curves):
    return Report("ok", [], "it ended.", curves=curves)


@pytest.mark.parametrize(
    ("states", "steps", "heading"),
    [
        (["running"] * 2, 0, "0:42 Ranks 0-1 are running. ►"),
        (["running"] * 2, 1240, "0:42 Ranks 0-1 are running. step 1,240 · 31.5 steps/s ►"),
        (["paused"] * 2, 1240, "Paused Ranks 0-1 are paused. step 1,240 ‖"),
        (["running", "debugger"], 0, "In the debugger Rank 1 is in the debugger; rank 0 is running. ►"),
    ],
)
def test_the_heading_says_what_the_ranks_do(states, steps, heading):
    assert text_of(report_html(simulated.running(states, steps))).startswith(heading)


def test_the_buttons_follow_the_cell(monkeypatch):
    clock = mock.Mock(**{"monotonic.return_value": 0.0})
    monkeypatch.setattr("nbdist._views.buttons.time", clock)
    controls = mock.Mock()
    buttons = Buttons(controls)

    def shown(state):
        return text_of(buttons.html(simulated.running([state]), kernel_is_busy=False))

    assert shown("debugger") == "Stop"
    assert shown("running") == "Pause Stop"
    buttons.press("pause")
    assert shown("running") == "Resume Stop Pausing…"
    assert shown("paused") == "Resume Stop"
    buttons.press("resume")
    assert shown("paused") == "Resume Stop Resuming…"
    assert shown("running") == "Pause Stop"
    assert controls.mock_calls == [mock.call.pause(), mock.call.resume()]
    buttons.press("pause")
    clock.monotonic.return_value = 60.0
    assert shown("running") == "Pause Stop"


def test_last_values_from_different_steps_say_so():
    report = ended_with([Curve("norm", rank, "step", [1.0, 5.0 + rank], [1.0, 2.0 + rank]) for rank in (0, 1)])
    for text in (text_of(report_html(report)), report_text(report)):
        assert "2 at step 5" in text and "3 at step 6" in text


@pytest.mark.parametrize("size", [4, 64, 1024])
def test_a_rank_with_nan_is_named_among_any_number(size):
    report = ended_with(simulated.curves(size, broken={2}))
    for text in (text_of(report_html(report)), report_text(report)):
        assert re.search(r"rank 2:? +\S+ +(✕ )?NaN or inf, first seen at step 193", text)
    assert len(report_html(report)) < 80_000 and len(report_text(report).splitlines()) < 10


def test_a_spike_survives_the_thinning_of_many_lines():
    curves = simulated.curves(64)
    curves[30].y[101] = 50.0
    assert re.search(r'<path d="[^"]* 396 0 ', report_html(ended_with(curves)))


@pytest.mark.parametrize(
    "values",
    [
        [],
        [1.0],
        [None],
        [0.0, 0.0],
        [None, 2.0, None],
        [-1.7e308, 1.7e308],
        [5e-324, 1e308],
        [1.0, 1.0 + 1e-9],
        [0.0, 5e-324],
    ],
)
def test_any_values_can_be_drawn(values):
    report = ended_with([Curve(HOSTILE, 0, "s", [0.1 * n for n in range(len(values))], values, problem=HOSTILE)])
    markup = report_html(report)
    assert HOSTILE not in markup and text_of(markup).count(HOSTILE) == 2 and HOSTILE in report_text(report)
    assert not re.search(r'"[^"<>]*\b(nan|inf)\b[^"<>]*"', markup)
    json.dumps(report.to_json(), allow_nan=False)


def test_durations_have_no_exponent():
    assert [duration(seconds) for seconds in (3e-8, 0.25, 0.9996, 1.234, 45.67)] == [
        "0 ms",
        "250 ms",
        "1.0 s",
        "1.23 s",
        "45.7 s",
    ]
