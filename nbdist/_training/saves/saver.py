"""Answers the requests about saves."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from nbdist._guard.guard import Guard
from nbdist._process import log
from nbdist._protocol.saves import Folder, Listing, ListSaves, Restore, RestoreCheck, SaveCheck, SaveOrder, stamp_of
from nbdist._protocol.training import WEIGHTS
from nbdist._training.errors import Refused, brief
from nbdist._training.models.state import TrainingState
from nbdist._training.pausing import paused_run
from nbdist._training.saves import caveats, folder, preemption, slots
from nbdist._training.saves.caveats import Place, Sketches
from nbdist._training.saves.committing import Destination, StepsDiffer
from nbdist._training.saves.folder import Damaged, Save
from nbdist._training.saves.lineage import Lineage
from nbdist._training.saves.merging import Merger
from nbdist._training.saves.pacing import Pacing, optimizers_of
from nbdist._training.saves.periodic import Periodic
from nbdist._training.saves.reading import Reader
from nbdist._training.saves.slots import Slot
from nbdist._training.saves.writing import Context, Part
from nbdist._training.steps import Steps
from nbdist._training.subscribers import stale_gradients


class SaveError(RuntimeError):
    pass


class Saver:
    def __init__(self, guard: Guard, scratch: Path, steps: Steps, namespace: dict[str, Any]) -> None:
        self._guard = guard
        self._scratch = scratch
        self._steps = steps
        self._namespace = namespace
        self._lineage = Lineage(self._steps)
        self._running: dict[str, Sketches | None] = {}
        """By stamp, the cells that save periodically: what each leaves out of its saves, as at its first step."""

    # Saving

    def check(self, order: SaveOrder) -> SaveCheck:
        state = TrainingState(self._namespace, self._steps)
        undefined = tuple(name for name in order.names if not slots.is_defined(name, self._namespace))
        chosen = self._slots(order, state, leave_out=undefined)
        Part(chosen)  # it raises if one cannot be pickled
        names = tuple(slot.name for slot in chosen)
        holders = tuple(name for name in order.names if name not in (*names, *undefined))
        related = tuple(origin.save.name for origin in self._lineage.related(chosen))
        return SaveCheck(names, undefined, holders, related, self._is_trained(chosen, state))

    def save(self, order: SaveOrder) -> None:
        place = None
        at_first_step = None
        if frame := paused_run.frame():
            place = Place(frame, frame.f_lasti, goes_round_again=True)
            at_first_step = next(iter(self._running.values()), None)
        try:
            with paused_run.in_effect():
                self._save(order, 0, place, at_first_step)
        except Refused as error:
            mend = " Run %dist_recover first." if isinstance(error, StepsDiffer) else ""
            raise SaveError(f"nothing was saved: {error}. Any earlier save is kept.{mend}") from None

    def begin_cell(self) -> None:
        with log.swallowing("sample the saved weights"):  # as when the GPU is lost
            self._lineage.begin_cell()

    def before_recovery(self) -> None:
        with log.swallowing("compare the saved weights"):
            self._lineage.before_recovery()

    @contextlib.contextmanager
    def periodically(self, order: SaveOrder | None, notice: Callable[[str], None]) -> Iterator[None]:
        """Save while a cell runs. A save that cannot be made ends the cell only if the disk is at fault."""
        if order is None:
            yield
            return

        def on_first_step(frame: FrameType) -> None:
            with log.swallowing("sketch what saves leave out"):  # the first save meets the fault too, and says so
                saved = self._slots(order, TrainingState(self._namespace, self._steps))
                self._running[order.stamp] = caveats.sketch_unsaved(frame, self._namespace, saved)

        pacing = Pacing(order, self._steps, notice)

        def calls_for_saves(optimizer: Any) -> bool:
            with log.swallowing("tell what an optimizer trains"):  # the save meets the fault too, and says so
                state = TrainingState(self._namespace, self._steps)
                return pacing.counts(optimizer, self._slots(order, state), state)
            return True

        def save(number: int, place: Place) -> None:
            try:
                found = self._save(order, number, place, self._running[order.stamp])
            except Refused as error:
                notice(f"--save-every has left out a save: {error}. Any earlier save is kept.")
                return
            unsaved = self._unsaved_optimizer(found) if number == 1 else None
            if unsaved:
                notice(f"The save holds `{unsaved}`, but this cell steps another optimizer.")

        periodic = Periodic(order.every, self._steps, on_first_step, calls_for_saves, save)
        self._running[order.stamp] = None
        self._lineage.expect_saves(order.every)
        try:
            with preemption.outlasting_sigterm(self._scratch), periodic.saving():
                yield
        finally:
            del self._running[order.stamp]
        if not (periodic.made or pacing.has_told):
            notice(f"--save-every saved nothing, since no optimizer took {order.every} steps in this cell.")

    def _save(self, order: SaveOrder, number: int, place: Place | None, at_first_step: Sketches | None) -> list[Slot]:
        destination = self._destination(order.folder)
        state = TrainingState(self._namespace, self._steps)
        chosen = self._slots(order, state)
        part = Part(chosen)
        save = folder.new_save(destination.path, order.stamp, number)
        context = Context(
            moment=self._moment(chosen, is_periodic=number > 0),
            peers=_peers_by_address(state),
            parents=self._lineage.parents(save.path, chosen),
            is_trained=self._is_trained(chosen, state),
            caveats=self._caveats(place, chosen, state, at_first_step) if place else [],
        )
        try:
            summary = part.write(save, context)
            self._lineage.note(save.path, chosen, state, context.is_trained, is_current=True)
            if destination.note_written(save, summary):
                destination.commit(save, order.overwrite)
        except OSError as error:
            raise SaveError(
                f"cannot save to {destination.path}: {error.strerror or error}. Any earlier save is kept. "
                "Make room there, or name another folder with %dist_save --to."
            ) from None
        return chosen

    def _is_trained(self, chosen: Sequence[Slot], state: TrainingState) -> bool:
        """Whether an optimizer has stepped these models, or they come from a save of trained ones."""
        models = [slot for slot in chosen if slot.kind == slots.MODULE] or chosen
        if any(self._steps.history(each).position[1] for each in optimizers_of(models, state)):
            return True
        return any(origin.is_trained for origin in self._lineage.related(chosen))

    def _caveats(
        self, place: Place, chosen: Sequence[Slot], state: TrainingState, at_first_step: Sketches | None
    ) -> list[str]:
        try:
            return caveats.describe(place, chosen, state, self._steps, self._namespace, at_first_step)
        except Exception as error:  # as when a thread of the user's changes a variable; the save matters more
            log.logger.exception("Could not find what a save lacks")
            return [f"Whether it lacks anything could not be checked ({brief(error)})."]

    def _moment(self, chosen: Sequence[Slot], is_periodic: bool) -> dict[str, int]:
        """Return counts that are equal on the ranks if they are at the same step."""
        moment = {}
        for slot in chosen:
            if slot.kind == slots.OPTIMIZER:
                cell, count = self._steps.history(slot.value).position
                moment[f"cell of {slot.name}"] = cell
                moment[f"steps of {slot.name}"] = count
        if not is_periodic:
            return moment
        if not self._guard.plan.guard:  # no collectives are counted, so nothing shows that they are
            return moment | {"rank": self._guard.plan.rank}
        for group in self._guard.groups.values():
            moment[group.channel.name] = group.channel.count
            if group.has_nccl:
                moment[group.gpu_channel.name] = group.gpu_channel.count
        return moment

    def _unsaved_optimizer(self, saved: Sequence[Slot]) -> str | None:
        """Name a saved optimizer if none of them has stepped in this cell."""
        optimizers = [slot for slot in saved if slot.kind == slots.OPTIMIZER]
        for optimizer in optimizers_of(optimizers, TrainingState(self._namespace, self._steps)):
            if self._steps.has_stepped_in_this_cell(optimizer):
                return None
        return optimizers[0].name if optimizers else None

    def _slots(self, order: SaveOrder, state: TrainingState, leave_out: Sequence[str] = ()) -> list[Slot]:
        absent = {name for rank, name in order.absent if rank == self._guard.plan.rank}
        absent = {name for name in absent if not slots.is_defined(name, self._namespace)}
        names = order.names or slots.names_of_all_training(state)
        return slots.slots_for([name for name in names if name not in {*absent, *leave_out}], state, self._namespace)

    # Listing

    def find(self, request: ListSaves) -> Listing:
        found = {}
        damaged = {}
        destinations = {named: self._destination(named) for named in request.folders}
        for named, destination in destinations.items():
            if destination.writers[0] != self._guard.plan.rank:
                continue
            try:
                for save in folder.saves_in(destination.path):
                    stamp = stamp_of(save.name)
                    if stamp in request.own_stamps and stamp not in self._running and save.is_unfinished:
                        destination.settle(save)
                found[named], damaged[named] = destination.list_saves()
            except OSError as error:
                raise Refused(f"{destination.path} cannot be used: {error.strerror}") from None
        return Listing(found, damaged, self._lineage.steps_since([each.path for each in destinations.values()]))

    # Restoring

    def check_restore(self, request: Restore) -> RestoreCheck:
        """Check all that can be checked, and change nothing."""
        writers = self._destination(request.folder).writers
        peers = _peers_by_address(TrainingState(self._namespace, self._steps))
        targets: dict[int, tuple[str, str]] = {}
        left_out = []
        not_built = []
        notes = []
        try:
            for reader in self._readers(request):
                reader.verify_files(writers.index(self._guard.plan.rank), len(writers))
                notes += reader.check_fit(peers, targets)
                left_out += reader.left_out
                not_built += reader.not_built
        except Damaged as error:
            return RestoreCheck(damaged=str(error))
        return RestoreCheck(tuple(left_out), tuple(not_built), tuple(notes))

    def restore(self, request: Restore) -> None:
        readers = self._readers(request)
        state = TrainingState(self._namespace, self._steps)
        restored = [slot for reader in readers for slot in reader.slots]
        ids = {id(slot.value) for slot in restored}
        trainings = [training for training in state.trainings if not ids.isdisjoint(map(id, training.objects))]
        for training in trainings:
            for optimizer in training.optimizers:
                self._steps.history(optimizer).cut_short = True  # in case the load is interrupted
        models = (model for training in state.trainings for model in training.models)
        merger = Merger(tensor for model in models for tensor in (*model.parameters(), *model.buffers()))
        self._lineage.note_loaded_over([slot.name for slot in restored])
        with paused_run.in_effect():
            for reader in readers:
                reader.load(merger)
                if reader.save.name == request.random_state_from:
                    reader.load_random_state()
        for reader in readers:
            is_whole = reader.is_all_of_the_save
            self._lineage.note(reader.save.path, reader.slots, state, reader.is_trained, is_whole)
        for training in trainings:
            stale_gradients.drop_later(training.parameters.values())
            self._steps.forget([*training.objects, *training.optimizers])

    def _readers(self, request: Restore) -> list[Reader]:
        path = self._destination(request.folder).path
        device = torch.device(self._guard.plan.device)
        return [Reader(Save(path, save), names, self._namespace, device) for save, names in request.variables.items()]

    def _destination(self, named: Folder) -> Destination:
        return Destination(named, self._scratch, self._guard)


def _peers_by_address(state: TrainingState) -> dict[int, tuple[int, ...]]:
    """Return the ranks on which a wrapper, such as DDP, keeps each weight equal."""
    parts = (part for training in state.trainings for part in training.parts)
    replicated = (part for part in parts if part.key.kind == WEIGHTS and len(part.key.peers) > 1)
    return {tensor.data_ptr(): part.key.peers for part in replicated for tensor in part.read() if tensor.numel()}
