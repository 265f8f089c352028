"""What sets the output of a running cell apart: it stands last, and says so when it is no longer updated."""

from __future__ import annotations

import time
from dataclasses import dataclass

from markupsafe import Markup

from nbdist._views.markup import join, prose, styles, tag
from nbdist._views.outlets import BLANK, Bundle


@dataclass(frozen=True)
class Live:
    """One drawing of a running cell's board."""

    name: str
    """The widget of this name hides the HTML."""
    time: float
    has_widget: bool = False
    hints_at_wait: bool = False
    """No cell is waiting for this one, so nobody would ask a rank's question."""
    buttons: Markup | None = None


def stale_notice(live: Live) -> Markup:
    """live.css reveals this a few seconds after the last drawing, so it needs neither a kernel nor a script."""
    when = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(live.time))
    if live.buttons:
        advice = "If that kernel still runs, `%dist_status` shows what has happened since."
    else:
        advice = "If that kernel still runs, the next cell that you run waits for this one, and shows how it ended."
    return tag(
        "div.stale", tag("p", tag("strong", "Out of date."), f" The kernel last drew this at {when}. ", prose(advice))
    )


def mark_for_receipt(receipt: str) -> str:
    """Return what a cell without a report leaves for its `Receipt` to find."""
    return str(tag("span", hidden="", data_receipt=receipt)) if receipt else ""


def standing_last(bundle: Bundle) -> Bundle:
    return {**bundle, "text/html": bundle["text/html"] + str(join(styles("live.css"), tag("span.last")))}


def bars_bundle(rows: list[str]) -> Bundle:
    text = "\n".join(rows)
    html = join(styles("live.css"), tag("pre", text, **{"class": "nbd-bars tex2jax_ignore mathjax_ignore"}))
    return {"text/plain": text, "text/html": str(html)} if rows else BLANK
