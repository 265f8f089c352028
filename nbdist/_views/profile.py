"""A profile as HTML: the findings, a bar of phases for each rank, and a heat map of ranks against steps."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence

from markupsafe import Markup

from nbdist._protocol.durations import duration
from nbdist._protocol.phases import BLOCKED
from nbdist._protocol.profile_report import Bottleneck, Profile, RankTimes
from nbdist._protocol.profile_text import functions_text, gain_text, share_cells
from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.report import Report
from nbdist._views.markup import join, prose, styles, tag
from nbdist._views.parts import header, section

_MIN_SHARE_WITH_A_FIGURE = 0.06
_MIN_RANGE_OF_HEAT = 0.25
"""The full colour takes at least this share of a step more than the palest, so that noise stays pale."""
_NOT_WORK = {phase.title for phase in BLOCKED}


def profile_tone(report: Report) -> str:
    profile = report.profile
    return "good" if profile and profile.is_healthy and not profile.growth else "warning"


def profile_html(report: Report) -> Markup:
    profile = report.profile
    if profile is None:
        return join()
    functions = functions_text(profile)
    return join(
        styles("profile.css"),
        header("Profile", prose(profile.summary)),
        tag("ol.findings", map(_finding, report.bottlenecks)) if report.bottlenecks else None,
        (tag("div.training-warning", tag("p", prose(text))) for text in profile.growth),
        section(
            "Where a step's time goes",
            tag("div.shares", (_bar(profile, times) for times in profile.by_rank)),
            phase_legend(profile.phases),
            tag("p.muted", prose(functions)) if functions else None,
        )
        if profile.by_rank
        else None,
        _heat_map(profile) if profile.by_step else None,
        tag("p.muted", prose(" ".join(profile.notes))) if profile.notes else None,
    )


def phase_legend(phases: Iterable[str]) -> Markup:
    return tag("div.legend", (tag("span", tag(f"i.chip.phase-{phase}"), phase, " ") for phase in phases))


def _finding(bottleneck: Bottleneck) -> Markup:
    gain = tag("b.gain", f"{bottleneck.speedup:.2f}×", title=gain_text(bottleneck).replace("`", ""))
    return tag("li", gain, tag("p", tag("b", bottleneck.code), " · ", prose(bottleneck.text)))


def _bar(profile: Profile, times: RankTimes) -> Markup:
    total = sum(times.seconds) or 1.0
    parts = []
    words = []
    for phase, seconds, share in zip(profile.phases, times.seconds, share_cells(times), strict=True):
        if seconds:
            figure = share if seconds > _MIN_SHARE_WITH_A_FIGURE * total else None
            title = f"{phase}: {duration(seconds)}, {share}"
            parts.append(tag(f"i.phase-{phase}", figure, style=f"width:{100 * seconds / total:.2f}%", title=title))
            words.append(f"{phase} {share}")
    return join(
        tag("span", name_ranks(times.ranks)), tag("div.stacked", parts, role="img", aria_label=", ".join(words))
    )


def _heat_map(profile: Profile) -> Markup:
    """Colour each step by how long the rank has worked in it. The step itself is equally long on all that wait."""
    work = [[_work(profile, seconds) for seconds in row.seconds] for row in profile.by_step]
    palest = min(min(row) for row in work)
    usual = statistics.median(seconds for row in work for seconds in row)
    darkest = max(*(max(row) for row in work), usual + _MIN_RANGE_OF_HEAT * profile.step_seconds)
    rows = []
    for row, own in zip(profile.by_step, work, strict=True):
        cells = []
        for column, seconds, worked in zip(profile.columns, row.seconds, own, strict=True):
            heat = (worked - palest) / (darkest - palest)
            cells.append(tag("i", style=f"--heat:{heat:.2f}", title=_cell_title(profile, column, seconds)))
        label = f"rank {row.rank} works {duration(min(own))} to {duration(max(own))} a step"
        rows.append((tag("span", f"rank {row.rank}"), tag("div.heat", cells, role="img", aria_label=label)))
    axis = tag(
        "div.ends.muted", tag("span", f"step {profile.columns[0][0]:,}"), tag("span", f"{profile.columns[-1][1]:,}")
    )
    scale = tag(
        "p.muted", f"{duration(palest)} ", tag("i.chip.heat-scale"), f"{duration(darkest)} of work, without waits"
    )
    rank_count = sum(len(times.ranks) for times in profile.by_rank)
    title = "Who is late, step by step"
    if len(rows) < rank_count:
        title += f" ({len(rows)} of {rank_count:,} ranks)"
    return section(title, tag("div.shares.close", rows, tag("span"), axis), scale)


def _work(profile: Profile, seconds: Sequence[float]) -> float:
    return sum(part for phase, part in zip(profile.phases, seconds, strict=True) if phase not in _NOT_WORK)


def _cell_title(profile: Profile, column: Sequence[int], seconds: Sequence[float]) -> str:
    first, last = column
    parts = [
        f"{phase} {duration(part)}"
        for phase, part in zip(profile.phases, seconds, strict=True)
        if part > sum(seconds) / 100
    ]
    return f"{f'step {first}' if first == last else f'steps {first}-{last}'}: {', '.join(parts)}"
