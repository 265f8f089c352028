"""Answers other hosts' inquiries about the operations that this host's ranks have posted without asking the store."""

from __future__ import annotations

import os
import time
from pathlib import Path

import torch.distributed as dist

from nbdist._guard.ledgers.inquiries import answer_next
from nbdist._guard.ledgers.prediction_logs import HostLogs
from nbdist._protocol.hosts import RankPlan, Services
from nbdist._torch import process_groups

_SECONDS_BEFORE_RECONNECTING = 0.1


def main(plan: RankPlan, services: Services, scratch: Path) -> None:
    """Answer inquiries until the process is ended. `plan` is that of any rank on this host."""
    os.environ["RES_OPTIONS"] = "attempts:0"  # see _guard/resolver.py
    logs = HostLogs(scratch, plan.neighbours)
    while True:
        try:
            store = dist.TCPStore(services.address, services.ports["store"], timeout=process_groups.NEVER)
            while True:
                answer_next(store, plan.hosts[plan.rank], logs)
        except RuntimeError:  # the store has died, and its supervisor starts another
            time.sleep(_SECONDS_BEFORE_RECONNECTING)
