"""The ledger of a channel that spans hosts. Training repeats itself, so most operations need no message at all.

The members have agreed on every operation so far, so they predict the same next one. A rank that posts it only logs
that on its host. A rank that posts another first has every host stop doing so, and learns whether any rank already has.
All other comparisons are made in the store. So two different operations never both reach the backend.
"""

from __future__ import annotations

from collections.abc import Collection

from nbdist._guard.ledgers.base import ChannelState
from nbdist._guard.ledgers.inquiries import Inquirer
from nbdist._guard.ledgers.prediction_logs import RankLog
from nbdist._guard.ledgers.predictor import Outcome, Predictor
from nbdist._guard.ledgers.store import StoreLedger
from nbdist._torch.c10d_operators import Transfers


class PredictingLedger:
    def __init__(self, hosts: Collection[int], store: StoreLedger, log: RankLog, inquirer: Inquirer) -> None:
        self._hosts = hosts
        self._store = store
        self._log = log
        self._inquirer = inquirer
        self._predictor = Predictor()

    def agree(self, channel: ChannelState, seq: int, signature: int) -> bool:
        outcome = self._predictor.enter(seq, signature)
        if outcome is Outcome.PREDICTED and self._log.enter(channel, seq, signature):
            return True
        if outcome is Outcome.DEVIATES and not self._inquirer.all_agree(self._hosts, channel.id, seq, signature):
            return False
        return self._store.agree(channel, seq, signature)

    def agree_on_splits(self, channel: ChannelState, seq: int, me: int, transfers: Transfers) -> bool:
        """Split sizes are not predicted, since they differ by rank, and often from step to step."""
        return self._store.agree_on_splits(channel, seq, me, transfers)

    def withdraw(self, channel: ChannelState, seq: int) -> None:
        self._predictor.withdraw(seq)
        self._log.withdraw(channel, seq)
        self._store.withdraw(channel, seq)

    def withdraw_splits(self, channel: ChannelState, seq: int, me: int, size: int) -> None:
        self._store.withdraw_splits(channel, seq, me, size)
