"""The wrappers that torch puts around the user's functions. The notebook loads this, so it imports no torch."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

STEP_WRAPPER = ("torch.optim.optimizer", "wrapper")
"""The module and the name of the function that torch puts around the `step` of an optimizer's class."""


def is_hooked_step(step: object) -> bool:
    """Whether torch has marked this as a `step` that runs the optimizer's hooks."""
    return bool(getattr(step, "hooked", False))


def hook_step(step: Callable[..., Any]) -> Any:
    """Wrap and mark a `step`, as torch does when the first optimizer of a class is made."""
    import torch

    hooked: Any = torch.optim.Optimizer.profile_hook_step(step)
    hooked.hooked = True
    return hooked


def split_compiled(function: FunctionType) -> tuple[Any, Any] | None:
    """Return the decorator and the original of a result of torch.compile, and None for any other function.

    The decorator is a context that holds the options. torch itself pickles it for a compiled module.
    """
    if function.__globals__.get("__name__") != "torch._dynamo.eval_frame":
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    original = getattr(function, "_torchdynamo_orig_callable", None)
    if "self" not in cells or original is None:
        return None
    return cells["self"].cell_contents, original
