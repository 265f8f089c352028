"""Makes the profile of some ranks' recordings, with the bottlenecks ranked by their gain."""

from __future__ import annotations

import collections
import dataclasses
import statistics
from collections.abc import Collection, Mapping, Sequence

from nbdist._diagnosis.profile import lateness, own_work, tables, transfers
from nbdist._diagnosis.profile.steps import CommonSteps
from nbdist._protocol.durations import duration
from nbdist._protocol.memory_text import byte_size
from nbdist._protocol.phases import COMPUTING, Phase
from nbdist._protocol.profile_report import Bottleneck, Profile
from nbdist._protocol.profile_text import gain_text
from nbdist._protocol.profiles import AFTER_THE_STEPS, COMPILING, DISTURBED, UNRECORDED, WARM_UP, Recording, Unit
from nbdist._protocol.ranks import name_ranks, sentence

_MIN_SPEEDUP = 1.1
_MIN_STEPS_TO_JUDGE = 3
_MIN_SHARE_OF_HEALTHY_COMPUTING = 0.5
_SHARE_WORTH_A_HINT = 1 / 3
_UNITS = {Unit.FORWARD_PASS: "forward pass", Unit.BACKWARD_PASS: "backward pass"}
_CAUSES = (
    own_work.slow_input,
    own_work.garbage_collection,
    own_work.slow_functions,
    lateness.late_ranks,
    transfers.exposed_transfers,
)
_LOST_TO = {
    "input": "waiting for data",
    "straggler": "waiting for {ranks}",
    "imbalance": "uneven work among the ranks",
    "bubble": "idle pipeline stages",
    "communication": "transfers that no computing hides",
    "gc": "Python's garbage collector",
}


def judge_profile(
    recordings: Sequence[Recording], ranks: Collection[int], hosts: Mapping[int, str]
) -> tuple[Profile, list[Bottleneck]]:
    """`ranks` are all that were asked to record, and `hosts` tells which of them share a clock."""
    notes = _notes_on_ranks(recordings, ranks)
    steps = _common_steps(recordings, hosts)
    if steps is None:
        return Profile(_without_steps(recordings), growth=_growth(recordings), notes=notes), []
    can_judge = len(steps.latest) >= _MIN_STEPS_TO_JUDGE
    bottlenecks = _bottlenecks(steps) if can_judge else []
    columns, by_step = tables.times_by_step(steps, bottlenecks[0].ranks if bottlenecks else [])
    if idle := [each.rank for each in recordings if each.rank not in steps.recordings]:
        notes.append(sentence(f"{name_ranks(idle, 'is', 'are')} left out, for lack of such steps."))
    growth = _growth(recordings)
    summary = f"A step takes {duration(steps.step_seconds)}. {_finding(steps, bottlenecks, can_judge, len(ranks))}"
    profile = Profile(
        f"{summary} But memory grows at every step." if growth and not bottlenecks else summary,
        can_judge and not bottlenecks and _share_computing(steps) >= _MIN_SHARE_OF_HEALTHY_COMPUTING,
        steps.count,
        steps.step_seconds,
        [phase.title for phase in Phase],
        tables.times_by_rank(steps),
        columns,
        by_step,
        tables.times_by_function(steps),
        growth,
        [_what_was_measured(steps), *notes],
    )
    return profile, bottlenecks


def hint_for(recordings: Sequence[Recording], hosts: Mapping[int, str]) -> str:
    """Return the line for a long run that was not profiled, if one cause has cost it over a third of its time."""
    steps = _common_steps(recordings, hosts)
    if steps is None or len(steps.latest) < _MIN_STEPS_TO_JUDGE:
        return ""
    worst = next(iter(_bottlenecks(steps)), None)
    if worst is None or worst.code not in _LOST_TO:
        return ""
    apart = steps.recordings[steps.ranks[0]].apart
    training = steps.count * steps.step_seconds + apart.get(UNRECORDED, 0.0)
    outside = sum(seconds for reason, seconds in apart.items() if reason not in (UNRECORDED, DISTURBED))
    share_of_a_step = 1 - 1 / worst.speedup
    share = share_of_a_step * training / (training + outside)
    if share <= _SHARE_WORTH_A_HINT:
        return ""
    # Without a profile the phases are timed on the host, and a GPU may have been busy meanwhile.
    lost = "may have lost" if any(each.is_on_gpu for each in recordings) else "lost"
    cause = _LOST_TO[worst.code].format(ranks=name_ranks(worst.ranks))
    if UNRECORDED in apart:
        finding = f"The last {steps.count:,} steps {lost} about {share_of_a_step:.0%} of their time"
    else:
        finding = f"This run {lost} about {share:.0%} of its time"
    return f"{finding} to {cause}. --profile says where, and what to do about it."


def _common_steps(recordings: Sequence[Recording], hosts: Mapping[int, str]) -> CommonSteps | None:
    stepping = [each for each in recordings if each.rows]
    if not stepping:
        return None
    unit = max(each.unit for each in stepping)
    steps = CommonSteps([each for each in stepping if each.unit == unit], hosts)
    return steps if steps.count and steps.step_seconds > 0 else None


def _bottlenecks(steps: CommonSteps) -> list[Bottleneck]:
    found = [each for cause in _CAUSES for each in cause(steps) if each.speedup >= _MIN_SPEEDUP]
    found.sort(key=lambda each: -each.speedup)
    return [dataclasses.replace(each, speedup=round(each.speedup, 3)) for each in found]


def _finding(steps: CommonSteps, bottlenecks: Sequence[Bottleneck], can_judge: bool, rank_count: int) -> str:
    if bottlenecks:
        return gain_text(bottlenecks[0])
    if not can_judge:
        return "The ranks have too few steps in common to say what would gain most. Profile at least 5."
    share = _share_computing(steps)
    if share < _MIN_SHARE_OF_HEALTHY_COMPUTING and len(steps.ranks) < rank_count:
        return f"Only {share:.0%} of it is computing on {name_ranks(steps.ranks)}. A rank that is left out may be why."
    if share < _MIN_SHARE_OF_HEALTHY_COMPUTING:
        return f"Only {share:.0%} of it is computing, but no single cause would gain a tenth."
    where = f" on {name_ranks(steps.ranks)}" if len(steps.ranks) < rank_count else ""
    return f"{share:.0%} of it is computing, and nothing stands out{where}."


def _share_computing(steps: CommonSteps) -> float:
    return (
        statistics.fmean(sum(means[phase] for phase in COMPUTING) for means in steps.means.values())
        / steps.step_seconds
    )


def _without_steps(recordings: Sequence[Recording]) -> str:
    if not recordings:
        return "There is no profile, since no rank has sent its record."
    if any(each.steps for each in recordings):
        return "There is no profile, since the ranks have no step in common after the warm-up. Profile at least 5."
    return "There is no profile, since no rank took a step, or ran a backward pass, or a model without gradients."


def _what_was_measured(steps: CommonSteps) -> str:
    recordings = list(steps.recordings.values())
    text = "This is 1 step" if steps.count == 1 else f"This is the mean of {steps.count:,} steps"
    if any(each.is_on_gpu for each in recordings):
        text += ", timed on the GPU"
    text += "."
    if unit := _UNITS.get(recordings[0].unit):
        text += f" No optimizer stepped, so each {unit} counts as a step."
    taken = [each.steps[-1].number for each in recordings if AFTER_THE_STEPS in each.apart]
    if taken and max(taken) - min(taken) > 1:
        text += f" The ranks took from {min(taken):,} to {max(taken):,} steps, and only those that all took count."
    apart = []
    for reason in (WARM_UP, COMPILING, AFTER_THE_STEPS):
        seconds = max(each.apart.get(reason, 0.0) for each in recordings)
        if seconds > steps.step_seconds / 2:
            apart.append(f"{reason} ({duration(seconds)})")
    return f"{text} Kept apart: {', '.join(apart)}." if apart else text


def _notes_on_ranks(recordings: Sequence[Recording], ranks: Collection[int]) -> list[str]:
    notes = list(dict.fromkeys(note for each in recordings for note in each.notes))
    absent = set(ranks).difference(each.rank for each in recordings)
    if absent and recordings:
        notes.append(sentence(f"{name_ranks(absent, 'has', 'have')} sent no record."))
    return notes


def _growth(recordings: Sequence[Recording]) -> list[str]:
    by_holder: dict[tuple[str, bool], dict[int, int]] = collections.defaultdict(dict)
    for recording in recordings:
        if growth := recording.growth:
            by_holder[growth.variable, growth.is_through_graph][recording.rank] = growth.bytes_per_step
    sentences = []
    for (variable, is_through_graph), by_rank in by_holder.items():
        text = f"Memory grows at every step on {name_ranks(by_rank)}, by {byte_size(max(by_rank.values()))} a step."
        if is_through_graph:
            text += f" `{variable}` holds it through its tensors' graphs: store `.item()` or `.detach()` of them."
        elif variable:
            text += f" `{variable}` holds it: keep fewer or smaller tensors there."
        else:
            text += " No variable's tensors account for it."
        sentences.append(text)
    return sentences
