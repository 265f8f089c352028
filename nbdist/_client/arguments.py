"""Checks the arguments of a session's methods, fills in their defaults, and puts them in the form of requests."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable

from nbdist._client.expressions import ignored, watched
from nbdist._errors import OptionError
from nbdist._protocol.ranks import name_ranks, parse_numbers
from nbdist._protocol.report import Report
from nbdist._protocol.requests import Code
from nbdist._protocol.saves import stamp_at
from nbdist._protocol.state import State

Ranks = int | str | Iterable[int] | None


def select_ranks(ranks: Ranks, world_size: int) -> list[int]:
    """Return the ranks that an argument names, in order. Raise unless the pool has them all."""
    if ranks is None:
        return list(range(world_size))
    chosen = _as_list(ranks)
    unknown = [rank for rank in chosen if rank not in range(world_size)]
    if unknown or not chosen:
        problem = f"there is no rank {unknown[0]!r}" if unknown else "no rank was given"
        raise OptionError(f"{problem}: the pool has {name_ranks(range(world_size))}")
    return sorted(set(chosen))


def _as_list(ranks: int | str | Iterable[int]) -> list[int]:
    if isinstance(ranks, int):
        return [ranks]
    try:
        return parse_numbers(ranks) if isinstance(ranks, str) else list(ranks)
    except ValueError as error:
        raise OptionError(str(error)) from None


def rank_to_debug(report: Report) -> int:
    """Pick the first rank that has frames to look at, and prefer one that is to blame."""
    states = {entry.rank: entry.state for entry in report.ranks}
    for rank in (*report.blame, *states):
        if states.get(rank) not in (State.FINISHED, State.IDLE, State.DEAD):
            return rank
    return 0


def describe_cell(
    source: str,
    save_every: int | None,
    watch: str | Iterable[str],
    check: bool,
    ignore: str | Iterable[str],
    profile: bool,
) -> Code:
    return Code(
        source, "", save_every=save_every, watch=watched(watch), check=check, ignore=ignored(ignore), profile=profile
    )


def save_stamp() -> str:
    """Return the present time as it appears in the name of a save."""
    return stamp_at(time.time())


def absolute_folder(folder: str | os.PathLike[str] | None) -> str | None:
    if folder is None:
        return None
    if not os.fspath(folder):
        raise OptionError("the folder's name is empty")
    return os.path.abspath(os.path.expanduser(folder))
