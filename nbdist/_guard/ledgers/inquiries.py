"""How a rank learns what each host's ranks have posted on a prediction. Questions and answers pass through the store.

A process of the host's own answers, since a rank may hold the GIL, or be stopped, for any length of time.
"""

from __future__ import annotations

import collections
import itertools
import time
from collections.abc import Callable, Collection
from typing import Any

from nbdist._guard.ledgers.prediction_logs import HostLogs
from nbdist._process.background import poll

_SECONDS_BEFORE_ASKING_AGAIN = 1.0  # a question is lost with the rank that sends it, or the service that takes it
_KEYS_KEPT = 256


def _queue_of(host: int) -> str:
    return f"nbdist/inquiries/{host}"


def answer_next(store: Any, host: int, logs: HostLogs) -> None:
    """Wait for a question to this host, and answer it."""
    key, channel, seq = store.queue_pop(_queue_of(host)).decode().split()
    signatures = logs.close_through(int(channel), int(seq))
    store.append(key, " ".join(map(str, (host, *signatures))) + "\n")


class Inquirer:
    def __init__(self, store: Any, rank: int, check: Callable[[], None]) -> None:
        """`store` has no prefix. `check` raises to end a wait."""
        self._store = store
        self._rank = rank
        self._check = check
        self._numbers = itertools.count()
        self._keys: collections.deque[str] = collections.deque()

    def all_agree(self, hosts: Collection[int], channel: int, seq: int, signature: int) -> bool:
        """Return whether no other operation was posted here on a prediction. From now on, none can be."""
        shared_key = f"nbdist/inquiry/{channel}/{seq}"
        if self._ask(shared_key, hosts, channel, seq) <= {signature}:
            return True
        # The ranks share that inquiry, and an operation that it found may have been withdrawn since.
        own_key = f"{shared_key}/{self._rank}.{next(self._numbers)}"
        return self._ask(own_key, hosts, channel, seq) <= {signature}

    def _ask(self, key: str, hosts: Collection[int], channel: int, seq: int) -> set[int]:
        """Return the signatures that the hosts have logged in this place.

        The key holds a line that names the first rank to ask, and then a line for each answer.
        """
        heading = f"rank {self._rank}\n"
        sent_at = time.monotonic()
        is_ours = False
        answers: dict[int, list[int]] = {}

        def all_have_answered() -> bool:
            nonlocal is_ours, sent_at
            text = self._store.compare_set(key, "", heading).decode()
            for line in text.splitlines():
                if not line.startswith("rank"):
                    host, *signatures = map(int, line.split())
                    answers[host] = signatures
            is_first = text == heading and not is_ours
            if is_first or time.monotonic() - sent_at > _SECONDS_BEFORE_ASKING_AGAIN:
                is_ours = True
                sent_at = time.monotonic()
                for host in set(hosts).difference(answers):
                    self._store.queue_push(_queue_of(host), f"{key} {channel} {seq}")
            return answers.keys() >= set(hosts)

        poll(all_have_answered, self._check)
        if is_ours:
            self._keys.append(key)
            if len(self._keys) > _KEYS_KEPT:
                self._store.delete_key(self._keys.popleft())
        return {signature for signatures in answers.values() for signature in signatures}
