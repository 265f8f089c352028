"""What a session tells whoever displays it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from nbdist._protocol.hosts import Notice, Published, Text
from nbdist._protocol.report import Report

Output = Text | Published | Notice


class Controls(Protocol):
    """What a board's buttons do to a background cell. Each returns at once, on any thread."""

    def pause(self) -> None: ...

    def resume(self) -> None: ...

    def stop(self) -> None: ...


class Listener:
    """Follows one cell, or one other request. Any thread may call it. This base class ignores everything."""

    shows_faults = False
    """Whether `finish` displays the report of a fault, so that its exception need not."""

    def begin(self, ranks: Sequence[int]) -> None:
        """These ranks take part."""

    def offer(self, controls: Controls) -> None:
        """The cell runs in the background."""

    def output(self, event: Output) -> None:
        """Show a rank's output. This may come after `finish`, for what a thread prints later."""

    def rank_ended(self, rank: int) -> None:
        pass

    def script_exited(self, rank: int, status: int | None) -> None:
        """The script of `nbdist run` is over on this rank."""

    def flush(self) -> None:
        """Show at once what is being held back for merging."""

    def progress(self, text: str) -> None:
        """Replaces the previous text. Empty when there is nothing more to show."""

    def note(self, text: str) -> None:
        """One line from nbdist."""

    def update(self, report: Report) -> None:
        """The cell is still running."""

    def finish(self, report: Report | None) -> None:
        pass


ListenerFactory = Callable[[], Listener]
