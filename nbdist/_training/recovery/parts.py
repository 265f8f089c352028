"""Copies parts of the training state from a sound rank, in place, so that all that points at them stays right."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
import torch.distributed as dist

from nbdist._protocol.recovering import CopyParts
from nbdist._protocol.training import OPTIMIZER, WEIGHTS
from nbdist._torch.optimizers import broadcast_zero_parameters
from nbdist._training.models.trainings import Trainings
from nbdist._training.recovery import sending
from nbdist._training.subscribers import stale_gradients
from nbdist._training.values import finder
from nbdist._training.values.tensors import is_zero
from nbdist._transport import values


def copy_parts(request: CopyParts, trainings: Trainings, namespace: dict[str, Any]) -> list[str]:
    """Returns the counters that were set. If this is cut short, the source is still the soundest, as before."""
    rank, entries = dist.get_rank(), {entry.name: entry for entry in trainings.look().entries}
    rewritten = []
    for copy in (copy for copy in request.copies if rank in copy.names):
        entry = entries[copy.names[rank]]
        piece = next(piece for piece in entry.pieces if piece.key == copy.key)
        if copy.from_owners:
            for zero in filter(is_zero, entry.bundle.optimizers):
                broadcast_zero_parameters(zero)
                trainings.steps.history(zero).cut_short = False
            stale_gradients.drop_later(entry.bundle.parameters.values())
            continue
        if rank == copy.source:
            cut_short = any(trainings.steps.history(each).cut_short for each in entry.bundle.optimizers)
            parts = values.dump({copy.holder: (piece.read(), cut_short)}, namespace, bring_globals=False)
            for target in copy.targets:
                sending.send(parts, target)
            continue
        with torch.no_grad():
            state, cut_short = values.load(sending.receive(copy.source), namespace, "cpu")[copy.holder]
            piece.write(state)
        if copy.key.kind in (WEIGHTS, OPTIMIZER):
            rewritten.append((entry.bundle, cut_short))
    for bundle, cut_short in rewritten:
        stale_gradients.drop_later(bundle.parameters.values())
        for optimizer in bundle.optimizers:
            trainings.steps.history(optimizer).cut_short = cut_short  # a copy is no sounder than its source
    if torch.cuda.is_initialized():  # so that the sketches after this cell can show that the ranks agree again
        torch.cuda.current_stream().synchronize()
    behind = [
        each for each in request.counters if rank in each.targets and _value(each.name, namespace) == each.value - 1
    ]
    for counter in behind:
        finder.assign(namespace, counter.name, counter.value)
    return [counter.name for counter in behind]


def _value(name: str, namespace: dict[str, Any]) -> int | None:
    """A costly variable is not sketched after every cell, so the counter may have changed unseen."""
    with contextlib.suppress(Exception):
        return value if type(value := eval(name, {}, namespace)) is int else None
    return None
