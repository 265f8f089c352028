"""Who waits for whom, as boxes on a ring with arrows between them."""

from __future__ import annotations

import math
import textwrap

from markupsafe import Markup

from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.report import Report, Row
from nbdist._protocol.state import State
from nbdist._views.markup import join, tag
from nbdist._views.parts import glyph, in_words, state_class

_MAX_BOXES = 8
_BOX_WIDTH_PX = 224
_BOX_HEIGHT_PX = 50
_MARGIN_PX = 6
_COLUMN_PITCH_PX = 352
_ROW_PITCH_PX = 88
"""The distances from the centre of one box to that of the next."""
_NARROW_PITCH_PX = 84
_DETOUR_PX = 40
_RANKS_CHARACTERS = 24
_ACTIVITY_CHARACTERS = 36

_Point = tuple[float, float]


def waits_picture(report: Report) -> Markup:
    blame = set(report.blame)
    awaited = {rank for row in report.rows for rank in row.waits_for}
    involved = [row for row in report.rows if row.waits_for or awaited.intersection(row.ranks)]
    kept = sorted(involved, key=lambda row: blame.isdisjoint(row.ranks))[:_MAX_BOXES]
    rows = sorted(kept, key=lambda row: (not row.waits_for, row.ranks))
    arrows = [
        (a, b) for a, row in enumerate(rows) for b, other in enumerate(rows) if set(row.waits_for) & set(other.ranks)
    ]
    if not arrows:
        return join()
    label = "; ".join(
        f"{name_ranks(row.ranks, 'waits', 'wait')} for {name_ranks(row.waits_for)}" for row in rows if row.waits_for
    )
    pictures = _as_ring(rows, arrows, blame, label), _as_column(rows, arrows, blame, label)
    left_out = len(involved) - len(rows)
    note = tag("div.muted", f"{left_out} more are in the table.") if left_out else None
    # Only the stylesheet unhides the picture: in an untrusted notebook, Jupyter strips both it and the shapes, and
    # would leave stray words.
    return tag("div.drawing", pictures, note, style="display:none")


def _as_ring(rows: list[Row], arrows: list[tuple[int, int]], blame: set[int], label: str) -> Markup:
    centres = _ring(len(rows))
    loops = any(a == b for a, b in arrows)
    left = min(x for x, _ in centres) - _BOX_WIDTH_PX / 2 - _MARGIN_PX
    top = min(y for _, y in centres) - _BOX_HEIGHT_PX / 2 - _MARGIN_PX - 24 * loops
    width = max(x for x, _ in centres) + _BOX_WIDTH_PX / 2 + _MARGIN_PX - left
    height = max(y for _, y in centres) + _BOX_HEIGHT_PX / 2 + _MARGIN_PX - top
    return tag(
        "svg.picture",
        (_loop(centres[a]) if a == b else _arrow(centres[a], centres[b], (b, a) in arrows) for a, b in arrows),
        (_box(row, centre, not blame.isdisjoint(row.ranks)) for row, centre in zip(rows, centres, strict=True)),
        viewBox=f"{left:.0f} {top:.0f} {width:.0f} {height:.0f}",
        width=round(width),
        role="img",
        aria_label=label,
    )


def _as_column(rows: list[Row], arrows: list[tuple[int, int]], blame: set[int], label: str) -> Markup:
    """Draw the picture for a narrow window. Arrows that skip a box go round the right side."""
    centres = [(0.0, float(index * _NARROW_PITCH_PX)) for index in range(len(rows))]
    width = _BOX_WIDTH_PX + 2 * _MARGIN_PX
    if any(abs(a - b) != 1 for a, b in arrows):
        width += _DETOUR_PX
    height = centres[-1][1] + _BOX_HEIGHT_PX + 2 * _MARGIN_PX
    return tag(
        "svg.picture.column",
        (
            _arrow(centres[a], centres[b], (b, a) in arrows) if abs(a - b) == 1 else _detour(centres[a], centres[b])
            for a, b in arrows
        ),
        (_box(row, centre, not blame.isdisjoint(row.ranks)) for row, centre in zip(rows, centres, strict=True)),
        viewBox=f"{-_BOX_WIDTH_PX // 2 - _MARGIN_PX} {-_BOX_HEIGHT_PX // 2 - _MARGIN_PX} {width} {height:.0f}",
        width=width,
        role="img",
        aria_label=label,
    )


def _detour(start: _Point, end: _Point) -> Markup:
    x = _BOX_WIDTH_PX // 2 + 3
    leaves = round(start[1]) + 10
    arrives = round(end[1]) - 10
    bend = f"C{x + _DETOUR_PX + 6} {leaves} {x + _DETOUR_PX + 6} {arrives} {x + 8} {arrives}"
    return join(tag("path.arrow.open", d=f"M{x} {leaves}{bend}"), tag("path.arrow", d=f"M{x} {arrives}l9 -4.5v9Z"))


def _ring(count: int) -> list[_Point]:
    """Place the boxes in two columns, clockwise from the top left."""
    pairs, odd = divmod(count, 2)
    right = [(_COLUMN_PITCH_PX, row * _ROW_PITCH_PX) for row in range(pairs)]
    bottom = [(_COLUMN_PITCH_PX / 2, pairs * _ROW_PITCH_PX)] if odd else []
    left = [(0, row * _ROW_PITCH_PX) for row in range(pairs)]
    return [*left[:1], *right, *bottom, *left[:0:-1]]


def _box(row: Row, centre: _Point, blamed: bool) -> Markup:
    x, y = map(round, centre)
    lead = "in" if row.state == State.WAITING and row.activity else in_words(row.state)
    what = f"{lead} {row.title}"
    if len(what) > _ACTIVITY_CHARACTERS:
        what = f"{lead} {row.activity}"
    mark = ".blamed" if blamed else ""
    return tag(
        f"g.node.{state_class(row.state)}{mark}",
        tag(
            "rect",
            x=x - _BOX_WIDTH_PX // 2,
            y=y - _BOX_HEIGHT_PX // 2,
            width=_BOX_WIDTH_PX,
            height=_BOX_HEIGHT_PX,
            rx=8,
        ),
        tag("text.who", f"{glyph(row.state)} {_fit(name_ranks(row.ranks), _RANKS_CHARACTERS)}", x=x, y=y - 4),
        tag("text.what", _fit(what, _ACTIVITY_CHARACTERS), x=x, y=y + 14),
    )


def _fit(text: str, width: int) -> str:
    return textwrap.shorten(text, width, placeholder=" …")


def _arrow(start: _Point, end: _Point, mutual: bool) -> Markup:
    length = math.dist(start, end)
    dx = (end[0] - start[0]) / length
    dy = (end[1] - start[1]) / length
    inside = min(_BOX_WIDTH_PX / 2 / max(abs(dx), 1e-6), _BOX_HEIGHT_PX / 2 / max(abs(dy), 1e-6)) + 6
    aside = 8 * mutual

    def point(along: float, across: float = 0) -> str:
        return (
            f"{start[0] + dx * along + dy * (aside + across):.0f} {start[1] + dy * along - dx * (aside + across):.0f}"
        )

    tip = length - inside
    head = f"M{point(tip)}L{point(tip - 9, 4.5)}L{point(tip - 9, -4.5)}Z"
    level = abs(dy) < 0.01 and tip - inside > 70 and not (mutual and dx < 0)
    x = round((start[0] + end[0]) / 2)
    y = round(start[1] - 7 - aside)
    label = tag("text.what", "waiting for", x=x, y=y) if level else None
    return join(tag("path.arrow", d=f"M{point(inside)}L{point(tip - 4)}{head}"), label)


def _loop(centre: _Point) -> Markup:
    """Draw the arrow for ranks of one box that wait for each other."""
    x = round(centre[0])
    y = round(centre[1] - _BOX_HEIGHT_PX / 2 - 3)
    return join(
        tag("path.arrow.open", d=f"M{x - 24} {y}c0 -28 48 -28 48 -6"), tag("path.arrow", d=f"M{x + 24} {y}l-5 -8h9Z")
    )
