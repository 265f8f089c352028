"""FullyShardedDataParallel: where it keeps its parameters, and how it is put back to the start of a step."""

from __future__ import annotations

import torch


def is_flattened(tensor: torch.Tensor) -> bool:
    """Whether FSDP has taken this parameter into a flat one."""
    return "_fsdp_flattened" in vars(tensor)
