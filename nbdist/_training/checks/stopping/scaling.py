"""Knows whether a loss scaler stands between a backward pass and the weights."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import traceback
from typing import Any

import torch

from nbdist._torch import patches
from nbdist._torch.compiler import run_eagerly

_MIN_SCALE = 2.0**-14
_DEEPSPEED = f"{os.sep}deepspeed{os.sep}"


class Scaling:
    def __init__(self) -> None:
        self._scaler: Any = None

    def install(self, undo: contextlib.ExitStack) -> None:
        followed: set[type] = set()
        self._follow_all(followed, undo)
        first_use: Any = torch.amp.GradScaler._lazy_init_scale_growth_tracker

        def on_first_use(scaler: Any, *arguments: Any) -> None:
            self._follow_all(followed, undo)  # its class may have been imported in this cell
            self._scaler = scaler
            first_use(scaler, *arguments)

        undo.enter_context(
            patches.temporary("scaled losses", torch.amp.GradScaler, first_use.__name__, run_eagerly(on_first_use))
        )

    @property
    def is_on(self) -> bool:
        """Whether a scaler has scaled a loss, and no optimizer has stepped without it since."""
        # DeepSpeed scales by itself, and decides at its step.
        stack = traceback.walk_stack(sys._getframe()) if "deepspeed" in sys.modules else ()
        return self._scaler is not None or any(_DEEPSPEED in frame.f_code.co_filename for frame, _ in stack)

    @property
    def has_collapsed(self) -> bool:
        """Whether the scale has shrunk so far that scaling cannot be the cause of the overflows."""
        return self._scaler is not None and self._scaler.get_scale() < _MIN_SCALE

    def note_step(self) -> None:
        """A scaler keeps a state for each optimizer that it steps."""
        if self._scaler is not None and not self._scaler._per_optimizer_states:
            self._scaler = None

    def _follow_all(self, followed: set[type], undo: contextlib.ExitStack) -> None:
        kinds: list[Any] = [torch.amp.GradScaler]
        for kind in kinds:
            kinds += kind.__subclasses__()
            if "scale" in vars(kind) and kind not in followed:
                followed.add(kind)
                undo.enter_context(patches.temporary("scaled losses", kind, "scale", self._noting(kind.scale)))

    def _noting(self, original: Any) -> Any:
        @functools.wraps(original)
        def scale(scaler: Any, *arguments: Any, **named: Any) -> Any:
            if scaler.is_enabled():
                self._scaler = scaler
            return original(scaler, *arguments, **named)

        return run_eagerly(scale)
