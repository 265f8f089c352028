"""A rank's part in healing: has the groups rebuilt and the models reset, and notes what the fault has cost."""

from __future__ import annotations

import traceback
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from nbdist._guard import aborted_results
from nbdist._guard.backends.nccl import captures, graphs
from nbdist._guard.guard import Guard
from nbdist._protocol.requests import Repair, Repaired
from nbdist._protocol.training import Survey
from nbdist._training import events
from nbdist._training.models.adapters.base import Fault
from nbdist._training.models.state import TrainingState
from nbdist._training.recovery import resetting
from nbdist._training.recovery.aborted_reads import ReadFence
from nbdist._training.recovery.aborted_weights import Weights
from nbdist._training.recovery.queued_copies import QueuedCopies
from nbdist._training.recovery.rebuilding import Rebuilder
from nbdist._training.recovery.step_gate import StepGate
from nbdist._training.recovery.unchanged import Unchanged, load_kernels
from nbdist._training.steps import Steps

_COMPILER_RESET = "torch.compile's CUDA graphs held an NCCL operation, so the next step compiles again."


class Recovery:
    def __init__(self, guard: Guard, namespace: Mapping[str, Any], steps: Steps) -> None:
        self._guard = guard
        self._namespace = namespace
        self._steps = steps
        self._rebuilder = Rebuilder(guard)
        self._losses: list[str] = []
        """The losses are kept until the next cell, since a repair that fails on another rank is never reported."""
        self._suspects: dict[str, str] = {}
        self._ran_on = False
        self._fence: ReadFence | None = None
        if guard.gpu:
            self._step_gate = StepGate(guard, guard.gpu)
            self._unchanged = Unchanged(guard.gpu, self._step_gate)
            self._copies = QueuedCopies(guard.gpu)
            self._weights = Weights(guard.gpu, self._step_gate, self._unchanged, namespace)
            graphs.install(guard)
        if guard.gpu and guard.recording:
            self._fence = ReadFence(guard, guard.gpu, self._unchanged, self._copies)
            events.before_released.intercept(self._fence.watch_reads)
            events.before_save.intercept(self._fence.check_save)
            events.before_abort.intercept(self._fence.close)
        if guard.gpu and guard.plan.heals:
            for event in (events.before_released, events.before_abort):
                event.subscribe(self._unchanged.take_checksums, "Weights may be called suspect")
                event.subscribe(self._take_checksums_on_the_cpu, "A wrong copy on the CPU may go unnoticed")
            events.connected.intercept(load_kernels)
            if guard.recording:
                self._step_gate.install()
        if guard.recording:
            self._rebuilder.start_recording()

    def begin_cell(self) -> None:
        self._guard.has_raised = self._guard.released  # this cell may be saving what is left
        if self._fence:
            self._fence.begin_cell()
        if not self._guard.broken:
            self._losses = []
            self._suspects = {}
            self._ran_on = False
            resetting.begin_cell(self._steps)
            if self._guard.gpu:
                self._guard.gpu.begin_cell()
                self._step_gate.begin_cell()
                self._unchanged.forget()
                self._copies.forget()

    def _take_checksums_on_the_cpu(self) -> None:
        """Take those that the fence has not. It acts only while the main thread has not been told of the fault."""
        self._copies.take_checksums(is_a_thread_blocked=False)

    def after_cell(self) -> None:
        if self._fence:
            self._fence.lift()

    def freeze(self, generation: int) -> None:
        """Stop trusting the GPU's results, also if a peer's abort has already frozen its queue."""
        self._guard.freeze(generation)
        if self._fence:
            self._fence.close()

    def mid_step(self, error: BaseException | None) -> tuple[frozenset[str], tuple[int, ...]]:
        """Return what `resetting.mid_step` finds. `error` is the one that ended the latest cell."""
        guard = self._guard
        issuers = {record.issuer for record in guard.journal.pending} | self.issuers_on_gpu()
        files = {frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__ if error else None)}
        fault = Fault(issuers, unknown=not guard.recording and guard.broken, files=files)
        return resetting.mid_step(fault, self._namespace)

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

    def repair(self, request: Repair, around_reset: AbstractContextManager[None], expects_nan: bool) -> Repaired:
        if request.generation is not None:
            if self._guard.groups:
                self._tear_down()
            self._rebuilder.build(request)
        if not self.gpu_is_lost():
            with around_reset:
                self._losses += resetting.reset(request, self._namespace, self._steps)
        lost = tuple(dict.fromkeys(self._losses))
        drops_gradients = resetting.drops_unused_gradients(self._steps)
        return Repaired(self.survey(expects_nan), lost, self._rebuilder.problem, drops_gradients=drops_gradients)

    def survey(self, expects_nan: bool = False) -> Survey:
        if self.gpu_is_lost():
            return Survey()
        return TrainingState(self._namespace, self._steps).survey(self._suspects, self._ran_on, expects_nan)

    def _tear_down(self) -> None:
        self._rebuilder.release()
        if self._fence:
            self._fence.lift()
        if self._guard.gpu and not self.gpu_is_lost():
            self._account_for_abort()
        if not self.gpu_is_lost():
            self._losses += aborted_results.on_the_host(self._guard, self._namespace)
        self._rebuilder.discard()

    def _account_for_abort(self) -> None:
        assert self._guard.gpu is not None
        aborted = self._guard.gpu.launches()
        if dropped := captures.drop_those_of_the_compiler(self._guard.gpu.device):
            self._guard.gpu.graphs_reset = max(0, self._guard.gpu.graphs_reset - dropped)
            self._losses.append(_COMPILER_RESET)
        self._losses += aborted_results.on_the_gpu(self._guard, aborted, self._copies.spoiled(), self._namespace)
        self._suspects |= self._weights.find_suspects(aborted)
        self._unchanged.forget()
        self._copies.forget()
        self._ran_on |= any(launch.awaited_at for launch in aborted)
