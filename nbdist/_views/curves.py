"""The curves of `--watch` as HTML: a plot for each expression, and in it a line for each rank."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from nbdist._protocol.curves_text import CurveLine, Plot, number, plots_of, sparkline
from nbdist._protocol.facts import Curve
from nbdist._protocol.ranks import name_ranks
from nbdist._views.markup import join, tag

_COLOURS = ("#2f81f7", "#e08600", "#2da44e", "#a371f7", "#12a5b3", "#db61a2", "#a0784f", "#8b949e")
_MAX_LINES = 64
_POINTS_OF_A_PLOT = 4096
_MAX_MARKS = 40
_SIDE = 1000
"""The lines are drawn in a square of this size, which is stretched. The text is not, so it reads at any width."""
_RATIO_FOR_LOG_SCALE = 1000

_Point = tuple[float, float | None]


@dataclass(frozen=True)
class _Axis:
    share: Callable[[float], float]
    """Where a value lies, from 0 to 1."""
    ticks: list[tuple[float, str]]
    is_log: bool = False


def curves_html(curves: Sequence[Curve]) -> Markup:
    return tag("div.plots", map(_plot, plots_of(curves))) if curves else join()


def _plot(plot: Plot) -> Markup:
    problems = [tag("p.problem", text) for text in plot.problems]
    if not plot.lines:
        return tag("div.plot", tag("code.watched", plot.expression), problems or tag("p.muted", "No value yet."))
    named = plot.notable(len(_COLOURS))
    others = [line for line in plot.lines if line not in named]
    others = others[:: math.ceil(len(others) / (_MAX_LINES - len(named))) or 1]
    # Among many lines, only those that the legend names get a colour.
    coloured = [*((line, "") for line in others), *zip(named, _COLOURS, strict=False)]
    across = _linear([x for line in plot.lines for x in line.x], whole=plot.unit == "step")
    up = _vertical([y for line in plot.lines for y in line.y if y is not None])
    rest = sum(len(line.ranks) for line in plot.lines if line not in named)
    drawn = sum(len(line.ranks) for line in others)
    grey = f"{rest} more ranks" + (f", of which {drawn} are drawn" if drawn < rest else "")
    scale = ", log scale" if up.is_log else ""
    return tag(
        "div.plot",
        tag(
            "div",
            tag("code.watched", plot.expression),
            tag("span.muted", f" by {plot.axis}{scale}"),
        ),
        # Only the stylesheet unhides the picture: in an untrusted notebook, Jupyter strips both it and the shapes.
        tag("div.drawing.chart", _picture(plot, coloured, across, up), style="display:none"),
        tag(
            "div.keys",
            (_key(line, colour, plot) for line, colour in zip(named, _COLOURS, strict=False)),
            tag("div.key.muted", tag("span.stroke"), grey) if rest else None,
        ),
        problems,
    )


def _key(line: CurveLine, colour: str, plot: Plot) -> Markup:
    gaps = line.describe_gaps(plot.unit)
    return tag(
        "div.key",
        tag("span.stroke", style=f"--colour:{colour}"),
        f"{name_ranks(line.ranks)}: ",
        tag("span.spark", f"{sparkline(line.y)} "),
        tag("b", number(line.last)) if line.last is not None else None,
        tag("span.muted", plot.when_last(line)),
        tag("span.problem", f" ✕ {gaps}") if gaps else None,
    )


def _picture(plot: Plot, lines: Sequence[tuple[CurveLine, str]], across: _Axis, up: _Axis) -> Markup:
    def at(share: float) -> str:
        return f"{100 * share:.1f}%"

    count = _POINTS_OF_A_PLOT // len(lines)
    gaps = {round(across.share(x) * _MAX_MARKS): x for line in plot.lines for x in line.gaps}
    levels = [(at(1 - up.share(value)), label) for value, label in up.ticks]
    return tag(
        "svg.axes",
        (tag("line", x1=0, x2="100%", y1=y, y2=y) for y, _ in levels),
        (tag("text.y", label, x=-6, y=y, dy=4) for y, label in levels),
        (tag("text.x", label, x=at(across.share(value)), y="100%", dy=17) for value, label in across.ticks),
        tag(
            "svg",
            (
                tag("path", d=_path(_thinned(line, count), across, up), style=f"--colour:{colour}" if colour else None)
                for line, colour in lines
            ),
            viewBox=f"0 0 {_SIDE} {_SIDE}",
            preserveAspectRatio="none",
        ),
        (tag("text.gap", "✕", x=at(across.share(x)), y=-5) for x in gaps.values()),
        role="img",
        aria_label=f"{plot.expression} by {plot.axis}",
    )


def _path(points: Iterable[_Point], across: _Axis, up: _Axis) -> str:
    parts = []
    for _, run in itertools.groupby(points, lambda point: point[1] is None):
        corners = [f"{_SIDE * across.share(x):.0f} {_SIDE * (1 - up.share(y)):.0f}" for x, y in run if y is not None]
        if corners:
            dash = "m-8 0h16" if len(corners) == 1 else ""  # a lone point must show too
            parts.append(f"M{' '.join(corners)}{dash}")
    return "".join(parts)


def _thinned(line: CurveLine, count: int) -> list[_Point]:
    """Keep the ends, and of each stretch the extremes and the first gap, so that no spike is lost."""
    points = list(zip(line.x, line.y, strict=True))
    stretch = math.ceil(2 * len(line.x) / count)
    kept = {0, len(points) - 1}
    for start in range(0, len(points), stretch):
        part = list(enumerate(line.y[start : start + stretch], start))
        finite = sorted((y, index) for index, y in part if y is not None)
        kept.update(index for _, index in finite[:1] + finite[-1:])
        kept.update([index for index, y in part if y is None][:1])
    return [points[index] for index in sorted(kept)]


def _vertical(values: Sequence[float]) -> _Axis:
    if not values:
        return _Axis(lambda value: 0.5, [])
    if not 0 < min(values) < max(values) / _RATIO_FOR_LOG_SCALE:
        return _linear(values, whole=False)
    powers = _linear([math.log10(min(values)), math.log10(max(values))], whole=True)
    ticks = [(10.0**power, number(10.0**power)) for power, _ in powers.ticks]
    return _Axis(lambda value: powers.share(math.log10(value)), ticks, is_log=True)


def _linear(values: Sequence[float], whole: bool) -> _Axis:
    low = min(values)
    high = max(values)
    size, half = max(abs(low), abs(high)), high / 2 - low / 2  # the whole range could overflow
    if half <= max(size * 1e-12, 1e-300):
        return _Axis(lambda value: 0.5, [(low, number(low))])
    rough = max(half / 2.75, 1.0 if whole else 0.0)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    digits = max(4, math.floor(math.log10(size)) - math.floor(math.log10(step)) + 1)
    ticks = [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]
    return _Axis(lambda value: (value / 2 - low / 2) / half, [(tick, number(tick, digits)) for tick in ticks])
