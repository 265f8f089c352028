"""A Report as plain text, for exceptions, terminals and logs."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Sequence

from nbdist._protocol.curves_text import curves_text, number
from nbdist._protocol.facts import Frame
from nbdist._protocol.layers_text import layer_cells
from nbdist._protocol.memory_text import memory_cells
from nbdist._protocol.profile_text import functions_text, gain_text, phase_cells
from nbdist._protocol.ranks import name_ranks, sentence
from nbdist._protocol.report import PATH_END, Cause, RankState, Report, Row, TrainingWarning
from nbdist._protocol.state import State

_MAX_STACKS = 3
_AT_A_PROMPT = {State.DEBUGGER: "in the debugger", State.INPUT: "asking for input"}


def headline(report: Report) -> str:
    return f"{report.error_name}: {report.summary}" if report.is_fault else sentence(finding(report))


def finding(report: Report) -> str:
    """The summary, except that ranks at a prompt are not said to be running."""
    states = {entry.state for entry in report.ranks}
    if report.kind != "running" or states.isdisjoint(_AT_A_PROMPT):
        return report.summary
    clauses = [
        f"{name_ranks([entry.rank for entry in report.ranks if entry.state == state], 'is', 'are')} {words}"
        for state, words in {
            **_AT_A_PROMPT,
            State.PAUSED: "paused",
            State.WAITING: "waiting",
            State.RUNNING: "running",
        }.items()
        if state in states
    ]
    return f"{'; '.join(clauses)}."


def steps_text(ranks: Sequence[RankState]) -> str:
    """`step 1,240 · 31.5 steps/s`, at the pace of the slowest rank. Empty if no optimizer steps."""
    counts = [entry.steps for entry in ranks if entry.steps]
    if not counts:
        return ""
    # The ranks are not read at the same moment, so they may seem to be a step apart.
    count = f"step {min(counts):,}" if max(counts) - min(counts) <= 1 else f"steps {min(counts):,} to {max(counts):,}"
    moving = [entry for entry in ranks if entry.state in (State.RUNNING, State.WAITING)]
    rates = [entry.steps_per_second for entry in moving if entry.steps and entry.steps_per_second is not None]
    return f"{count} · {number(min(rates), 3)} steps/s" if rates else count


def report_text(report: Report) -> str:
    if is_only_a_profile(report):
        return profile_text(report)
    steps = "" if report.is_fault else steps_text(report.ranks)
    first = f"{headline(report)} ({steps})" if steps else headline(report)
    return "\n\n".join(filter(None, [first, curves_text(report.curves), report_body(report)]))


def report_body(report: Report) -> str:
    blocks = []
    if was_cut_short(report) or not (report.causes or report.kind == "ok"):
        blocks.append(_table(report.rows))
        blocks += [
            f"{sentence(name_ranks(row.ranks, 'is', 'are'))} at:\n{stack_text(row.stack)}"
            for row in awaited_rows(report)
            if len(row.stack) > 1 and not row.path
        ]
    blocks += [_cause(cause, titled=len(report.causes) > 1 or was_cut_short(report)) for cause in report.causes]
    if report.layers:
        blocks.append(columns_text(layer_cells(report.layers)))
    if report.memory:
        blocks.append(f"Memory at the failure:\n{columns_text(memory_cells(report.memory))}")
    blocks += [report.casualties, " ".join(report.routine_notes)]
    blocks += map(warning_text, report.warnings)
    if report.profile:
        blocks.append(f"Up to then: {profile_text(report)}" if report.is_fault else profile_text(report))
    blocks += ["\n".join(report.advice), "\n".join(report.urgent_notes)]
    blocks.append("\n".join(f"    {command}" for command in report.commands))
    return "\n\n".join(block for block in blocks if block)


def is_only_a_profile(report: Report) -> bool:
    has_more = report.is_fault or report.pool or report.curves or report.warnings
    return report.profile is not None and not has_more


def profile_text(report: Report) -> str:
    profile = report.profile
    if profile is None:
        return ""
    blocks = [profile.summary, columns_text(phase_cells(profile)), functions_text(profile)]
    for index, bottleneck in enumerate(report.bottlenecks):
        blocks.append(f"{bottleneck.text} {gain_text(bottleneck)}" if index else bottleneck.text)
    blocks += [*profile.growth, " ".join(profile.notes)]
    return "\n\n".join(filter(None, blocks))


def was_cut_short(report: Report) -> bool:
    """Whether the finding is where the ranks were, so that any causes only tell of what followed."""
    return report.kind in ("timeout", "interrupted")


def warning_text(warning: TrainingWarning) -> str:
    if warning.is_repeat:
        return f"Warning, as before: {finding_of(warning)} ({warning.code})"
    return f"Warning: {warning.text}\n{how_to_ignore(warning)}"


def finding_of(warning: TrainingWarning) -> str:
    return warning.text.partition("\n\n")[0]


def how_to_ignore(warning: TrainingWarning) -> str:
    return f"If that is meant, --ignore {warning.code} leaves this warning out."


def awaited_rows(report: Report) -> list[Row]:
    """The blamed ranks that are busy with something else."""
    blame = set(report.blame)
    return [row for row in report.rows if row.state != State.WAITING and blame.intersection(row.ranks)][:_MAX_STACKS]


def path_steps(row: Row) -> list[Frame | str]:
    """The frames of a row's path, with a text in the place of those that are left out."""
    if not row.path_gap:
        return list(row.path)
    gap = f"({row.path_gap} more {'frame' if row.path_gap == 1 else 'frames'})"
    return [*row.path[:-PATH_END], gap, *row.path[-PATH_END:]]


def columns_text(cells: Sequence[Sequence[str]]) -> str:
    return "\n".join(_aligned(cells))


def _aligned(cells: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  " + "   ".join(text.ljust(width) for text, width in zip(line, widths, strict=True) if width).rstrip()
        for line in cells
    ]


def stack_text(frames: Sequence[Frame]) -> str:
    """The user's frames in full, and each run of library frames on one line."""
    lines = []
    for by_user, run in itertools.groupby(frames, lambda frame: frame.user):
        group = list(run)
        if by_user:
            lines += [f"  {frame.place}" + (f"\n      {frame.source}" if frame.source else "") for frame in group]
        else:
            count = f"{len(group)} library frames, the last" if len(group) > 1 else "library frame"
            lines.append(f"  ({count} {group[-1].place})")
    return "\n".join(lines)


def _cause(cause: Cause, titled: bool) -> str:
    parts = [f"{sentence(name_ranks(cause.ranks))}: {cause.title}"] if titled else []
    parts += [stack_text(cause.frames), textwrap.indent(cause.text, "  ")]
    healthy = {tensor.name: tensor for tensor in cause.healthy_tensors}
    for tensor in cause.tensors:
        other = healthy.get(tensor.name, tensor)
        if other != tensor:
            parts.append(
                f"  {tensor.name} is {tensor.dtype} {tensor.shape} on {tensor.device}; "
                f"rank {cause.healthy_rank} has {other.dtype} {other.shape} on {other.device}"
            )
    if cause.earlier:
        parts += [f"  It followed {cause.earlier.title}", _cause(cause.earlier, titled=False)]
    return "\n".join(part for part in parts if part)


def _table(rows: Sequence[Row]) -> str:
    cells = [
        (name_ranks(row.ranks), row.state, row.doing, f"{row.site.place}   {row.site.source}" if row.site else "")
        for row in rows
    ]
    lines = []
    for row, line in zip(rows, _aligned(cells), strict=True):
        lines.append(line)
        for step in path_steps(row):
            lines.append(f"      {step.place}   {step.source}".rstrip() if isinstance(step, Frame) else f"      {step}")
    return "\n".join(lines)
