"""The pieces from which views are made: markup, tiles, and the bars that are read off tqdm's widgets."""

import pytest

from nbdist._protocol.hosts import Published
from nbdist._protocol.report import RankState, Report
from nbdist._views.bars import WidgetBars
from nbdist._views.labels import Labels, labelled
from nbdist._views.markup import join, prose, tag
from nbdist._views.outlets import WIDGET_TYPE
from nbdist._views.tiles import tiles_html


@pytest.mark.parametrize(
    ("markup", "html"),
    [
        (tag("td.number.", "<1>"), '<td class="nbd-number">&lt;1&gt;</td>'),
        (tag("i", aria_label='"', title=None), '<i aria-label="&#34;"></i>'),
        (join(None, ["a", (tag("b"),)], "\x1b[31mred\x1b[0m"), "a<b></b>red"),
        (prose("call `f(<x>)` or ` alone"), "call <code>f(&lt;x&gt;)</code> or ` alone"),
    ],
)
def test_text_is_escaped_and_markup_is_not(markup, html):
    assert markup == html


@pytest.mark.parametrize(
    ("size", "clickable", "tiles"), [(1, False, 0), (1, True, 1), (32, False, 32), (33, False, 2), (200, True, 200)]
)
def test_in_a_large_pool_a_static_tile_stands_for_all_ranks_in_a_state(size, clickable, tiles):
    report = Report("waiting", [0], "", [RankState(rank, "waiting") for rank in range(size)])
    html = tiles_html(report, clickable)
    assert (html.count('"nbd-tile '), html.count("nbd-blamed")) == (tiles, min(tiles, 1))


def opened(bars, text_form):
    """Open the four widgets of a bar at a half, and display their box."""
    states = {
        "left": {"_model_name": "HTMLModel", "value": "&lt;a&gt;: 50%"},
        "meter": {"_model_name": "FloatProgressModel", "value": 1, "max": 2, "bar_style": ""},
        "right": {"_model_name": "HTMLModel", "value": " 1/2"},
        "box": {"_model_name": "HBoxModel", "children": [f"IPY_MODEL_{name}" for name in ("left", "meter", "right")]},
    }
    for name, state in states.items():
        bars.on_message(Published(0, "comm_open", {"comm_id": name, "data": {"state": state}}))
    data = {WIDGET_TYPE: {"model_id": "box"}, "text/plain": text_form}
    return bars.on_display(Published(0, "display_data", {"data": data}))


@pytest.mark.parametrize(
    ("kind", "name", "state", "blocks", "has_ended"),
    [
        ("comm_msg", "meter", {"value": 2}, 20, False),
        ("comm_msg", "meter", {"bar_style": "success"}, 10, True),
        ("comm_close", "box", {}, 0, True),
    ],
)
def test_a_bar_follows_its_widgets(kind, name, state, blocks, has_ended):
    bars = WidgetBars()
    assert opened(bars, "0%").text == f"<a>: 50%|{'█' * 10:20}| 1/2"
    change = bars.on_message(Published(0, kind, {"comm_id": name, "data": {"state": state}}))
    assert (change.name, change.text.count("█"), change.has_ended) == ("box", blocks, has_ended)


def test_another_box_with_the_same_parts_is_no_bar():
    assert opened(WidgetBars(), "HBox(children=(HTML(), FloatProgress(), HTML()))") is None


def test_a_bar_that_a_failed_cell_has_left_comes_back_only_if_it_goes_on():
    bars = WidgetBars()
    opened(bars, "0%")
    bars.abandon(["box"])
    changes = [("right", " 1/2 [00:15]"), ("meter", 1.5), ("left", "75%"), ("meter", 2)]
    messages = [{"comm_id": name, "data": {"state": {"value": value}}} for name, value in changes]
    assert [bool(bars.on_message(Published(0, "comm_msg", each))) for each in messages] == [False, False, False, True]


@pytest.mark.parametrize(
    ("lines", "shown"),
    [
        ([((0, 1), "   loss"), ((0,), "0     1"), ((1,), "0     2")], ["[0-1] ", "[0]   ", "[1]   "]),
        ([((0, 1), "loading"), ((0,), "bar  2/2")], ["[0-1] ", "[0] "]),
        ([((0, 1), "tensor([[1],"), ((0,), "        [2]])")], ["[0-1] ", "[0]   "]),
        ([((0, 1), "| a |"), ((1,), "| 1 |")], ["[0-1] ", "[1]   "]),
        ([((0, 1), "loading"), ((0,), "tensor([[1],"), ((0,), "        [2]])")], ["[0-1] ", "[0] ", "[0] "]),
    ],
)
def test_a_table_keeps_its_columns_under_a_merged_header(lines, shown):
    labels = Labels()
    assert [labels.before(ranks, line) for ranks, line in lines] == shown


@pytest.mark.parametrize(("other", "is_inside"), [("text/latex", True), ("image/png", True), (WIDGET_TYPE, False)])
def test_a_label_goes_into_html_only_if_the_page_shows_that(other, is_inside):
    html = labelled({"text/html": "<table>", other: ""}, (0, 1), in_html=True)["text/html"]
    assert html.endswith("<table>") and ("[0-1]" in html) == is_inside
