"""Just enough of a terminal to tell finished lines from progress bars."""

from __future__ import annotations

import re
from dataclasses import dataclass

SECONDS_TO_SETTLE = 0.3
"""A bar counts as finished only after this long, since tqdm also uses a newline to move down to a nested bar."""

_MAX_ROWS = 2000
_ESCAPE = r"\x1b\[[0-?]*[@-~]"
_CONTROL = re.compile(r"([\r\n\b]|\x1b\[[0-?]*[@-ln-~])")  # all but colours, which end in m
_MOVEMENT = re.compile(r"[\r\b]|\x1b\[[0-?]*[@-ln-~]")
_UNFINISHED_ESCAPE = re.compile(r"\x1b(\[[0-?]{0,20})?\Z")
_TQDM = re.compile(r"(.{0,200}?) *(?:\d+%\|[^|]*\| *[^ /]+/(\S+)|[\d.]+[^\s\d]*) \[\d+:\d\d")


def _name_of_bar(text: str) -> tuple[str | None, ...] | None:
    """Return a tqdm bar's description and total, which stay the same while it advances."""
    match = _TQDM.match(text[:1000])
    return match.groups() if match else None


def without_escapes(text: str) -> str:
    return re.sub(_ESCAPE, "", text) if "\x1b" in text else text


@dataclass
class _Row:
    text: str = ""
    redrawn: bool = False
    left_at: float = 0.0


class Screen:
    """One stream of one rank. It holds the rows that may still change, and gives up those that will not."""

    def __init__(self) -> None:
        self._rows = [_Row()]
        self._row = self._column = 0
        self._returned = False
        self._unread = ""

    @property
    def live(self) -> list[str]:
        return [row.text.rstrip() for row in self._rows if row.text.strip()]

    @property
    def has_bars(self) -> bool:
        return any(row.redrawn and row.text.strip() for row in self._rows)

    @property
    def deadline(self) -> float | None:
        """When `settle` next has something to give."""
        return self._rows[0].left_at + SECONDS_TO_SETTLE if self._row else None

    @property
    def is_at_the_bottom(self) -> bool:
        return not any(row.text for row in self._rows[self._row :])

    def feed(self, text: str, now: float) -> list[str]:
        """Take in more text, and return the lines that it finishes."""
        text = self._unread + text
        self._unread = ""
        if "\x1b" in text[-24:] and (unfinished := _UNFINISHED_ESCAPE.search(text)):
            text = text[: unfinished.start()]
            self._unread = unfinished[0]
        if len(self._rows) > 1 or _MOVEMENT.search(text):
            return self._interpret(text, now)
        # Plain lines, which come by the thousand, need no interpreting between the first and the last.
        first = text.find("\n") + 1
        last = text.rstrip().rfind("\n") + 1
        if last <= first:
            return self._interpret(text, now)
        lines = self._interpret(text[:first], now) + self._take(self._row)
        return lines + text[first : last - 1].split("\n") + self._interpret(text[last:], now)

    def settle(self, now: float) -> list[str]:
        return self._take(sum(row.left_at + SECONDS_TO_SETTLE <= now for row in self._rows[: self._row]))

    def close(self) -> list[str]:
        lines = self._take(self._row) + self.live
        self._rows = [_Row()]
        self._column = 0
        self._returned = False
        return lines

    def _interpret(self, text: str, now: float) -> list[str]:
        lines = []
        for index, token in enumerate(_CONTROL.split(text)):
            if index % 2 == 0:
                self._write(token)
            elif token == "\n":
                row = self._rows[self._row]
                self._go_down(now)
                if (row.text and not row.redrawn) or self._row > _MAX_ROWS:
                    lines += self._take(self._row)
            elif token == "\r":
                self._column = 0
                self._returned = True
            elif token == "\b":
                self._column = max(0, self._column - 1)
            else:
                self._apply_escape(token[-1], int(token[2:-1]) if token[2:-1].isdigit() and len(token) < 9 else 0, now)
        return lines

    def _write(self, text: str) -> None:
        if text:
            row = self._rows[self._row]
            column = self._column
            # Colour codes take no room, so the columns of a coloured row cannot be counted.
            rest = "" if "\x1b" in text or "\x1b" in row.text else row.text[column + len(text) :]
            before = row.text
            row.text = row.text[:column] + text + rest
            if self._row + 1 < len(self._rows):
                self._drop_moved_bar(before, row.text)
            row.redrawn |= self._returned
            self._column += len(text)

    def _drop_moved_bar(self, before: str, now: str) -> None:
        """tqdm draws a bar's last state on the cursor's row, and leaves the one before at the bar's `position`."""
        bar = _name_of_bar(now)
        if bar and bar != _name_of_bar(before):
            for row in self._rows[self._row + 1 :]:
                if _name_of_bar(row.text) == bar:
                    row.text = ""
                    row.redrawn = False

    def _apply_escape(self, command: str, number: int, now: float) -> None:
        row = self._rows[self._row]
        if command in "AF":
            self._row = max(0, self._row - (number or 1))
            self._column = 0
            self._returned = True
        elif command in "BE":
            for _ in range(min(number or 1, _MAX_ROWS - self._row)):
                self._go_down(now)
        elif command == "G":
            self._column = max(0, number - 1)
            self._returned = True
        elif command == "K":
            row.text = "" if number else row.text[: self._column]
            row.redrawn &= bool(row.text)

    def _go_down(self, now: float) -> None:
        self._rows[self._row].left_at = now
        self._row = self._row + 1
        self._column = 0
        self._returned = False
        if self._row == len(self._rows):
            self._rows.append(_Row())

    def _take(self, count: int) -> list[str]:
        taken = self._rows[:count]
        self._rows = self._rows[count:]
        self._row -= count
        return [row.text.rstrip() if row.redrawn else row.text for row in taken]
