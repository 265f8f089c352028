"""The coordinator's half of %dist_restore."""

from __future__ import annotations

import dataclasses
import shlex
from collections.abc import Collection, Sequence

from nbdist._coordinator.aftermath import RESTORE
from nbdist._coordinator.cell import run_cell
from nbdist._coordinator.host_reports import states
from nbdist._coordinator.job import Job
from nbdist._coordinator.pool import Pool
from nbdist._coordinator.readiness import ask_ready_ranks, require_ready_to_mend
from nbdist._coordinator.save_age import age_of, damaged_saves, up_to_the_last, whole_saves
from nbdist._diagnosis.replicas import is_named
from nbdist._diagnosis.saves import best_for, other_run_before
from nbdist._errors import OptionError, error_for
from nbdist._protocol import clients
from nbdist._protocol.report import Report
from nbdist._protocol.saves import SAVE_NAME, Folder, Listing, Restore, Saved, SaveOrder, stamp_of
from nbdist._protocol.training import listed


@dataclasses.dataclass(frozen=True)
class _Source:
    """What `--from` leads to."""

    listings: Collection[Listing]
    in_folder: Sequence[Saved]
    candidates: Sequence[Saved]
    """The saves that may be loaded, the oldest first."""
    variables: Sequence[str]
    """What is loaded unless the user names something."""
    folders: Sequence[Folder] = ()
    single: str | None = None
    """The name of the one save that was asked for."""
    resumes: bool = False
    """It is a whole folder, from which a run is to go on."""


async def restore(pool: Pool, job: Job, request: clients.Restore) -> str:
    source = await _find(pool, job, request.folder)
    damaged = {name: why for folder in source.folders for name, why in damaged_saves(source.listings, folder).items()}
    newest = max((save.name for save in source.candidates), default="")
    if later := [why for name, why in sorted(damaged.items()) if name > newest and source.single in (None, name)]:
        raise _damage_error(pool, 0, later[-1], source.in_folder)
    if not source.candidates:
        if request.missing_ok:
            where = f"{request.folder} holds no save" if request.folder else "There is no save"
            return f"{where} yet, so nothing was restored."
        raise OptionError(_describe_absence(pool, request.folder))
    by_save = _choose(source, request.names)
    saves = {save.name: save for save in source.candidates if save.name in by_save}
    main = max(saves.values(), key=lambda save: (save.size, save.sequence))
    work = Restore(main.folder, by_save, random_state_from=None if request.names else main.name)
    checks = await ask_ready_ranks(pool, job, dataclasses.replace(work, only_check=True), "restore")
    for rank, check in sorted(checks.items()):
        if check.damaged:
            raise _damage_error(pool, rank, check.damaged, source.in_folder[: source.in_folder.index(main)])
    await run_cell(pool, job, work, range(len(pool.members)))
    seen = [*damaged, *(save.name for save in source.in_folder)]
    pool.saves.note_restored(job.client, main, seen, _plan(pool, main), is_in_pause(pool))
    pool.checkpoint()
    left_out = [name for check in checks.values() for name in check.left_out]
    not_built = [name for check in checks.values() for name in check.not_built]
    sentences = []
    for save in sorted(saves.values(), key=lambda save: save is not main):
        if loaded := [name for name in by_save[save.name] if name not in (*left_out, *not_built)]:
            sentences.append(f"Restored {listed(loaded)} from a save that is {age_of(save, source.listings)} old.")
            sentences += _describe_choice(save, loaded, source.candidates)
    if not_built:
        sentences.append(
            f"It did not restore {listed(not_built)}, which the framework makes only once it trains. "
            "To resume that too, use the framework's own checkpoints."
        )
    if len(saves) > 1:
        sentences.append("Those saves were made at different moments.")
    if not request.names:
        sentences += main.caveats
        sentences += _describe_the_rest(source)
        other = other_run_before(main, source.candidates) if source.resumes else None
        if other:
            sentences.append(
                f"An earlier save may be of another run, and `{command_to_restore(other.folder, other)}` loads that."
            )
    sentences += dict.fromkeys(caveat for check in checks.values() for caveat in check.caveats)
    if main.world_size != len(pool.members) and (left_out or not request.names):
        lost = " and ".join(filter(None, ["" if request.names else "the random state", listed(left_out)]))
        verb = "were" if len(set(left_out)) + (not request.names) > 1 else "was"
        sentences.append(
            f"It was saved with {main.world_size} ranks and this pool has {len(pool.members)}, "
            f"so {lost} {verb} not restored."
        )
    return " ".join(sentences)


def is_in_pause(pool: Pool) -> bool:
    return any(job.paused for job in pool.jobs)


def command_to_restore(folder: Folder, save: Saved | None = None) -> str:
    """Return the magic that loads from a folder, or loads one particular save."""
    path = "/".join(filter(None, [folder, save.name if save else None]))
    return f"{RESTORE} --from {shlex.quote(path)}"


def describe_flaws(save: Saved) -> list[str]:
    if not save.not_finite:
        return []
    return [f"It has NaN or inf in {listed(sorted(variable for variable, _ in save.not_finite))}."]


async def _find(pool: Pool, job: Job, named: str | None) -> _Source:
    if named is None:
        listing = pool.saves.listing_of_recent()
        if listing is None:
            return _Source((), (), (), ())
        await require_ready_to_mend(pool, job)
        listings = list((await ask_ready_ranks(pool, job, listing, "restore")).values())
        saves = up_to_the_last(listings, pool.saves, is_in_pause(pool))
        if not saves:
            return _Source(listings, (), (), (), listing.folders)
        last = saves[-1]
        return _Source(listings, whole_saves(listings, last.folder), saves, list(last.variables), [last.folder])
    parent, _, single = named.rpartition("/")
    is_single = bool(SAVE_NAME.fullmatch(single))
    folder = (parent or None) if is_single else named
    await require_ready_to_mend(pool, job)
    listings = list((await ask_ready_ranks(pool, job, pool.saves.listing(folder), "restore")).values())
    in_folder = whole_saves(listings, folder)
    candidates = [save for save in in_folder if save.name == single or not is_single]
    variables = dict.fromkeys(name for save in reversed(candidates) for name in save.variables)
    return _Source(
        listings, in_folder, candidates, list(variables), [folder], single if is_single else None, not is_single
    )


def _describe_absence(pool: Pool, named: str | None) -> str:
    if named:
        return (
            f"{named} holds no whole save. Name a folder that %dist_save --to has written, "
            "or add --missing-ok to go on without one"
        )
    if pool.saves.is_empty:
        return "this pool has made no save. To load one from a folder, add --from DIR"
    listing = pool.saves.listing_of_recent()
    if listing and listing.folders[-1]:
        return f"the last save is no longer in {listing.folders[-1]}. If you have moved it, add --from DIR"
    return "the last save has gone, as with a lost host. Those made with --to DIR, on a shared disk, outlive a host"


def _choose(source: _Source, names: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Return the variables to load from each save."""
    held = list(dict.fromkeys(name for save in reversed(source.candidates) for name in save.variables))
    if absent := [name for name in names if not is_named(held, [name])]:
        raise OptionError(f"the save does not hold `{absent[0]}`, but {listed(held)}")
    by_save: dict[str, tuple[str, ...]] = {}
    wanted = [each for each in held if is_named([each], names)] if names else source.variables
    for variable in wanted:
        # A later snapshot of the model or the counter alone would not fit the rest of the run.
        of_a_run = [save for save in source.candidates if save.has_optimizer and variable in save.variables]
        save = best_for(variable, of_a_run if of_a_run and source.resumes and not names else source.candidates)
        by_save[save.name] = (*by_save.get(save.name, ()), variable)
    return by_save


def _damage_error(pool: Pool, rank: int, why: str, earlier: Sequence[Saved]) -> Exception:
    notes = ["Nothing was changed."]
    if earlier:
        notes.append(f"`{command_to_restore(earlier[-1].folder, earlier[-1])}` loads the save before it.")
    return error_for(Report("error", [rank], f"cannot restore: {why}.", states(pool), pool=notes))


def _plan(pool: Pool, save: Saved) -> SaveOrder:
    """Return the order that would make such a save again."""
    ranks = range(len(pool.members)) if save.world_size == len(pool.members) else ()
    absent = frozenset(
        (rank, name) for name, holders in save.variables.items() for rank in ranks if rank not in holders
    )
    return SaveOrder(stamp_of(save.name), tuple(save.variables), save.folder, absent=absent)


def _describe_choice(save: Saved, loaded: Sequence[str], candidates: Sequence[Saved]) -> list[str]:
    """Say why any later save of the same variables was passed over."""
    later = [each for each in candidates[candidates.index(save) + 1 :] if not each.variables.keys().isdisjoint(loaded)]
    sentences = describe_flaws(save)
    if spoiled := [each for each in later if each.not_finite - save.not_finite]:
        variables = listed(sorted(variable for variable, _ in spoiled[-1].not_finite - save.not_finite))
        command = command_to_restore(save.folder, spoiled[-1])
        sentences.append(
            f"It is the last finite one: a later save has NaN or inf in {variables}, and `{command}` loads that."
        )
    if snapshots := [each for each in later if each not in spoiled]:
        command = command_to_restore(save.folder, snapshots[-1])
        sentences.append(f"A later save holds only {listed(snapshots[-1].variables)}, and `{command}` loads that.")
    return sentences


def _describe_the_rest(source: _Source) -> list[str]:
    """Name what only the save before the last one holds, which a restore without --from leaves alone."""
    before = source.candidates[-2:-1]
    if rest := [name for save in before for name in save.variables if name not in source.variables]:
        return [f"An earlier save holds {listed(rest)}, which a restore loads only by name."]
    return []
