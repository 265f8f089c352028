"""Gives each channel the ledger that suits the hosts of its members."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from nbdist._guard.ledgers.base import Ledger
from nbdist._guard.ledgers.inquiries import Inquirer
from nbdist._guard.ledgers.predicting import PredictingLedger
from nbdist._guard.ledgers.prediction_logs import RankLog
from nbdist._guard.ledgers.shared_memory import SharedMemoryLedger
from nbdist._guard.ledgers.store import StoreLedger
from nbdist._protocol.hosts import RankPlan


class Ledgers:
    """The ledgers of one generation of groups."""

    def __init__(self, plan: RankPlan, scratch: Path, store: Any, check: Callable[[], None]) -> None:
        self._plan = plan
        self._scratch = scratch
        self._store = store
        self._in_store = StoreLedger(store, plan.rank)
        self._inquirer = Inquirer(store.underlying_store, plan.rank, check)

    def for_channel(self, members: Sequence[int]) -> Ledger | None:
        if len(members) < 2:
            return None
        hosts = {self._plan.hosts[member] for member in members}
        if len(hosts) == 1:
            return self._local
        return PredictingLedger(hosts, self._in_store, self._log, self._inquirer)

    @functools.cached_property
    def _local(self) -> SharedMemoryLedger:
        plan = self._plan
        return SharedMemoryLedger(self._scratch / "ledger", plan.local_rank, len(plan.neighbours), self._store)

    @functools.cached_property
    def _log(self) -> RankLog:
        return RankLog(self._scratch, self._plan.rank, self._in_store)
