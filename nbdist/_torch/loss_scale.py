"""Reads a GradScaler's scale without `get_scale`, which waits for the GPU and may be the user's own."""

from __future__ import annotations

from typing import Any

import torch


def scale_of(scaler: Any) -> torch.Tensor | float:
    """Return the scale. It is a number until the scaler is first used, and in a copy of the scaler."""
    attributes = vars(scaler)
    scale: torch.Tensor | None = attributes.get("_scale")
    if scale is not None:
        return scale
    return float(attributes.get("_init_scale", 1))
