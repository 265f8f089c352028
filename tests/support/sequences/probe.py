"""The part of a sequence that runs on the ranks, as a module of the user's own. It knows nothing of nbdist."""

import fcntl
import hashlib
import json
import os
import random

import torch

VARIABLES = (
    *("model", "optimizer", "by_step", "by_epoch", "average", "generator", "loader"),
    *("history", "log_every", "step", "epoch"),
)

_MAX_STEPS = 3000
"""Ends a training whose test was killed."""

recording = None
"""Set for an undisturbed run."""


class Cut(Exception):
    """Leaves the loop in mid-epoch."""


class Recording:
    """Keeps the state at every mark, up to the end of the epoch that holds `last_step`."""

    def __init__(self, cuts, last_step):
        self.cuts = cuts
        self.last_step = last_step
        self.states = {}

    def add(self, variables, place):
        step = variables["step"]
        self.states[step, place] = state(variables)
        if place == "turn" and step in self.cuts:
            raise Cut

    def run(self, variables, cell):
        """Run the training cell, and run it again after each cut."""
        self.add(variables, "rest")
        while True:
            try:
                return exec(cell, variables)
            except Cut:
                continue


def mark(variables, place):
    """If the test has put a gate here, tell it this rank's state, and wait until it opens the gate.

    The wait is one blocking call, since nbdist could take a polling loop for the loop that it is to pause.
    """
    if recording:
        recording.add(variables, place)
        return
    try:
        gate = os.open(f"gates/{variables['step']}-{place}", os.O_WRONLY | os.O_APPEND)
    except FileNotFoundError:
        return
    try:
        os.write(gate, json.dumps([variables["rank"], state(variables)]).encode() + b"\n")
        fcntl.flock(gate, fcntl.LOCK_SH)
    finally:
        os.close(gate)


def is_enough(step):
    if recording:
        return step >= recording.last_step
    return os.path.exists("gates/enough") or step >= _MAX_STEPS


def state(variables):
    """A checksum of each part of the training state. Plain numbers stand for themselves."""
    parts = {name: variables[name] for name in VARIABLES if name in variables}
    if "model" in parts:
        parts["model's buffers"] = dict(parts["model"].named_buffers())
    parts["random state"] = (torch.get_rng_state(), random.getstate())
    return {name: value if type(value) is int else _checksum(value) for name, value in parts.items()}


def _checksum(value):
    return hashlib.sha256(repr(_plain(value)).encode()).hexdigest()[:8]


def _plain(value):
    if isinstance(value, torch.Tensor):
        return (str(value.dtype), tuple(value.shape), hashlib.sha256(value.detach().numpy().tobytes()).digest())
    if isinstance(value, torch.nn.Module):
        return _plain([dict(value.named_parameters()), [module.training for module in value.modules()]])
    if isinstance(value, torch.Generator):
        return _plain(value.get_state())
    if isinstance(value, torch.utils.data.DataLoader):
        return _plain([value.dataset.tensors, getattr(value.sampler, "rank", None)])
    if hasattr(value, "state_dict"):
        return _plain(value.state_dict())
    if isinstance(value, dict):
        return sorted((str(key), _plain(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return [item if type(item) is int else _plain(item) for item in value]
    return value
