"""torch.distributed.pipelining."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from nbdist._torch import pipelining
from nbdist._training.models.adapters.base import Adapter, Fault, Layout, Placed, Reset, members_of, placed_whole
from nbdist._training.values.finder import Found


class Pipelines(Adapter):
    name = "Pipeline"

    def is_mid_step(self, fault: Fault, found: Found) -> bool:
        return any(map(pipelining.lacks_shapes, _schedules(found)))

    def reset(self, reset: Reset) -> None:
        for schedule in _schedules(reset.found):
            pipelining.forget_step(schedule)
            if reset.rebuilt:
                reset.unfinished += [stage.submod for stage in pipelining.stages_of(schedule)]
                if reset.mid_step:
                    pipelining.forget_shapes(schedule)

    def layouts(self, found: Found) -> Iterator[Layout]:
        for schedule in _schedules(found):
            for stage in pipelining.stages_of(schedule):
                yield Layout(stage.submod.parameters(), peers=(dist.get_rank(),), team=members_of(stage.group))

    def placed(self, found: Found) -> Iterator[Placed]:
        for stage in found.with_base(pipelining.STAGE_BASE):
            if "submod" in vars(stage):
                yield from placed_whole(stage.submod, f"pipeline stage {stage.stage_index}")


def _schedules(found: Found) -> list[Any]:
    return [each for each in found.with_base(pipelining.SCHEDULE_BASE) if pipelining.stages_of(each)]
