"""Carries the messages of widgets that live on ranks to the front end, and the answers back."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from nbdist._protocol.hosts import Published, Text
from nbdist._protocol.requests import WidgetMessage
from nbdist._views.bars import BarChanged, WidgetBars
from nbdist._views.display_loop import DISPLAY_LOOP, Throttle
from nbdist._views.outlets import WIDGET_TYPE, KernelOutlet, Outlet

if TYPE_CHECKING:
    from nbdist._views.mirror import Mirror

SendToWidget = Callable[[int, WidgetMessage], None]
ShowBar = Callable[[BarChanged], None]

_SECONDS_BETWEEN_UPDATES = 0.05
_UPDATES_PER_SECOND = 300  # Jupyter's server drops output beyond 1,000 messages a second


class Relay:
    def __init__(self) -> None:
        self._mirrors: dict[str, Mirror] = {}
        self._changed: dict[str, Mirror] = {}
        self._capturing: dict[int, list[Mirror]] = {}
        """For each rank, the Output widgets whose `with` block it is in."""
        self._bars = WidgetBars()
        self._flusher = Throttle(self.flush, _SECONDS_BETWEEN_UPDATES)

    def takes(self, event: Text | Published, outlet: Outlet, send: SendToWidget | None, show_bar: ShowBar) -> bool:
        """Handle the event and return True if it is meant for a widget rather than for the cell."""
        if isinstance(event, Published) and event.type.startswith("comm_"):
            if isinstance(outlet, KernelOutlet):
                self._forward(event, outlet, send)
            if bar := self._bars.on_message(event):
                show_bar(bar)
            return True
        if capturing := self._capturing.get(event.rank):
            capturing[-1].capture(event)
            self._note_change(capturing[-1])
            return True
        if isinstance(event, Published) and (bar := self._bars.on_display(event)):
            show_bar(bar)
            return True
        return False

    def without_lost_widget(self, event: Published) -> Published:
        """Leave only the text of a widget that was made before this kernel attached: no page could find its model."""
        data = dict(event.content.get("data") or {})
        view = data.pop(WIDGET_TYPE, None)
        if view is None or view.get("model_id") in self._mirrors:
            return event
        return dataclasses.replace(event, content={**event.content, "data": data})

    def abandon_bars(self, names: Iterable[str]) -> None:
        self._bars.abandon(names)

    def stop_capturing(self, rank: int) -> None:
        """Stop capturing, from any thread, or a rank that died in a `with` block would silence its replacement."""
        self._capturing.pop(rank, None)

    def flush(self) -> None:
        changed = self._changed
        self._changed = {}
        self._flusher.gap = max(_SECONDS_BETWEEN_UPDATES, len(changed) / _UPDATES_PER_SECOND)
        for mirror in changed.values():
            mirror.send_changes()

    def close(self) -> None:
        self._bars = WidgetBars()
        if self._mirrors:
            DISPLAY_LOOP.call_and_wait(self._close)

    def _close(self) -> None:
        self.flush()
        for mirror in self._mirrors.values():
            mirror.close()
        self._mirrors = {}
        self._capturing = {}

    def _forward(self, event: Published, outlet: KernelOutlet, send: SendToWidget | None) -> None:
        name = event.content["comm_id"]
        data = event.content.get("data") or {}
        if event.type == "comm_open":
            from nbdist._views.mirror import Mirror  # ipywidgets takes a while to import

            self._mirrors[name] = Mirror(event, outlet, send)
        elif mirror := self._mirrors.get(name):
            mirror.outlet = outlet
            if event.type == "comm_close":
                self.flush()
                self._follow_capture(event.rank, mirror, False)
                self._mirrors.pop(name).close()
            elif data.get("method") == "update" and not event.buffers:
                state = dict(data["state"])
                if mirror.is_output and "msg_id" in state:
                    self._follow_capture(event.rank, mirror, bool(state.pop("msg_id")))
                mirror.change(state)
                self._note_change(mirror)
            elif data.get("method") != "echo_update":  # the mirror has already answered
                self.flush()
                mirror.forward(event)

    def _follow_capture(self, rank: int, mirror: Mirror, entered: bool) -> None:
        others = [other for other in self._capturing.get(rank, ()) if other is not mirror]
        self._capturing[rank] = [*others, mirror] if entered else others

    def _note_change(self, mirror: Mirror) -> None:
        self._changed[mirror.model_id] = mirror
        self._flusher.schedule(time.monotonic())


RELAY = Relay()
