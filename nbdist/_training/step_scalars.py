"""Keeps numbers such as `loss` from a step's backward passes, for a `--watch` that samples after the step.

By then the function that computed them may have returned, as a framework's or the user's own `training_step` has.
"""

from __future__ import annotations

from collections.abc import Collection
from types import FrameType
from typing import Any

import torch

from nbdist._process.frames import is_in, is_user_frame, walk
from nbdist._process.local_variables import locals_of, own_names

_LOSS = "loss"
# In these functions, `loss` is one micro-batch's share of the step's loss, before any GradScaler has scaled it.
_TRAINERS_STEP = ("transformers/trainer.py", "training_step")
_LIGHTNINGS_STEP = ("loops/optimization/automatic.py", "backward_fn")


class StepScalars:
    def __init__(self, names: Collection[str], namespace: dict[str, Any]) -> None:
        self._names = frozenset(names)
        self._namespace = namespace
        self._left_over = {name: id(namespace[name]) for name in names if name in namespace}
        """The variables of earlier cells that this one has not been seen to assign."""
        self._of_the_user: dict[str, Any] = {}
        self._sum_of_shares: Any = None
        self._micro_batches = 0
        self._planned_micro_batches: int | None = None
        """Lightning divides each loss by this, even in an epoch's last step, which may have fewer."""

    def clear(self) -> None:
        self._of_the_user = {}
        self._sum_of_shares = None
        self._micro_batches = 0
        self._planned_micro_batches = None

    def note_backward(self, frame: FrameType) -> None:
        """Keep the latest value of the user's own variables, and add up a framework's loss over its micro-batches."""
        of_the_user = dict(self._of_the_user)
        for each in reversed(walk(frame)):
            if self._names.isdisjoint(own_names(each.f_code)):
                continue
            if is_in(each, *_TRAINERS_STEP):
                self._add_to_the_loss(each)
            elif is_in(each, *_LIGHTNINGS_STEP):
                self._add_to_the_loss(each)
                self._planned_micro_batches = locals_of(each, ["self"])["self"].trainer.accumulate_grad_batches
            elif is_user_frame(each):
                of_the_user.update(_scalars_in(each, self._names))
        self._of_the_user = of_the_user

    def fill_in(self, variables: dict[str, Any], names: Collection[str], frame: FrameType | None) -> None:
        """Add the kept values of `names`, where the frame's `variables` have none or only an earlier cell's."""
        for name, value in {**self._of_the_user, **self._of_the_framework()}.items():
            if name in names and not self._is_current(name, variables, frame):
                variables[name] = value

    def _add_to_the_loss(self, frame: FrameType) -> None:
        share = _scalars_in(frame, self._names).get(_LOSS)
        if share is not None:
            self._sum_of_shares = share if self._sum_of_shares is None else self._sum_of_shares + share
            self._micro_batches += 1

    def _of_the_framework(self) -> dict[str, Any]:
        loss = self._sum_of_shares
        if loss is None:
            return {}
        planned = self._planned_micro_batches
        done = self._micro_batches
        if planned and done and planned != done:
            loss = loss * (planned / done)
        return {_LOSS: loss}

    def _is_current(self, name: str, variables: dict[str, Any], frame: FrameType | None) -> bool:
        if name not in variables:
            return False
        if self._left_over.get(name) != id(self._namespace.get(name)):
            self._left_over.pop(name, None)
        if self._left_over.get(name) != id(variables[name]):  # this cell's, or a running function's
            return True
        # The loop may change it in place.
        return any(name in each.f_code.co_names for each in walk(frame) if is_user_frame(each))


def _scalars_in(frame: FrameType, names: Collection[str]) -> dict[str, Any]:
    """Return the frame's variables that are one number. Anything larger, or a graph, must be freed as usual."""
    scalars: dict[str, Any] = {}
    for name, value in locals_of(frame, names).items():
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            scalars[name] = value.detach()
        elif isinstance(value, (int, float)):
            scalars[name] = value
    return scalars
