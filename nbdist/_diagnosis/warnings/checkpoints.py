"""Finds checkpoints that keep only one rank's value, and loads that leave some of a checkpoint unused."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator, Mapping, Sequence

from nbdist._diagnosis.warnings import drift
from nbdist._diagnosis.warnings.base import Suspicion, by_key, some_of, suspicion
from nbdist._diagnosis.warnings.parts import Parts, parts_in
from nbdist._protocol.observations import Fact, Load, Save, SavedShards, SavedValue
from nbdist._protocol.ranks import name_ranks

_NAME_OF_THE_PROCESS = re.compile(r"(\b|_)(rank|process_index|pid|device|gpu)(_id)?$", re.IGNORECASE)
"""A key such as a configuration's `local_rank` says who has saved, and is no state."""
_FIXES_OF_LOADS = {
    "fresh-optimizer": "dcp.load fills only the keys that it is given, and a new optimizer has no state yet. So "
    "training goes on without its moments. Take the state from `get_state_dict(model, optimizer)`, which allocates "
    "them, and hand it back with `set_state_dict`.",
    "empty": "dcp.load fills only the keys that it is given, and what holds these was still empty. Give it a value of "
    "the right shape for each.",
    "wrapper": "The keys differ from those that were asked for only by a wrapper's prefix, such as `module.`. Save and "
    "load with `get_state_dict`, whose keys have none.",
    "nothing": "The checkpoint has none of the keys that were asked for, and `allow_partial_load` hides that. Nest the "
    "state as it was when it was saved.",
    "absent": "dcp.load fills only the keys that it is given, and these were not among them. Check that what you load "
    "into is built like what was saved.",
}


def of_saves(facts: Mapping[int, Sequence[Fact]], earlier_parts: Parts, has_ended: bool) -> Iterator[Suspicion]:
    lost_shards = list(_unsaved_shards(facts, earlier_parts, has_ended))
    yield from lost_shards
    for saves in by_key(facts, Save):
        first = next(iter(saves.values()))
        if lost_shards and first.function == "torch.save":
            continue
        keys = _keys_that_differ(saves)
        if keys:
            yield _word_collision(saves, keys)


def _keys_that_differ(saves: Mapping[int, Save]) -> list[str]:
    """Return the keys of which only one value is kept, although the ranks had several."""
    is_one_file = next(iter(saves.values())).function == "torch.save"
    values: dict[tuple[str, str], dict[int, SavedValue]] = collections.defaultdict(dict)
    for rank, save in saves.items():
        for value in save.values:
            values[value.key, "" if is_one_file else value.shard][rank] = value
    differing: dict[str, None] = {}
    for (key, _), by_rank in values.items():
        if _differ(by_rank) or (is_one_file and len(by_rank) < len(saves) and _has_floats(by_rank)):
            differing[key] = None
    return list(differing)


def _has_floats(values: Mapping[int, SavedValue]) -> bool:
    return any(value.numbers for value in values.values())


def _differ(values: Mapping[int, SavedValue]) -> bool:
    first = next(iter(values.values()))
    if _NAME_OF_THE_PROCESS.search(first.key) and not first.numbers:
        return False
    if len({(value.exact, value.shard) for value in values.values()}) > 1:
        return True
    columns = list(zip(*(value.numbers for value in values.values()), strict=False))
    if not columns:
        return False
    norms, *elements = columns
    return drift.gap_between(norms, elements, drift.TOLERANCE) is not None


def _word_collision(saves: Mapping[int, Save], keys: Sequence[str]) -> Suspicion:
    first = next(iter(saves.values()))
    if first.function == "dcp.save":
        cause = (
            "dcp.save takes values with one key for copies, and writes only one. After a load every rank has that "
            "one. Put the rank or the part's global number into these keys, or make them DTensors that are sharded. "
            "If they are meant to be equal, the ranks have drifted apart."
        )
    else:
        cause = (
            "These ranks all wrote to one file, so it has the values of only one. Put the rank into the file's name, "
            "or use dcp.save for DTensors. If they are meant to be equal, the ranks have drifted apart."
        )
    return suspicion(
        "lost-shard",
        first.function,
        dict.fromkeys(saves, (keys[0], first.path)),
        f"{_name_call(first.function, first.place)} kept only one rank's value of what differs between the ranks.",
        f"  {some_of(keys)}   differ on {name_ranks(saves)}\n  saved to {first.path}",
        cause,
    )


def _unsaved_shards(facts: Mapping[int, Sequence[Fact]], earlier: Parts, has_ended: bool) -> Iterator[Suspicion]:
    """Find a torch.save of parts of a model, when too few ranks have saved theirs to files of their own."""
    saves = [(rank, fact) for rank in sorted(facts) for fact in facts[rank] if isinstance(fact, SavedShards)]
    if not saves:
        return
    parts = {**earlier, **parts_in(facts)}
    saves = [(rank, save) for rank, save in saves if save.shards or _undeclared_parts(rank, save, parts)]
    writers = {rank for rank, _ in saves}
    files = {save.file for _, save in saves}
    kept = min(len(writers), len(files), len({save.holders or rank for rank, save in saves}))
    for rank, save in saves:
        is_undeclared = not save.shards
        needed = 2 if is_undeclared else save.parts
        if kept >= needed or (is_undeclared and save.has_gathered) or (save.is_recent and not has_ended):
            continue
        keys = save.shards or _undeclared_parts(rank, save, parts)
        if len(writers) > len(files):
            why = f"{name_ranks(writers).capitalize()} wrote to one file, so it has the part of only one."
        else:
            why = f"Only {name_ranks(writers)} saved any in this cell, which is {kept} of the parts."
        if is_undeclared or not save.holders:
            fix = "Have each rank save to a file of its own, or gather the parts first."
        else:
            fix = "Call dcp.save on every rank, or gather whole tensors first, with `get_state_dict` and its option "
            fix += "`full_state_dict`."
        yield suspicion(
            "lost-shard",
            "shards",
            dict.fromkeys(writers, (keys[0], save.path)),
            f"{_name_call('torch.save', save.place)} kept only a part of what is split among the ranks.",
            f"  {some_of(keys)}   each rank has its own part\n  saved to {save.path}",
            f"{why} {fix}",
        )
        return


def _undeclared_parts(rank: int, save: SavedShards, parts: Parts) -> list[str]:
    return [key for key, model, name in save.undeclared if name in parts.get((rank, model), ())]


def of_loads(facts: Mapping[int, Sequence[Fact]], has_ended: bool) -> Iterator[Suspicion]:
    """A key counts as lost only if no rank has loaded it, since each stage of a pipeline takes only its own."""
    for loads in by_key(facts, Load):
        if not has_ended and any(load.is_recent for load in loads.values()):
            continue
        loaded = 0
        for load in loads.values():
            loaded |= load.loaded
        lost: dict[str, dict[str, None]] = collections.defaultdict(dict)
        ranks = set()
        for rank, load in loads.items():
            for index, key, cause in load.skipped:
                if not loaded >> index & 1:
                    lost[cause][key] = None
                    ranks.add(rank)
        cause = next((each for each in _FIXES_OF_LOADS if each in lost), "")
        if cause:
            keys = list(lost[cause])
            yield suspicion(
                "partial-load",
                cause,
                dict.fromkeys(ranks, (keys[0], loads[min(ranks)].key)),
                f"{_name_call('dcp.load', loads[min(ranks)].place)} skipped state that the checkpoint holds.",
                f"  {some_of(keys)}   were loaded by no rank",
                _FIXES_OF_LOADS[cause],
            )


def _name_call(function: str, place: str) -> str:
    return f"`{function}` ({place})" if place else f"`{function}`"
