"""What a healing has kept, what it has checked, and what the user should run next."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from nbdist._diagnosis.counters import RanksByValue
from nbdist._diagnosis.replicas import ReplicaFinding
from nbdist._protocol import requests as rq
from nbdist._protocol import training
from nbdist._protocol.ranks import name_ranks, sentence, span
from nbdist._protocol.recovering import Counter
from nbdist._protocol.report import Report
from nbdist._protocol.training import Survey, listed, quoted

RECOVER = "%dist_recover"
RESTORE = "%dist_restore"
OWNERS = "the ranks that update each parameter"

_NAMES_LISTED = 8
_LOSSES_LISTED = 8
_VALUES_LISTED = 3
_GRADIENTS = "The next backward pass drops the gradients of the unfinished step."


@dataclass
class Aftermath:
    notes: list[str]
    commands: list[str] = field(default_factory=list)
    was_stopped: bool = False
    routine: list[str] = field(default_factory=list)
    """The notes that ask nothing of the user."""

    def after(self, routine: Sequence[str]) -> Aftermath:
        """Put these routine notes first."""
        return dataclasses.replace(self, notes=[*routine, *self.notes], routine=[*routine, *self.routine])

    def added_to(self, report: Report) -> Report:
        urgent = [note for note in self.notes if note not in self.routine]
        return dataclasses.replace(report, pool=self.notes, commands=self.commands, urgent=urgent)


@dataclass(frozen=True)
class LastSave:
    description: str
    """A sentence that gives the save's age."""
    costs_nothing: bool
    """Some rank has taken no step since, so going back to it undoes only the step in progress."""


def describe(
    states: Mapping[int, rq.HealingState],
    repaired: Mapping[int, rq.Repaired],
    findings: Sequence[ReplicaFinding],
    replaced: set[int],
    save: LastSave | None,
    counters: Sequence[Counter],
    integers: Mapping[str, RanksByValue],
) -> Aftermath:
    surveys = {rank: reply.survey for rank, reply in repaired.items()}
    notes = _losses(repaired, findings)
    notes += _describe_nan(surveys)
    notes += [note for finding in findings for note in problems(finding)]
    if counters:
        behind = name_ranks(rank for counter in counters for rank in counter.targets)
        notes.append(f"{RECOVER} moves {listed(each.name for each in counters)} on by one step on {behind}.")
    notes += describe_integers(integers)
    commands = [RECOVER] if counters or any(finding.copies for finding in findings) else []
    has_bad_shards = any(finding.behind or finding.left_alone or finding.has_half_done_parts for finding in findings)
    if without_gpu := [rank for rank, state in states.items() if state.gpu_is_lost]:
        notes.append(
            f"The GPU state of {name_ranks(without_gpu)} is lost, with every tensor there. Save what you need from "
            f"the CPU, then %dist_restart {span(without_gpu)}."
        )
    if replaced:
        notes += _replaced(replaced, states, surveys, save)
        commands = [RECOVER] if len(replaced) < len(states) else []
    if save and (replaced or has_bad_shards or any(finding.suspects for finding in findings)):
        notes.append(save.description)
        if has_bad_shards and save.costs_nothing and not replaced:
            commands.append(RESTORE)
    unchecked = describe_unchecked(findings, surveys.values())
    ran_on = [rank for rank, survey in surveys.items() if survey.ran_on]
    if replaced:
        return Aftermath(notes + unchecked, commands, routine=unchecked)
    if counters or integers or any(finding.apart or finding.behind or finding.left_alone for finding in findings):
        kept = "The other variables are still there, but any that the loop updates may be a step apart too."
    elif unchecked or ran_on:
        kept = "The variables are still there."
    else:
        kept = "All other variables are intact." if notes else "All variables are intact."
    if ran_on:
        kept += f" {describe_running_on(ran_on)}"
    if any(reply.drops_gradients for reply in repaired.values()):
        notes.append(_GRADIENTS)
    checked = describe_checked(findings)
    routine = [_GRADIENTS, *checked]
    if not any(survey.unchecked for survey in surveys.values()):  # an adapter's reason says what to do
        routine += unchecked
    if not ran_on:
        routine.append(kept)
    return Aftermath([*notes, *checked, *unchecked, kept], commands, routine=routine)


def describe_running_on(ranks: Sequence[int]) -> str:
    return (
        f"The GPU of {name_ranks(ranks)} ran on past an aborted operation, so any variable that was computed or "
        "updated there after that operation may be wrong."
    )


def problems(finding: ReplicaFinding) -> Iterator[str]:
    name = quoted(finding.name)
    if finding.has_no_sound_copy:
        yield f"No rank has a replica of {name} that is known to be sound: load a checkpoint."
    elif finding.suspects and not finding.copies:
        yield f"Load {name} there from a checkpoint, or from a rank where it is not suspect."
    if finding.cut_short:
        yield f"On {name_ranks(finding.cut_short)} an optimizer step of {name} was cut short, and may be half done."
    if finding.half_scheduled:
        yield (
            f"On {name_ranks(finding.half_scheduled)} a scheduler's step of {name} was cut short, so the learning "
            "rates may still be those from before it."
        )
    if copies := finding.copies:
        sources = name_ranks(copy.source for copy in copies)
        sources = OWNERS if any(copy.from_owners for copy in copies) else sources
        kinds = {copy.key.kind for copy in copies}
        if kinds <= {training.RATES, training.SCHEDULE}:
            what = f"The learning rates of {name} differ"
            why = ", since only some took the scheduler's last step"
        elif kinds == {training.SCALE}:
            what = f"The loss scale of {name} differs"
            why = ", since only some updated it"
        elif training.WEIGHTS not in kinds and training.OPTIMIZER in kinds:
            what = f"The state of {quoted(copies[0].holder)} differs"
            why = ", since they took other numbers of steps"
        else:
            what = f"The {'replicated parts' if finding.behind else 'replicas'} of {name} differ"
            why = ", since only some took the last optimizer step"
        if finding.suspects or not finding.apart:
            why = ""
        yield f"{what} between ranks{why}. {RECOVER} copies from {sources}."
    for optimizer, ranks in finding.behind.items():
        yield (
            f"{quoted(optimizer)} took fewer steps on {name_ranks(ranks)}, so that part of the model missed an update. "
            "Training can go on; for exact weights, load a checkpoint."
        )
    yield from describe_left_alone(finding)
    if finding.drifted:
        yield (
            f"The replicas of {name} are not equal, and were not before the fault either, so they are left alone. "
            f"If they should be, run {RECOVER} {finding.name.partition(' ')[0]}."
        )


def describe_left_alone(finding: ReplicaFinding) -> Iterator[str]:
    for optimizer, is_sharded in finding.left_alone.items():
        text = f"The ranks are not at the same step of {quoted(optimizer)}. Its state is left alone, since "
        if is_sharded:
            yield f"{text}each rank has its own. Training can go on; for exact state, load a checkpoint."
        else:
            yield f"{text}it may be sharded. If it should be equal on the ranks, run {RECOVER} {optimizer}."


def describe_integers(integers: Mapping[str, RanksByValue]) -> Iterator[str]:
    """Name the integers that the failed cell has left unequal, and that are not known to count steps."""
    texts = []
    for name, ranks_by_value in list(integers.items())[:_NAMES_LISTED]:
        values = [f"{value} on {name_ranks(ranks)}" for value, ranks in ranks_by_value.items()]
        shown = values if len(values) <= _VALUES_LISTED else [*values[:_VALUES_LISTED], "…"]
        texts.append(f"`{name}` ({', '.join(shown)})")
    if others := list(integers)[_NAMES_LISTED:]:
        texts.append(listed(others))
    if texts:
        yield f"Since the failed cell the ranks disagree on {', '.join(texts)}: set any that should be equal."


def describe_checked(findings: Sequence[ReplicaFinding]) -> list[str]:
    equal = [name for finding in findings for name in finding.equal]
    own_buffers = [name for finding in findings for name in finding.own_buffers if name in finding.equal]
    in_step = [name for finding in findings for name in finding.in_step]
    found = []
    if equal:
        found.append(f"{listed(equal)} {'is' if len(equal) == 1 else 'are'} equal across the ranks")
    if own_buffers:
        found[0] += f", apart from the buffers of {listed(own_buffers)}"
    if in_step:
        found.append(f"{listed(in_step)} took the same steps on every shard")
    return [f"Checked: {', and '.join(found)}."] if found else []


def describe_unchecked(findings: Sequence[ReplicaFinding], surveys: Iterable[Survey]) -> list[str]:
    reasons = list(dict.fromkeys(reason for survey in surveys for reason in survey.unchecked))
    if unknown := [name for finding in findings if not finding.drifted for name in finding.not_replicas]:
        reasons.append(f"{listed(unknown)}, where the ranks' values vary and nothing says that they should not")
    return [f"Not checked: {'; '.join(reasons[:_LOSSES_LISTED])}."] if reasons else []


def _losses(repaired: Mapping[int, rq.Repaired], findings: Sequence[ReplicaFinding]) -> list[str]:
    ranks_by_text = collections.defaultdict(list)
    for rank, reply in repaired.items():
        suspects = ((each.name, each.suspects[rank]) for each in findings if rank in each.suspects)
        for text in (*(f"The weights of {quoted(name)} are suspect: {why}." for name, why in suspects), *reply.losses):
            ranks_by_text[text].append(rank)
    texts_by_ranks = collections.defaultdict(list)
    for text, ranks in list(ranks_by_text.items())[:_LOSSES_LISTED]:
        texts_by_ranks[name_ranks(ranks)].append(text)
    notes = [f"On {ranks}: {' '.join(texts)}" for ranks, texts in texts_by_ranks.items()]
    if others := {rank for ranks in list(ranks_by_text.values())[_LOSSES_LISTED:] for rank in ranks}:
        notes.append(f"More was cut short on {name_ranks(others)}: compute the cell's results there again.")
    return notes


def _describe_nan(surveys: Mapping[int, Survey]) -> list[str]:
    ranks_by_holders = collections.defaultdict(list)
    for rank, survey in surveys.items():
        if survey.with_nan:
            ranks_by_holders[listed(survey.with_nan)].append(rank)
    groups = list(ranks_by_holders.items())[:_LOSSES_LISTED]
    return [f"There is NaN or inf in {holders} on {name_ranks(ranks)}." for holders, ranks in groups]


def _replaced(
    replaced: set[int], states: Mapping[int, rq.HealingState], surveys: Mapping[int, Survey], save: LastSave | None
) -> list[str]:
    new = sentence(name_ranks(replaced, "was replaced by an empty one", "were replaced by empty ones"))
    if len(replaced) == len(states):
        then = f", then {RESTORE}" if save else ""
        return [f"{new}: run the set-up cells again{then}."]
    notes = [
        f"{new}; the other ranks keep their variables.",
        f"{RECOVER} brings back imports and replicas, and lists what else it takes from the others.",
    ]
    shards = (
        part.holder
        for survey in surveys.values()
        for each in survey.trainings
        for part in each.parts
        if replaced.intersection(each.team) and part.key.peers and part.key.peers != each.team
    )
    if lost := listed(shards):
        then = f"then {RESTORE}" if save else "and load a checkpoint. Next time, %dist_save keeps one for you"
        notes.append(f"The shards of {lost} there are lost: after that, build them again, {then}.")
    return notes
