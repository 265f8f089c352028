"""What the debuggers need of torch. A rank of `nbdist run` loads them before its script has imported torch."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType

from nbdist._torch import patches

DTENSOR_ATTRIBUTES = ("placements", "device_mesh", "_local_tensor")
"""The attributes that tell how a DTensor is sharded, and what this rank has of it."""


def enters_compiled_code(code: CodeType) -> bool:
    """Whether this is the wrapper that torch.compile puts around a function."""
    return code.co_name == "compile_wrapper" and "_dynamo" in code.co_filename


def replace_breakpoint(function: Callable[..., None]) -> None:
    """Replace `dist.breakpoint`, whose pdb would read a standard input that a rank does not have."""
    import torch.distributed as dist

    with patches.feature("dist.breakpoint"):
        patches.replace(dist, "breakpoint", function)
