"""Reports and output as text, HTML and widgets."""

from __future__ import annotations

from nbdist._protocol.listener import Listener
from nbdist._views.comparison import comparison_view
from nbdist._views.display_loop import DISPLAY_LOOP
from nbdist._views.lanes import of_latest_cell
from nbdist._views.listener import DisplayListener
from nbdist._views.outlets import LATEST_CELL, current_outlet
from nbdist._views.page import Page
from nbdist._views.relay import RELAY, SendToWidget
from nbdist._views.stacks import stacks_view
from nbdist._views.status import status_view
from nbdist._views.timeline import timeline_view

__all__ = [
    "Page",
    "close_views",
    "comparison_view",
    "new_listener",
    "of_latest_cell",
    "stacks_view",
    "status_view",
    "timeline_view",
]


def new_listener(in_magic: bool = False, send_to_widget: SendToWidget | None = None) -> Listener:
    """Call this on the thread that runs the notebook's cell."""
    return DisplayListener(current_outlet(), in_magic, show=None, widgets="auto", send=send_to_widget)


def close_views() -> None:
    """The pool has ended, or the extension is unloaded: drop widgets, relays and threads."""
    RELAY.close()
    LATEST_CELL.close()
    DISPLAY_LOOP.stop()
