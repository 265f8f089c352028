"""The ranks' last operations side by side, with the first difference marked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from markupsafe import Markup

from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.report import Report, Row, Step
from nbdist._protocol.state import State
from nbdist._views.markup import join, table, tag
from nbdist._views.parts import section

_MAX_COLUMNS = 4
_LINES_BEFORE = 2
_MAX_LINES = 10

_Key = tuple[str, int]
"""Operations pair up by channel and sequence number."""


def history_html(report: Report) -> Markup:
    blame = set(report.blame)
    known = [row for row in report.rows if row.history or (row.state == State.FINISHED and not row.activity)]
    blamed = [row for row in known if blame.intersection(row.ranks)]
    others = [row for row in known if row not in blamed]
    chosen = (blamed[: _MAX_COLUMNS - bool(others)] + others)[:_MAX_COLUMNS]
    rows = sorted(chosen, key=lambda row: row.ranks)
    columns = [{(step.channel, step.seq): step for step in row.history} for row in rows]
    keys = _in_order(columns)
    if len(rows) < 2 or not keys:
        return join()
    first = next((key for key in keys if _differs(key, rows, columns)), None)
    # A rank that skipped one call has paired the ones after it with calls from other lines.
    while first and (index := keys.index(first)) and _from_different_lines(keys[index - 1], columns):
        first = keys[index - 1]
    start = max(0, keys.index(first) - _LINES_BEFORE if first else len(keys) - _LINES_BEFORE - 1)
    lines = [
        tag(
            "tr.differs" if key == first else "tr",
            (_cell(column.get(key), _is_awaited(key, row, rows)) for row, column in zip(rows, columns, strict=True)),
            tag("td.mark", "◄ first difference" if key == first else None),
        )
        for key in keys[start : start + _MAX_LINES]
    ]
    return section("Last operations", table([*(name_ranks(row.ranks) for row in rows), ""], lines, "table.history"))


def _in_order(columns: Sequence[Mapping[_Key, Step]]) -> list[_Key]:
    merged: list[_Key] = []
    for column in columns:
        place = len(merged)
        for key in reversed(list(column)):
            if key not in merged:
                later = [index for index, other in enumerate(merged) if other[0] == key[0] and other[1] > key[1]]
                merged.insert(min([place, *later]), key)
            place = merged.index(key)
    return merged


def _differs(key: _Key, rows: Sequence[Row], columns: Sequence[Mapping[_Key, Step]]) -> bool:
    """A missing operation counts only if a peer waits for it, since the rank may not belong to that group."""
    if any(key not in column and _is_awaited(key, row, rows) for row, column in zip(rows, columns, strict=True)):
        return True
    steps = {column[key] for column in columns if key in column}
    if any(_stuck_at(row) == key for row in rows):
        return len({step.detail if _is_message(key) else (step.title, step.detail) for step in steps}) > 1
    return False


def _from_different_lines(key: _Key, columns: Sequence[Mapping[_Key, Step]]) -> bool:
    return not _is_message(key) and len({column[key].place for column in columns if key in column}) > 1


def _is_message(key: _Key) -> bool:
    """The two ends of a message always differ in name and line, so those are not compared."""
    return ">" in key[0]


def _stuck_at(row: Row) -> _Key | None:
    return next(((step.channel, step.seq) for step in reversed(row.history) if step.title == row.title), None)


def _is_awaited(key: _Key, row: Row, rows: Sequence[Row]) -> bool:
    return any(_stuck_at(other) == key and set(other.waits_for) & set(row.ranks) for other in rows)


def _cell(step: Step | None, awaited: bool) -> Markup:
    if step is None:
        return tag("td.absent", "not posted") if awaited else tag("td")
    return tag(
        "td", tag("code", step.title), " ", tag("div.muted", " · ".join(filter(None, [step.detail, step.place])))
    )
