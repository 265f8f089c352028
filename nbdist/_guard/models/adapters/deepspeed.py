"""DeepSpeed, whose engines nbdist can neither check nor reset."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator
from typing import Any

from nbdist._guard.models.adapters.base import Adapter, Fault, Reset
from nbdist._guard.models.finder import Found

_ENGINE = "DeepSpeedEngine"


class DeepSpeed(Adapter):
    name = "DeepSpeed"

    def __init__(self) -> None:
        self._cut: weakref.WeakSet[Any] = weakref.WeakSet()

    def is_mid_step(self, fault: Fault, found: Found) -> bool:
        return any(f"{os.sep}deepspeed{os.sep}runtime{os.sep}" in file for file in fault.files)

    def reset(self, reset: Reset) -> None:
        if reset.mid_step:
            self._cut.update(reset.found.with_base(_ENGINE))

    def cannot_check(self, found: Found) -> Iterator[tuple[Any, str]]:
        for engine in found.with_base(_ENGINE):
            if engine in self._cut:
                yield engine, "a DeepSpeed engine that was cut in mid-step and must be built again"
            else:
                yield (
                    engine,
                    "a DeepSpeed engine: if the cell ended between its forward pass and its step, build it again",
                )
