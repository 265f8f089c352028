"""Pickles the objects that belong to one rank, so that they arrive as the receiver's own."""

from __future__ import annotations

import io
import os
import pkgutil
import sys
import weakref
from typing import Any

import torch
import torch.distributed as dist

from nbdist._torch import meshes
from nbdist._training.between_ranks import between_ranks
from nbdist._training.recovery import tokens
from nbdist._training.values.kinds import has_base


def for_another_rank(value: Any, device: torch.device) -> Any:
    """Say how to pickle the value, as `__reduce__` would, if it needs a special way. `device` is the sender's."""
    kind = type(value)
    # A scheduler wraps its optimizer's `step` in a function that holds a weak reference.
    referent = value() if kind is weakref.ref else None
    if referent is not None:
        return weakref.ref, (referent,)
    if issubclass(kind, io.IOBase) and kind not in (io.StringIO, io.BytesIO):
        raise TypeError("an open file")
    if tokens.is_shared_method(value) and tokens.imported_name(value):  # or it would bring its generator
        return pkgutil.resolve_name, (tokens.imported_name(value),)
    if kind is torch.device and value == device:
        return _own_device, ()
    if has_base(value, "DeviceMesh"):
        return _new, (kind,), meshes.state_of(value), None, None, meshes.fill
    if kind.__module__ == "accelerate.state" and "_shared_state" in vars(kind):
        loops = {key: [None] for key in vars(value) if "dataloader_references" in key}  # the receiver is in no loop
        partial_state = sys.modules["accelerate.state"].PartialState
        return _accelerate_state, (kind, vars(value) | loops, partial_state, dict(partial_state._shared_state))
    if issubclass(kind, torch.optim.Optimizer) and kind.__getstate__ is torch.optim.Optimizer.__getstate__:
        # Optimizer.__getstate__ would keep only `defaults`, `state` and `param_groups`.
        return _new, (kind,), {key: each for key, each in vars(value).items() if key != "step"}
    return between_ranks(value)


def _new(kind: Any) -> Any:
    return kind.__new__(kind)


def _own_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else torch.device("cpu")


def _accelerate_state(kind: Any, theirs: dict[str, Any], partial_state: Any, their_partial: dict[str, Any]) -> Any:
    """Rebuild one of accelerate's state objects for this rank.

    All instances of a kind share one dict, and all kinds rely on PartialState's, which says which process this is.
    A PartialState that was made here would not know the user's options, and might take this rank for the only one.
    """
    for each, shared in ((partial_state, their_partial), (kind, theirs)):
        if not each._shared_state:
            each._shared_state.update(shared)
            if shared.get("num_processes", 1) > 1:
                local_rank = int(os.environ["LOCAL_RANK"])
                each._shared_state.update(process_index=dist.get_rank(), local_process_index=local_rank)
    state = _new(kind)
    state.__dict__ = kind._shared_state
    return state
