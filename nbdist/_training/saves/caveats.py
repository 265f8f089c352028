"""Finds what a run that resumes from a save in mid-loop would lack, for the restore to say."""

from __future__ import annotations

import io
import linecache
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from nbdist._diagnosis.replicas import is_named
from nbdist._process.frames import make_frame
from nbdist._process.local_variables import locals_of
from nbdist._process.scope import scope_of
from nbdist._torch.modules import own_buffers, unsaved_buffer_names
from nbdist._torch.state_dicts import is_wrapper
from nbdist._training.models.state import TrainingState
from nbdist._training.models.trainings import name_of, trained_in
from nbdist._training.pausing import loops
from nbdist._training.pausing.turn_end import frames_in_loops
from nbdist._training.recovery.sketches import sketch
from nbdist._training.saves import slots
from nbdist._training.saves.slots import Slot
from nbdist._training.steps import Steps
from nbdist._training.values import finder, walker

_NAMES_LISTED = 12
_LEVELS_SAVED_WITH_A_VALUE = 3
_ITEMS_SAVED_WITH_A_VALUE = 1000
_FIRST_STEP_OF_A_PATH = re.compile(r"\.\w+|\[[^\]]*\]")

Sketches = Mapping[str, Mapping[str, str]]


@dataclass(frozen=True)
class Place:
    """Where in a cell a save is made."""

    frame: FrameType | None
    """None at the end of the cell."""
    head: int | None = None
    """The offset at which the frame's loop begins."""
    goes_round_again: bool = False
    is_in_mid_turn: bool = False


def sketch_unsaved(frame: FrameType | None, namespace: dict[str, Any], saved: Sequence[Slot]) -> Sketches:
    """Summarise every variable that the save leaves out, and what a saved model keeps outside its state_dict."""
    names = [slot.name for slot in saved]
    covered = _objects_saved_with(saved)
    holders = {id(value) for value in namespace.values() if type(value) not in slots.SCALARS}
    sketches = {}
    for name, value in scope_of(frame, namespace).items():
        is_alias = name not in namespace and id(value) in holders  # as `self` is
        if name not in names and not name.startswith("_") and not is_alias:
            parts = sketch(value, skip=covered)
            sketches[name] = {path: token for path, token in parts.items() if not is_named([name + path], names)}
    for slot in saved:
        for name, value in _outside_the_state_dict(slot).items():
            sketches[name] = {"": repr(value)} if type(value) in slots.SCALARS else sketch(value)
    return sketches


def describe(
    place: Place,
    saved: Sequence[Slot],
    state: TrainingState,
    steps: Steps,
    namespace: dict[str, Any],
    at_first_step: Sketches | None,
) -> list[str]:
    """Return a sentence for each way in which a run resumed from here would not be the same run."""
    caveats = []
    if place.is_in_mid_turn:
        caveats.append("It was made right after an optimizer step, before the lines that follow had run.")
    if place.frame and place.head is not None and place.goes_round_again:
        caveats += _describe_loop(place.frame, place.head, saved, steps)
    lacking = [*_unsaved_steppers(saved, state, steps), *_unsaved_iterators(place, namespace, saved)]
    names = {slot.name for slot in saved}
    lacking += [name for name, is_carried_over in _assigned(place).items() if is_carried_over and name not in names]
    if at_first_step is not None:
        changed = _changed(at_first_step, sketch_unsaved(place.frame, namespace, saved), saved, place)
        lacking += set(changed) - _assigned(place).keys()
    if lacking:
        caveats.append(f"It lacks {_listed(lacking)}, which the run also changes.")
    if steps.has_stepped and steps.has_unused_gradients:
        caveats.append("It lacks the gradients that had been computed since the last optimizer step.")
    return caveats


def _describe_loop(frame: FrameType, head: int, saved: Sequence[Slot], steps: Steps) -> Iterator[str]:
    code = frame.f_code
    line = loops.first_line(code, head, head)
    source = linecache.getline(code.co_filename, line).strip()
    loop = f"the loop at {make_frame(code.co_filename, line, code.co_name).place}"
    if source:
        loop += f" (`{source}`)"
    variables = loops.loop_variables(code, head)
    are_saved = {slot.name for slot in saved}.issuperset(variables) and not locals_of(frame, variables)
    if not are_saved:
        yield f"The position of {loop} is not in it, so that loop starts anew."
    if loops.first_line(code, head) < line or frames_in_loops(frame)[1:]:
        schedulers = (slot for slot in saved if isinstance(slot.value, torch.optim.lr_scheduler.LRScheduler))
        waiting = [slot.name for slot in schedulers if steps.history(slot.value).ended < steps.last_update]
        such_as = f", such as a step of {_listed(waiting)}," if waiting else ""
        yield f"The rest of {loop if are_saved else 'that loop'} and the lines after it{such_as} had not yet run."


def _unsaved_steppers(saved: Sequence[Slot], state: TrainingState, steps: Steps) -> list[str]:
    """Name the unsaved optimizers, schedulers and scalers that step in this cell, or belong to a saved model."""
    covered = _objects_saved_with(saved)
    names = []
    for training in state.trainings:
        is_saved_in_part = any(id(each) in covered for each in training.objects)
        for each in training.objects:
            has_stepped = steps.has_stepped_in_this_cell(each)
            is_awaited = is_saved_in_part and any(each is scheduler for scheduler in training.schedulers)
            if id(each) not in covered and (has_stepped or is_awaited):
                names.append(name_of(state.found, each))
    return names


def _unsaved_iterators(place: Place, namespace: dict[str, Any], saved: Sequence[Slot]) -> list[str]:
    """Name the iterators that the running functions use, as in `next(batches)`. No sketch shows their position."""
    if place.frame is None:
        return []
    used = {*place.frame.f_code.co_names, *place.frame.f_code.co_varnames}
    used -= {slot.name for slot in saved} | _assigned(place).keys()
    variables = scope_of(place.frame, namespace, used)
    return sorted(name for name, value in variables.items() if _is_iterator(type(value)))


def _is_iterator(kind: type) -> bool:
    return hasattr(kind, "__next__") and not issubclass(kind, io.IOBase)


def _assigned(place: Place) -> Mapping[str, bool]:
    """The variables that the loop assigns, each with whether it carries a value over to the next turn."""
    if place.frame is None or place.head is None:
        return {}
    return loops.assigned_in_loop(place.frame.f_code, place.head)


def _changed(before: Sketches, now: Sketches, saved: Sequence[Slot], place: Place) -> Iterator[str]:
    """Name the variables that have changed. Of one that is saved in part, name the attributes or items."""
    sets_the_epoch = place.frame is not None and "set_epoch" in place.frame.f_code.co_names
    for name in now.keys() & before.keys():
        paths = {path for path, _ in before[name].items() ^ now[name].items()}
        if sets_the_epoch:  # the next turn tells the sampler its epoch again
            paths = {path for path in paths if not path.endswith(".epoch")}
        if paths and any(finder.is_within(slot.name, name) for slot in saved):
            steps = (_FIRST_STEP_OF_A_PATH.match(path) for path in paths)
            yield from (name + step.group() for step in steps if step)
        elif paths:
            yield name


def _objects_saved_with(saved: Sequence[Slot]) -> set[int]:
    """Return the ids of the saved objects and of their parts, to which other variables may lead too."""
    ids: set[int] = set()
    for slot in saved:
        if slot.kind == slots.MODULE:
            ids.update(map(id, (*slot.value.modules(), *trained_in(slot.value), *slot.value.buffers())))
            continue
        level = [slot.value]
        for _ in range(_LEVELS_SAVED_WITH_A_VALUE):
            level = [each for each in level if type(each) not in slots.SCALARS and id(each) not in ids]
            ids.update(map(id, level))
            edges = (edge for each in level for edge in walker.edges_of(each, _ITEMS_SAVED_WITH_A_VALUE))
            level = [edge.value for edge in edges if _is_saved_with(slot, edge.value)]
        ids.update(map(id, slot.trainable_tensors()))
    return ids


def _is_saved_with(slot: Slot, part: Any) -> bool:
    """A scheduler holds its optimizer, and an average may hold its model, yet neither saves that."""
    if slot.kind == slots.OPTIMIZER or slot.kind == slots.VALUE:
        return not issubclass(type(part), torch.nn.Module)
    return not issubclass(type(part), (torch.nn.Module, torch.optim.Optimizer, torch.nn.Parameter))


def _outside_the_state_dict(slot: Slot) -> dict[str, Any]:
    """Collect what a state_dict leaves out: some buffers, counters and rates in attributes, and what is frozen."""
    found: dict[str, Any] = {}
    if slot.kind == slots.OPTIMIZER and not type(slot.value).__module__.startswith("torch."):
        in_state_dict = slot.read().keys()
        for name, value in vars(slot.value).items():
            if type(value) in (int, float, torch.Tensor) and name.lstrip("_") not in in_state_dict:
                found[f"{slot.name}.{name}"] = value
    if slot.kind != slots.MODULE:
        return found
    # torch's wrappers keep counters of their own, which do not change what is computed.
    modules = [(path, each) for path, each in slot.value.named_modules(prefix=slot.name) if not is_wrapper(each)]
    for path, module in modules:
        for name in unsaved_buffer_names(module):
            found[f"{path}.{name}"] = own_buffers(module).get(name)
        for name, value in vars(module).items():
            if type(value) in (int, float, torch.Generator):
                found[f"{path}.{name}"] = value
    # A loop may well switch the whole model to eval() and back, so only the layers in another mode count.
    found[f"{slot.name}.training"] = str([path for path, each in modules if each.training != modules[0][1].training])
    found[f"{slot.name}.requires_grad"] = str([int(each.requires_grad) for each in trained_in(slot.value)])
    return found


def _listed(names: Iterable[str]) -> str:
    distinct = sorted(set(names))
    more = f" and {len(distinct) - _NAMES_LISTED} more" if len(distinct) > _NAMES_LISTED else ""
    return ", ".join(f"`{name}`" for name in distinct[:_NAMES_LISTED]) + more
