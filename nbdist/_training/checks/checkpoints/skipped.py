"""Decides which of the keys that a load has skipped were left out by mistake.

To load only a model, or a model without its head, is a choice. It is a mistake if the caller has asked for the very
dict that holds a key, and did not know that the checkpoint has more in it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from nbdist._torch.checkpoints import DcpLoad, Path
from nbdist._training.checks.naming import without_wrappers


def skipped_by_mistake(load: DcpLoad) -> Iterator[tuple[str, str]]:
    """Yield each such key with its cause: "fresh-optimizer", "empty", "wrapper", "nothing" or "absent"."""
    unmatched = {without_wrappers(key) for key in load.asked_for if key not in load.stored}
    sections = {_section_of(load.stored[key]) for key in load.asked_for & load.tensors}
    holders = {holder for holder, _ in sections}
    for key, path in load.stored.items():
        if key in load.asked_for:
            continue
        holder, child = _section_of(path)
        cause = _cause_in_empty_parts(load.state, path)
        if cause:
            yield key, cause
        elif without_wrappers(key) in unmatched:
            yield key, "wrapper"
        elif load.asked_for and len(unmatched) == len(load.asked_for):
            yield key, "nothing"
        elif key in load.tensors and ((holder, child) in sections or (holder in holders and not child)):
            yield key, "absent"


def _section_of(path: Path) -> tuple[Path, str]:
    """Return the dict that holds a value, and the model's named child that it is in, such as "layers" or "head"."""
    first, dot, _ = without_wrappers(str(path[-1])).partition(".")
    return path[:-1], first if dot and not first.isdigit() else ""


def _cause_in_empty_parts(state: Any, path: Path) -> str:
    """Follow a stored path through what the caller has asked for, and see whether it ends in something empty."""
    for step in path[:-1]:
        holder = state
        if isinstance(holder, Mapping):
            matches = [value for key, value in holder.items() if str(key) == str(step)]
        elif isinstance(holder, list) and isinstance(step, int):
            matches = holder[step : step + 1]
        else:
            return ""
        if not matches:
            return ""
        state = matches[0]
        if isinstance(state, (Mapping, list)) and not state:
            return "fresh-optimizer" if step == "state" and "param_groups" in holder else "empty"
    return ""


def unused_by_mistake(
    given: Collection[str], missing: Collection[str], unexpected: Collection[str], is_first_load: bool = True
) -> list[str]:
    """Return the keys that `load_state_dict(strict=False)` has skipped because they are spelled in another way.

    To match nothing is a mistake too, unless the model has just got weights from another of several files.
    """
    if missing and len(unexpected) == len(given) and is_first_load:
        return list(unexpected)
    wanted = {spelling for key in missing for spelling in _spellings(without_wrappers(key))}
    return [key for key in unexpected if without_wrappers(key) in wanted]


def _spellings(key: str) -> Iterator[str]:
    """Yield the key, and what it was before an adapter such as LoRA's wrapped its layer in a child named "base…"."""
    yield key
    yield ".".join(part for part in key.split(".") if not part.startswith("base"))
