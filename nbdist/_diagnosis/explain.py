"""Turns a finding into a Report, in which ranks that agree share a row."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Hashable, Mapping, Sequence

from nbdist._diagnosis.advice import advise
from nbdist._diagnosis.causes import causes_of, fewer_frames, memory_of, title_of
from nbdist._diagnosis.judge import Finding, Wait
from nbdist._diagnosis.paths import Stack, outside_torch, with_paths
from nbdist._diagnosis.wait_graph import RankView
from nbdist._protocol.facts import Op, user_frame
from nbdist._protocol.ranks import name_ranks, sentence
from nbdist._protocol.report import RankState, Report, Row, Step
from nbdist._protocol.state import State

MAX_ROWS = 16
_MAX_ROWS_WITH_DETAIL = 8
_MAX_FRAMES = 16
_FRAMES_OF_ALL_ROWS = 64


def explain(finding: Finding, views: Sequence[RankView], seconds: float = 0.0) -> Report:
    states = [_state(view, finding) for view in views]
    hosts: dict[str, list[int]] = collections.defaultdict(list)
    for view in views:
        hosts[view.host].append(view.rank)
    causes = causes_of(finding, views)
    return Report(
        kind=finding.kind,
        blame=list(finding.blame),
        summary=_summary(finding, views, states, seconds) or _failure_summary(finding, views),
        ranks=[_with_steps(view, state) for view, state in zip(views, states, strict=True)],
        rows=_rows(finding, views, states),
        causes=causes,
        casualties=_casualties(finding, views) if causes else "",
        advice=advise(finding, views),
        pool=_unmatched(finding) if finding.kind == "ok" else [],
        hosts=dict(hosts),
        seconds=round(seconds, 2),
        curves=[
            curve for view in views if view.snapshot and view.status != State.IDLE for curve in view.snapshot.curves
        ],
        memory=memory_of(finding, views),
    )


def _with_steps(view: RankView, state: State) -> RankState:
    if view.snapshot is None or view.status == State.IDLE:
        return RankState(view.rank, state)
    return RankState(view.rank, state, view.snapshot.steps, view.snapshot.steps_per_second)


def _state(view: RankView, finding: Finding) -> State:
    if view.stopped and view.status != State.DEAD:
        return State.STOPPED
    if view.failure and view.failure.induced and view.rank not in finding.blame:
        return State.INTERRUPTED if view.failure.induced == "interrupted" else State.RELEASED
    if view.status != State.RUNNING:
        return view.status
    if view.snapshot and view.snapshot.prompt:
        return State(view.snapshot.prompt)
    return State.WAITING if view.rank in finding.waits else State.RUNNING


def _summary(finding: Finding, views: Sequence[RankView], states: Sequence[State], seconds: float) -> str:
    blame = finding.blame
    waits = finding.waits
    match finding.kind:
        case "ok":
            return f"{name_ranks([v.rank for v in views if v.status != State.IDLE])} finished in {_duration(seconds)}."
        case "running":
            return f"{name_ranks([v.rank for v in views if v.status == State.RUNNING], 'is', 'are')} running."
        case "missing" if all(views[rank].has_exited for rank in blame):
            needing = [view.rank for view in views if view.failure or view.rank in waits]
            exited = f"{name_ranks(blame)}, which exited with status 0"
            return f"{name_ranks(needing) if needing else 'the other ranks'} still needed {exited}."
        case "missing":
            blamed = set(blame)
            deserted = {
                id(w.absent)
                for w in {id(w.absent): w for w in waits.values()}.values()
                if blamed.intersection(w.absent)
            }
            waiting = [rank for rank, wait in waits.items() if wait.hopeless and id(wait.absent) in deserted]
            idle = all(views[rank].status == State.IDLE for rank in blame)
            left = ("is not in", "are not in") if idle else ("has finished", "have finished")
            which = f"{name_ranks(blame)}, which {left[len(blame) > 1]} the cell"
            return f"{name_ranks(waiting, 'waits', 'wait')} in {_operation(waits, waiting)} for {which}."
        case "deadlock":
            return f"{name_ranks(blame)} wait for each other in {_operation(waits, blame)}, so none can go on."
        case "mismatch" if finding.disagreement:
            ops = list(finding.disagreement.values())
            names = list(dict.fromkeys(op.name for op in ops))
            if ops[0].peer is not None:
                return f"{name_ranks(ops[0].members)} disagree on message #{ops[0].seq} between them."
            what = f"{names[0]} #{ops[0].seq}" if len(names) == 1 else f"operation #{ops[0].seq}: {' or '.join(names)}"
            return f"the ranks disagree on {what}."
        case "mismatch":
            victims = [view.rank for view in views if view.death]
            return f"{name_ranks(blame)} sent more data than {name_ranks(victims)} expected, which gloo aborted."
        case "frozen":
            return f"{name_ranks(blame, 'is', 'are')} stopped, so the cell cannot end."
        case "waiting":
            return f"{_waiting(finding, views, states)}."
        case "interrupted" | "timeout":
            how = "you stopped the cell" if finding.kind == "interrupted" else "the cell reached its time-out"
            waiting_then = f", while {name_ranks(waits)} waited for {name_ranks(blame)}" if blame and waits else ""
            return f"{how} after {_duration(seconds)}{waiting_then}."
    return ""


def _waiting(finding: Finding, views: Sequence[RankView], states: Sequence[State]) -> str:
    waits = finding.waits
    blame = finding.blame
    if not waits:
        return f"{name_ranks(blame, 'is', 'are')} stopped"
    longest = _duration(max(wait.op.waited for wait in waits.values()))
    text = f"{name_ranks(waits, 'has', 'have')} waited {longest} in {_operation(waits, list(waits))}"
    if not blame:
        is_known = not any(view.snapshot and view.snapshot.uncounted for view in views)
        return f"{text}, which every member has posted" if is_known else text
    why = {State.DEBUGGER: " (in the debugger)", State.INPUT: " (asking for input)", State.STOPPED: " (stopped)"}
    return f"{text} for {name_ranks(blame)}{why.get(states[blame[0]], '')}"


def _failure_summary(finding: Finding, views: Sequence[RankView]) -> str:
    alike = collections.defaultdict(list)
    for view in sorted((views[rank] for rank in finding.blame), key=lambda view: view.death is None):
        if view.death:
            alike[view.death.how].append(view.rank)
        elif view.failure:
            alike[f"raised {title_of(view.failure)}"].append(view.rank)
    parts = [name_ranks(ranks, what, re.sub("^was ", "were ", what)) for what, ranks in list(alike.items())[:2]]
    if not parts:
        return ""
    if len(alike) > 2:
        parts.append("and others failed too")
    *earlier, last = parts
    return "; ".join([*(part.removesuffix(".") for part in earlier), last])


def _operation(waits: Mapping[int, Wait], ranks: Sequence[int]) -> str:
    ops = [waits[rank].op for rank in ranks]
    if len({(op.channel, op.seq) for op in ops}) == 1 and ops[0].peer is None:
        return ops[0].title
    return " and ".join(list(dict.fromkeys(op.name for op in ops))[:3])


def _casualties(finding: Finding, views: Sequence[RankView]) -> str:
    blamed = set(finding.blame)
    waiting = [rank for rank, wait in finding.waits.items() if wait.hopeless and rank not in blamed]
    failed = [view.rank for view in views if view.failure and view.failure.induced and view.rank not in blamed]
    them = "it" if len(blamed) == 1 else "them"
    parts = []
    if waiting:
        parts.append(f"{name_ranks(waiting, 'was', 'were')} waiting for {them} in {_operation(finding.waits, waiting)}")
    if failed:
        parts.append(f"{name_ranks(failed)} failed only because of {them}")
    return f"{sentence('; '.join(parts))}." if parts else ""


def _unmatched(finding: Finding) -> list[str]:
    alike = collections.defaultdict(list)
    for rank, wait in finding.unmatched.items():
        alike[wait.op.title, wait.absent].append(rank)
    return [
        f"{sentence(name_ranks(ranks))} left an asynchronous {title} unmatched. "
        f"It will pair with the next such operation of {name_ranks(absent)}, in whichever cell."
        for (title, absent), ranks in list(alike.items())[:4]
    ]


def _rows(finding: Finding, views: Sequence[RankView], states: Sequence[State]) -> list[Row]:
    blamed = set(finding.blame)
    rows = [_row(view, state, finding) for view, state in zip(views, states, strict=True)]
    groups: dict[Hashable, list[int]] = {}
    for detail in (4, 3, 2, 1):  # use the finest grouping that fits in MAX_ROWS
        groups = collections.defaultdict(list)
        for rank, (row, op) in enumerate(rows):
            finer = (op and op.name, row.site) if detail > 1 else ()
            # The stack of a rank that runs is another one at every look.
            way = outside_torch(_stack(views[rank])) if detail > 3 and op and not op.on_stream else ()
            groups[rank in blamed, row.state, finer, row.doing if detail > 2 else "", way].append(rank)
        if len(groups) <= MAX_ROWS:
            break
    merged = []
    for index, ranks in enumerate(groups.values()):
        row, op = rows[ranks[0]]
        if len({rows[rank][0].doing for rank in ranks}) > 1:
            row = dataclasses.replace(row, activity=op.name if op else "", context="", arguments="")
        absent = {id(wait.absent): wait.absent for rank in ranks if (wait := finding.waits.get(rank))}
        waits_for = sorted(set().union(*absent.values()))
        snapshot = views[ranks[0]].snapshot
        detailed = snapshot if index < _MAX_ROWS_WITH_DETAIL or ranks[0] in blamed else None
        stack = fewer_frames(detailed.stack, min(_MAX_FRAMES, _FRAMES_OF_ALL_ROWS // len(groups))) if detailed else []
        history = [_step(op) for op in detailed.recent] if detailed else []
        merged.append(dataclasses.replace(row, ranks=ranks, waits_for=waits_for, stack=stack, history=history))
    if finding.kind in ("running", "error", "died") or not (finding.waits or finding.disagreement):
        return merged
    return with_paths(merged, [_stack(views[row.ranks[0]]) for row in merged])


def _stack(view: RankView) -> Stack:
    return view.snapshot.stack if view.snapshot and view.status == State.RUNNING else ()


def _row(view: RankView, state: State, finding: Finding) -> tuple[Row, Op | None]:
    snapshot = view.snapshot
    if op := finding.disagreement.get(view.rank):
        return Row([], state, op.site, activity=op.label, context=op.context, arguments=op.detail), op
    if wait := finding.waits.get(view.rank):
        return Row([], state, wait.op.site, activity=wait.op.label, context=wait.op.context), wait.op
    if view.failure:
        raised = "" if view.failure.induced else view.failure.type
        return Row([], state, user_frame(view.failure.frames), activity=raised), None
    if view.death:
        return Row([], state, user_frame(view.death.stack), activity=view.death.how), None
    if snapshot and view.status == State.RUNNING:
        return Row([], state, user_frame(snapshot.stack)), None
    if snapshot and snapshot.recent and state == State.FINISHED:
        last = snapshot.recent[-1]
        return Row([], state, activity=f"after {last.label}", context=last.context), None
    return Row([], state), None


def _step(op: Op) -> Step:
    return Step(op.channel, op.seq, op.title, op.detail, op.site.place if op.site else "")


def _duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
