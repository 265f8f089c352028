"""Holds an optimizer's step until its gradients are final, because an abort lets queued kernels run on wrong values."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from nbdist._guard.backends.nccl.queue import Queue
from nbdist._guard.guard import Guard
from nbdist._torch import patches
from nbdist._torch.internals import untraced
from nbdist._training.values.tensors import parameters_of

Optimizer = torch.optim.Optimizer


class StepGate:
    def __init__(self, guard: Guard, gpu: Queue) -> None:
        self._guard = guard
        self._gpu = gpu
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._communicating: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._updating_since: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        """For each optimizer that is updating, the count of launches when its update began."""

    def install(self) -> None:
        with patches.feature("hold before a step"):
            patches.on_rollback(register_optimizer_step_pre_hook(self._before_step).remove)
            patches.on_rollback(register_optimizer_step_post_hook(self._after_step).remove)

    def begin_cell(self) -> None:
        self._stepped.clear()
        self._updating_since.clear()

    def stepped_parameters(self) -> set[int]:
        """Return the ids of the parameters whose optimizer has come to a step in this cell."""
        return _ids(list(self._stepped))

    def protected_parameters(self) -> set[int]:
        """Return the ids of the stepped parameters, except where the optimizer communicates after its step was held."""
        cut_short = [each for each, count in list(self._updating_since.items()) if count < self._gpu.total]
        return self.stepped_parameters() - _ids([*self._communicating, *cut_short])

    @untraced
    def _before_step(self, optimizer: Optimizer, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        self._stepped.add(optimizer)
        self._hold(optimizer)
        if callable(closure := named.get("closure")):
            return arguments, {**named, "closure": self._held_after(closure, optimizer)}
        if len(arguments) == 2 and callable(arguments[1]) and "closure" in inspect.signature(optimizer.step).parameters:
            return (arguments[0], self._held_after(arguments[1], optimizer)), named
        return None

    @untraced
    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if self._updating_since.pop(optimizer, self._gpu.total) < self._gpu.total:
            self._communicating.add(optimizer)

    def _held_after(self, closure: Callable[..., Any], optimizer: Optimizer) -> Callable[..., Any]:
        """Hold the step again after its closure, since Lightning and LBFGS run the backward pass in there."""

        def held(*arguments: Any, **named: Any) -> Any:
            self._after_step(optimizer)
            loss = closure(*arguments, **named)
            self._hold(optimizer)
            return loss

        return held

    @untraced
    def _hold(self, optimizer: Optimizer) -> None:
        gpu = self._gpu
        if gpu.busy and not torch.cuda.is_current_stream_capturing():
            # Not every order between streams is known, so collectives count whichever stream waits for them.
            ours = gpu.clock_of(gpu.current_stream())
            ahead = [
                launch
                for launch in gpu.launches()
                if any(record.targets for record in launch.records)
                and (not launch.records[0].is_message or ours.get(launch.communicator, 0) >= launch.position)
            ]
            if not self._guard.await_gpu(ahead, optional=True):
                for launch in ahead:
                    launch.stepped_past = True
        self._updating_since[optimizer] = gpu.total


def _ids(optimizers: Iterable[Optimizer]) -> set[int]:
    return {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
