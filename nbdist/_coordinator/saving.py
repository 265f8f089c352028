"""The coordinator's half of %dist_save and --save-every."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from nbdist._coordinator.aftermath import RECOVER, RESTORE
from nbdist._coordinator.cell import run_cell
from nbdist._coordinator.job import Job
from nbdist._coordinator.pool import Pool
from nbdist._coordinator.readiness import ask_ready_ranks, require_ready
from nbdist._coordinator.restoring import command_to_restore, describe_flaws, is_in_pause
from nbdist._coordinator.save_age import damaged_saves, whole_saves
from nbdist._diagnosis.replicas import is_named
from nbdist._diagnosis.saves import holds_all_of
from nbdist._errors import OptionError
from nbdist._protocol import clients
from nbdist._protocol.durations import describe_duration
from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.saves import RENAMED, CheckSave, Folder, SaveCheck, Saved, SaveOrder, stamp_of
from nbdist._protocol.training import listed


async def save(pool: Pool, job: Job, request: clients.Save) -> str:
    order = SaveOrder(request.stamp, request.names, request.folder, overwrite=request.overwrite)
    everyone = range(len(pool.members))
    await require_ready(pool, job, everyone)
    checks: dict[int, SaveCheck] = await ask_ready_ranks(pool, job, CheckSave(order), "save")
    _require_variables(pool, order, checks)
    earlier, damaged = await _list(pool, job, order.folder)
    if RENAMED in damaged or any(each.name == RENAMED for each in earlier):
        raise OptionError(f"nothing was saved, because {order.folder} is itself a save: name another folder")
    if not order.overwrite:
        if unknown := [why for name, why in damaged.items() if not pool.saves.knows(name)]:
            raise OptionError(f"nothing was saved, because {unknown[-1]}. Name another folder, or add --overwrite")
        _require_no_loss(pool, order, checks, earlier)
    absent = frozenset((rank, name) for rank, check in checks.items() for name in check.undefined)
    order = dataclasses.replace(order, absent=absent)
    pool.saves.note_order(order)
    pool.checkpoint()
    try:
        await run_cell(pool, job, order, everyone)
    except Exception:
        pool.tell(pool.members, pool.saves.listing(order.folder))  # to remove what was written
        raise
    saves, _ = await _list(pool, job, order.folder)
    new = next((each for each in saves if stamp_of(each.name) == order.stamp), None)
    if new is None:
        raise OptionError(
            f"nothing was saved, because the ranks' hosts do not share {order.folder}: name one that they do"
        )
    pool.saves.note_saved(job.client, dataclasses.replace(order, overwrite=False), new, is_in_pause(pool))
    pool.checkpoint()
    sentences = _describe(new, saves, checks)
    plan = pool.saves.plan_of(job.client)
    if plan and plan.stamp != order.stamp and not is_in_pause(pool):
        sentences.append("It holds no optimizer, so --save-every still repeats the earlier %dist_save.")
    return " ".join(sentences)


def periodic(pool: Pool, every: int, ranks: Sequence[int], stamp: str, client: str) -> SaveOrder:
    """Make the order for a cell's periodic saves. It stays the same whatever is saved meanwhile."""
    if type(every) is not int or every < 1:
        raise OptionError(f"--save-every takes a number of optimizer steps, from 1 up, not {every!r}")
    plan = pool.saves.plan_of(client)
    if plan is None:
        raise OptionError("--save-every repeats the last %dist_save, and there is none: run %dist_save NAMES first")
    if len(ranks) < len(pool.members):
        raise OptionError("a save needs every rank, so --save-every cannot go with a cell on only some")
    order = dataclasses.replace(plan, stamp=stamp, every=every)
    pool.saves.note_periodic(client, order)
    pool.checkpoint()
    return order


async def _list(pool: Pool, job: Job, folder: Folder) -> tuple[list[Saved], dict[str, str]]:
    listings = await ask_ready_ranks(pool, job, pool.saves.listing(folder), "save")
    return whole_saves(listings.values(), folder), damaged_saves(listings.values(), folder)


def _require_variables(pool: Pool, order: SaveOrder, checks: Mapping[int, SaveCheck]) -> None:
    for name in order.names:
        if all(name in check.undefined for check in checks.values()):
            raise OptionError(f"cannot save: `{name}` is not defined on any rank")
    held = {name for check in checks.values() for name in check.variables}
    if not held:
        raise OptionError("the ranks hold no model that is being trained: name the variables to save")
    if emptied := [rank for rank in pool.lost_variables if set(checks[rank].variables) < held]:
        raise OptionError(f"{name_ranks(emptied)} lost a part of what would be saved: run {RECOVER} first")


def _require_no_loss(pool: Pool, order: SaveOrder, checks: Mapping[int, SaveCheck], earlier: Sequence[Saved]) -> None:
    """Refuse a save after which a restore would no longer find state that only the folder has."""
    held = {name for check in checks.values() for name in check.variables}
    overlapping = [each for each in earlier if not held.isdisjoint(each.variables)]
    if order.folder:
        related = {name for check in checks.values() for name in check.related}
        foreign = [each for each in earlier if not pool.saves.knows(each.name)]
        if foreign:
            raise OptionError(_refusal(foreign[-1], "that this pool has neither written nor restored"))
        is_fresh = not any(check.is_trained for check in checks.values())
        is_fresh = is_fresh and related.isdisjoint(each.name for each in overlapping)
        if is_fresh and overlapping and overlapping[-1].is_trained:
            raise OptionError(_refusal(overlapping[-1], "from a run that these variables do not continue"))
    if overlapping and overlapping[-1].world_size == len(checks):
        for name in held.intersection(overlapping[-1].variables):
            if lacking := [rank for rank in overlapping[-1].variables[name] if name not in checks[rank].variables]:
                raise OptionError(
                    f"nothing was saved, because `{name}` is not defined on {name_ranks(lacking)}, as it was for the "
                    f"last save. Build it there and run {RESTORE}, or add --overwrite"
                )


def _refusal(save: Saved, why: str) -> str:
    return (
        f"nothing was saved, because {save.folder} holds a save {why}: {listed(save.variables)}, "
        f"{describe_duration(save.age)} old. To go on from it, run `{command_to_restore(save.folder)}` first. "
        "To replace it, add --overwrite. To keep both, name another folder"
    )


def _describe(new: Saved, saves: Sequence[Saved], checks: Mapping[int, SaveCheck]) -> list[str]:
    where = f"to {new.folder}" if new.folder else "for as long as the pool runs"
    sentences = [f"Saved {listed(new.variables)} {where} ({new.size / 1e6:,.1f} MB)."]
    for name in dict.fromkeys(name for check in checks.values() for name in check.undefined):
        ranks = [rank for rank, check in checks.items() if name not in check.undefined]
        sentences.append(f"`{name}` is defined only on {name_ranks(ranks)}.")
    if holders := [name for check in checks.values() for name in check.holders]:
        sentences.append(f"Of {listed(holders)}, that is only the models and what trains them: name any other part.")
    sentences += describe_flaws(new)
    others = [each for each in saves if each is not new]
    if others and not holds_all_of(new, others[-1]):
        if only_there := [name for name in others[-1].variables if not is_named(new.variables, [name])]:
            sentences.append(f"The earlier save stays, since it also holds {listed(only_there)}.")
    elif others and others[-1].name not in new.ancestors:
        command = command_to_restore(new.folder, others[-1])
        sentences.append(f"The earlier save stays, since this one may not continue it: `{command}` loads it.")
    return sentences
