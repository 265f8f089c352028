"""accelerate's gradient accumulation, whose counter decides when the gradients are reduced."""

from __future__ import annotations

from typing import Any

from nbdist._protocol import training
from nbdist._training.models.adapters.base import Adapter, Reset
from nbdist._training.values.finder import Found


class Accelerate(Adapter):
    name = training.ACCELERATE

    def accumulation_counts(self, found: Found) -> tuple[int, ...]:
        counts = {each.step % each.gradient_accumulation_steps for each in _accumulating(found)}
        return tuple(sorted(counts - {0}))

    def reset(self, reset: Reset) -> None:
        if not reset.mid_step:
            return
        for accelerator in _accumulating(reset.found):
            accelerator.step = 0
            reset.unfinished += accelerator._models
            reset.notes.append("accelerate's gradient accumulation begins anew.")


def _accumulating(found: Found) -> list[Any]:
    """Return the Accelerators that accumulate gradients. Other libraries have classes of that name too."""
    ours = [each for each in found.with_base("Accelerator") if "gradient_state" in getattr(each, "__dict__", ())]
    return [each for each in ours if hasattr(each, "step") and each.gradient_accumulation_steps > 1]
