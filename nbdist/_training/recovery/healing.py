"""A rank's part in healing: gives up the old groups, builds new ones, and resets what was cut short."""

from __future__ import annotations

import contextlib
import time
import traceback
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from nbdist._guard import aborted_results, generations, tap
from nbdist._guard.backends.nccl import graphs
from nbdist._guard.guard import Guard
from nbdist._process.background import discard, poll
from nbdist._protocol.requests import Repair, Repaired
from nbdist._protocol.training import Survey
from nbdist._torch import process_groups
from nbdist._training import events
from nbdist._training.models.adapters import ADAPTERS
from nbdist._training.models.adapters.base import Fault
from nbdist._training.models.trainings import Trainings
from nbdist._training.recovery.aborted_weights import Weights, load_kernels
from nbdist._training.recovery.step_gate import StepGate

_SECONDS_TO_DRAIN = 0.1


class Recovery:
    def __init__(self, guard: Guard, namespace: Mapping[str, Any], trainings: Trainings) -> None:
        self._guard = guard
        self._namespace = namespace
        self._trainings = trainings
        self._tapped = False
        self._problem = ""
        self._losses: list[str] = []
        """The losses are kept until the next cell, since a repair that fails on another rank is never reported."""
        self._suspects: dict[str, str] = {}
        self._ran_on = False
        if guard.gpu:
            self._step_gate = StepGate(guard, guard.gpu)
            self._weights = Weights(guard.gpu, self._step_gate, namespace)
            events.before_abort.subscribe(self._weights.fingerprint_before_abort, "Weights may be called suspect")
            events.connected.intercept(load_kernels)
            graphs.install(guard)
            if guard.recording:
                self._step_gate.install()
        if guard.recording:
            self._tap()
            # Torch's checks at that level block where nbdist cannot free them.
            if dist.get_debug_level() == dist.DebugLevel.DETAIL:
                dist.set_debug_level(dist.DebugLevel.INFO)

    def begin_cell(self) -> None:
        self._guard.has_raised = self._guard.released  # this cell may be saving what is left
        if not self._guard.broken:
            self._losses, self._suspects, self._ran_on = [], {}, False
            self._trainings.begin_step_anew()
            if self._guard.gpu:
                self._guard.gpu.begin_cell()
                self._step_gate.begin_cell()

    def mid_step(self, error: BaseException | None) -> tuple[frozenset[str], tuple[int, ...]]:
        """`error` is the one that ended the latest cell."""
        guard = self._guard
        issuers = {record.issuer for record in guard.journal.pending} | self.issuers_on_gpu()
        files = {frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__ if error else None)}
        return self._trainings.mid_step(Fault(issuers, not guard.recording and guard.broken, files))

    def issuers_on_gpu(self) -> set[str]:
        """The issuers of the operations that are pending on the GPU, or were aborted there."""
        launches = self._guard.gpu.launches() if self._guard.gpu else []
        return {record.issuer for launch in launches for record in launch.records}

    def gpu_is_lost(self) -> bool:
        if self._guard.plan.device == "cpu":
            return False
        try:
            torch.cuda.default_stream(self._guard.plan.device).query()
        except RuntimeError:
            return True
        return False

    def repair(self, request: Repair) -> Repaired:
        if request.generation is not None:
            if self._guard.groups:
                self._tear_down()
            generations.build(self._guard, request.generation, request.groups)
            process_groups.set_group_count(request.group_count)
        if not self.gpu_is_lost():
            self._losses += self._trainings.reset(request)
            with contextlib.suppress(Exception):  # the next backward pass drops them in any case
                self._clear_gradients(request.clear_gradients)
        lost, drops = tuple(dict.fromkeys(self._losses)), self._trainings.drops_unused_gradients
        return Repaired(self.survey(), lost, self._problem, drops_gradients=drops)

    def survey(self) -> Survey:
        return Survey() if self.gpu_is_lost() else self._trainings.look().survey(self._suspects, self._ran_on)

    def _clear_gradients(self, issuers: tuple[str, ...]) -> None:
        """Clear the gradients that an abort left, since a loop that calls zero_grad() last would add to them."""
        spoiled = [model for adapter in ADAPTERS for model in adapter.models_reduced_by(issuers)]
        for parameter in (p for model in spoiled for p in model.parameters() if p.grad is not None):
            parameter.grad = None
            self._losses.append("The gradients of the unfinished step were cleared.")

    def _tap(self) -> None:
        try:
            tap.install(self._guard)
            self._tapped = True
        except Exception as error:  # this version of torch has moved something that the tap needs
            self._guard.recording = False
            self._problem = f"{type(error).__name__}: {error}"

    def _tear_down(self) -> None:
        guard = self._guard
        if not self._tapped:  # without the guard, the tap only leads old group objects to the new backends
            tap.install(guard)
            self._tapped = True
        # Closing a connection in the middle of a transfer can strand one of gloo's threads.
        deadline = time.monotonic() + (0 if guard.released else _SECONDS_TO_DRAIN)
        moving = [record for record in guard.journal.pending if record.group and record.polled]
        poll(lambda: time.monotonic() > deadline or all(r.transport.completed(r) for r in moving), lambda: None)
        guard.release().result()
        guard.has_raised = True
        if guard.gpu and not self.gpu_is_lost():
            self._account_for_abort()
        if not self.gpu_is_lost():
            self._losses += aborted_results.on_the_host(guard, self._namespace)
        guard.unfinished = []
        closing, guard.closing = guard.closing, []
        discard(closing)
        process_groups.forget_open_batches()

    def _account_for_abort(self) -> None:
        assert self._guard.gpu is not None
        aborted = self._guard.gpu.launches()
        self._losses += aborted_results.on_the_gpu(self._guard, aborted, self._namespace)
        self._suspects |= self._weights.find_suspects(aborted)
        self._ran_on |= any(launch.awaited_at for launch in aborted)
