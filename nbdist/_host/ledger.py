"""Answers other hosts' inquiries about the operations that this host's ranks have posted without asking the store.

Under `nbdist run` the supervisor has not imported torch, and this process does without it too.
"""

from __future__ import annotations

import os
import sys
import time
from pathlib import Path
from typing import Any

from nbdist._guard.ledgers.inquiries import answer_next
from nbdist._guard.ledgers.prediction_logs import HostLogs
from nbdist._machine.survey import torch_build
from nbdist._protocol.hosts import RankPlan, Services
from nbdist._torch import versions
from nbdist._torch.store_client import StoreClient

_SECONDS_BEFORE_RECONNECTING = 0.1


def main(plan: RankPlan, services: Services, scratch: Path) -> None:
    """Answer inquiries until the process is ended. `plan` is that of any rank on this host."""
    os.environ["RES_OPTIONS"] = "attempts:0"  # see _guard/resolver.py
    logs = HostLogs(scratch, plan.neighbours)
    while True:
        try:
            store = _connect(services.address, services.ports["store"])
            while True:
                answer_next(store, plan.hosts[plan.rank], logs)
        except (RuntimeError, OSError):  # the store has died, and its supervisor starts another
            time.sleep(_SECONDS_BEFORE_RECONNECTING)


def _connect(address: str, port: int) -> Any:
    """Return a client of the store. It is torch's own if that costs nothing, or if ours may not fit this release."""
    if "torch" not in sys.modules and _is_torch_tested():
        return StoreClient(address, port)

    from torch.distributed import TCPStore

    from nbdist._torch.process_groups import NEVER

    return TCPStore(address, port, timeout=NEVER)


def _is_torch_tested() -> bool:
    try:
        return versions.is_tested(torch_build().get("__version__", ""))
    except ValueError:  # a build without a version number
        return False
