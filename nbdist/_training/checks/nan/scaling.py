"""Knows whether a loss scaler stands between a backward pass and the weights."""

from __future__ import annotations

import functools
import os
import sys
import traceback
from typing import Any

from nbdist._process.events import Event
from nbdist._torch import scalers
from nbdist._training.checks.base import Cell

_MIN_SCALE = 2.0**-14
_DEEPSPEED = f"{os.sep}deepspeed{os.sep}"


class LossScaling:
    def __init__(self, cell: Cell) -> None:
        self._scaler: Any = None
        scaled: Event[[Any]] = Event()
        scaled.hook = functools.partial(scalers.following_scaled_losses, scaled.emit)
        cell.keep(scaled.intercept(self._note_scaler))

    @property
    def is_on(self) -> bool:
        """Whether a scaler has scaled a loss, and no optimizer has stepped without it since."""
        return self._scaler is not None or _is_inside_deepspeed()

    @property
    def has_collapsed(self) -> bool:
        """Whether the scale has shrunk so far that scaling cannot be the cause of the overflows."""
        return self._scaler is not None and self._scaler.get_scale() < _MIN_SCALE

    def note_step(self) -> None:
        if self._scaler is not None and not scalers.is_in_a_step(self._scaler):
            self._scaler = None

    def _note_scaler(self, scaler: Any) -> None:
        self._scaler = scaler


def _is_inside_deepspeed() -> bool:
    """Whether DeepSpeed is on the stack. It scales by itself, and decides at its step whether to skip it."""
    if "deepspeed" not in sys.modules:
        return False
    return any(_DEEPSPEED in frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
