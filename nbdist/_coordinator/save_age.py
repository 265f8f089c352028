"""Which save is the last, and how old it is."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from nbdist._coordinator.aftermath import RESTORE, LastSave, listed
from nbdist._protocol.durations import describe_duration
from nbdist._protocol.requests import Repaired
from nbdist._protocol.saves import Saved


def newest(by_rank: Iterable[Sequence[Saved]]) -> list[Saved]:
    """Each rank's view of the latest save that all ranks find complete. Empty if there is none."""
    seen = [{saved.name: saved for saved in saves} for saves in by_rank]
    common = set.intersection(*map(set, seen))
    return [saves[max(common)] for saves in seen] if common else []


def age_of(views: Sequence[Saved]) -> str:
    time = describe_duration(views[0].age)
    steps = max((view.steps_since for view in views if view.steps_since is not None), default=None)
    return time if steps is None else f"{time} and {steps} optimizer step{'s' * (steps != 1)}"


def describe_last_save(repaired: Mapping[int, Repaired]) -> LastSave | None:
    if not (views := newest(reply.saves for reply in repaired.values())):
        return None
    names = listed(name for view in views for name in view.variables)
    steps = {view.steps_since for view in views}
    costs_nothing = steps in ({0}, {0, 1}) and not views[0].in_mid_loop
    return LastSave(f"The last save, of {names}, is {age_of(views)} old: {RESTORE} loads it.", costs_nothing)
