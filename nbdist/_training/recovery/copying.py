"""Copies parts of the training state from a sound rank, in place, so that all that points at them stays right."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from nbdist._protocol.recovering import CopyParts, Counter
from nbdist._protocol.training import OPTIMIZER, WEIGHTS, Copy
from nbdist._torch.optimizers import broadcast_zero_parameters
from nbdist._training.models.state import TrainingState
from nbdist._training.models.trainings import LocalPart, LocalTraining
from nbdist._training.recovery import sending
from nbdist._training.steps import Steps
from nbdist._training.subscribers import stale_gradients
from nbdist._training.values import finder
from nbdist._training.values.tensors import is_zero
from nbdist._transport import values


def copy_parts(request: CopyParts, namespace: dict[str, Any], steps: Steps) -> list[str]:
    """Do this rank's share of the copies, and return the counters that it has set.

    If this is cut short, the source is still the soundest, as before.
    """
    rank = dist.get_rank()
    trainings = {training.name: training for training in TrainingState(namespace, steps).trainings}
    rewritten = []
    for copy in request.copies:
        if rank not in copy.names:
            continue
        training = trainings[copy.names[rank]]
        part = next(part for part in training.parts if part.key == copy.key)
        if copy.from_owners:
            _finish_zero_step(training, steps)
        elif rank == copy.source:
            _send(copy, part, steps.any_was_cut_short(part.updaters), namespace)
        else:
            cut_short = _receive(copy, part, namespace)
            rewritten.append((training, part, cut_short))
    for training, part, cut_short in rewritten:
        if part.key.kind in (WEIGHTS, OPTIMIZER):
            stale_gradients.drop_later(training.parameters.values())
        for updater in part.updaters:
            steps.history(updater).cut_short = cut_short  # a copy is no sounder than its source
    if torch.cuda.is_initialized():  # so that the sketches after this cell can show that the ranks agree again
        torch.cuda.current_stream().synchronize()
    return _advance_counters([counter for counter in request.counters if rank in counter.targets], namespace)


def _finish_zero_step(training: LocalTraining, steps: Steps) -> None:
    for optimizer in filter(is_zero, training.optimizers):
        broadcast_zero_parameters(optimizer)
        steps.history(optimizer).cut_short = False
    stale_gradients.drop_later(training.parameters.values())


def _send(copy: Copy, part: LocalPart, cut_short: bool, namespace: dict[str, Any]) -> None:
    buffers = values.dump({copy.holder: (part.read(), cut_short)}, namespace, bring_globals=False)
    for target in copy.targets:
        sending.send(buffers, target)


def _receive(copy: Copy, part: LocalPart, namespace: dict[str, Any]) -> bool:
    """Overwrite the part, and return whether the source's own update was cut short."""
    with torch.no_grad():
        contents, cut_short = values.load(sending.receive(copy.source), namespace, "cpu")[copy.holder]
        part.write(contents)
    return bool(cut_short)


def _advance_counters(counters: Sequence[Counter], namespace: dict[str, Any]) -> list[str]:
    behind = [counter for counter in counters if _is_one_behind(counter, namespace)]
    for counter in behind:
        finder.assign(namespace, counter.name, counter.value)
    return [counter.name for counter in behind]


def _is_one_behind(counter: Counter, namespace: dict[str, Any]) -> bool:
    """Read the counter again. A costly variable is not sketched after every cell, so it may have changed unseen."""
    try:
        value = eval(counter.name, {}, namespace)
    except Exception:  # the user has deleted or replaced what held it
        return False
    return type(value) is int and value == counter.value - 1
