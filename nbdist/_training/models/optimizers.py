"""Tells whether an optimizer's state is a replica, and samples that state where nothing else can tell.

DDP makes the gradients equal, so the state of torch's own optimizers is equal too. Any other optimizer may keep only
its rank's shard, as distributed Muon does.
"""

from __future__ import annotations

import collections
import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from nbdist._process import log
from nbdist._protocol.training import Position
from nbdist._torch.cuda_streams import is_capturing
from nbdist._torch.optimizers import is_torchs_attribute
from nbdist._torch.tensors import is_dtensor
from nbdist._training.history import History
from nbdist._training.steps import Steps
from nbdist._training.values.fingerprint import checksum_of, digest
from nbdist._training.values.tensors import parameters_of, spread_over
from nbdist._training.values.walker import Walk

_STATES_SAMPLED = 4
_ELEMENTS_SAMPLED = 32
_PARTS_SAMPLED = 64
_SAMPLES_KEPT = 6

_samples: weakref.WeakKeyDictionary[History, collections.deque[tuple[Position, StateSample]]] = (
    weakref.WeakKeyDictionary()
)


class StateSample(NamedTuple):
    """A few values of an optimizer's state. Taking them never waits for the GPU, but `checksum` does."""

    layout: list[object]
    values: list[torch.Tensor]

    def checksum(self) -> str:
        return digest((self.layout, [checksum_of(value) for value in self.values]))


def is_stock(optimizer: Any) -> bool:
    """Return whether the optimizer's update is one of torch's own."""
    return str(getattr(type(optimizer).step, "__module__", "")).startswith("torch.optim.")


def extras(optimizer: Any) -> dict[str, Any]:
    """Return what an optimizer that is not torch's keeps in attributes, or in its `state` under tensors of its own."""
    if is_stock(optimizer):
        return {}
    found = {name: value for name, value in vars(optimizer).items() if not is_torchs_attribute(name)}
    parameters = set(map(id, parameters_of(optimizer)))
    entries = list(optimizer.state.items())
    others = [state for key, state in entries if type(key) is not str and id(key) not in parameters]
    if others:
        found["state"] = others
    return found


def sample_state(optimizer: Any) -> StateSample:
    """Sample the state of a few parameters and that which has a name, and note how many parameters have any."""
    in_order = (optimizer.state.get(parameter) for parameter in parameters_of(optimizer))
    states = [state for state in in_order if isinstance(state, torch.Tensor) or state]
    named = {key: state for key, state in list(optimizer.state.items()) if type(key) is str}
    sample = StateSample([len(states)], [])
    walk: Walk[Any] = Walk([*states[:: 1 + len(states) // _STATES_SAMPLED], named], _PARTS_SAMPLED)
    for value in walk:
        if isinstance(value, dict):
            keys = sorted((key for key in value if type(key) in (str, int)), key=str)
            sample.layout.append(keys)
            walk.add(value[key] for key in keys)
        elif type(value) in (list, tuple):
            sample.layout.append(len(value))
            walk.add(value[:_STATES_SAMPLED])
        elif type(value) is torch.Tensor and value.layout is torch.strided and not value.is_meta:
            sample.layout.append(tuple(value.shape))
            sample.values.append(spread_over(value, _ELEMENTS_SAMPLED).clone())
        elif type(value) in (int, float, bool, str, type(None)):
            sample.layout.append(value)
        elif is_dtensor(value) or is_stock(optimizer):  # placements, or DDP, say where it is a replica
            sample.layout.append(type(value).__name__)
        else:  # what cannot be read must not pass for equal
            sample.layout.append((type(value).__name__, dist.get_rank()))
    return sample


def sample_before_update(steps: Steps, optimizer: Any) -> None:
    """Sample the state that earlier steps have left: at a cell's first step, and after 1, 2, 4, 8… of its steps."""
    if is_stock(optimizer):
        return
    history = steps.history(optimizer)
    cell, count = history.position
    is_due = cell != steps.cell or count.bit_count() == 1
    if not is_due or is_capturing():
        return
    with log.swallowing("sample an optimizer's state"):
        _add_sample(history, optimizer)


def state_checksums(history: History, optimizer: Any) -> dict[Position, str]:
    """Return the checksum of each sample, and of the present state, by the step that it came after."""
    _add_sample(history, optimizer)
    return {position: sample.checksum() for position, sample in _samples.get(history, ())}


def _add_sample(history: History, optimizer: Any) -> None:
    if history.position == (0, 0) or history.cut_short:
        return
    samples = _samples.setdefault(history, collections.deque(maxlen=_SAMPLES_KEPT))
    if not samples or samples[-1][0] != history.position:
        samples.append((history.position, sample_state(optimizer)))
