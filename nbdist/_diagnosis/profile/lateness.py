"""The bottlenecks in who waits for whom: stragglers, an imbalance that moves about, and a pipeline's bubble."""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Iterator, Sequence

from nbdist._diagnosis.profile import naming
from nbdist._diagnosis.profile.replay import Replay, Scales, Wait
from nbdist._diagnosis.profile.steps import ByPhase, CommonSteps
from nbdist._protocol.durations import duration
from nbdist._protocol.phases import COMPUTING, Phase
from nbdist._protocol.profile_report import Bottleneck
from nbdist._protocol.profile_text import times_as_fast
from nbdist._protocol.ranks import name_ranks, sentence

_WORK = (*COMPUTING, Phase.OTHER)
_PASSES = (Phase.FORWARD, Phase.BACKWARD)
_MIN_SHARE_OF_A_STEP = 0.05
_MIN_SHARE_OF_THE_WORST = 0.25
_STANDARD_ERRORS = 5
_MAX_RANKS_EXPLAINED = 16
_MAX_CAUSES_NAMED = 3
_MORE_MICRO_BATCHES = 4


def late_ranks(steps: CommonSteps) -> Iterator[Bottleneck]:
    replay = steps.replay
    if replay is None or len(steps.ranks) < 2:
        return
    is_pipeline = any(wait.operation.site.is_message for wait in replay.waits)
    work = {rank: _work(steps.with_recurring[rank]) for rank in steps.ranks}
    in_order = sorted(steps.ranks, key=work.__getitem__)
    # Most replicas may be slow at once. But a pipeline's lightest stage is no measure for the others.
    usual = in_order[(len(in_order) - 1) // (2 if is_pipeline else 4)]
    excess = {rank: work[rank] - work[usual] for rank in steps.ranks}
    least = max(_excess_by_chance(steps), _MIN_SHARE_OF_A_STEP * steps.step_seconds)
    least_late = max(least, _MIN_SHARE_OF_THE_WORST * max(excess.values()))
    if stragglers := [rank for rank in steps.ranks if excess[rank] > least_late]:
        yield _stragglers(steps, stragglers, usual, max(excess.values()), is_pipeline)

    alike = [rank for rank in steps.ranks if abs(excess[rank]) <= least]
    even = _evened_out(steps, alike)
    even_seconds = replay.step_seconds(even)
    if len(alike) > 1:
        yield _imbalance(steps, alike, steps.replayed_seconds - even_seconds)
    if is_pipeline:
        yield _bubble(steps, replay, even_seconds - replay.step_seconds(even, is_skipped=_is_of_a_message))


def _work(seconds: ByPhase) -> float:
    return _computing(seconds) + seconds[Phase.OTHER]


def _computing(seconds: ByPhase) -> float:
    return seconds[Phase.FORWARD] + seconds[Phase.BACKWARD] + seconds[Phase.OPTIMIZER]


def _is_of_a_message(wait: Wait) -> bool:
    return wait.operation.site.is_message


def _excess_by_chance(steps: CommonSteps) -> float:
    """Return how far two ranks' means could be apart merely because an ordinary rank's work varies."""
    squares = dict.fromkeys(steps.ranks, 0.0)
    for by_rank in steps.latest.values():
        work = {rank: _work(seconds) for rank, seconds in by_rank.items()}
        middle = statistics.median_low(work.values())
        for rank, seconds in work.items():
            squares[rank] += max(0.0, seconds - middle) ** 2
    variance = 2 * statistics.median_low(squares.values()) / len(steps.latest)  # only the upper half was summed
    return _STANDARD_ERRORS * math.sqrt(variance / steps.count)


# Stragglers


def _stragglers(steps: CommonSteps, ranks: list[int], usual: int, excess: float, is_pipeline: bool) -> Bottleneck:
    """All stragglers make one finding, since mending one gains nothing while another is as late."""
    others = sorted(set(steps.ranks).difference(ranks))
    normal = {phase: statistics.median(steps.with_recurring[rank][phase] for rank in others) for phase in _WORK}
    scales = {}
    for rank in ranks:
        own = steps.with_recurring[rank]
        scales[rank] = [
            normal[phase] / own[phase] if own[phase] > normal.get(phase, math.inf) else 1.0 for phase in Phase
        ]

    by_cause: dict[tuple[str, str], list[int]] = collections.defaultdict(list)
    for rank in sorted(ranks, key=lambda rank: -_work(steps.means[rank]))[:_MAX_RANKS_EXPLAINED]:
        by_cause[_cause(steps, rank, usual, is_pipeline)].append(rank)
    bound = "up to " if len(ranks) > 1 else ""
    sentences = [
        sentence(f"{name_ranks(ranks, 'works', 'work')} {bound}{duration(excess)} a step longer than the rest.")
    ]
    for (where, fix), some in list(by_cause.items())[:_MAX_CAUSES_NAMED]:
        subject = "Most of that" if len(by_cause) == 1 else f"On {name_ranks(some)}, most of that"
        sentences += [f"{subject} is {where}.", fix]
    speedup = steps.speedup(steps.seconds_saved_by(scales))
    remedy = f"bringing {name_ranks(ranks)} up to the others' pace"
    return Bottleneck("straggler", ranks, " ".join(dict.fromkeys(sentences)), speedup, remedy)


def _cause(steps: CommonSteps, rank: int, usual: int, is_pipeline: bool) -> tuple[str, str]:
    """Return where the rank loses the most against the usual one, and the fix."""
    excess = {phase: steps.means[rank][phase] - steps.means[usual][phase] for phase in _WORK}
    own = steps.recordings[rank].activities
    theirs = steps.recordings[usual].activities
    in_passes = excess[Phase.FORWARD] + excess[Phase.BACKWARD]
    if excess[Phase.OTHER] >= max(in_passes, excess[Phase.OPTIMIZER]):
        functions = naming.by_function(own)
        usual_functions = naming.by_function(theirs)
        name = max(functions, key=lambda name: functions[name] - usual_functions.get(name, 0.0), default="")
        place = naming.place_of_function(own, name)
        fix = "Do that less often, or in a thread, so that no rank waits for it."
        return naming.place_text(place) if place else "outside the model", fix
    if excess[Phase.OPTIMIZER] > in_passes:
        return "in the optimizer's step", "Give each rank an equal share of the parameters to update."

    phases = [phase for phase in _PASSES if excess[phase] > in_passes / 4]
    where = f"in the {phases[0].title} pass" if len(phases) == 1 else "in the forward and backward passes"
    module = naming.slower_module(own, theirs, phases, at_least=in_passes / 4)
    place = naming.main_place(
        (activity, seconds - theirs.get(activity, 0.0))
        for activity, seconds in own.items()
        if activity.phase in phases and f"{activity.module}.".startswith(f"{module}." if module else "")
    )
    if module:
        where += f" of `{module}`"
    if place and not module:
        where += f", {naming.place_text(place)}"
    elif place and place.functions and "." in module:
        where += f", at {naming.line_text(place)}"
    if is_pipeline:
        return where, "Its stage is heavier than the others: move layers from it to them."
    if "." in module:
        return where, "Look for what gives that module more to do on this rank: its inputs, its settings or a branch."
    return where, "Check whether its batches are larger, and whether its device is slower, throttled or shared."


# Imbalance


def _evened_out(steps: CommonSteps, ranks: Sequence[int]) -> Scales:
    """Share each step's computing equally. What a rank does beside it is no share of the work, so it is cut."""
    scales = {}
    for number, by_rank in steps.latest.items():
        computing = sum(_computing(by_rank[rank]) for rank in ranks) / len(ranks)
        other = statistics.median_low(by_rank[rank][Phase.OTHER] for rank in ranks)
        for rank in ranks:
            own = by_rank[rank]
            scale = [1.0] * len(Phase)
            if _computing(own):
                for phase in COMPUTING:
                    scale[phase] = computing / _computing(own)
            if own[Phase.OTHER] > other:
                scale[Phase.OTHER] = other / own[Phase.OTHER]
            scales[rank, number] = scale
    return scales


def _imbalance(steps: CommonSteps, ranks: Sequence[int], seconds_saved: float) -> Bottleneck:
    slowest = set()
    excess = dict.fromkeys(_WORK, 0.0)
    for by_rank in steps.latest.values():
        last = max(ranks, key=lambda rank: _work(by_rank[rank]))
        slowest.add(last)
        for phase in _WORK:
            mean = sum(by_rank[rank][phase] for rank in ranks) / len(ranks)
            excess[phase] += (by_rank[last][phase] - mean) / len(steps.latest)
    total = sum(excess.values())
    text = f"The slowest rank changes from step to step, and works {duration(total)} longer than the mean"
    activities = steps.recordings[min(slowest)].activities
    if excess[Phase.OTHER] > total / 2:
        place = naming.main_place(each for each in activities.items() if each[0].phase is Phase.OTHER)
        text += f", {naming.place_text(place) if place else 'outside the model'}."
        text += " Do that in a thread, or at the same step on all ranks."
    else:
        module = naming.slower_module(activities, {}, _PASSES)
        text += f", in the passes of `{module}`." if module else ", in its forward and backward passes."
        text += (
            " If the batches differ in size, as with uneven sequence lengths, pack them or group them by length."
            " If they do not, the ranks may be competing for cores or devices."
        )
    return Bottleneck("imbalance", sorted(slowest), text, steps.speedup(seconds_saved), "giving all ranks equal work")


# Pipelines


def _bubble(steps: CommonSteps, replay: Replay, seconds_idle: float) -> Bottleneck:
    """The bubble is what messages cost even the busiest stage, and even when no step is uneven."""
    waits = [wait for wait in replay.waits if _is_of_a_message(wait)]
    by_rank: dict[int, float] = collections.defaultdict(float)
    for wait in waits:
        by_rank[wait.rank] += wait.transfer / len(steps.latest)
    seconds_idle -= statistics.median(by_rank.values())  # transfers are a finding of their own
    ranks = steps.ranks if len(replay.ranks) < len(steps.ranks) else sorted(by_rank)
    place = max(waits, key=lambda wait: wait.seconds).operation.site.place
    with_more = steps.speedup(seconds_idle * (1 - 1 / _MORE_MICRO_BATCHES))
    text = (
        f"Even the busiest stage idles for {duration(seconds_idle)} a step, while the pipeline at {place} fills and "
        f"drains. Split each batch into more micro-batches: {_MORE_MICRO_BATCHES} times as many would make a step "
        f"about {times_as_fast(with_more)}, if small ones are as efficient. Or use an interleaved schedule."
    )
    return Bottleneck("bubble", ranks, text, steps.speedup(seconds_idle), "keeping every stage busy")
