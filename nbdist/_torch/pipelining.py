"""torch.distributed.pipelining: the stages of a schedule, and how it is put back to the start of a step."""

from __future__ import annotations

from typing import Any

from nbdist._torch.names import assign_if_present, clear

SCHEDULE_BASE = "_PipelineSchedule"
STAGE_BASE = "_PipelineStageBase"

# A schedule of one stage has the first of each pair, and a schedule of several has the second.
_KNOWS_FORWARD_SHAPES = ("_stage_forward_initialized", "_stages_forward_initialized")
_KNOWS_BACKWARD_SHAPES = ("_stage_backward_initialized", "_stages_backward_initialized")


def stages_of(schedule: Any) -> list[Any]:
    """Return this rank's stages. There are none if the schedule's constructor has failed."""
    stages = getattr(schedule, "_stages", None) or [getattr(schedule, "_stage", None)]
    return [stage for stage in stages if stage is not None]


def lacks_shapes(schedule: Any) -> bool:
    """Whether the schedule has yet to finish exchanging shapes, which its first step does."""
    if any(getattr(schedule, flag, True) is False for flag in _KNOWS_FORWARD_SHAPES):
        return True
    lacks_backward = any(getattr(schedule, flag, True) is False for flag in _KNOWS_BACKWARD_SHAPES)
    return lacks_backward and bool(schedule._has_backward)


def forget_shapes(schedule: Any) -> None:
    """Make the next step exchange shapes again."""
    for flag in (*_KNOWS_FORWARD_SHAPES, *_KNOWS_BACKWARD_SHAPES):
        assign_if_present(schedule, flag, False)


def forget_step(schedule: Any) -> None:
    """Drop what a step that was cut short has left, such as its losses, which the next would take for its own."""
    clear(schedule, "_internal_losses", "backward_counter", "fwd_recv_ops", "bwd_recv_ops", "unshard_ops")
    for stage in stages_of(schedule):
        clear(stage, "fwd_cache")
        clear(stage, "bwd_cache", "backward_state", "dw_runner")
