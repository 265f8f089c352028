"""The coordinator's half of %dist_save and %dist_restore."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from nbdist._coordinator.aftermath import RECOVER, listed
from nbdist._coordinator.cell import run_cell
from nbdist._coordinator.job import Job
from nbdist._coordinator.pool import Pool
from nbdist._coordinator.readiness import ask_ready_ranks, require_ready, require_ready_to_mend
from nbdist._coordinator.save_age import age_of, newest
from nbdist._diagnosis.replicas import is_named
from nbdist._errors import OptionError
from nbdist._protocol import clients
from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.saves import CheckSave, ListSaves, Restore, SaveOrder


async def save(pool: Pool, job: Job, request: clients.Save) -> str:
    names, to, stamp = request.names, request.folder, request.stamp
    order, everyone = SaveOrder(stamp, tuple(names), to), range(len(pool.members))
    await require_ready(pool, job, everyone)
    held = await ask_ready_ranks(pool, job, CheckSave(order), "save")
    if not any(held.values()):
        raise OptionError("the ranks hold no model that is being trained: name the variables to save")
    if emptied := [rank for rank in pool.lost_variables if set(held[rank]) < set().union(*held.values())]:
        raise OptionError(f"{name_ranks(emptied)} lost a part of what would be saved: run {RECOVER} first")
    try:
        await run_cell(pool, job, order, everyone)
    except Exception:
        pool.tell(pool.members, ListSaves(order.folder, tidy=order.stamp))
        raise
    views = newest((await ask_ready_ranks(pool, job, ListSaves(order.folder, tidy=order.stamp), "save")).values())
    if not (views and order.stamp in views[0].name):
        raise OptionError(
            f"nothing was saved, because the ranks' hosts do not share {order.folder}: name one that they do"
        )
    earlier, pool.last_save = pool.last_save, order
    size = (
        sum({member.host: views[member.rank].size for member in pool.members}.values()) if to is None else views[0].size
    )
    where = f"to {order.folder}" if order.folder else "for as long as the pool runs"
    text = f"Saved {listed(name for each in held.values() for name in each)} {where} ({size / 1e6:,.1f} MB)."
    dropped = [name for name in earlier.names if name not in names] if earlier and names else []
    replaces = dropped and earlier and earlier.folder == order.folder
    return f"{text} It replaces the earlier save, which also held {listed(dropped)}." if replaces else text


def periodic(pool: Pool, every: int, ranks: Sequence[int], stamp: str, client: str = "") -> SaveOrder:
    if type(every) is not int or every < 1:
        raise OptionError(f"--save-every takes a number of optimizer steps, from 1 up, not {every!r}")
    if pool.last_save is None:
        raise OptionError("--save-every repeats the last %dist_save, and there is none: run %dist_save NAMES first")
    if len(ranks) < len(pool.members):
        raise OptionError("a save needs every rank, so --save-every cannot go with a cell on only some")
    pool.last_save = dataclasses.replace(pool.last_save, stamp=stamp)
    pool.checkpoint()
    return dataclasses.replace(pool.last_save, every=every)


async def restore(pool: Pool, job: Job, wanted: clients.Restore) -> str:
    names, source = wanted.names, wanted.folder
    if source is None and pool.last_save is None:
        raise OptionError("this pool has made no save. To load one from a folder, add --from DIR")
    await require_ready_to_mend(pool, job)
    folder = pool.last_save.folder if pool.last_save and source is None else source
    if not (views := newest((await ask_ready_ranks(pool, job, ListSaves(folder), "restore")).values())):
        raise OptionError(
            f"{folder} holds no whole save that every rank can see. Name a folder that %dist_save --to has written"
            if folder
            else "the save has gone with one of the hosts. Those made with --to DIR, on a shared disk, outlive a host"
        )
    saved = list(dict.fromkeys(name for view in views for name in view.variables))
    chosen = [each for each in saved if not names or any(is_named([each], [name]) for name in names)]
    if absent := [name for name in names if not is_named(saved, [name])]:
        raise OptionError(f"the save does not hold `{absent[0]}`, but {listed(saved)}")
    request = Restore(folder, views[0].name, tuple(chosen) if names else ())
    checked = await ask_ready_ranks(pool, job, dataclasses.replace(request, only_check=True), "restore")
    await run_cell(pool, job, request, range(len(pool.members)))
    left_out = [name for each in checked.values() for name in each]
    text = (
        f"Restored {listed(name for name in chosen if name not in left_out)} from a save that is {age_of(views)} old."
    )
    if counters := [name for name in views[0].in_mid_loop if name in chosen]:
        text += (
            f" It was made right after an optimizer step, before the lines that follow had updated {listed(counters)}."
        )
    if views[0].world_size != len(pool.members):
        own = f" and {listed(left_out)}" if left_out else ""
        text += f" It is of {views[0].world_size} ranks, so each rank's own random state{own} stayed as it was."
    return text
