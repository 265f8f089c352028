"""Finds the function, the line or the module that holds some time, and puts it in words."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping

from nbdist._protocol.phases import Phase
from nbdist._protocol.profiles import Activity, Place

_SHARE_OF_A_CULPRIT = 0.7

Activities = Mapping[Activity, float]


def function_name(place: Place) -> str:
    """Name the function that the loop has called, or else the loop's own line."""
    return f"`{place.functions[0]}`" if place.functions else place.line


def by_function(activities: Activities, phase: Phase = Phase.OTHER) -> dict[str, float]:
    seconds: dict[str, float] = collections.defaultdict(float)
    for activity, own in activities.items():
        if activity.phase is phase and activity.place:
            seconds[function_name(activity.place)] += own
    return seconds


def main_place(activities: Iterable[tuple[Activity, float]]) -> Place | None:
    """Return the place that has the most of these activities' time."""
    seconds: dict[Place, float] = collections.defaultdict(float)
    for activity, own in activities:
        if activity.place:
            seconds[activity.place] += own
    return max(seconds, key=seconds.__getitem__, default=None)


def place_of_function(activities: Activities, name: str) -> Place | None:
    return main_place(
        (activity, seconds)
        for activity, seconds in activities.items()
        if activity.phase is Phase.OTHER and activity.place and function_name(activity.place) == name
    )


def line_text(place: Place) -> str:
    return f"{place.line} (`{place.source}`)" if place.source and "`" not in place.source else place.line


def place_text(place: Place) -> str:
    """Such as "in `log` → `post`, at In[3], line 2 (`time.sleep(1)`)"."""
    if not place.functions:
        return f"at {line_text(place)}"
    return f"in {' → '.join(f'`{name}`' for name in place.functions)}, at {line_text(place)}"


def slower_module(own: Activities, usual: Activities, phases: Iterable[Phase], at_least: float = 0.0) -> str:
    """Return the innermost module that holds most of what these phases take longer than usual, or else "".

    All modules together must take `at_least` so much longer. Otherwise the time is lost between them, as in the loss.
    """
    excess: dict[str, float] = collections.defaultdict(float)
    wanted = set(phases)
    for activities, sign in ((own, 1), (usual, -1)):
        for activity, seconds in activities.items():
            if activity.module and activity.phase in wanted:
                parts = activity.module.split(".")
                for depth in range(len(parts) + 1):
                    excess[".".join(parts[:depth])] += sign * seconds
    if excess[""] < at_least:
        return ""
    culprits = [name for name, seconds in excess.items() if seconds > _SHARE_OF_A_CULPRIT * excess[""] > 0]
    return max(culprits, key=lambda name: (name.count("."), bool(name), excess[name]), default="")
