"""What several views show alike: states, stacks, sizes and tables."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from markupsafe import Markup

from nbdist._protocol.facts import Frame
from nbdist._protocol.report import Report
from nbdist._protocol.state import State
from nbdist._views.markup import Content, join, tag

_GLYPHS = {
    State.RUNNING: "►",
    State.WAITING: "◔",
    State.PAUSED: "‖",
    State.FINISHED: "✓",
    State.FAILED: "✕",
    State.DEAD: "†",
    State.STOPPED: "■",
    State.DEBUGGER: "◉",
    State.INPUT: "?",
    State.INTERRUPTED: "!",
    State.RELEASED: "↺",
    State.IDLE: "○",
}
_WORDS = {State.DEBUGGER: "in the debugger", State.INPUT: "asking for input"}


@dataclass(frozen=True, repr=False)
class View:
    """A view in text and HTML, of which IPython's `display` picks one."""

    text: str
    html: str

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return str(self.html)


def glyph(state: State) -> str:
    return _GLYPHS.get(state, "·")


def in_words(state: State) -> str:
    return _WORDS.get(state, state)


def is_asking(report: Report) -> bool:
    return any(entry.state in (State.DEBUGGER, State.INPUT) for entry in report.ranks)


def state_class(state: State) -> str:
    return f"is-{state if state in _GLYPHS else 'idle'}"


def state_label(state: State, count: int | None = None) -> Markup:
    words = in_words(state) if count is None else f"{count} {in_words(state)}"
    return tag(f"span.state.{state_class(state)}", tag("i", glyph(state), aria_hidden="true"), f" {words}")


def header(badge: str, *finding: Content, aside: str = "") -> Markup:
    beside = (" ", tag("span.aside", aside)) if aside else None
    return tag("div.head", tag("span.badge", badge), " ", tag("strong.finding", finding), beside)


def section(title: Content, *children: Content) -> Markup:
    return tag("div.section", tag("div.title", title), children)


def stack_html(frames: Sequence[Frame], libraries: str = "folded") -> Markup:
    """Render a stack, with its library frames `folded`, `counted` or `open`.

    Live views avoid `folded`, since each update would close an opened fold.
    """
    innermost = max((index for index, frame in enumerate(frames) if frame.user), default=-1)
    parts = []
    for by_user, run in itertools.groupby(enumerate(frames), lambda entry: entry[1].user):
        entries = list(run)
        lines = [_frame(frame, index == innermost) for index, frame in entries]
        count = f"{plural(len(entries), 'library frame')}, ending in {entries[-1][1].place}"
        if by_user or libraries == "open":
            parts += lines
        elif libraries == "folded":
            parts.append(tag("details.library", tag("summary", count), lines))
        else:
            parts.append(tag("div.library", count))
    return tag("div.stack", parts) if parts else join()


def _frame(frame: Frame, innermost: bool) -> Markup:
    kind = "" if frame.user else "library"
    if innermost:
        kind = "innermost"
    return tag(f"div.frame.{kind}", tag("span.place", frame.place), " ", tag("code", frame.source))


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
