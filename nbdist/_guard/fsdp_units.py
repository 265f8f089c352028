"""Which of FSDP's units an operation is for. Like layers have like sizes, so the size alone cannot tell."""

from __future__ import annotations

from types import FrameType

_FSDP2 = ("_fsdp_param_group.py", ("unshard", "post_backward"))
_FSDP1_GATHERS = ("_flat_param.py", ("_all_gather_flat_param",))
_FSDP1_REDUCES = ("_runtime_utils.py", ("_reduce_grad", "_reduce_grad_no_shard"))
_FRAMES_SEARCHED = 12


def unit_of(frame: FrameType | None) -> str:
    """Empty for the root, and where it is unknown. The frames are read, since FSDP is imported too late to patch."""
    for _ in range(_FRAMES_SEARCHED):
        if frame is None:
            break
        if _is_in(frame, *_FSDP2):
            return f"for {name}" if (name := getattr(frame.f_locals.get("self"), "_module_fqn", None)) else ""
        if _is_in(frame, *_FSDP1_GATHERS) or _is_in(frame, *_FSDP1_REDUCES):
            handle = frame.f_locals.get("handle") or frame.f_locals.get("self")
            return f"for wrapped module {index}" if (index := getattr(handle, "_handle_index", None)) else ""
        frame = frame.f_back
    return ""


def _is_in(frame: FrameType, file: str, functions: tuple[str, ...]) -> bool:
    return frame.f_code.co_name in functions and frame.f_code.co_filename.endswith(file)
