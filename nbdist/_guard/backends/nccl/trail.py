"""Leaves a trail of the rank's NCCL operations in shared memory, since a rank that holds the GIL gives no snapshot.

Each line of code has an entry for each channel that it uses. So an operation only stores its number in that entry, and
the trail never wraps round. The supervisor reads it, and `_diagnosis/silent_ranks.py` makes evidence of it.
"""

from __future__ import annotations

import dataclasses
import threading
from pathlib import Path

from nbdist._guard.records import Record
from nbdist._process import log, trail_files
from nbdist._process.shared_words import shared_words
from nbdist._process.trail_files import MAX_ENTRIES, OVERFLOW_SLOT, WORDS_OF_AN_ENTRY
from nbdist._protocol.facts import Arguments


class TrailWriter:
    def __init__(self) -> None:
        self.words = memoryview(bytearray(8 * WORDS_OF_AN_ENTRY)).cast("q")
        """The queue writes to these, at the places that `trail_files.py` names."""
        self._place: tuple[Path, int] | None = None
        self._slots: dict[tuple[object, ...], int] = {}
        self._lock = threading.Lock()

    def begin_generation(self, scratch: Path, rank: int, generation: int) -> None:
        trail_files.begin(scratch, rank, generation)
        self.words = shared_words(trail_files.words_path(scratch, rank), MAX_ENTRIES * WORDS_OF_AN_ENTRY)
        self._place = (scratch, rank)
        self._slots = {}

    def slot_of(self, pattern: Record) -> int:
        """Return where operations like this one have their words. Shapes do not count, since they may never repeat."""
        key = (pattern.channel.name, pattern.name, pattern.line_id, pattern.issuer, pattern.may_complete_early)
        with self._lock:
            if key not in self._slots and self._place and len(self._slots) + 1 < MAX_ENTRIES:
                self._slots[key] = self._add_entry(self._place, pattern)
            return self._slots.get(key, OVERFLOW_SLOT)

    def _add_entry(self, place: tuple[Path, int], pattern: Record) -> int:
        slot = (len(self._slots) + 1) * WORDS_OF_AN_ENTRY
        needs = () if pattern.may_complete_early else None
        op = dataclasses.replace(pattern.as_op(), arguments=Arguments(), description="", signature=0, needs=needs)
        with log.swallowing("add an entry to the trail"):  # a full disk must not fail the operation
            trail_files.add_entry(*place, slot, op)
            return slot
        return OVERFLOW_SLOT
