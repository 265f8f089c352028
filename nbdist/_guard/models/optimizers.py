"""Tells whether an optimizer's state is a replica, and samples that state where nothing else can tell.

DDP makes the gradients equal, so the state of torch's own optimizers is equal too. Any other optimizer may keep only
its rank's shard, as distributed Muon does.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import weakref
from typing import Any, NamedTuple

import torch

from nbdist._guard.models.steps import History, Steps
from nbdist._guard.models.tensors import digest, fingerprint, spread_over
from nbdist._protocol.training import Position

_STATES_SAMPLED = 4
_ELEMENTS_SAMPLED = 32
_SAMPLES_KEPT = 6
# What torch, its schedulers and its scalers keep on any optimizer, apart from hooks.
_USUAL_ATTRIBUTES = {"defaults", "state", "param_groups", "step", "_opt_called", "grad_scale", "found_inf"}
_BOOKKEEPING = ("_optimizer_", "_warned_", "_zero_grad_")

_samples: weakref.WeakKeyDictionary[History, collections.deque[tuple[Position, StateSample]]] = (
    weakref.WeakKeyDictionary()
)


class StateSample(NamedTuple):
    """A few values of an optimizer's state. Taking them never waits for the GPU, but `checksum` does."""

    layout: list[object]
    values: list[torch.Tensor]

    def checksum(self) -> str:
        return digest((self.layout, fingerprint(self.values)))


def is_stock(optimizer: Any) -> bool:
    """Return whether the optimizer's update is one of torch's own."""
    return str(getattr(type(optimizer).step, "__module__", "")).startswith("torch.optim.")


def extra_attributes(optimizer: Any) -> dict[str, Any]:
    """Return what an optimizer that is not torch's keeps outside its `state`."""
    if is_stock(optimizer):
        return {}
    return {
        name: value
        for name, value in vars(optimizer).items()
        if name not in _USUAL_ATTRIBUTES and not name.startswith(_BOOKKEEPING)
    }


def sample_state(optimizer: Any) -> StateSample:
    """Sample the state of a few parameters, and note how many have any."""
    states = [state for state in list(optimizer.state.values()) if type(state) is dict and state]
    sample = StateSample([len(states)], [])
    for state in states[:: 1 + len(states) // _STATES_SAMPLED]:
        for name, value in itertools.islice(state.items(), _ELEMENTS_SAMPLED):
            if type(value) is torch.Tensor and value.layout is torch.strided and not value.is_meta:
                sample.layout.append((name, tuple(value.shape)))
                sample.values.append(spread_over(value, _ELEMENTS_SAMPLED).clone())
            else:
                sample.layout.append((name, value if type(value) in (int, float) else type(value).__name__))
    return sample


def sample_before_update(steps: Steps, optimizer: Any) -> None:
    """Sample the state that earlier steps have left: at a cell's first step, and after 1, 2, 4, 8… of its steps."""
    if is_stock(optimizer):
        return
    history = steps.history(optimizer)
    cell, count = history.position
    is_due = cell != steps.cell or count.bit_count() == 1
    if not is_due or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        return
    with contextlib.suppress(Exception):  # without a sample the state is left alone, and the step must go on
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
