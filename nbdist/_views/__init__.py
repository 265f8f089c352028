"""Reports and output as text, HTML and widgets."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from nbdist._protocol.comparison import Comparison
from nbdist._protocol.facts import Timeline
from nbdist._protocol.listener import Listener
from nbdist._protocol.requests import WidgetMessage
from nbdist._protocol.status import RankStack, RankStatus
from nbdist._views.following import Follower
from nbdist._views.outlets import LATEST_CELL, current_outlet
from nbdist._views.pump import PUMP
from nbdist._views.relay import RELAY


def new_listener(
    in_magic: bool = False,
    show: Collection[int] | None = None,
    widgets: str = "auto",
    send_to_widget: Callable[[int, WidgetMessage], None] | None = None,
) -> Listener:
    """Call on the thread that runs the notebook's cell. `widgets` is auto, always or never."""
    return Follower(current_outlet(), in_magic, show, widgets, send_to_widget)


def close_views() -> None:
    """The pool has ended, or the extension is unloaded: drop widgets, relays and threads."""
    RELAY.close()
    LATEST_CELL.close()
    PUMP.retire()


def status_view(rows: Sequence[RankStatus], description: str) -> object:
    return rows


def stacks_view(stacks: Sequence[RankStack]) -> object:
    return stacks


def timeline_view(timelines: Sequence[Timeline]) -> object:
    return timelines


def perfetto_trace(timelines: Sequence[Timeline]) -> str:
    return "[]"


def comparison_view(comparison: Comparison) -> object:
    return comparison
