"""A Report as HTML: the finding, the evidence, the fix, and the state of the pool."""

from __future__ import annotations

import textwrap

from markupsafe import Markup

from nbdist._protocol.facts import Frame, TensorInfo
from nbdist._protocol.ranks import name_ranks, sentence
from nbdist._protocol.report import Cause, Report, Row, TrainingWarning
from nbdist._protocol.report_text import (
    awaited_rows,
    finding,
    how_to_ignore,
    is_only_a_profile,
    path_steps,
    steps_text,
    was_cut_short,
)
from nbdist._protocol.state import State
from nbdist._views.curves import curves_html
from nbdist._views.history import history_html
from nbdist._views.layers import layers_html
from nbdist._views.live import Live, stale_notice
from nbdist._views.markup import join, panel, prose, static_file, styles, table, tag
from nbdist._views.memory import memory_html
from nbdist._views.parts import header, is_asking, section, stack_html, state_label
from nbdist._views.profile import profile_html, profile_tone
from nbdist._views.tiles import tiles_html
from nbdist._views.waits_picture import waits_picture

_HELD = {State.DEBUGGER: "In the debugger", State.INPUT: "Input", State.PAUSED: "Paused"}


def report_html(report: Report, live: Live | None = None, receipt: str = "") -> Markup:
    """Render the report. A `Receipt` looks for the name `receipt` in the page."""
    script = Markup(f"<script>{static_file('copy.js')}</script>") if report.commands else None
    kinds = _live_kinds(report, live)
    if live and live.has_widget:
        kinds.append("before-widget")
    body = _body(report, live, clickable=False)
    board = live and live.name
    frame = panel(body, script, tone=_tone(report), kinds=kinds, data_board=board, data_receipt=receipt or None)
    sheets = ["live.css"] if live else []
    if report.curves:
        sheets.append("curves.css")
    if report.layers:
        sheets.append("layers.css")
    return join(frame, styles(*sheets))


def board_html(report: Report, live: Live | None = None) -> Markup:
    """Render the report for the widget, which has its own stylesheet and fills the inspector."""
    body = _body(report, live, clickable=True)
    return panel(body, tag("div.inspector"), tone=_tone(report), styled=False, kinds=_live_kinds(report, live))


def _live_kinds(report: Report, live: Live | None) -> list[str]:
    """A board that stood last would come between a prompt and the answers to it."""
    if not live:
        return []
    return ["live", "above-prompt"] if is_asking(report) and not live.hints_at_wait else ["live"]


def _tone(report: Report) -> str:
    if report.is_fault:
        return "warning" if report.kind == "interrupted" else "fault"
    if is_only_a_profile(report):
        return profile_tone(report)
    if report.kind == "ok":
        return "warning" if (report.pool and not report.layers) or report.warnings else "good"
    if _held(report):
        return "held"
    return "busy" if report.kind == "running" else "warning"


def _held(report: Report) -> str:
    states = {entry.state for entry in report.ranks}
    return next((words for state, words in _HELD.items() if state in states), "")


def _head(report: Report) -> Markup:
    if report.is_fault:
        badge = report.error_name
    elif report.layers:
        badge = "Verified"
    elif report.kind == "ok" and report.warnings:
        badge = "Warning"
    elif report.kind == "ok" and report.pool:
        badge = "Note"
    elif report.kind == "ok":
        badge = "Watched" if report.curves else "Finished"
    else:
        minutes, seconds = divmod(int(report.seconds), 60)
        clock = f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"
        badge = _held(report) or clock
    words = sentence(finding(report))
    return header(badge, prose(words) if report.layers else words, aside=steps_text(report.ranks))


def _body(report: Report, live: Live | None, clickable: bool) -> Markup:
    notes = tag("div.pool", prose(" ".join(report.routine_notes))) if report.routine_notes else None
    urgent = tag("div.urgent", (tag("p", prose(note)) for note in report.urgent_notes)) if report.urgent_notes else None
    if is_only_a_profile(report):
        return profile_html(report)
    if report.layers:
        findings = tag("div.advice", (tag("p", prose(line)) for line in report.advice))
        return join(_head(report), layers_html(report.layers), notes, findings, urgent)
    if report.kind == "ok":
        remarks = map(_warning, report.warnings), curves_html(report.curves), notes
        return join(_head(report), remarks, profile_html(report), urgent, _commands(report))
    libraries = "counted" if live or clickable else "folded"
    advice = list(report.advice)
    if live and live.hints_at_wait and is_asking(report):
        advice.append(
            "This cell runs in the background. To answer a prompt of pdb or `input()`, run `%dist_wait`. "
            "From a gutter breakpoint, go on with the debugger's Continue."
        )
    return join(
        stale_notice(live) if live else None,
        _head(report),
        live.buttons if live and clickable else None,
        tiles_html(report, clickable),
        _waits(report, libraries, clickable) if was_cut_short(report) or not report.causes else None,
        [_cause(cause, libraries, titled=len(report.causes) > 1 or was_cut_short(report)) for cause in report.causes],
        section("Memory at the failure", memory_html(report.memory)) if report.memory else None,
        section("Casualties", tag("p", report.casualties)) if report.casualties else None,
        notes,
        map(_warning, report.warnings),
        curves_html(report.curves),
        profile_html(report),
        tag("div.advice", (tag("p", prose(line)) for line in advice)) if advice else None,
        urgent,
        _commands(report),
    )


def _warning(warning: TrainingWarning) -> Markup:
    """A paragraph that is indented holds the evidence, in columns."""
    first, *rest = warning.text.split("\n\n")
    parts = (tag("pre.text", textwrap.dedent(each)) if each[0] == " " else tag("p", prose(each)) for each in rest)
    how = tag("p.muted", prose(how_to_ignore(warning)))
    if warning.is_repeat:
        summary = tag("summary", tag("strong", "As before: ", prose(first)))
        return tag("details.training-warning", summary, parts, how)
    return tag("div.training-warning", tag("p", tag("strong", prose(sentence(first)))), parts, how)


def _commands(report: Report) -> Markup:
    if not report.commands:
        return join()
    copy = tag("nbdist-copy", data_lm_suppress_shortcuts="true")  # or JupyterLab takes Enter for itself
    return section("Run next", tag("div.commands", tag("pre", tag("code", "\n".join(report.commands))), copy))


def _waits(report: Report, libraries: str, clickable: bool) -> Markup:
    if report.kind == "running" and not _held(report):  # its rows change with every snapshot, and the page would jump
        return join()
    stacks = [
        section(f"Where {name_ranks(row.ranks, 'is', 'are')}", stack_html(row.stack, libraries))
        for row in awaited_rows(report)
        if not clickable and len(row.stack) > 1 and not row.path
    ]
    return join(
        waits_picture(report) if report.is_fault and report.kind != "mismatch" else None,
        table((), (_row(row, not report.is_fault) for row in report.rows), "table.rows") if report.rows else None,
        stacks,
        history_html(report) if report.kind in ("missing", "deadlock", "mismatch") else None,
    )


def _row(row: Row, with_awaited: bool) -> Markup:
    awaited = tag("span.awaited", f" → {name_ranks(row.waits_for)}") if with_awaited and row.waits_for else None
    line = tag(
        "tr",
        tag("th", name_ranks(row.ranks), scope="row"),
        tag("td", state_label(row.state)),
        tag("td.doing", row.title, awaited, (" ", tag("code.arguments", row.arguments)) if row.arguments else None),
        tag("td", (tag("span.place", row.site.place), " ", tag("code", row.site.source)) if row.site else None),
    )
    if not row.path:
        return line
    return join(line, tag("tr", tag("td"), tag("td.path", tag("div.stack", map(_step, path_steps(row))), colspan=3)))


def _step(step: Frame | str) -> Markup:
    if isinstance(step, str):
        return tag("div.library", step)
    return tag("div.frame", tag("span.place", step.place), " ", tag("code", step.source))


def _cause(cause: Cause, libraries: str, titled: bool) -> Markup:
    if not (titled or cause.frames or cause.text or cause.earlier):
        return join()
    title = f"Cause on {name_ranks(cause.ranks)}" if cause.ranks else "Cause"
    return section(
        title,
        _traceback(cause, libraries, titled or bool(cause.text)),
        _tensors(cause),
        _earlier(cause.earlier, libraries),
    )


def _traceback(cause: Cause, libraries: str, titled: bool = True) -> Markup:
    text = tag("pre.text", cause.text) if cause.text else None
    return join(stack_html(cause.frames, libraries), tag("div.exception", cause.title) if titled else None, text)


def _earlier(cause: Cause | None, libraries: str) -> Markup:
    if cause is None:
        return join()
    inner = _traceback(cause, libraries), _earlier(cause.earlier, libraries)
    if libraries == "counted":
        return tag("div.muted", f"It followed {cause.title}")
    return tag("details.earlier", tag("summary", f"It followed {cause.title}"), inner)


def _tensors(cause: Cause) -> Markup:
    if not cause.tensors:
        return join()
    healthy = {tensor.name: tensor for tensor in cause.healthy_tensors}
    head = ["tensor", name_ranks(cause.ranks), *([f"rank {cause.healthy_rank} (healthy)", ""] if healthy else [])]
    lines = []
    for tensor in cause.tensors:
        other = healthy.get(tensor.name)
        differs = other not in (None, tensor)
        beside = tag("td", _tensor(other, tensor) if other else "—"), tag("td.mark", "◄ differs" if differs else None)
        own = tag("th", tag("code", tensor.name), scope="row"), tag("td", _tensor(tensor, other or tensor))
        lines.append(tag("tr.differs" if differs else "tr", own, beside if healthy else None))
    return table(head, lines, "table.tensors")


def _tensor(tensor: TensorInfo, other: TensorInfo) -> Markup:
    pairs = ((tensor.shape, other.shape), (tensor.dtype, other.dtype), (tensor.device, other.device))
    return join((tag("code" if own == theirs else "code.odd", own), " ") for own, theirs in pairs)
