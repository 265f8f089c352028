"""Makes a save whole once every rank has written its part, and removes the saves that it supersedes."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

from nbdist._diagnosis import saves as rules
from nbdist._diagnosis.saves import RankSummary
from nbdist._guard.guard import Guard
from nbdist._protocol.saves import Folder, Saved
from nbdist._training.errors import Refused
from nbdist._training.saves import folder, index
from nbdist._training.saves.folder import Save


class StepsDiffer(Refused):
    """The ranks wrote their parts at different steps, so the save was removed."""

    def __init__(self, variable: str) -> None:
        super().__init__(f"the replicas of `{variable}` differ, because the ranks are not at the same step")


class Destination:
    """A folder that saves go to: one that all hosts share, or this host's copy of the pool's own."""

    def __init__(self, named: Folder, scratch: Path, guard: Guard) -> None:
        plan = guard.plan
        self.path = Path(named) if named else scratch / "saves"
        self.writers: Sequence[int] = range(plan.world_size) if named else plan.neighbours
        """The ranks whose parts make a save whole here."""
        self._named = named
        self._guard = guard
        self._holds_all_parts = len(self.writers) == plan.world_size

    def list_saves(self) -> tuple[tuple[Saved, ...], dict[str, str]]:
        """Return the whole saves, and what is wrong with each that is damaged or of a later format."""
        whole = []
        damaged = {}
        for save in folder.saves_in(self.path):
            try:
                if not save.is_unfinished:
                    whole.append(save.describe(self._named))
            except Refused as error:
                damaged[save.name] = str(error)
        return tuple(rules.in_order(whole)), damaged

    def note_written(self, save: Save, summary: RankSummary) -> bool:
        """Count this rank's part, and return whether it was the last. No rank waits for another.

        The count is kept in the store. A network file system may be slow to show what another host has written.
        """
        store = self._guard.store
        if not self._holds_all_parts:
            store.append(f"saves/{save.name}/summaries", json.dumps(dataclasses.asdict(summary)) + "\n")
        counter = f"saves/{save.name}/{self.writers[0]}"
        is_last: bool = store.add(counter, 1) == len(self.writers)
        if is_last:
            store.delete_key(counter)
        return is_last

    def commit(self, save: Save, overwrite: bool = False) -> None:
        """Make the save whole. Only then is any other save removed."""
        manifests = save.manifests(self.writers)
        summaries = [RankSummary(**manifest["summary"]) for manifest in manifests.values()]
        if variable := rules.replicas_apart(self._summaries_of_all_hosts(save.name) or summaries):
            save.remove()
            raise StepsDiffer(variable)
        others, _ = self.list_saves()
        # A rank that was replaced has no parents, and its peers may not have given it all that it had.
        by_rank = [set(manifest["parents"]) for manifest in manifests.values() if manifest["variables"]]
        parents = set.intersection(*by_rank) if by_rank else set()
        ancestors = parents.union(*(other.ancestors for other in others if other.name in parents))
        record = save.make_record(
            manifests,
            sequence=1 + max((other.sequence for other in others), default=0),
            ancestors=[other.name for other in others if other.name in ancestors],
        )
        folder.write_atomically(save.path / folder.RECORD, json.dumps(record).encode())
        folder.write_atomically(save.path / folder.METADATA, index.join(save, manifests))
        save.drop_claims()
        new = save.describe(self._named)
        if overwrite:
            self._remove(rules.overwritten(others, new))
        else:
            self._remove(rules.superseded(self._whole_on_all_hosts([*others, new])))

    def settle(self, save: Save) -> None:
        """Complete or remove an unfinished save that no rank is writing. Its last writer may have died in `commit`."""
        try:
            self.commit(save)
        except (FileNotFoundError, StepsDiffer):
            save.remove()

    def _remove(self, saves: Sequence[Saved]) -> None:
        for save in saves:
            found = Save(self.path, save.name)
            if not found.holds_other_files:
                found.remove()

    def _whole_on_all_hosts(self, saves: list[Saved]) -> list[Saved]:
        """A host that keeps only its own ranks' parts must not rely on a save that has failed on another host."""
        if self._holds_all_parts:
            return saves
        whole = []
        for save in saves:
            summaries = self._summaries_of_all_hosts(save.name)
            if summaries and rules.replicas_apart(summaries):
                self._remove([save])
            elif summaries:
                not_finite = frozenset((variable, key) for each in summaries for variable, key in each.not_finite)
                whole.append(dataclasses.replace(save, not_finite=not_finite))
        return whole

    def _summaries_of_all_hosts(self, save: str) -> list[RankSummary]:
        """Return every rank's summary, or nothing if some rank has not yet posted one."""
        if self._holds_all_parts:
            return []
        lines = self._guard.store.compare_set(f"saves/{save}/summaries", "\n", "\n")  # `get` would wait for the key
        summaries = [RankSummary(**json.loads(line)) for line in lines.splitlines() if line]
        return summaries if len(summaries) == self._guard.plan.world_size else []
