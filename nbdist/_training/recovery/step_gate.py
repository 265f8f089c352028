"""Holds an optimizer's step until its gradients are final, because an abort lets queued kernels run on wrong values."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from nbdist._guard.backends.nccl.launches import storage_of
from nbdist._guard.backends.nccl.queue import Queue
from nbdist._guard.guard import Guard
from nbdist._torch.dispatch_modes import PLAIN_TENSORS
from nbdist._torch.tensors import local_tensor
from nbdist._training import events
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
        events.update_begins.intercept(self._hold)
        events.update_ends.intercept(self._after_update)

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

    def protected_storages(self) -> set[object]:
        """Return the keys of the storages that hold those parameters, and their optimizers' state."""
        protected = self.protected_parameters()
        values: list[Any] = []
        for optimizer in list(self._stepped):
            for parameter in parameters_of(optimizer):
                if id(parameter) in protected:
                    values += [parameter, *optimizer.state.get(parameter, {}).values()]
        tensors = map(local_tensor, values)
        return {storage_of(each) for each in tensors if type(each) in PLAIN_TENSORS and each.layout is torch.strided}

    def _after_update(self, optimizer: Optimizer) -> None:
        if self._updating_since.pop(optimizer, self._gpu.total) < self._gpu.total:
            self._communicating.add(optimizer)

    def _hold(self, optimizer: Optimizer) -> None:
        self._stepped.add(optimizer)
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
