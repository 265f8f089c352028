"""Ends the cell at its first NaN or inf, but only where one would do harm: in a loss, a gradient or an update."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from nbdist._guard.records import Record
from nbdist._torch.autograd import current_node, in_backward
from nbdist._training import events
from nbdist._training.checks.base import Cell, Check, Policy
from nbdist._training.checks.nan.backward import BackwardPass
from nbdist._training.checks.nan.module_calls import CallRecorder
from nbdist._training.checks.nan.origins import Origin, OriginFinder
from nbdist._training.checks.nan.probes import INF, NAN, flaw_of, tensors_in
from nbdist._training.checks.nan.scaling import LossScaling
from nbdist._training.checks.nan.sent import SentNans
from nbdist._training.checks.nan.updates import Update
from nbdist._training.checks.readback import can_read_values
from nbdist._training.checks.stopping.verdicts import Verdict

_MAX_STACKS = 4


class NanCheck(Check):
    code = "nan"
    policy = Policy.STOP

    def __init__(self, cell: Cell) -> None:
        self._guard = cell.guard
        self._rank = cell.guard.plan.rank
        self._steps = cell.steps
        self._namer = cell.namer
        self._verdicts = cell.verdicts
        self._recorder = CallRecorder()
        self._origins = OriginFinder(self._recorder, cell.namer)
        self._scaling = LossScaling(cell)
        self._sent = SentNans(cell.store, self._rank)
        self._passes: list[BackwardPass] = []
        """The backward passes that are under way, the outermost first."""
        self._passes_in_step = 0
        self._has_overflowed = False
        """The latest backward pass has a flaw that the scaler will deal with."""
        self._stepped: set[int] = set()
        self._update: Update | None = None
        cell.keep(events.module_call.subscribe(self._before_call, "--check may not name a NaN's module"))
        cell.keep(events.backward.intercept(self._before_backward))
        cell.keep(events.before_step.intercept(self._before_step))
        cell.keep(events.after_step.intercept(self._after_step))
        cell.keep(events.sending.intercept(self._before_sending))

    def close(self) -> None:
        self._update = None
        self._recorder.drop_stacks()
        if self._verdicts.is_settled and not self._guard.broken:
            self._recorder.restore_statistics()

    # Forward and backward passes

    def _before_call(
        self, module: torch.nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]
    ) -> Callable[[object], None] | None:
        if not can_read_values() or torch.is_inference_mode_enabled():
            return None
        outer = self._recorder.running
        if outer is None:
            self._await_peers_data()
        elif outer.is_compiled:  # only some of the modules inside would be seen
            return None
        call = self._recorder.enter(module, arguments, named)
        return functools.partial(self._recorder.leave, call, arguments, named)

    def _await_peers_data(self) -> None:
        """Wait in the guard. Reading a tensor would wait inside CUDA, where no peer's verdict could reach this rank."""
        gpu = self._guard.gpu
        if gpu is not None and gpu.busy:
            self._guard.await_gpu(gpu.latest(gpu.clock_of(gpu.current_stream())))

    def _before_backward(self, roots: Sequence[Any]) -> Callable[[None], None] | None:
        if not can_read_values():
            return None
        self._await_peers_data()
        is_scaled = self._scaling.is_on
        on_flaw = functools.partial(self._on_flaw, is_scaled)
        backward = BackwardPass(roots, self._recorder.with_a_graph, self._origins, on_flaw)
        inherited = None
        if self._passes and in_backward():
            inherited = self._passes[-1].source_of(current_node())
        else:
            self._passes_in_step += 1
            self._has_overflowed = False
            self._check_losses(roots, backward, is_scaled)
        if not self._has_overflowed and (not is_scaled or self._scaling.has_collapsed):
            backward.add_hooks(inherited)
        self._passes.append(backward)
        return lambda _: self._after_backward(backward)

    def _check_losses(self, roots: Sequence[Any], backward: BackwardPass, is_scaled: bool) -> None:
        losses = [root for root in roots if isinstance(root, torch.Tensor) and root.numel() == 1]
        for loss in losses:
            flaw = flaw_of(loss)
            if flaw:
                self._on_flaw(is_scaled, self._origins.of_loss(flaw, backward.calls, backward.has_unseen_modules))

    def _after_backward(self, backward: BackwardPass) -> None:
        self._passes.remove(backward)
        backward.close()
        if not self._verdicts.is_settled:
            self._recorder.note_backward(backward.calls, was_finite=not self._has_overflowed)

    def _on_flaw(self, is_scaled: bool, origin: Origin) -> None:
        """End the cell, unless this may be an overflow for which the scaler will skip the step."""
        if not (is_scaled and origin.may_be_overflow):
            self._end_cell(origin, self._current_step)
        if self._scaling.has_collapsed:
            collapsed = "The GradScaler has skipped step after step, and its scale is near 0."
            self._end_cell(origin.with_detail(collapsed), self._current_step)
        self._has_overflowed = True

    # Updates

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not can_read_values():
            return
        update = Update(optimizer, self._namer)
        origin = update.fault_before(is_first=id(optimizer) not in self._stepped)
        if origin is not None:
            self._end_cell(origin, self._current_step)
        self._update = update
        self._stepped.add(id(optimizer))
        self._scaling.note_step()

    def _after_step(self, optimizer: torch.optim.Optimizer, number: int) -> None:
        update = self._update
        if update is None or update.optimizer is not optimizer:
            return
        self._update = None
        origin = update.fault_after()
        if origin is not None:
            self._end_cell(origin, number)
        self._passes_in_step = 0
        self._verdicts.stacks.clear()
        self._sent.note_step()
        self._recorder.note_step()

    # Operations

    def _before_sending(self, sent: object) -> Callable[[Record | None], None]:
        verdict = None
        if can_read_values() and _holds_nan_or_inf(sent) and not self._scaling.is_on:
            verdict = self._verdict_on_sending()
        return functools.partial(self._sent.note_operation, verdict)

    def _verdict_on_sending(self) -> Verdict | None:
        origin = self._origin_of_latest_flaw()
        if origin is None:
            return None
        verdict = self._verdict(origin, self._current_step)
        if len(self._verdicts.stacks) < _MAX_STACKS:
            self._verdicts.stacks.setdefault(verdict.text, origin.stack)
        return verdict

    def _origin_of_latest_flaw(self) -> Origin | None:
        """Return None if the flaw does not come from training, as with an evaluation's metric."""
        if self._passes:
            backward = self._passes[-1]
            if backward.latest_source is not None:
                return backward.origin_of(backward.latest_source)
        running = self._recorder.running
        calls = self._recorder.with_a_graph
        if running is not None and running.is_training:
            return self._origins.of_output(running, calls)
        if calls and calls[-1].bad_output:
            return self._origins.of_output(calls[-1], [calls[-1]])
        return None

    # Verdicts

    @property
    def _current_step(self) -> int:
        return self._steps.pace.count + 1

    def _end_cell(self, origin: Origin, step: int) -> NoReturn:
        self._verdicts.deliver(self._verdict(origin, step), origin.stack)

    def _verdict(self, origin: Origin, step: int) -> Verdict:
        """Blame whoever sent a flaw before this one arose, and else this rank."""
        of_the_sender = self._sent.first_before(origin.time)
        if of_the_sender is not None:
            return of_the_sender
        when = f"step {step}"
        if self._passes_in_step > 1:
            when += f" (its backward pass {self._passes_in_step})"
        # The report names the rank that raises. Without it in the text, ranks that have found the same share a line.
        text = f"{origin.what}, in {when}.\n{origin.details}\n{origin.outlook}"
        return Verdict([self._rank], text)


def _holds_nan_or_inf(value: object) -> bool:
    return any(flaw_of(tensor) in (NAN, INF) for _, tensor in tensors_in(value))
