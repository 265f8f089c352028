"""The bottlenecks in what the ranks do beside training: loading data, collecting garbage, and the user's functions."""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Iterator

from nbdist._diagnosis.profile import naming
from nbdist._diagnosis.profile.steps import CommonSteps
from nbdist._protocol.durations import duration
from nbdist._protocol.phases import Phase
from nbdist._protocol.profile_report import Bottleneck
from nbdist._protocol.profiles import Loader
from nbdist._protocol.ranks import name_ranks, sentence

_MIN_SHARE_OF_A_PHASE = 0.01
_MIN_SHARE_OF_A_FUNCTION = 0.2
_MIN_SECONDS_OF_A_FUNCTION = 0.002


def slow_input(steps: CommonSteps) -> Iterator[Bottleneck]:
    ranks = _ranks_with_most(steps, Phase.DATA, share=0.5)
    if not ranks:
        return
    worst = max(ranks, key=lambda rank: steps.means[rank][Phase.DATA])
    activities = {key: own for key, own in steps.recordings[worst].activities.items() if key.phase is Phase.DATA}
    seconds = steps.means[worst][Phase.DATA]
    rest = max(steps.step_seconds - seconds, 1e-6)
    who = _subject(steps, ranks, "waits", "wait")
    what, fix, remedy = _describe_input(activities, math.ceil(seconds / rest))
    bound = "up to " if len(ranks) > 1 else ""
    text = f"{who} {bound}{duration(seconds)} a step for {what} {fix}"
    yield Bottleneck("input", ranks, text, _speedup_without(steps, Phase.DATA), remedy)


def _describe_input(activities: naming.Activities, factor: int) -> tuple[str, str, str]:
    """Return what is waited for, the fix and the remedy. `factor` is the wait over the rest of the step."""
    by_loader: dict[Loader | None, float] = collections.defaultdict(float)
    for activity, seconds in activities.items():
        by_loader[activity.loader] += seconds
    loader = max(by_loader, key=by_loader.__getitem__, default=None)
    place = naming.main_place((key, seconds) for key, seconds in activities.items() if key.loader == loader)
    if loader is None:
        what = f"data, {naming.place_text(place)}." if place else "data."
        return what, "Put that work in a DataLoader with num_workers above 0.", "loading data ahead"
    what = f"the DataLoader at {loader.line}, which has num_workers={loader.workers}."
    if not loader.workers:
        if place and place.functions:
            what += f" Most of that is {naming.place_text(place)}."
        fix = f"Set num_workers={max(2, factor + 1)} or more, if each rank has the cores for them."
        return what, fix, "loading data in workers"
    if loader.is_starting and not loader.is_persistent:
        fix = "Most of that is at the start of each epoch. Set persistent_workers=True, or make the epochs longer."
        return what, fix, "starting each epoch at once"
    if loader.is_starting:
        fix = "Most of that is for the first batch of each epoch. Make the epochs longer."
        return what, fix, "starting each epoch at once"
    fix = f"They cannot keep up. Set num_workers={loader.workers * (factor + 1)} or more, or make each item cheaper."
    return what, fix, "having each batch ready"


def garbage_collection(steps: CommonSteps) -> Iterator[Bottleneck]:
    ranks = _ranks_with_most(steps, Phase.GC, share=0.2)
    if not ranks:
        return
    seconds = statistics.mean(steps.means[rank][Phase.GC] for rank in ranks)
    text = f"{_subject(steps, ranks, 'spends', 'spend')} {duration(seconds)} a step in Python's garbage collector"
    text += ", and the others wait whenever one does." if len(steps.ranks) > 1 else "."
    activities = steps.recordings[ranks[0]].activities
    place = naming.main_place(each for each in activities.items() if each[0].phase is Phase.GC)
    if place:
        text += f" It mostly runs at {naming.line_text(place)}."
    text += (
        " Call `gc.freeze()` once the model and the data are built. Or call `gc.disable()`,"
        " and `gc.collect()` every few hundred steps, at the same step on all ranks."
    )
    yield Bottleneck("gc", ranks, text, _speedup_without(steps, Phase.GC), "keeping the garbage collector out")


def slow_functions(steps: CommonSteps) -> Iterator[Bottleneck]:
    """Yield the functions that most ranks spend much of a step in. One that only some do makes them stragglers."""
    by_rank = {rank: naming.by_function(each.activities) for rank, each in steps.recordings.items()}
    least = max(_MIN_SECONDS_OF_A_FUNCTION, _MIN_SHARE_OF_A_FUNCTION * steps.step_seconds)
    for name in sorted({name for own in by_rank.values() for name, seconds in own.items() if seconds > least}):
        usual = statistics.median_low(own.get(name, 0.0) for own in by_rank.values())
        if usual < least:
            continue
        ranks = [rank for rank, own in by_rank.items() if own.get(name, 0.0) > usual / 2]
        scales = {}
        for rank in ranks:
            share = min(1.0, by_rank[rank][name] / max(steps.means[rank][Phase.OTHER], 1e-9))
            scales[rank] = _scale(Phase.OTHER, 1 - share)
        place = naming.place_of_function(steps.recordings[ranks[0]].activities, name)
        assert place is not None
        text = (
            f"{_subject(steps, ranks, 'spends', 'spend')} {duration(usual)} a step beside training, "
            f"{naming.place_text(place)}. Unless each step needs its result, do that less often, or beside the loop: "
            "in a thread or a loader's workers."
        )
        speedup = steps.speedup(steps.seconds_saved_by(scales))
        yield Bottleneck("overhead", ranks, text, speedup, f"taking {name} out of the step")


def _ranks_with_most(steps: CommonSteps, phase: Phase, share: float) -> list[int]:
    """Return the ranks that spend at least this share of the most that any does in the phase, if that matters."""
    most = max(seconds[phase] for seconds in steps.means.values())
    if most < _MIN_SHARE_OF_A_PHASE * steps.step_seconds / len(steps.ranks):
        return []
    return [rank for rank in steps.ranks if steps.means[rank][phase] >= share * most]


def _speedup_without(steps: CommonSteps, phase: Phase) -> float:
    return steps.speedup(steps.seconds_saved_by(dict.fromkeys(steps.ranks, _scale(phase, 0.0))))


def _scale(phase: Phase, factor: float) -> list[float]:
    return [factor if each is phase else 1.0 for each in Phase]


def _subject(steps: CommonSteps, ranks: list[int], singular: str, plural: str) -> str:
    if len(ranks) == len(steps.ranks) > 1:
        return f"All ranks {plural}"
    return sentence(name_ranks(ranks, singular, plural))
