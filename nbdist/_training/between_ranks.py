"""Pickles process groups and DDP models so that they arrive on another rank as that rank's own."""

from __future__ import annotations

from typing import Any

from torch.nn.parallel import DistributedDataParallel

from nbdist._torch import ddp, process_groups


def between_ranks(value: Any) -> Any:
    """Reduce the value for `_transport.values.dump`, or return None to leave it to pickle."""
    if isinstance(value, process_groups.ProcessGroup):
        return process_groups.group_named, (value.group_name,)
    if isinstance(value, DistributedDataParallel):
        # DDP's __getstate__ refuses any group but the default one.
        state = {name: each for name, each in vars(value).items() if name not in ("reducer", "logger")}
        return ddp.rebuild, (type(value), state)
    return None
