"""The keys that a rank has put in the store, and when it may delete them."""

from __future__ import annotations

import collections
import threading
from typing import Any

from nbdist._guard.ledgers.base import ChannelState


class OwnKeys:
    """Keeps the latest `kept` keys, and any older ones whose operations are not settled."""

    def __init__(self, store: Any, kept: int) -> None:
        self._store = store
        self._kept = kept
        self._places: collections.OrderedDict[str, tuple[ChannelState, int]] = collections.OrderedDict()
        self._lock = threading.RLock()

    def add(self, key: str, channel: ChannelState, seq: int) -> None:
        places = self._places
        with self._lock:
            places[key] = channel, seq
            for _ in range(min(2, len(places) - self._kept)):  # two for one, so that a backlog shrinks again
                oldest, (its_channel, its_seq) = next(iter(places.items()))
                if its_seq > its_channel.settled_through:
                    places.move_to_end(oldest)
                else:
                    self.delete(oldest)

    def delete(self, key: str) -> None:
        with self._lock:
            if self._places.pop(key, None):
                self._store.delete_key(key)


def read(store: Any, key: str) -> str:
    """Return the key's text, or a blank line if there is none. The store's own `get` would wait for it."""
    return str(store.compare_set(key, "\n", "\n").decode())
