"""The patch on how `init_process_group` reaches a TCP store. Spawned children load this, so it imports no torch."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from nbdist._torch import patches

MODULE = "torch.distributed.rendezvous"


def wrap(wrapper: Callable[..., Any]) -> None:
    """Have torch call `wrapper(create, hostname, port, *rest)` in place of `create`. `MODULE` must be imported."""
    rendezvous = sys.modules[MODULE]
    patches.replace(rendezvous, "_create_c10d_store", partial(wrapper, rendezvous._create_c10d_store))
