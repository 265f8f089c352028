"""Decides which of a folder's saves a restore loads, and which may be removed."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from nbdist._protocol.saves import Saved

_SAVES_KEPT = 2


@dataclass(frozen=True)
class RankSummary:
    """What one rank's part of a save says about the moment at which it was written."""

    rank: int
    moment: Mapping[str, int]
    """Counts that are equal on ranks at the same step: of each group's collectives, and of each optimizer's steps."""
    replicas: Sequence[tuple[str, Sequence[int], str]]
    """Each variable whose weights should be equal on some ranks, with those ranks and the weights' checksum."""
    not_finite: Sequence[tuple[str, str]]


def in_order(saves: Iterable[Saved]) -> list[Saved]:
    """Sort saves, the oldest first."""
    return sorted(saves, key=lambda save: (save.sequence, save.name))


def best_for(variable: str, saves: Iterable[Saved]) -> Saved:
    """Choose the save to load a variable from: the newest, unless an older one is finite where that one is not."""
    holding = [save for save in in_order(saves) if variable in save.variables]
    best = holding.pop()
    for older in reversed(holding):
        if _flaws(older, best.variables) < _flaws(best, older.variables):
            best = older
    return best


def superseded(saves: Iterable[Saved]) -> list[Saved]:
    """List the saves whose removal loses no run.

    Such a save is not among the last two of its variables, and a later save of the same run is as finite as it is.
    """
    ordered = in_order(saves)
    removable = []
    for position, save in enumerate(ordered):
        later = [other for other in ordered[position + 1 :] if holds_all_of(other, save)]
        heirs = [other for other in later if save.name in other.ancestors]
        if len(later) >= _SAVES_KEPT and any(_is_as_finite(heir, save) for heir in heirs):
            removable.append(save)
    return removable


def overwritten(saves: Iterable[Saved], new: Saved) -> list[Saved]:
    """List the saves that `--overwrite` removes: all others, except any that is finite where the new one is not."""
    return [save for save in saves if save.name != new.name and _is_as_finite(new, save)]


def other_run_before(save: Saved, saves: Iterable[Saved]) -> Saved | None:
    """Find the latest earlier save of the same variables whose training this one does not continue."""
    for other in reversed(in_order(saves)):
        is_unrelated = other.sequence < save.sequence and other.name not in save.ancestors
        if is_unrelated and other.is_trained and holds_all_of(save, other) and _is_as_finite(other, save):
            return other
    return None


def holds_all_of(save: Saved, other: Saved) -> bool:
    if save.world_size != other.world_size:
        return save.variables.keys() >= other.variables.keys()
    return all(set(save.variables.get(name, ())) >= set(ranks) for name, ranks in other.variables.items())


def replicas_apart(summaries: Sequence[RankSummary]) -> str | None:
    """Name a variable whose replicas differ because the ranks saved it at different steps.

    Replicas that differ at one and the same step, as under local SGD, are the true state of the run.
    """
    first_seen: dict[tuple[str, tuple[int, ...]], tuple[RankSummary, str]] = {}
    for summary in summaries:
        for variable, ranks, checksum in summary.replicas:
            first, first_checksum = first_seen.setdefault((variable, tuple(ranks)), (summary, checksum))
            counted_by_both = first.moment.keys() & summary.moment.keys()
            if checksum != first_checksum and any(first.moment[key] != summary.moment[key] for key in counted_by_both):
                return variable
    return None


def _is_as_finite(save: Saved, other: Saved) -> bool:
    """Some tensors, such as a history that begins as NaN, are never finite. So saves are compared with each other."""
    return _flaws(save, other.variables) <= _flaws(other, save.variables)


def _flaws(save: Saved, variables: Collection[str]) -> set[tuple[str, str]]:
    return {(variable, key) for variable, key in save.not_finite if variable in variables}
