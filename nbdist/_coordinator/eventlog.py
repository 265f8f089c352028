"""The bounded record of a pool's output and reports, and of how much of it anybody has seen."""

from __future__ import annotations

import collections
import heapq
from collections.abc import Iterator, Mapping

from nbdist._protocol import clients
from nbdist._protocol.hosts import Notice, Published, Text

MAX_OUTPUT_BYTES = 2 << 20  # Jupyter's server would drop a replay of more than 3 MB
MAX_MARKS = 2000

_OUTPUT = (Text, Published, Notice)
_MARKS = (clients.Began, clients.CellSent, clients.Note, clients.Finished)


class EventLog:
    """Output and the other events have a limit each, so that a flood never pushes out a report."""

    def __init__(self, first_number: int) -> None:
        self._last = first_number
        self._output: collections.deque[tuple[clients.Event, int]] = collections.deque()
        self._marks: collections.deque[clients.Event] = collections.deque()
        self._bytes = 0
        self._seen: dict[str, int] = {}
        self._dropped: dict[str, int] = {}
        """By job: the last number of the output that is no longer kept."""

    def stamp(self, event: clients.Event) -> clients.Event:
        if not isinstance(event.body, _OUTPUT + _MARKS):
            return event
        self._last += 1
        return clients.Event(event.id, event.body, self._last)

    def add(self, event: clients.Event, size: int) -> None:
        if isinstance(event.body, _OUTPUT):
            self._seen.setdefault(event.id, 0)
            self._output.append((event, size))
            self._bytes += size
        elif event.number:
            self._seen.setdefault(event.id, 0)
            self._marks.append(event)
        while self._bytes > MAX_OUTPUT_BYTES:
            dropped, size = self._output.popleft()
            self._bytes -= size
            self._dropped[dropped.id] = dropped.number
        if len(self._marks) > MAX_MARKS:
            self._drop_oldest_mark()

    def _drop_oldest_mark(self) -> None:
        """With a job's last mark, all else of that job goes too."""
        mark = self._marks.popleft()
        if isinstance(mark.body, clients.Finished):
            self._seen.pop(mark.id, None)
            self._dropped.pop(mark.id, None)
            while self._output and self._output[0][0].id == mark.id:
                self._bytes -= self._output.popleft()[1]

    def mark_seen(self, numbers: Mapping[str, int]) -> None:
        for id, number in numbers.items():
            self._seen[id] = max(number, self._seen.get(id, 0))

    def of_job(self, id: str, after: int) -> list[clients.Event]:
        if id not in self._seen:
            return []
        if after == clients.UNSEEN:
            return [event for event in self.unseen(id) if event.id == id]
        return [event for event in self.everything() if event.id == id and event.number > after]

    def unseen(self, *also: str) -> list[clients.Event]:
        """The events that no client has seen, with the opening events of their jobs and of the jobs in `also`."""
        events = list(self.everything())
        new = {event.number for event in events if event.number > self._seen.get(event.id, 0)}
        jobs = {event.id for event in events if event.number in new} | set(also)
        headings = (clients.Began, clients.CellSent)
        return [e for e in events if e.number in new or (e.id in jobs and isinstance(e.body, headings))]

    def everything(self) -> Iterator[clients.Event]:
        note = clients.Note("Earlier output of this cell is no longer kept.")
        gaps = sorted((clients.Event(id, note, number) for id, number in self._dropped.items()), key=_number)
        return heapq.merge(self._marks, gaps, (event for event, _ in self._output), key=_number)


def _number(event: clients.Event) -> int:
    return event.number
