"""The curves of `--watch`, grouped into plots, and as plain text."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence

from nbdist._protocol.facts import Curve
from nbdist._protocol.message import message
from nbdist._protocol.ranks import name_ranks, sentence

_BLOCKS = "▁▂▃▄▅▆▇█"
_SPARK_CHARACTERS = 24
_MAX_TEXT_LINES = 4
_MAX_PROBLEMS = 3


@message
class CurveLine:
    """Ranks whose curves are the same. It has at least one point."""

    ranks: list[int]
    x: tuple[float, ...]
    y: tuple[float | None, ...]

    @property
    def last(self) -> float | None:
        return self.y[-1]

    @property
    def gaps(self) -> list[float]:
        """Where the value was NaN or inf."""
        return [x for x, y in zip(self.x, self.y, strict=True) if y is None]

    def describe_gaps(self, unit: str) -> str:
        gaps = self.gaps
        return f"NaN or inf, first seen {_moment(gaps[0], unit)}" if gaps else ""


@message
class Plot:
    expression: str
    unit: str
    lines: list[CurveLine]
    problems: list[str]

    @property
    def axis(self) -> str:
        return "step" if self.unit == "step" else "second"

    def when_last(self, line: CurveLine) -> str:
        """Say when a last value was read, if the lines differ in that. Equal replicas would seem to have diverged."""
        differs = any(other.x[-1] != line.x[-1] for other in self.lines)
        return f" {_moment(line.x[-1], self.unit)}" if differs and line.last is not None else ""

    def notable(self, room: int) -> list[CurveLine]:
        """All the lines, if there is room. Or else those with the first gaps, and those that end lowest and highest."""
        if len(self.lines) <= room:
            return self.lines
        broken = sorted((line for line in self.lines if line.gaps), key=lambda line: line.gaps[0])[: room - 2]
        ending = sorted((line for line in self.lines if line.last is not None), key=lambda line: line.last or 0.0)
        return [line for line in self.lines if line in (*broken, *ending[:1], *ending[-1:])]


def plots_of(curves: Sequence[Curve]) -> list[Plot]:
    """Return a plot for each expression, or two if some ranks count steps and others seconds."""
    alike: dict[tuple[str, str], list[Curve]] = collections.defaultdict(list)
    units = {curve.expression: curve.unit for curve in curves if curve.x}
    for curve in curves:
        alike[curve.expression, curve.unit if curve.x else units.get(curve.expression, "")].append(curve)
    return [_plot(expression, unit, members) for (expression, unit), members in alike.items()]


def curves_text(curves: Sequence[Curve]) -> str:
    rows = []
    for plot in plots_of(curves):
        lines = plot.notable(_MAX_TEXT_LINES)
        rows.append(f"{plot.expression}, by {plot.axis}:" if lines else f"{plot.expression} has no value.")
        width = max((len(name_ranks(line.ranks)) for line in lines), default=0)
        for line in lines:
            last = "" if line.last is None else number(line.last) + plot.when_last(line)
            words = name_ranks(line.ranks).ljust(width), sparkline(line.y), last, line.describe_gaps(plot.unit)
            rows.append(f"  {'  '.join(filter(None, words))}")
        if rest := sum(len(line.ranks) for line in plot.lines if line not in lines):
            rows.append(f"  and {rest} more ranks")
        rows += [f"  {problem}" for problem in plot.problems]
    return "\n".join(rows)


def sparkline(values: Sequence[float | None]) -> str:
    finite = [value for value in values if value is not None] or [0.0]
    low = min(finite)
    half = max(finite) / 2 - low / 2  # the whole range could overflow
    stretch = math.ceil(len(values) / _SPARK_CHARACTERS)
    marks = []
    for start in range(0, len(values), stretch):
        part = values[start : start + stretch]
        shares = [(value / 2 - low / 2) / (half or 1) for value in part if value is not None]
        marks.append("✕" if None in part else _BLOCKS[round(sum(shares) / len(shares) * (len(_BLOCKS) - 1))])
    return "".join(marks)


def number(value: float, digits: int = 4) -> str:
    """Round to `digits` significant digits, but write a count in full."""
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e7 else f"{value:.{digits}g}"


def _moment(x: float, unit: str) -> str:
    return f"at step {x:,.0f}" if unit == "step" else f"at {number(x)} s"


def _plot(expression: str, unit: str, curves: Sequence[Curve]) -> Plot:
    lines: dict[tuple[tuple[float, ...], tuple[float | None, ...]], list[int]] = collections.defaultdict(list)
    troubled: dict[str, list[int]] = collections.defaultdict(list)
    for curve in curves:
        if curve.x:
            lines[tuple(curve.x), tuple(curve.y)].append(curve.rank)
        if curve.problem:
            troubled[curve.problem].append(curve.rank)
    problems = [f"{sentence(name_ranks(ranks))}: {problem}" for problem, ranks in troubled.items()]
    if others := [rank for ranks in list(troubled.values())[_MAX_PROBLEMS:] for rank in ranks]:
        problems[_MAX_PROBLEMS:] = [f"{sentence(name_ranks(others))}: other problems"]
    return Plot(expression, unit, [CurveLine(ranks, x, y) for (x, y), ranks in lines.items()], problems)
