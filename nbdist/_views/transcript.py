"""The ranks' output in one cell: merged, labelled, and with its progress bars in one updating display."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import json
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from nbdist._protocol.hosts import Published, Text
from nbdist._protocol.ranks import span
from nbdist._views.bars import BarChanged
from nbdist._views.display_loop import Throttle
from nbdist._views.labels import Labels, labelled, takes_label_inside
from nbdist._views.live import bars_bundle
from nbdist._views.merging import HOLD_SECONDS, Merger
from nbdist._views.outlets import BLANK, Bundle, Outlet, UpdatingDisplay
from nbdist._views.screen import Screen, without_escapes

_HOLD_SECONDS_BY_TYPE = {"execute_result": 1.0, "display_data": 0.5}
"""Displays are held longer than lines, since ranks take their time over a figure and end at different moments."""
_SECONDS_BETWEEN_WRITES = 0.02  # Jupyter's server drops output beyond 1,000 messages a second
_SECONDS_BETWEEN_REDRAWS = 0.2
_SECONDS_BEFORE_PROGRESS = 0.5
_MAX_LIVE_ROWS = 16
_LIVE_ROW_CHARACTERS = 240
_MAX_TEXT_CHARACTERS = 100_000
_CHARACTERS_REMEMBERED = 4_000_000
_LINES_REMEMBERED = 200
_MAX_SWITCHES_OF_STREAM = 8
_OUTPUTS_UNTIL_STREAMS_JOIN = 20
_LINES_REPEATED = 12
_DISPLAYS_REPEATED = 2


@dataclass(frozen=True)
class _Rich:
    kind: str
    identity: str
    data: Bundle = field(compare=False)
    metadata: Bundle = field(compare=False)
    name: str = ""
    wait: bool = False


_Item = tuple[str, str] | _Rich
"""An item is a line with its stream's name, or a rich output."""
Run = tuple[tuple[int, ...], list[_Item]]


class Transcript:
    def __init__(self, outlet: Outlet, on_clear: Callable[[], None] = lambda: None) -> None:
        self.outlet = outlet
        self.active: frozenset[int] | None = None
        """The ranks whose next line is worth waiting for. None when that could be any."""
        self.labels_displays = True
        self._on_clear = on_clear
        self._merger: Merger[_Item] = Merger()
        self._screens: dict[tuple[int, str], Screen] = collections.defaultdict(Screen)
        self._bars: dict[int, dict[str, str]] = collections.defaultdict(dict)
        """Each rank's unfinished widget bars, by name."""
        self._writer = Throttle(self._write_due, _SECONDS_BETWEEN_WRITES)
        self._redrawer = Throttle(self._redraw, _SECONDS_BETWEEN_REDRAWS)
        self._live = UpdatingDisplay(outlet)
        self._progress = ""
        self._progress_due = 0.0
        self._shown: collections.deque[tuple[tuple[int, ...], _Item]] = collections.deque(maxlen=_LINES_REMEMBERED)
        self._updates: dict[str, tuple[tuple[int, ...], _Rich]] = {}
        self._to_clear: set[int] = set()
        self._lines: list[tuple[str, str]] = []
        self._labels = Labels()

    def add_text(self, event: Text) -> None:
        now = time.monotonic()
        if event.stream == "note":
            self._close_screens(event.rank)
            self._add_lines(event.rank, "stdout", [event.text])
            return
        self._settle(event.rank, "stderr" if event.stream == "stdout" else "stdout")
        screen = self._screens[event.rank, event.stream]
        self._add_lines(event.rank, event.stream, screen.feed(event.text, now))
        if self._live.is_used or screen.deadline or screen.live or self.outlet.kernel is None:
            self._redrawer.schedule(now + HOLD_SECONDS)

    def add_rich(self, event: Published) -> None:
        content = event.content
        data = dict(content.get("data", {}))
        name = (content.get("transient") or {}).get("display_id") or ""
        text = str(data.get("text/plain", ""))
        if len(text) > _MAX_TEXT_CHARACTERS:
            keep = _MAX_TEXT_CHARACTERS // 2
            data["text/plain"] = f"{text[:keep]}\n… {len(text) - 2 * keep:,} characters were cut …\n{text[-keep:]}"
        name = name and f"{name}-rank-{event.rank}"  # each rank updates its own
        # The text of a rich object is often its address, which differs between ranks that show the same.
        identity = json.dumps({kind: form for kind, form in data.items() if kind != "text/plain"} or data)
        item = _Rich(event.type, identity, data, content.get("metadata") or {}, name, bool(content.get("wait")))
        if event.type == "execute_result":
            self._close_screens(event.rank)
        elif event.type != "update_display_data":
            self._settle(event.rank, "stdout", "stderr")
        self._merger.add(
            event.rank, [item], time.monotonic() + (0 if name else _HOLD_SECONDS_BY_TYPE.get(event.type, HOLD_SECONDS))
        )
        self._writer.schedule()

    def change_bar(self, bar: BarChanged) -> None:
        if bar.has_ended:
            self._bars[bar.rank].pop(bar.name, None)
            self._add_lines(bar.rank, "stdout", [bar.text] if bar.text else [])
        else:
            self._bars[bar.rank][bar.name] = bar.text
        self._redrawer.schedule(time.monotonic() + HOLD_SECONDS)

    def move_to(self, outlet: Outlet) -> None:
        self._live.show(BLANK)
        self.outlet = outlet
        self._live = UpdatingDisplay(outlet)
        self._shown.clear()
        self._redrawer.schedule()

    def end_rank(self, rank: int) -> None:
        self._close_screens(rank)
        self.stop_waiting_for(rank)
        self._writer.schedule()

    def stop_waiting_for(self, rank: int) -> None:
        if active := self.active:
            self.active = active - {rank}

    def progress(self, text: str) -> None:
        if not self._progress:
            self._progress_due = time.monotonic() + _SECONDS_BEFORE_PROGRESS
        self._progress = text
        if text:
            self._redrawer.schedule(self._progress_due)
        else:
            self._redraw()

    def note(self, text: str) -> None:
        self._write(self._merger.release(time.monotonic(), set()))
        self.outlet.write("stdout", f"{text}\n")
        self._shown.append(((), ("stdout", text)))

    def flush(self, keep_bars: bool = False) -> None:
        """Write all that is held back. A bar that goes on would leave a frozen line, so `keep_bars` leaves it live."""
        for rank in sorted({rank for rank, _ in self._screens} | set(self._bars)):
            self._close_screens(rank, keep_bars)
        self._progress = ""
        self._redraw()
        self._write(self._merger.release(time.monotonic(), set()))

    def last_output(self) -> list[Run]:
        """Return the end of what has been written."""
        runs: list[Run] = []
        displays = 0
        for ranks, item in itertools.islice(reversed(self._shown), _LINES_REPEATED):
            if isinstance(item, _Rich):
                displays += 1
                item = dataclasses.replace(item, name="")  # a copy takes no updates
            if displays > _DISPLAYS_REPEATED:
                break
            runs.append((ranks, [item]))
        if len(runs) < len(self._shown):
            runs.append(((), [("stdout", "… %dist_log has the earlier output.")]))
        return runs[::-1]

    def repeat(self, runs: Iterable[Run]) -> None:
        self._send(runs)

    def _add_lines(self, rank: int, stream: str, lines: Sequence[str]) -> None:
        if lines:
            self._merger.add(rank, zip(itertools.repeat(stream), lines), time.monotonic() + HOLD_SECONDS)
            self._writer.schedule()

    def _settle(self, rank: int, *streams: str) -> None:
        """Finish the progress bars of these streams.

        The rank has written something else, so the bars above its cursor have ended, and belong before that output.
        """
        for stream in streams:
            screen = self._screens.get((rank, stream))
            if screen and screen.is_at_the_bottom:
                self._add_lines(rank, stream, screen.settle(float("inf")))

    def _close_screens(self, rank: int, keep_bars: bool = False) -> None:
        for stream in ("stdout", "stderr"):
            screen = self._screens.get((rank, stream))
            if screen and not (keep_bars and screen.has_bars):
                self._add_lines(rank, stream, self._screens.pop((rank, stream)).close())
        if not keep_bars:
            self._add_lines(rank, "stdout", [text for text in self._bars.pop(rank, {}).values() if text])
        if self._live.is_used:
            self._redrawer.schedule()

    def _redraw(self) -> None:
        now = time.monotonic()
        alike: dict[str, list[int]] = collections.defaultdict(list)
        for (rank, stream), screen in sorted(self._screens.items()):
            self._add_lines(rank, stream, screen.settle(now))
            if screen.deadline:
                self._redrawer.schedule(screen.deadline)
            for row in screen.live:
                alike[without_escapes(row[-_LIVE_ROW_CHARACTERS:])].append(rank)
        for rank, bars in sorted(self._bars.items()):
            for row in filter(None, bars.values()):
                alike[row[-_LIVE_ROW_CHARACTERS:]].append(rank)
        rows = [f"[{span(ranks)}] {row}" for row, ranks in alike.items()]
        if len(rows) > _MAX_LIVE_ROWS:
            others = {rank for ranks in list(alike.values())[_MAX_LIVE_ROWS:] for rank in ranks}
            rows[_MAX_LIVE_ROWS:] = [f"[{span(others)}] … {len(rows) - _MAX_LIVE_ROWS} more"]
        if self._progress and now < self._progress_due:
            self._redrawer.schedule(self._progress_due)
        elif self._progress:
            rows.append(self._progress)
        self._live.show(bars_bundle(rows))

    def _write_due(self) -> None:
        self._write(self._merger.release(time.monotonic(), self.active))
        if self._merger.deadline is not None:
            # A small delay keeps lines that are due together in order.
            self._writer.schedule(self._merger.deadline + 0.005)

    def _write(self, runs: Iterable[Run]) -> None:
        fresh: list[Run] = []
        cleared: set[int] = set()
        for ranks, items in runs:
            for is_clear, part in itertools.groupby(items, lambda i: type(i) is _Rich and i.kind == "clear_output"):
                batch = list(part)
                if is_clear:
                    self._to_clear.update(ranks)
                if self._to_clear and not (is_clear and all(isinstance(i, _Rich) and i.wait for i in batch)):
                    now_cleared = self._to_clear.intersection(ranks)
                    self._to_clear -= now_cleared
                    cleared |= now_cleared
                    fresh = _without(fresh, now_cleared) if self.outlet.kernel else fresh
                if not is_clear:
                    fresh.append((ranks, batch))
        if cleared and self.outlet.kernel:
            self._clear(cleared, fresh)
        else:
            self._send(fresh)

    def _clear(self, ranks: set[int], fresh: list[Run]) -> None:
        """A rank clears only its own output, so that of the others is sent again."""
        kept = _without([(owners, [item]) for owners, item in self._shown], ranks) + fresh
        self._shown.clear()
        self.outlet.clear(wait=bool(kept))
        self._send(kept)
        self._live.restore()
        self._on_clear()

    def _send(self, runs: Iterable[Run]) -> None:
        for ranks, items in runs:
            for item in items:
                if not isinstance(item, _Rich):
                    self._lines.append((item[0], f"{self._labels.before(ranks, item[1])}{item[1]}\n"))
                elif item.kind == "update_display_data":
                    self._updates[item.name] = ranks, item
                else:
                    self._display(ranks, item)
            recent = items[-_LINES_REMEMBERED:]
            self._shown.extend((ranks, i) for i in recent if not (isinstance(i, _Rich) and i.kind.startswith("update")))
        self._send_lines()
        self._send_updates()
        size = sum(len(item.identity if isinstance(item, _Rich) else item[1]) for _, item in self._shown)
        while size > _CHARACTERS_REMEMBERED:
            item = self._shown.popleft()[1]
            size -= len(item.identity if isinstance(item, _Rich) else item[1])

    def _display(self, ranks: tuple[int, ...], item: _Rich) -> None:
        if self.labels_displays and self.outlet.kernel and not takes_label_inside(item.data):
            self._lines.append(("stdout", f"[{span(ranks)}]\n"))
        self._send_lines()
        self.outlet.display(labelled(item.data, ranks, self.labels_displays), item.metadata, item.name)

    def _send_updates(self) -> None:
        updates = self._updates
        self._updates = {}
        for name, (ranks, item) in updates.items():
            self.outlet.display(labelled(item.data, ranks, self.labels_displays), item.metadata, name, update=True)
        for index, (ranks, old) in enumerate(list(self._shown) if updates else ()):
            if isinstance(old, _Rich) and old.name in updates:
                new = updates[old.name][1]
                self._shown[index] = ranks, _Rich(old.kind, new.identity, new.data, new.metadata, old.name)

    def _send_lines(self) -> None:
        lines = self._lines
        self._lines = []
        switches = sum(1 for _ in itertools.groupby(stream for stream, _ in lines))
        has_many_outputs = self.outlet.sent >= _OUTPUTS_UNTIL_STREAMS_JOIN
        if (switches > _MAX_SWITCHES_OF_STREAM or has_many_outputs) and self.outlet.kernel:
            # Each switch costs a message and an output area, and the lines' order matters more than their colour.
            lines = [("stdout", text) for _, text in lines]
        for stream, run in itertools.groupby(lines, lambda line: line[0]):
            self.outlet.write(stream, "".join(text for _, text in run))


def _without(runs: Iterable[Run], ranks: set[int]) -> list[Run]:
    left = ((tuple(rank for rank in owners if rank not in ranks), owners, items) for owners, items in runs)
    return [(remaining, items) for remaining, owners, items in left if remaining or not owners]
