"""Waits for gloo's messages in torch's own call, which is woken if it takes long.

A wait on a second thread always leaves the caller free, but handing over to it takes longer than most messages do.
"""

from __future__ import annotations

import time
from typing import Any

from nbdist._guard.records import Record
from nbdist._process.background import POLL_SECONDS, BackgroundCall
from nbdist._torch import gloo_messages, works

_IDLE_ROUNDS = 20


class MessageWaits:
    def __init__(self) -> None:
        self._works: dict[Record, Any] = {}
        """The messages that a thread is waiting for."""
        self._can_wake = False
        self._is_watching = False

    def arrives_soon(self, record: Record) -> bool:
        """Wait for the message, for two rounds of polling at most. Return whether it has been sent or received."""
        if record.wait_results:  # a signal's handler has raised as the wait returned, and gloo allows only one
            return record.wait_results[0]
        work = record.work
        if not self._can_wake:
            self._can_wake = gloo_messages.can_wake(work)
            if not self._can_wake:
                return False
        results = record.wait_results = []
        try:
            self._works[record] = work
            if not self._is_watching:
                BackgroundCall(self._watch)
                self._is_watching = True
            results.extend(map(works.native_wait, (work,)))  # no handler can run between the wait and its note
        finally:
            self._works.pop(record, None)
        return results[0]

    def _watch(self) -> None:
        """Wake each wait that outlasts a round. Stop once there has been none for a while."""
        idle_rounds = 0
        while True:
            waiting = list(self._works)
            time.sleep(POLL_SECONDS)
            for record in waiting:
                gloo_messages.wake(self._works.pop(record, None))
            idle_rounds = 0 if waiting else idle_rounds + 1
            if idle_rounds >= _IDLE_ROUNDS:
                self._is_watching = False
                if not self._works:  # this comes second, so a wait that begins now starts another watcher
                    return
                self._is_watching = True
