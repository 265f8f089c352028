"""The events of training. Each is hooked into torch once, by `hooks.py`, and has any number of subscribers.

A callback runs on the thread that caused the event, and is never traced by torch.compile. It runs in the user's
training loop, so it must be quick and must not wait for a GPU. See `subscribers/` for how to add one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader

from nbdist._guard.events import (
    before_abort,
    before_released,
    before_save,
    connected,
    operation,
    saving,
    sending,
    stream_wait,
    waiting,
)
from nbdist._process.events import Event, Span, Subscription
from nbdist._torch.checkpoints import DcpLoad, DcpSave

__all__ = [
    "before_abort",
    "before_released",
    "before_save",
    "connected",
    "operation",
    "saving",
    "sending",
    "stream_wait",
    "waiting",
]

Arguments = tuple[Any, ...]
NamedArguments = dict[str, Any]


class SkipStep(BaseException):
    """An interceptor of `step_call` or `before_step` raises this to make the step do nothing, and return None."""


# One turn of a training loop, in order

loading: Span[[DataLoader[Any] | None, bool], None] = Span()
"""A DataLoader makes its iterator or fetches a batch. The flag is true at the start of a pass over the data."""

batch: Event[[DataLoader[Any] | None, object]] = Event()
"""A DataLoader has given a batch. The loader is None if only its iterator is still alive."""

forward: Event[[torch.nn.Module, Arguments, NamedArguments]] = Event()
"""A DDP model, or the outermost module under FSDP, begins a forward pass. Gradients may be off.

If the running cell has only just imported FSDP, its passes have no event until a backward pass has begun.
"""

module_call: Span[[torch.nn.Module, Arguments, NamedArguments], object] = Span()
"""Any module is called. The outcome is its output. This slows every module down, so subscribe only for a while."""

backward: Span[[Sequence[Any]], None] = Span()
"""A backward pass that accumulates gradients runs from these roots. torch.autograd.grad is not one.

A reentrant checkpoint runs one inside another. `_torch.autograd.in_backward()` tells those apart.
"""

before_step: Event[[torch.optim.Optimizer]] = Event()
"""On the main thread, an optimizer has its gradients and has changed nothing yet.

Of optimizers that wrap each other, only the outermost counts. With a closure, the event follows that closure if the
step is torch's own. Any other step may change things first, so its event comes before the closure and the gradients.
A step that torch.compile has traced into a graph has neither this event nor the next.
"""

after_step: Event[[torch.optim.Optimizer, int]] = Event()
"""The outermost optimizer has stepped. The number counts the steps of all optimizers in this cell, from 1."""

loop_turn: Event[[FrameType]] = Event()
"""The loop in this frame has finished a turn, and has not fetched the next batch.

The main thread is traced while this has subscribers, so subscribe only for a while, and only from that thread.
"""

# Finer events

pass_begins: Event[[DataLoader[Any]]] = Event()
"""A DataLoader begins a pass over its data."""

step_call: Event[[object]] = Event()
"""The step of an optimizer or a scheduler, or the update of a scaler, has been called."""

update_begins: Event[[torch.optim.Optimizer]] = Event()
"""Any optimizer, even an inner or a compiled one, may change weights from now on. This comes again after a closure."""

update_ends: Event[[torch.optim.Optimizer]] = Event()
"""That optimizer has ended its step, or calls its closure."""

ddp_built: Event[[torch.nn.Module]] = Event()
"""A DDP model has got a reducer: when it is made or unpickled, and sometimes in a healing."""

loading_weights: Span[[torch.nn.Module, object], Any] = Span()
"""`load_state_dict` is called on this module with this state. The outcome has the missing and unexpected keys."""

dcp_saved: Event[[DcpSave]] = Event()
"""dcp.save has written a checkpoint with the default planner. For async_save this comes on another thread."""

dcp_loading: Event[[DcpLoad]] = Event()
"""dcp.load has read a checkpoint's index with the default planner, and has loaded nothing yet."""

# Cells

cell_begins: Event[[]] = Event()
"""A cell or a script begins. So do a save, a restore, a pull and a diff, and a cell that runs during a pause."""

cell_ends: Event[[BaseException | None]] = Event()
"""It has ended, with this error if it failed."""

pause: Span[[], None] = Span()
"""The running cell is paused. Other cells may begin and end meanwhile."""

_of_the_cell: list[Subscription] = []


def until_the_cell_ends(subscription: Subscription) -> Subscription:
    """Make a subscription the running cell's own: it rests while the cell is paused, and ends with the cell."""
    _of_the_cell.append(subscription)
    return subscription


def end_early(subscription: Subscription) -> None:
    """Cancel a subscription of the running cell's, and let go of it."""
    subscription.cancel()
    with contextlib.suppress(ValueError):
        _of_the_cell.remove(subscription)


def cancel_the_cells_subscriptions() -> None:
    while _of_the_cell:
        _of_the_cell.pop().cancel()


@contextlib.contextmanager
def cell_set_aside() -> Iterator[None]:
    """Suspend the running cell's subscriptions, for a pause."""
    suspended = [subscription for subscription in _of_the_cell if subscription.is_active]
    _of_the_cell.clear()
    for subscription in suspended:
        subscription.cancel()
    ending = pause.begin()
    try:
        yield
    finally:
        for subscription in suspended:
            until_the_cell_ends(subscription).renew()
        ending.end(None)
