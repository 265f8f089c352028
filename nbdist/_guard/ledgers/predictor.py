"""Predicts a channel's next operation from its earlier ones. Ranks with the same history predict the same."""

from __future__ import annotations

import enum

_WORD_BYTES = 8
_BYTES_KEPT = 8192 * _WORD_BYTES
_HITS_BEFORE_TRUST = 4  # a wrong prediction costs several round trips, and no prediction costs one
_UNKNOWN = -1


class Outcome(enum.Enum):
    PREDICTED = enum.auto()
    NO_PREDICTION = enum.auto()
    DEVIATES = enum.auto()
    """The peers predict another operation, or we no longer know what they predict."""


class Predictor:
    """Finds where the latest operations have occurred before, and expects what followed them then."""

    def __init__(self) -> None:
        self._history = bytearray()
        self._expected_at = _UNKNOWN
        self._hits = 0
        self._seq = 0
        self._latest = b""
        """Operation number `_seq`. It joins the history with the next one, since it may yet be withdrawn."""

    def enter(self, seq: int, signature: int) -> Outcome:
        """Take note of the channel's next operation, and return how it compares with the prediction."""
        # An update that is cut short, or overlaps another thread's, leaves the history unknown for good.
        previous = self._seq
        self._seq = _UNKNOWN
        if previous == _UNKNOWN or not 0 <= seq - previous <= 1:
            return Outcome.DEVIATES
        if seq > previous > 0:
            if not self._latest:  # it was withdrawn, and its place was not taken again
                return Outcome.DEVIATES
            self._add(self._latest)
        word = signature.to_bytes(_WORD_BYTES, "little")
        self._latest = word
        self._seq = seq
        if self._hits < _HITS_BEFORE_TRUST:
            return Outcome.NO_PREDICTION
        return Outcome.PREDICTED if self._history.startswith(word, self._expected_at) else Outcome.DEVIATES

    def withdraw(self, seq: int) -> None:
        if seq == self._seq:
            self._latest = b""
        else:
            self._seq = _UNKNOWN

    def _add(self, word: bytes) -> None:
        history = self._history
        is_hit = self._expected_at != _UNKNOWN and history.startswith(word, self._expected_at)
        history += word
        if is_hit:
            self._expected_at += _WORD_BYTES
            self._hits += 1
        is_full = len(history) >= 2 * _BYTES_KEPT
        if is_full:
            del history[:_BYTES_KEPT]
        if is_full or not is_hit:
            self._expected_at = self._after_a_long_match()
            if not is_hit or self._expected_at == _UNKNOWN:
                self._hits = 0

    def _after_a_long_match(self) -> int:
        """Find a recent earlier occurrence of the history's suffix, at least half the longest match. Return its end."""
        backwards = self._history[::-1]  # since `rfind` can take quadratic time
        length = _WORD_BYTES
        back = _UNKNOWN
        while (found := backwards.find(backwards[:length], max(back, _WORD_BYTES))) >= 0:
            back = found
            length *= 2
        return _UNKNOWN if back == _UNKNOWN else len(backwards) - back
