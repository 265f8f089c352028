"""Decides where the ranks stop, so that all of them have taken the same steps."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from nbdist._protocol.training import Progress, Site

_LARGEST_GAP_IN_STEPS = 2  # ranks that are further apart do not train in step


@dataclass(frozen=True)
class Plan:
    limits: dict[int, dict[Site, int]]
    """The steps that each running rank may have begun."""
    unready: tuple[int, ...]
    """The ranks that are not at a safe point yet."""
    step: int
    """The optimizer step that the ranks are finishing, counted from the cell's start."""


def plan(progress: Mapping[int, Progress], running: frozenset[int], may_extend: bool = True) -> Plan:
    """`progress` includes the ranks that have left the cell, since the running ranks must catch up with them too."""
    furthest: dict[Site, int] = {}
    for each in progress.values():
        for site, count in each.begun.items():
            furthest[site] = max(count, furthest.get(site, 0))
    step = max((count for (is_optimizer, _, _), count in furthest.items() if is_optimizer), default=0)
    limits = {}
    unready = []
    for rank in sorted(running & progress.keys()):
        each = progress[rank]
        # A rank that has never been at a site may have another role, unless the others have only just got there.
        gaps = {site: count - each.begun.get(site, 0) for site, count in furthest.items()}
        limits[rank] = {
            site: furthest[site]
            for site, gap in gaps.items()
            if 0 < gap <= (_LARGEST_GAP_IN_STEPS if site in each.begun else 1)
        }
        tail = each.held_at
        if tail and not tail[0] and step and may_extend:  # let a scheduler or scaler finish the step
            limits[rank][tail] = each.begun.get(tail, 0) + 1
        if each.held:
            may_go_on = each.held_at in limits[rank] if each.held_at else bool(limits[rank])
        else:
            may_go_on = each.in_step or bool(limits[rank]) or not (each.at_rest or each.blocked)
        if may_go_on:
            unready.append(rank)
    return Plan(limits, tuple(unready), step)
