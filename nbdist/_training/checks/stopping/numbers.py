"""The check for NaN and inf. It raises only where one would do harm: in a loss, a gradient or an update."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from nbdist._guard.records import Record
from nbdist._torch.autograd import in_backward
from nbdist._torch.compiler import untraced
from nbdist._torch.names import native
from nbdist._training.checks.stopping.backward import Backward
from nbdist._training.checks.stopping.origins import Origin, Origins
from nbdist._training.checks.stopping.probes import INF, NAN, can_look, flaw_of, tensors_in
from nbdist._training.checks.stopping.scaling import Scaling
from nbdist._training.checks.stopping.spreading import Spreading
from nbdist._training.checks.stopping.trail import Trail
from nbdist._training.checks.stopping.updates import Update
from nbdist._training.checks.stopping.verdicts import Verdict, Verdicts
from nbdist._training.checks.subjects import Subjects
from nbdist._training.steps import Steps

_MAX_SCENES = 4


class Numbers:
    def __init__(self, rank: int, steps: Steps, subjects: Subjects, spreading: Spreading, verdicts: Verdicts) -> None:
        self.trail = Trail()
        self._rank = rank
        self._steps = steps
        self._subjects = subjects
        self.scaling = Scaling()
        self._spreading = spreading
        self._verdicts = verdicts
        self._origins = Origins(self.trail, subjects)
        self._passes: list[Backward] = []
        """The backward passes that are under way, the outermost first."""
        self._passes_in_step = 0
        self._has_overflowed = False
        self._stepped: set[int] = set()
        self._update: Update | None = None

    @untraced
    def begin_backward(self, roots: Sequence[Any]) -> Backward:
        outer = self._passes[-1] if self._passes and in_backward() else None
        is_scaled = self.scaling.is_on
        backward = Backward(roots, self.trail.calls, self._origins, functools.partial(self._on_fault, is_scaled))
        if outer is None:
            self._passes_in_step, self._has_overflowed = self._passes_in_step + 1, False
            for loss in (root for root in roots if isinstance(root, torch.Tensor) and root.numel() == 1):
                if flaw := flaw_of(loss):
                    self._on_fault(is_scaled, self._origins.of_loss(flaw, backward.calls, backward.has_unseen_modules))
        if not self._has_overflowed and (not is_scaled or self.scaling.has_collapsed):
            backward.watch(outer.source_of(native._current_autograd_node()) if outer else None)
        self._passes.append(backward)
        return backward

    @untraced
    def end_backward(self, backward: Backward) -> None:
        self._passes.remove(backward)
        backward.close()
        if not self._verdicts.is_settled:
            self.trail.note_backward(backward.calls, was_finite=not self._has_overflowed)

    def before_update(self, optimizer: Any) -> None:
        update = Update(optimizer, self._subjects)
        if origin := update.fault_before(is_first=id(optimizer) not in self._stepped):
            self._end_cell(origin)
        self._update = update
        self._stepped.add(id(optimizer))
        self.scaling.note_step()

    def after_update(self, optimizer: Any) -> None:
        if self._update and self._update.optimizer is optimizer:
            update, self._update = self._update, None
            if origin := update.fault_after():
                self._verdicts.deliver(self._verdict(origin, self._steps.pace.count), origin.scene)
            self._passes_in_step = 0
            self._verdicts.scenes.clear()
            self._spreading.note_step()
            self.trail.note_step()

    def before_operation(self, sent: object) -> Callable[[Record | None], None]:
        """This may wait for the GPU, so it comes before the operation counts as posted."""
        is_bad = can_look() and any(flaw_of(tensor) in (NAN, INF) for _, tensor in tensors_in(sent))
        verdict = self._verdict_on_sending() if is_bad and not self.scaling.is_on else None

        def note(record: Record | None) -> None:
            if record is None:
                return
            only_receives = record.name == "broadcast" and record.root != self._rank
            self._spreading.note(record, None if only_receives else verdict)

        return note

    def _verdict_on_sending(self) -> Verdict | None:
        """Return None for a value that does not come from training, such as an evaluation's metric."""
        trail, backward = self.trail, self._passes[-1] if self._passes else None
        if backward and backward.latest:
            origin = backward.origin_of(backward.latest)
        elif trail.open and trail.open.is_training:
            origin = self._origins.of_output(trail.open, trail.calls)
        elif trail.calls and trail.calls[-1].bad_output:
            origin = self._origins.of_output(trail.calls[-1], [trail.calls[-1]])
        else:
            return None
        verdict = self._verdict(origin)
        if len(self._verdicts.scenes) < _MAX_SCENES:
            self._verdicts.scenes.setdefault(verdict.text, origin.scene)
        return verdict

    def _on_fault(self, is_scaled: bool, origin: Origin) -> None:
        if not (is_scaled and origin.may_be_overflow):
            self._end_cell(origin)
        if self.scaling.has_collapsed:
            collapsed = "The GradScaler has skipped step after step, and its scale is near 0."
            self._end_cell(origin._replace(details=f"{origin.details} {collapsed}"))
        self._has_overflowed = True

    def _end_cell(self, origin: Origin) -> NoReturn:
        self._verdicts.deliver(self._verdict(origin), origin.scene)

    def _verdict(self, origin: Origin, number: int | None = None) -> Verdict:
        step = f"step {number or self._steps.pace.count + 1}"
        step += f" (its backward pass {self._passes_in_step})" * (self._passes_in_step > 1)
        text = f"{origin.what}, on rank {self._rank} in {step}.\n{origin.details}\n{origin.outlook}"
        return self._spreading.first_before(origin.time) or Verdict([self._rank], text)
