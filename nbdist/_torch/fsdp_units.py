"""Finds the FSDP unit that an operation is for. Identical layers have equal sizes, so the size alone cannot tell."""

from __future__ import annotations

from types import FrameType

_FSDP2 = "_fsdp_param_group.py"
_FILES = {
    "unshard": _FSDP2,
    "post_backward": _FSDP2,
    "_all_gather_flat_param": "_flat_param.py",
    "_reduce_grad": "_runtime_utils.py",
    "_reduce_grad_no_shard": "_runtime_utils.py",
}
"""The functions that know the unit, each with its file."""
_FRAMES_SEARCHED = 12


def unit_of(frame: FrameType | None) -> str:
    """Name the unit, or return "" for the root or an unknown one. FSDP may load too late to patch, so read frames."""
    for _ in range(_FRAMES_SEARCHED):
        if frame is None:
            break
        file = _FILES.get(frame.f_code.co_name)
        if file and frame.f_code.co_filename.endswith(file):
            return _fsdp2_unit(frame) if file == _FSDP2 else _fsdp1_unit(frame)
        frame = frame.f_back
    return ""


def _fsdp2_unit(frame: FrameType) -> str:
    name = getattr(frame.f_locals.get("self"), "_module_fqn", None)
    return f"for {name}" if name else ""


def _fsdp1_unit(frame: FrameType) -> str:
    variables = frame.f_locals
    handle = variables.get("handle") or variables.get("self")
    index = getattr(handle, "_handle_index", None)
    return f"for wrapped module {index}" if index else ""
