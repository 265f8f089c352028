"""GradScaler: the hooks on it, and the state of its step."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from nbdist._torch import patches
from nbdist._torch.compiler import call_untraced, run_eagerly

OnScaler = Callable[[Any], None]


def follow_steps(callback: OnScaler) -> None:
    """Call back from a method that `unscale_`, `step` and `update` all call, also in subclasses."""
    with patches.feature("GradScaler"):
        original = torch.amp.GradScaler._check_scale_growth_tracker

        @functools.wraps(original)
        def check(scaler: Any, *arguments: Any) -> Any:
            callback(scaler)
            return original(scaler, *arguments)

        patches.replace(torch.amp.GradScaler, "_check_scale_growth_tracker", check)


@contextlib.contextmanager
def following_scaled_losses(callback: OnScaler) -> Iterator[None]:
    """Call back whenever an enabled scaler scales a loss, within the block.

    `follow_steps` does not serve, since it calls back only after the backward pass.
    """
    patched: set[type] = set()
    original_first_use: Any = torch.amp.GradScaler._lazy_init_scale_growth_tracker

    def patch_all_classes() -> None:
        kinds: list[Any] = [torch.amp.GradScaler]
        for kind in kinds:
            kinds += kind.__subclasses__()
            if "scale" in vars(kind) and kind not in patched:
                patched.add(kind)
                undo.enter_context(patches.temporary("scaled losses", kind, "scale", _calling(callback, kind.scale)))

    def first_use(scaler: Any, *arguments: Any) -> None:
        patch_all_classes()  # the scaler's class may have been imported within the block
        call_untraced(callback, scaler)
        original_first_use(scaler, *arguments)

    with contextlib.ExitStack() as undo:
        patch_all_classes()
        name = original_first_use.__name__
        undo.enter_context(patches.temporary("scaled losses", torch.amp.GradScaler, name, run_eagerly(first_use)))
        yield


def _calling(callback: OnScaler, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def scale(scaler: Any, *arguments: Any, **named: Any) -> Any:
        if scaler.is_enabled():
            call_untraced(callback, scaler)
        return original(scaler, *arguments, **named)

    return run_eagerly(scale)


def is_in_a_step(scaler: Any) -> bool:
    """Whether the scaler has unscaled or stepped an optimizer since its last update."""
    return bool(scaler._per_optimizer_states)


def forget_step(scaler: Any) -> None:
    scaler._per_optimizer_states.clear()


def will_skip_step(optimizer: Any) -> bool:
    """Whether a scaler has told this fused optimizer to skip the step that it is in. This waits for the GPU."""
    found_inf = getattr(optimizer, "found_inf", None)
    return found_inf is not None and bool(found_inf.item())


def forget_scale(optimizer: Any) -> None:
    """Remove what a scaler puts on a fused optimizer for the length of a step."""
    vars(optimizer).pop("grad_scale", None)
    vars(optimizer).pop("found_inf", None)


def scale_of(scaler: Any) -> torch.Tensor | float:
    """Return the scale without waiting for the GPU. It is a number until first use, and in a copy of the scaler."""
    attributes = vars(scaler)
    scale: torch.Tensor | None = attributes.get("_scale")
    if scale is not None:
        return scale
    return float(attributes.get("_init_scale", 1))
