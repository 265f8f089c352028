"""The state of torch.autocast on this thread."""

from __future__ import annotations

import torch


def open_blocks() -> int:
    """Count the autocast blocks that are open. torch keeps the weights that it has cast until there is none."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
