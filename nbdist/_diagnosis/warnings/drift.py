"""Finds replicas that have drifted apart, and the cause that the evidence supports."""

from __future__ import annotations

import collections
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from nbdist._diagnosis.warnings.base import Suspicion, among_peers, some_of, suspicion
from nbdist._protocol.observations import VALUES_OF_A_PARAMETER, Fact, Replica, Sample, Subject
from nbdist._protocol.ranks import name_ranks, span
from nbdist._protocol.training import quoted

# Ranks may round differently: with other hardware, or where each computes a replicated gradient for itself.
TOLERANCE = 1e-3
TOLERANCE_WITH_A_CAUSE = 1e-6
SECONDS_FOR_LOCAL_SGD_TO_AVERAGE = 40.0
_STEPS_FOR_LOCAL_SGD_TO_AVERAGE = 1024  # DiLoCo averages after 500
_MAX_GROUPS = 6

Samples = Mapping[int, Sample]


class Cause(NamedTuple):
    key: str
    text: str
    may_be_local_sgd: bool = False


def of_replicas(
    facts: Mapping[int, Sequence[Fact]], label: str, seconds: float, has_ended: bool, explained: Collection[Hashable]
) -> Iterator[Suspicion]:
    """`explained` has the models whose undeclared layers differ, which makes their replicated DTensors drift too."""
    names = {subject.name for subject in explained if isinstance(subject, Subject)}
    for replicas in among_peers(facts, Replica):
        first = next(iter(replicas.values()))
        history = common_samples(replicas)
        if not history or any(each.handling and each.handling.is_averaged for each in replicas.values()):
            continue
        subjects = {rank: each.subject for rank, each in replicas.items()}
        if not first.parameters:
            if cause := cause_in_rates(history[-2:] if len(history) > 1 else []):
                title = f"the ranks train their parts of {quoted(first.subject.name)} differently."
                yield suspicion("diverged", cause.key, subjects, title, cause.text)
            continue
        tolerance = TOLERANCE_WITH_A_CAUSE if cause_of(replicas, first.parameters, history) else TOLERANCE
        gaps = lasting_gaps(first.parameters, history, tolerance, has_ended)
        if not gaps:
            continue
        cause = cause_of(replicas, list(gaps), history) or possibilities(first, history, tolerance)
        if first.handling is None and first.subject.name in names:
            continue
        if has_ended or not cause.may_be_local_sgd or _has_had_time(first, seconds):
            title = f"the replicas of {quoted(first.subject.name)} have drifted apart."
            evidence = describe_evidence(first.parameters, gaps, history, label, tolerance)
            yield suspicion("diverged", cause.key, subjects, title, evidence, cause.text)


def _has_had_time(replica: Replica, seconds: float) -> bool:
    """Whether local SGD would have averaged by now. To run every step under no_sync() is most likely a choice."""
    if replica.handling and replica.handling.unsynced_steps >= replica.steps:
        return would_have_averaged(seconds, replica.steps)
    return seconds > SECONDS_FOR_LOCAL_SGD_TO_AVERAGE


def would_have_averaged(seconds: float, steps: int) -> bool:
    return seconds > SECONDS_FOR_LOCAL_SGD_TO_AVERAGE and steps > _STEPS_FOR_LOCAL_SGD_TO_AVERAGE


def lasting_gaps(
    names: Sequence[str], history: Sequence[Samples], tolerance: float, has_ended: bool
) -> dict[str, float]:
    """Return the latest gaps. During a cell two samples must differ, since a broadcast may be about to mend them."""
    needed = 1 if has_ended else 2
    if len(history) < needed:
        return {}
    latest = [gaps_in(names, samples, tolerance) for samples in history[-needed:]]
    return latest[-1] if all(latest) else {}


def common_samples(replicas: Mapping[int, Replica]) -> list[Samples]:
    by_step: dict[int | None, dict[int, Sample]] = collections.defaultdict(dict)
    for rank, replica in replicas.items():
        for sample in replica.samples:
            by_step[sample.step][rank] = sample
    return [samples for samples in by_step.values() if len(samples) == len(replicas) and are_comparable(samples)]


def are_comparable(samples: Samples) -> bool:
    """One rank may load its best checkpoint after the training, to evaluate it. That harms only a later step."""
    return len({sample.follows_a_load for sample in samples.values()}) == 1


def gaps_in(names: Sequence[str], samples: Samples, tolerance: float) -> dict[str, float]:
    """The parameters that differ, each with the largest difference in its sampled values. NaN does not count."""
    distinct = list({(each.norms, each.values): each for each in samples.values()}.values())
    gaps = {}
    for index, name in enumerate(names if len(distinct) > 1 else ()):
        norms = [each.norms[index] for each in distinct]
        columns = list(zip(*(_values(each, index) for each in distinct), strict=True))
        gap = gap_between(norms, columns, tolerance)
        if gap is not None:
            gaps[name] = gap
    return gaps


def gap_between(norms: Sequence[float], columns: Sequence[Sequence[float]], tolerance: float) -> float | None:
    """Compare one tensor's copies by their norms and some elements. Return None if they are equal but for rounding."""
    gap = max(max(column) - min(column) for column in columns)
    scale = max(abs(value) for column in columns for value in column)
    if gap > tolerance * scale or max(norms) - min(norms) > tolerance * max(norms):
        return gap
    return None


def describe_gaps(gaps: Mapping[str, float]) -> str:
    return f"by {max(gaps.values()):.2g} in sampled values" if max(gaps.values()) else "in their norms"


def _values(sample: Sample, index: int) -> tuple[float, ...]:
    return sample.values[index * VALUES_OF_A_PARAMETER : (index + 1) * VALUES_OF_A_PARAMETER]


def describe_evidence(
    names: Sequence[str], gaps: Mapping[str, float], history: Sequence[Samples], label: str, tolerance: float
) -> str:
    alike = collections.defaultdict(list)
    for rank, sample in history[-1].items():
        alike[sample.norms, sample.values].append(rank)
    groups = " | ".join([span(ranks) for ranks in alike.values()][:_MAX_GROUPS])
    if len(alike) > _MAX_GROUPS:
        groups += " | …"
    step = next(next(iter(each.values())).step for each in history if gaps_in(names, each, tolerance))
    if step is None:
        when = f"at the end of {label}"
    elif step == 1:
        when = f"before step 1 of {label}"
    else:
        when = f"after step {step - 1} of {label}"
    lines = [f"  {some_of(list(gaps))}   differ {describe_gaps(gaps)}   ranks {groups}"]
    differing = gaps_in(names, history[-1], tolerance)
    if equal := [name for name in names if name not in differing]:
        lines.append(f"  {some_of(equal)}   look equal")
    return "\n".join([*lines, f"  first seen {when}"])


def cause_of(replicas: Mapping[int, Replica], differing: Sequence[str], history: Sequence[Samples]) -> Cause | None:
    handlings = {rank: each.handling for rank, each in replicas.items() if each.handling}
    first = next(iter(replicas.values()))
    name = first.subject.name
    anyone = next(iter(handlings.values()), None)
    wrapped = "DDP wrapped the model" + (f" ({anyone.wrapped_at})" if anyone and anyone.wrapped_at else "")
    again = "Wrapping copies the first rank's weights to the others."
    if any(set(each.unfrozen).intersection(differing) for each in handlings.values()):
        text = f"These parameters were frozen when {wrapped}, so their gradients are never averaged."
        return Cause("unfrozen", f"{text} Wrap its `.module` again after unfreezing. {again}")
    if any(set(each.added).intersection(differing) for each in handlings.values()):
        text = f"These parameters were added after {wrapped}, so they were never copied, nor their gradients averaged."
        return Cause("added", f"{text} Wrap its `.module` again, and make the optimizer again. {again}")
    mend = "%dist_recover makes the replicas equal again."
    loaders = [rank for rank, each in handlings.items() if each.loaded_at]
    if loaders and gaps_in(first.parameters, history[0], TOLERANCE_WITH_A_CAUSE) and _step_of(history[0]) == 1:
        where = f"{name_ranks(loaders)} ({handlings[loaders[0]].loaded_at})"
        text = f"Weights were loaded on {where} after {wrapped}, and DDP copies them only when it wraps."
        return Cause("loaded", f"{text} Load the same ones on every rank, or load before wrapping.")
    if count := max((each.bypassed_steps for each in handlings.values()), default=0):
        text = f"In {_steps(count)} no forward pass went through DDP, so the gradients were not averaged."
        fix = f"Call `{name}(…)` itself, and not `{name}.module(…)`, one of its parts or another method."
        return Cause("bypassed", f"{text} {fix} {mend}", may_be_local_sgd=True)
    if count := max((each.unsynced_steps for each in handlings.values()), default=0):
        text = f"In {_steps(count)} the last forward pass ran under no_sync(), so the gradients were not averaged."
        fix = "Run the last forward and backward pass before each step outside it, also at an epoch's end."
        return Cause("unsynced", f"{text} {fix} {mend}", may_be_local_sgd=True)
    if cause := cause_in_steps(replicas, history):
        return cause._replace(text=f"{cause.text} {mend}")
    return None


def cause_in_steps(replicas: Mapping[int, Replica], history: Sequence[Samples]) -> Cause | None:
    """Find a cause in the learning rates, or in the numbers of steps."""
    if cause := cause_in_rates(history):
        return cause
    counts = {rank: each.steps for rank, each in replicas.items()}
    if _step_of(history[-1]) is None and len(set(counts.values())) > 1:
        text = f"The optimizer took a different number of steps: {_by_value(counts)}."
        return Cause("steps", f"{text} Every rank must take or skip the same ones.")
    return None


def cause_in_rates(history: Sequence[Samples]) -> Cause | None:
    for samples in reversed(history):
        if len({len(sample.rates) for sample in samples.values()}) > 1:
            continue
        texts = {rank: [f"{rate:.6g}" for rate in sample.rates] for rank, sample in samples.items()}
        groups = [index for index, column in enumerate(zip(*texts.values(), strict=True)) if len(set(column)) > 1]
        if groups:
            rates = {rank: ", ".join(each[index] for index in groups[:4]) for rank, each in texts.items()}
            text = f"The learning rates differ: {_by_value(rates)}. Every rank must step the scheduler, and with the"
            return Cause("rates", f"{text} same value: all_reduce a metric before it goes to ReduceLROnPlateau.")
    return None


def possibilities(replica: Replica, history: Sequence[Samples], tolerance: float) -> Cause:
    if replica.handling is None:
        return Cause(
            "edited",
            "They are replicated DTensors, and nothing keeps those equal. They part if a rank makes one from a local "
            "tensor of its own, changes it, or computes another gradient for it. Build the model with one seed, and "
            "give these ranks the same batches and the same seed for dropout.",
        )
    if _step_of(history[0]) == 1 and gaps_in(replica.parameters, history[0], tolerance):
        return Cause(
            "earlier",
            "They differed before this cell's first step, and DDP copies weights only when it wraps. After an earlier "
            "change on some ranks, %dist_recover makes them equal again. It does not last if the forward pass changes "
            "them, as an Embedding with `max_norm` does.",
        )
    return Cause(
        "unknown",
        "nbdist did not see why. A rank may change its weights or gradients after the backward pass, have an optimizer "
        "with other settings or state, as after join(), or use a parameter outside the model's forward pass.",
    )


def _step_of(samples: Samples) -> int | None:
    return next(iter(samples.values())).step


def _steps(count: int) -> str:
    return "one step" if count == 1 else f"{count} steps"


def _by_value(values: Mapping[int, object]) -> str:
    alike = collections.defaultdict(list)
    for rank, value in values.items():
        alike[value].append(rank)
    return "; ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in list(alike.items())[:_MAX_GROUPS])
