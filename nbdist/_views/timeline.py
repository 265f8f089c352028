"""`%dist_timeline`: a lane per rank."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence

from markupsafe import Markup

from nbdist._protocol.durations import duration
from nbdist._protocol.facts import Timeline
from nbdist._protocol.profiles import UNRECORDED
from nbdist._protocol.ranks import name_ranks, sentence
from nbdist._protocol.report_text import columns_text
from nbdist._protocol.traces import COMPUTE, WAITING, Interval, waits_in
from nbdist._views.lanes import Lane, lanes_of, of_latest_cell, stragglers
from nbdist._views.markup import join, panel, styles, table, tag
from nbdist._views.parts import View, header, plural, section
from nbdist._views.profile import phase_legend

_MAX_LANES = 64
_MAX_WIDE_LANES = 16
_BINS_OF_ALL_LANES = 16_000
_MAX_BINS = 900
_TEXT_BINS = 56
_SHADES = "░▒▓█"
_LEVELS = 9
_PHASES = ("forward", "backward", "optimizer", COMPUTE, "data", "gc", UNRECORDED)
"""From the bottom of a lane up. What they leave free is waiting."""
_LETTERS = {"data": "d", "gc": "g"}
_MIN_SHARE_NAMED = 0.1
_MAX_PLACES = 4
_PLACES_HEAD = ("operation", "calls", "waited, at most", "where")


def timeline_view(timelines: Sequence[Timeline]) -> View:
    lines = of_latest_cell(timelines)
    if not lines:
        nothing = "There is nothing to show: no cell has run a distributed operation under the guard."
        return View(nothing, panel(header("Timeline", nothing)))
    lanes = lanes_of(lines)
    slow, excess = stragglers(lanes)
    began = min(lane.began for lane in lanes)
    window = began, max(began + 1e-6, *(lane.ended for lane in lanes))
    shown = _sample(lanes, slow)
    places = _places(lines)
    summary = _summary(lanes, slow, excess, window[1] - began)
    notes = [f"{len(shown)} of {len(lanes):,} ranks are drawn."] if len(shown) < len(lanes) else []
    if dropped := max(line.dropped for line in lines):
        notes.append(f"The cell's first {plural(dropped, 'operation')} have left the record.")
    rows = [
        (f"rank {lane.rank}", _shaded(lane, window), _waited(lane), "straggler" if lane.rank in slow else "")
        for lane in shown
    ]
    key = ["█ computing", "░ waiting"]
    key += [f"{letter} {phase}" for phase, letter in _LETTERS.items() if any(letter in row[1] for row in rows)]
    key.append(f"{duration(window[1] - began)} in all")
    text = [
        summary,
        columns_text(rows),
        "   ".join(key),
        columns_text([_PLACES_HEAD, *places]) if places else "",
        " ".join(notes),
    ]
    html = panel(
        header("Timeline", summary),
        _chart(shown, slow, window),
        tag("p.muted.text-key", " · ".join(key)),
        section("Where the ranks waited", table(_PLACES_HEAD, (tag("tr", (tag("td", c) for c in p)) for p in places)))
        if places
        else None,
        tag("p.muted", " ".join(notes)) if notes else None,
        tone="warning" if slow else "good",
        tools=True,
    )
    return View("\n\n".join(filter(None, text)), html)


def _summary(lanes: Sequence[Lane], slow: Sequence[int], excess: float, length: float) -> str:
    others = [lane for lane in lanes if lane.rank not in slow]
    share = sum(lane.waited for lane in others) / len(others) / length
    recorded_since = max((end for lane in lanes for _, end in _intervals(lane, UNRECORDED)), default=0.0)
    stretches = [span for lane in lanes for span in lane.stretches if span.began >= recorded_since]
    seconds = sum(span.ended - span.began for span in stretches) or length
    loading = sum(span.ended - span.began for span in stretches if span.phase == "data") / seconds
    data = f" Loading data took {loading:.0%}." if loading > _MIN_SHARE_NAMED else ""
    if not slow:
        return f"No rank stands out as a straggler. The ranks waited {share:.0%} of the time.{data}"
    who = sentence(name_ranks(slow, "is the straggler", "are the stragglers"))
    return f"{who}, by {duration(excess)}. The others waited {share:.0%} of the time.{data}"


def _sample(lanes: Sequence[Lane], slow: Sequence[int]) -> list[Lane]:
    if len(lanes) <= _MAX_LANES:
        return list(lanes)
    named = set(slow[:_MAX_WIDE_LANES])
    step = -(-len(lanes) // (_MAX_LANES // 2))
    return [lane for index, lane in enumerate(lanes) if lane.rank in named or index % step == 0]


def _places(lines: Sequence[Timeline]) -> list[tuple[str, str, str, str]]:
    longest: dict[tuple[str, str, str], tuple[float, int]] = {}
    for line in lines:
        alike = collections.defaultdict(list)
        for span in line.spans:
            alike[span.name, span.via, span.place].append(span)
        for key, spans in alike.items():
            seconds = sum(end - start for start, end in waits_in(spans, line))
            longest[key] = max(longest.get(key, (0.0, 0)), (seconds, len(spans)))
    worst = sorted(longest.items(), key=lambda entry: entry[1], reverse=True)[:_MAX_PLACES]
    return [
        (f"{name} ({via})" if via else name, f"{calls:,}", duration(seconds), place)
        for (name, via, place), (seconds, calls) in worst
        if seconds
    ]


def _waited(lane: Lane) -> str:
    return f"waited {duration(lane.waited)}"


def _coverage(intervals: Sequence[Interval], window: Interval, count: int) -> list[float]:
    """How much of each of `count` equal parts of the window the intervals cover."""
    bins = [0.0] * count
    scale = count / (window[1] - window[0])
    for start, end in intervals:
        left = (start - window[0]) * scale
        right = (end - window[0]) * scale
        for index in range(max(0, int(left)), min(count, int(right) + 1)):
            bins[index] += min(right, index + 1) - max(left, index)
    return bins


def _intervals(lane: Lane, phase: str) -> list[Interval]:
    return [(span.began, span.ended) for span in lane.stretches if span.phase == phase]


def _shares(lane: Lane, window: Interval, count: int) -> list[dict[str, float] | None]:
    """Return each phase's share of each part of the window, or None for a part outside the rank's cell."""
    inside = _coverage([(lane.began, lane.ended)], window, count)
    covered = {phase: _coverage(_intervals(lane, phase), window, count) for phase in (*_PHASES, WAITING)}
    return [
        {phase: parts[index] / time for phase, parts in covered.items()} if time > 0 else None
        for index, time in enumerate(inside)
    ]


def _shaded(lane: Lane, window: Interval) -> str:
    return "".join(map(_character, _shares(lane, window, _TEXT_BINS)))


def _character(shares: dict[str, float] | None) -> str:
    if shares is None:
        return " "
    for phase, letter in _LETTERS.items():
        if shares[phase] > 0.5:
            return letter
    return _SHADES[round(max(0.0, 1 - shares[WAITING]) * (len(_SHADES) - 1))]


def _chart(lanes: Sequence[Lane], slow: Sequence[int], window: Interval) -> Markup:
    count = min(_MAX_BINS, _BINS_OF_ALL_LANES // len(lanes))
    length = window[1] - window[0]
    rows = [
        tag(
            "div.lane-row",
            tag("span.straggler" if lane.rank in slow else "span", f"rank {lane.rank} "),
            # The text shows where the page has dropped the picture.
            tag("span.track", _lane(lane, window, count), tag("code", _shaded(lane, window)), " "),
            tag("span.straggler", "◄ straggler") if lane.rank in slow else tag("span", _waited(lane)),
        )
        for lane in lanes
    ]
    ticks = (tag("span", duration(length * quarter / 4) if quarter else "0", " ") for quarter in range(5))
    present = {span.phase for lane in lanes for span in lane.stretches}
    phases = [phase for phase in _PHASES if phase in present and phase != COMPUTE]
    rest = "other" if phases else "computing"
    kinds = {"compute": rest, "wait": "waiting for other ranks", "outside": "not in the cell"}
    legend = tag("div.legend", (tag("span", tag(f"span.sample.{kind}"), words, " ") for kind, words in kinds.items()))
    thin = "thin" if len(lanes) > _MAX_WIDE_LANES else ""
    chart = tag(f"div.lanes.{thin}", rows, tag("span"), tag("div.axis.muted", ticks), tag("span"))
    if not phases:
        return join(chart, legend)
    return tag("div.section.with-phases", styles("profile.css"), chart, tag("div.legend", phase_legend(phases), legend))


def _lane(lane: Lane, window: Interval, count: int) -> Markup:
    """Where phases are too short to see, they are stacked by their shares. Each path covers those that are higher."""
    shares = _shares(lane, window, count)
    heights = [0.0] * count
    paths = []
    for phase in _PHASES:
        if phase == COMPUTE or any(each and each[phase] for each in shares):
            heights = [height + (each[phase] if each else 0.0) for height, each in zip(heights, shares, strict=True)]
            paths.append(tag("path.compute" if phase == COMPUTE else f"path.phase-{phase}", d=_outline(heights)))
    outside = [0.0 if each else 1.0 for each in shares]
    return tag(
        "svg.lane",
        reversed(paths),
        tag("path.outside", d=_outline(outside)) if any(outside) else None,
        viewBox=f"0 0 {count} {_LEVELS}",
        preserveAspectRatio="none",
        role="img",
        aria_label=f"rank {lane.rank} {_waited(lane)}",
    )


def _outline(heights: Sequence[float]) -> str:
    runs = itertools.groupby(round(height * _LEVELS) for height in heights)
    edges = "".join(f"V{_LEVELS - level}h{len(list(run))}" for level, run in runs)
    return f"M0 {_LEVELS}{edges}V{_LEVELS}Z"
