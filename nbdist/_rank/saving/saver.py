"""Answers the requests about saves."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from nbdist._guard.models import gradients
from nbdist._guard.models.state import brief
from nbdist._guard.models.trainings import Trainings
from nbdist._protocol.hosts import RankPlan
from nbdist._protocol.saves import ListSaves, Restore, Saved, SaveOrder
from nbdist._rank.saving import folder, slots
from nbdist._rank.saving.folder import Save
from nbdist._rank.saving.reading import Reader
from nbdist._rank.saving.timing import Timer
from nbdist._rank.saving.writing import RankSave
from nbdist._rank.transfer import Refused


class SaveError(RuntimeError):
    pass


class Saver:
    def __init__(self, plan: RankPlan, scratch: Path, trainings: Trainings, namespace: dict[str, Any]) -> None:
        self._plan = plan
        self._scratch = scratch
        self._trainings = trainings
        self._steps = trainings.steps
        self._namespace = namespace
        self._steps_at: dict[str, int] = {}
        """The count of optimizer steps at which this rank made or loaded each of its last saves."""

    def check(self, order: SaveOrder) -> tuple[str, ...]:
        chosen = self._slots(order)
        RankSave(chosen)
        return tuple(slot.name for slot in chosen)

    def save(self, order: SaveOrder, number: int = 0) -> None:
        place, writers = self._folder(order.folder), self._writers(order.folder)
        save = folder.new_save(place, order.stamp, number)
        try:
            RankSave(self._slots(order)).write(save)
            self._steps_at = {**dict(list(self._steps_at.items())[-3:]), save.path.name: self._steps.total}
            if self._complete(save, writers):
                # A host that keeps its own saves cannot tell whether the others have finished this one.
                folder.remove_earlier(save, order.stamp, spare=int(len(writers) < self._plan.world_size))
        except (OSError, Refused) as error:
            reason = (error.strerror if isinstance(error, OSError) else None) or error
            mend = " Make room there, or name another folder with %dist_save --to." * isinstance(error, OSError)
            raise SaveError(f"cannot save to {place}: {reason}. Any earlier save is kept.{mend}") from None

    @contextlib.contextmanager
    def periodically(self, order: SaveOrder | None, notice: Callable[[str], None]) -> Iterator[None]:
        if order is None:
            yield
            return
        timer, made = Timer(order.every, lambda: self._steppers(order)), 0

        def save() -> None:
            nonlocal made
            made += 1
            self.save(order, made)
            optimizers = [slot for slot in self._slots(order) if slot.kind == slots.OPTIMIZER] if made == 1 else []
            if optimizers and self._steppers(order).isdisjoint(stepped):
                notice(f"The save holds `{optimizers[0].name}`, but this cell steps another optimizer.")

        def after_step(owner: Any) -> None:
            is_optimizer = isinstance(owner, torch.optim.Optimizer)
            stepped.update([id(owner)] if is_optimizer and not made else ())
            if timer.note(id(owner), self._steps.history(owner).position[1] if is_optimizer else None):
                save()

        stepped: set[int] = set()
        self._steps.after_step = after_step
        try:
            yield
        finally:
            self._steps.after_step = None
        if timer.is_pending:
            save()
        elif not made:
            notice(f"--save-every saved nothing, since no optimizer took {order.every} steps in this cell.")

    def find(self, request: ListSaves) -> tuple[Saved, ...]:
        found = []
        for save in folder.saves_in(self._folder(request.folder)):
            is_ours = bool(request.tidy) and request.tidy in save.path.name
            if save.is_whole or (is_ours and self._complete(save, self._writers(request.folder))):
                with contextlib.suppress(FileNotFoundError, StopIteration):  # another rank has just removed it
                    found.append(self._describe(save))
            elif is_ours:
                save.remove()
        return tuple(found)

    def restore(self, request: Restore) -> tuple[str, ...]:
        save = Save(self._folder(request.folder) / request.save)
        try:
            reader = Reader(save, request.names, self._namespace, torch.device(self._plan.device))
        except Refused:
            raise
        except Exception as error:
            raise Refused(f"{save.path} is damaged ({brief(error)})") from None
        if not request.only_check:
            restored = {id(slot.value) for slot in reader.slots}
            entries = [each for each in self._trainings.look().entries if restored & set(map(id, each.objects))]
            for optimizer in (optimizer for entry in entries for optimizer in entry.bundle.optimizers):
                self._steps.history(optimizer).cut_short = True  # in case the load is interrupted
            reader.load()
            self._steps_at[save.path.name] = self._steps.total
            for entry in entries:
                gradients.drop_later(entry.bundle.parameters.values())
                self._steps.forget([*entry.objects, *entry.bundle.optimizers])
        return tuple(reader.left_out)

    def _describe(self, save: Save) -> Saved:
        try:
            manifests = save.manifests()
        except (ValueError, KeyError) as error:
            raise Refused(f"{save.path} is damaged ({brief(error)})") from None
        first, made_at = next(iter(manifests.values())), self._steps_at.get(save.path.name)
        plain = first["variables"].items() if save.number else ()
        return Saved(
            name=save.path.name,
            variables=tuple(dict.fromkeys(name for each in manifests.values() for name in each["variables"])),
            in_mid_loop=tuple(name for name, each in plain if each["kind"] == slots.VALUE),
            world_size=first["world_size"],
            size=sum(file.stat().st_size for file in save.path.glob("rank-*/*.distcp")),
            age=max(0.0, time.time() - first["time"]),
            steps_since=None if made_at is None else self._steps.total - made_at,
        )

    def _complete(self, save: Save, writers: tuple[int, ...]) -> bool:
        try:
            return save.complete(writers)
        except FileNotFoundError:  # a rank that runs ahead has replaced it by a later one already
            return False

    def _slots(self, order: SaveOrder) -> tuple[slots.Slot, ...]:
        return tuple(slots.slots_for(order.names, self._trainings.look(), self._namespace))

    def _steppers(self, order: SaveOrder) -> set[int]:
        """The ids of the saved optimizers, schedulers and scalers, within any wrappers."""
        state, saved = self._trainings.look(), {id(slot.value) for slot in self._slots(order)}
        objects = (each for entry in state.entries for each in entry.objects if not isinstance(each, torch.nn.Module))
        return {id(each) for each in objects if saved & {id(each), *map(id, state.found.parents(each))}}

    def _folder(self, named: str | None) -> Path:
        return Path(named) if named else self._scratch / "saves"

    def _writers(self, named: str | None) -> tuple[int, ...]:
        """The ranks whose parts make a save whole in that folder."""
        hosts = self._plan.hosts
        return tuple(rank for rank, host in enumerate(hosts) if named or host == hosts[self._plan.rank])
