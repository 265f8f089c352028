"""torch.distributed.pipelining."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from nbdist._training.models.adapters.base import Adapter, Fault, Layout, Placed, Reset, clear, members_of, placed_whole
from nbdist._training.values.finder import Found

_FLAGS = [f"_{owner}_{way}_initialized" for owner in ("stage", "stages") for way in ("forward", "backward")]


class Pipelines(Adapter):
    name = "Pipeline"

    def is_mid_step(self, fault: Fault, found: Found) -> bool:
        """Whether a schedule has yet to finish exchanging shapes, which its first step does."""
        return any(
            getattr(schedule, name, True) is False and ("forward" in name or schedule._has_backward)
            for schedule in _schedules(found)
            for name in _FLAGS
        )

    def reset(self, reset: Reset) -> None:
        """A step that was cut short leaves its losses behind, and the next would take them for its own."""
        for schedule in _schedules(reset.found):
            clear(schedule, "_internal_losses", "backward_counter", "fwd_recv_ops", "bwd_recv_ops", "unshard_ops")
            for stage in _stages(schedule):
                clear(stage, "fwd_cache")
                clear(stage, "bwd_cache", "backward_state", "dw_runner")
                reset.unfinished += [stage.submod] if reset.rebuilt else []
            if reset.mid_step and reset.rebuilt:
                vars(schedule).update({name: False for name in _FLAGS if hasattr(schedule, name)})

    def layouts(self, found: Found) -> Iterator[Layout]:
        for stage in (stage for schedule in _schedules(found) for stage in _stages(schedule)):
            yield Layout(stage.submod.parameters(), (dist.get_rank(),), members_of(stage.group))

    def placed(self, found: Found) -> Iterator[Placed]:
        for stage in found.with_base("_PipelineStageBase"):
            if "submod" in vars(stage):
                yield from placed_whole(stage.submod, f"pipeline stage {stage.stage_index}")


def _schedules(found: Found) -> list[Any]:
    return [each for each in found.with_base("_PipelineSchedule") if _stages(each)]


def _stages(schedule: Any) -> list[Any]:
    return getattr(schedule, "_stages", None) or list(filter(None, [getattr(schedule, "_stage", None)]))
