"""The two files of a rank's trail: one of words that the rank has mapped, and an index that says what they stand for.

Both live only as long as the pool, and are written and read by the same release.
"""

from __future__ import annotations

import array
import contextlib
import pickle
from pathlib import Path

from nbdist._protocol.facts import Op
from nbdist._protocol.trails import Trail, TrailEntry

# An entry's words, counted from its slot. TURN is twice the turn, plus 1 if the operation is in turn.
LAUNCHED = 0
AWAITED = 1
TURN = 2
WORDS_OF_AN_ENTRY = 3

OVERFLOW_SLOT = 0
"""Operations that have no entry write here."""
MAX_ENTRIES = 4096


def words_path(scratch: Path, rank: int) -> Path:
    return scratch / f"rank-{rank}.trail"


def _index_path(scratch: Path, rank: int) -> Path:
    return scratch / f"rank-{rank}.trail-index"


def begin(scratch: Path, rank: int, generation: int) -> None:
    """Drop the rank's earlier trail. Whoever still has its words mapped writes to a file that nobody reads."""
    words_path(scratch, rank).unlink(missing_ok=True)
    _index_path(scratch, rank).write_bytes(pickle.dumps(generation))


def add_entry(scratch: Path, rank: int, slot: int, op: Op) -> None:
    with _index_path(scratch, rank).open("ab") as index:
        index.write(pickle.dumps((slot, op)))


def read(scratch: Path, rank: int) -> Trail | None:
    """Return the rank's trail, or None if it has none."""
    try:
        words = array.array("q", words_path(scratch, rank).read_bytes())
        with _index_path(scratch, rank).open("rb") as index:
            generation = pickle.load(index)
            ops: list[tuple[int, Op]] = []
            with contextlib.suppress(EOFError):
                while True:
                    ops.append(pickle.load(index))
    except (OSError, EOFError, ValueError, pickle.UnpicklingError):  # it does not use NCCL, or is writing just now
        return None
    if len(words) < MAX_ENTRIES * WORDS_OF_AN_ENTRY:
        return None
    entries = []
    for slot, op in ops:
        turn, is_in_turn = divmod(words[slot + TURN], 2)
        launched = max(words[slot + LAUNCHED], words[slot + AWAITED])
        if launched:
            entries.append(TrailEntry(op, launched, words[slot + AWAITED], turn, bool(is_in_turn)))
    overflow = words[OVERFLOW_SLOT : OVERFLOW_SLOT + WORDS_OF_AN_ENTRY]
    return Trail(generation, tuple(entries), is_complete=not any(overflow))
