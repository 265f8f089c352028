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
        if (file := _FILES.get(frame.f_code.co_name)) and frame.f_code.co_filename.endswith(file):
            variables = frame.f_locals
            if file == _FSDP2:
                return f"for {name}" if (name := getattr(variables.get("self"), "_module_fqn", None)) else ""
            handle = variables.get("handle") or variables.get("self")
            return f"for wrapped module {index}" if (index := getattr(handle, "_handle_index", None)) else ""
        frame = frame.f_back
    return ""
