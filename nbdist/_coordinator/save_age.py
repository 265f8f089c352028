"""Which saves the ranks have found, and how old one is."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping

from nbdist._coordinator.aftermath import RESTORE, LastSave
from nbdist._coordinator.save_book import SaveBook
from nbdist._diagnosis.saves import best_for, in_order
from nbdist._protocol.durations import describe_duration
from nbdist._protocol.requests import Repaired
from nbdist._protocol.saves import Folder, Listing, Saved
from nbdist._protocol.training import listed


def whole_saves(listings: Collection[Listing], folder: Folder) -> list[Saved]:
    """List a folder's saves, the oldest first. In the pool's own folder, each host has found its part of them."""
    by_host = [{save.name: save for save in each.saves[folder]} for each in listings if folder in each.saves]
    on_all_hosts = [name for name in by_host[0] if all(name in host for host in by_host)] if by_host else []
    return in_order(_joined([host[name] for host in by_host]) for name in on_all_hosts)


def damaged_saves(listings: Collection[Listing], folder: Folder) -> dict[str, str]:
    return {name: why for listing in listings for name, why in listing.damaged.get(folder, {}).items()}


def _joined(parts: list[Saved]) -> Saved:
    variables: dict[str, tuple[int, ...]] = {}
    for part in parts:
        for name, ranks in part.variables.items():
            variables[name] = (*variables.get(name, ()), *ranks)
    return dataclasses.replace(
        parts[0],
        variables=variables,
        has_optimizer=any(part.has_optimizer for part in parts),
        size=sum(part.size for part in parts),
        not_finite=frozenset().union(*(part.not_finite for part in parts)),
        caveats=tuple(dict.fromkeys(caveat for part in parts for caveat in part.caveats)),
    )


def up_to_the_last(listings: Collection[Listing], book: SaveBook, is_in_pause: bool = False) -> list[Saved]:
    """List the pool's last save, after those that come before it in its folder."""
    folders = dict.fromkeys(folder for listing in listings for folder in listing.saves)
    by_folder = {folder: whole_saves(listings, folder) for folder in folders}
    last = book.last_among((save for saves in by_folder.values() for save in saves), is_in_pause)
    if last is None:
        return []
    saves = by_folder[last.folder]
    return saves[: saves.index(last) + 1]


def age_of(save: Saved, listings: Collection[Listing]) -> str:
    time = describe_duration(save.age)
    steps = max((each.steps_since[save.name] for each in listings if save.name in each.steps_since), default=None)
    if steps is None:
        return time
    return f"{time} and {steps} optimizer {'step' if steps == 1 else 'steps'}"


def describe_last_save(repaired: Mapping[int, Repaired], book: SaveBook) -> LastSave | None:
    listings = [reply.saves for reply in repaired.values()]
    saves = up_to_the_last(listings, book)
    if not saves:
        return None
    save = best_for(next(iter(saves[-1].variables)), saves)
    steps = {listing.steps_since.get(save.name) for listing in listings}
    description = f"The last save, of {listed(save.variables)}, is {age_of(save, listings)} old: {RESTORE} loads it."
    return LastSave(description, costs_nothing=steps in ({0}, {0, 1}))
