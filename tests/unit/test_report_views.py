import dataclasses
import html
import re

import nbformat
import pytest

from nbdist._coordinator.aftermath import Aftermath
from nbdist._protocol.report import Report
from nbdist._protocol.report_text import report_text
from nbdist._views.board import report_bundle
from nbdist._views.live import Live
from nbdist._views.markup import static_file
from nbdist._views.parts import glyph
from nbdist._views.report_html import board_html, report_html
from support import simulated

HOSTILE = "<script>alert(1)</script><img src=x onerror=alert(1)>\"'"


def text_of(markup):
    return " ".join(html.unescape(re.sub(r"<style>.*?</style>|<[^>]*>", " ", markup)).split())


def marked(markup):
    return [text_of(row) for row in re.findall(r'<tr class="nbd-differs">(.*?)</tr>', markup)]


def test_a_hang_has_its_sentence_its_picture_and_its_first_difference():
    markup = report_html(simulated.missing(4, {3}))
    assert text_of(markup).startswith("HangError Ranks 0-2 wait in all_reduce #313 for rank 3")
    assert 'aria-label="ranks 0-2 wait for rank 3"' in markup
    assert marked(markup) == ["all_reduce #313 float32 [650] · In[7], line 5 not posted ◄ first difference"]


def test_the_first_difference_is_where_the_ranks_began_to_pair_different_lines():
    (row,) = marked(report_html(simulated.missing(4, {3}, absent_line=9)))
    assert row.count("#312") == 2 and "line 5" in row and "line 9" in row


@pytest.mark.parametrize("size", [2, 3, 8, 12, 64])
def test_a_deadlock_of_any_size_has_a_picture(size):
    markup = report_html(simulated.ring(size))
    assert 1 <= markup.count("<rect") / markup.count("<svg") <= 8 and 'class="nbd-arrow"' in markup


def test_an_error_shows_its_cause_before_the_casualties_with_libraries_folded():
    report = simulated.failed(4, {1})
    healthy = dataclasses.replace(report.causes[0].tensors[0], shape="[32]")
    cause = dataclasses.replace(report.causes[0], healthy_rank=0, healthy_tensors=[healthy])
    markup = report_html(dataclasses.replace(report, causes=[cause]))
    assert re.search("Cause on rank 1 .* rank 0 .healthy. .* Casualties Ranks 0, 2-3 were waiting", text_of(markup))
    assert "<summary>12 library frames" in markup
    assert marked(markup) == ["boom [17] int64 cpu [32] int64 cpu ◄ differs"]


def test_html_that_is_being_replaced_has_nothing_to_click():
    report = simulated.failed(4, {1})
    assert not re.search("<details|<button", report_html(report, Live("name", 0.0)))
    assert "<button" not in report_html(report)
    assert board_html(report).count("<button") == 4


def test_states_differ_by_more_than_colour():
    states = ["running", "waiting", "finished", "failed", "dead", "stopped", "debugger", "input", "idle", "released"]
    assert len(set(map(glyph, states))) == len(states)


@pytest.mark.parametrize("render", [report_html, board_html])
@pytest.mark.parametrize(
    "report",
    [
        simulated.failed(4, {1, 2}, HOSTILE),
        simulated.missing(4, {3}, host=HOSTILE),
        Report("startup", [], HOSTILE, advice=[f"`{HOSTILE}`"], pool=[HOSTILE], casualties=HOSTILE),
        Report("died", [], "", commands=[HOSTILE]),
    ],
)
def test_what_comes_from_outside_stays_text(render, report):
    markup = render(report).replace(f"<script>{static_file('copy.js')}</script>", "")
    assert not re.search("<script|<img", markup) and HOSTILE in text_of(markup)


@pytest.mark.parametrize(
    "make",
    [
        lambda: simulated.missing(1024, {700}),
        lambda: simulated.missing(1024, set(range(0, 1024, 2))),
        lambda: simulated.missing(1024, set(range(0, 1024, 17))),
        lambda: simulated.missing(32, set(range(0, 32, 2))),
        lambda: simulated.ring(1024),
        lambda: simulated.failed_deeply(1024),
        lambda: simulated.failed(1024, set(range(0, 1024, 3)), "long " * 600),
    ],
)
def test_a_saved_report_of_a_large_pool_stays_small(make):
    bundle = report_bundle(make())
    cell = nbformat.v4.new_code_cell(outputs=[nbformat.v4.new_output("display_data", dict(bundle))])
    assert len(nbformat.writes(nbformat.v4.new_notebook(cells=[cell])).encode()) < 200_000
    assert len(bundle["text/plain"].splitlines()) < (100 if make().causes else 60)


def test_what_the_user_must_do_stands_alone_at_the_end():
    healing = Aftermath(["Load it.", "Checked.", "Set it."], ["%dist_recover"], routine=["Checked."]).after(
        ["Rebuilt."]
    )
    report = healing.added_to(Report("error", [], "boom", advice=["Fix it."], curves=simulated.curves(1)))
    assert report_text(report).endswith("\n\nRebuilt. Checked.\n\nFix it.\n\nLoad it.\nSet it.\n\n    %dist_recover")
    markup = board_html(report)
    assert "<p>Load it.</p><p>Set it.</p>" in markup
    assert re.search(r"Rebuilt. Checked. .*loss.* Fix it. Load it. Set it. Run next %dist_recover$", text_of(markup))
