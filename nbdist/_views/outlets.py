"""Where a cell's output goes: to a Jupyter front end, or to whatever `sys.stdout` is."""

from __future__ import annotations

import shutil
import sys
import time
import uuid
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

Bundle = Mapping[str, Any]
"""One thing in several forms, by MIME type."""

WIDGET_TYPE = "application/vnd.jupyter.widget-view+json"

BLANK: Bundle = {"text/plain": "", "text/html": ""}
"""Jupyter cannot remove an output, only empty it."""

_SECONDS_UNTIL_BUSY = 0.5
_OUTPUTS_UNTIL_CROWDED = 40
"""JupyterLab hides all but the first 50 outputs of a cell. The rest of those is for the displays that must be seen,
and for what the cell has shown by itself."""


class Outlet:
    """Writes to a terminal, to `%%capture`, or to the stdout of plain Python."""

    kernel: Any = None
    is_attended = False
    """Someone may be there to click."""

    def __init__(self, shell: Any = None) -> None:
        self.sent = 0
        """The number of outputs so far, which tells a display whether it is still the last."""
        self.displays: list[weakref.ref[UpdatingDisplay]] = []
        self._shell = shell
        self._stdout = sys.stdout
        self._footers: dict[object, str] = {}
        self._footer_height = 0

    @property
    def can_redraw(self) -> bool:
        # While IPython shows its prompt, it has replaced sys.stdout.
        return sys.stdout is self._stdout and not getattr(sys.stdout, "closed", False) and sys.stdout.isatty()

    @property
    def is_crowded(self) -> bool:
        """Whether a further output might be hidden. Every updating display has its place by then."""
        return self.sent >= _OUTPUTS_UNTIL_CROWDED

    def wants_widgets(self, setting: str) -> bool:
        return self.kernel is not None and (setting == "always" or (setting == "auto" and self.is_attended))

    def write(self, stream: str, text: str) -> None:
        self._erase_footer()
        file = sys.stderr if stream == "stderr" else sys.stdout
        encoding = getattr(file, "encoding", None) or "utf-8"
        file.write(text.encode(encoding, "replace").decode(encoding))
        file.flush()
        self._draw_footer()

    def display(self, data: Bundle, metadata: Bundle | None = None, name: str = "", update: bool = False) -> None:
        publisher: Any = getattr(self._shell, "display_pub", None)
        if hasattr(publisher, "outputs") or hasattr(publisher, "parent_header"):  # %%capture, or a wrapped stdout
            transient = {"display_id": name} if name else None
            publisher.publish(dict(data), dict(metadata or {}), transient=transient, update=update)
        elif data.get("text/plain"):
            self.write("stdout", f"{data['text/plain']}\n")

    def clear(self, wait: bool) -> None:
        """Clear the cell's output. Only a Jupyter front end can take output back."""

    def set_footer(self, owner: object, text: str) -> None:
        """Set the lines that stay below all others on a terminal."""
        self._erase_footer()
        self._footers[owner] = text
        self._draw_footer()

    def _erase_footer(self) -> None:
        if self._footer_height and self.can_redraw:
            sys.stdout.write(f"\x1b[{self._footer_height}A\r\x1b[J")
            sys.stdout.flush()
        self._footer_height = 0

    def _draw_footer(self) -> None:
        if any(self._footers.values()) and self.can_redraw:
            width, height = shutil.get_terminal_size()
            lines = [line[: width - 1] for text in self._footers.values() for line in text.splitlines()][: height - 2]
            sys.stdout.write("".join(f"{line}\n" for line in lines))
            sys.stdout.flush()
            self._footer_height = len(lines)


class KernelOutlet(Outlet):
    """Publishes to one cell, whichever cell the kernel is running by then."""

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self.kernel = shell.kernel
        self.parent = dict(shell.display_pub.parent_header)
        self.is_attended = bool(getattr(self.kernel, "_allow_stdin", True))  # nbclient and papermill say no
        self.page = self.parent.get("session")
        """The front end that ran the cell. A page that is reloaded gets a new name."""
        metadata = (shell.get_parent() or {}).get("metadata") or {}
        self._cell = metadata.get("cellId")
        self._deleted_cells = metadata.get("deletedCells") or ()
        self._last_stream = None

    def has_removed(self, earlier: Outlet) -> bool:
        """Return whether the cell of an earlier output is being run again, or has been deleted."""
        if not isinstance(earlier, KernelOutlet) or earlier._cell is None or earlier.parent == self.parent:
            return False
        return earlier._cell in (self._cell, *self._deleted_cells)

    def has_lost(self, earlier: Outlet) -> bool:
        """Return whether this page no longer hears an earlier cell."""
        return isinstance(earlier, KernelOutlet) and earlier.page != self.page

    @property
    def can_redraw(self) -> bool:
        return True

    def write(self, stream: str, text: str) -> None:
        self._add("stream", {"name": stream, "text": text})

    def display(self, data: Bundle, metadata: Bundle | None = None, name: str = "", update: bool = False) -> None:
        transient = {"display_id": name} if name else {}
        content = {"data": dict(data), "metadata": dict(metadata or {}), "transient": transient}
        if update:
            self.send("update_display_data", content)
        else:
            self._add("display_data", content)

    def clear(self, wait: bool) -> None:
        self.send("clear_output", {"wait": wait})
        self._last_stream = None
        self.sent = 0
        for display in self._living_displays():
            display.lose_place()

    def send(self, kind: str, content: Bundle, metadata: Bundle | None = None, buffers: Sequence[bytes] = ()) -> None:
        self.kernel.session.send(
            self.kernel.iopub_socket,
            kind,
            dict(content),
            parent=self.parent,
            ident=kind.encode(),
            metadata=dict(metadata or {}),
            buffers=list(buffers),
        )

    def _add(self, kind: str, content: Bundle) -> None:
        if not self.sent:
            self._stdout.flush()  # what the cell itself has printed comes first
        was_crowded = self.is_crowded
        stream = content.get("name")
        self.sent += stream is None or stream != self._last_stream  # Jupyter joins the text of one stream
        self._last_stream = stream
        self.send(kind, content)
        if self.is_crowded and not was_crowded:
            for display in self._living_displays():
                display.take_place()

    def _living_displays(self) -> list[UpdatingDisplay]:
        return [display for reference in self.displays if (display := reference())]


class UpdatingDisplay:
    """A display that changes in place. On a terminal, its text stays at the bottom until it is emptied."""

    def __init__(self, outlet: Outlet) -> None:
        self._outlet = outlet
        self._name = ""
        self._data = BLANK
        self._position = 0
        outlet.displays.append(weakref.ref(self))

    @property
    def is_used(self) -> bool:
        return bool(self._name)

    @property
    def is_last(self) -> bool:
        return self._position == self._outlet.sent

    def show(self, data: Bundle) -> None:
        if data == self._data:
            return
        self._data = data
        if self._outlet.kernel is None:
            self._outlet.set_footer(self, data["text/plain"])
        elif self._name:
            self._outlet.display(data, name=self._name, update=True)
        else:
            self.take_place()

    def take_place(self) -> None:
        """Become an output of the cell, even if there is nothing to show yet."""
        if not self._name:
            self._name = uuid.uuid4().hex
            self._position = self._outlet.sent + 1
            self._outlet.display(self._data, name=self._name)

    def lose_place(self) -> None:
        self._name = ""

    def move_to_end(self) -> None:
        data = self._data
        self.show(BLANK)
        self._name = ""
        self.show(data)

    def restore(self) -> None:
        """Show the display again after the cell's output was cleared."""
        if self._data != BLANK:
            self.take_place()


class LatestCell:
    """Tracks the latest cell, which gets the output of ended cells: nbclient and a reloaded page hear no other."""

    def __init__(self) -> None:
        self.outlet: KernelOutlet | None = None
        self._shell: Any = None
        self._busy_since: float | None = None

    @property
    def is_busy(self) -> bool:
        """Whether a cell has been running for long enough to keep a widget's message waiting."""
        since = self._busy_since
        return since is not None and time.monotonic() - since > _SECONDS_UNTIL_BUSY

    def follow(self, shell: Any, outlet: KernelOutlet) -> None:
        self.outlet = outlet
        if self._shell is None:
            self._shell = shell
            self._busy_since = time.monotonic()
            shell.events.register("pre_run_cell", self._on_cell)
            shell.events.register("post_run_cell", self._after_cell)

    def close(self) -> None:
        if self._shell is not None:
            self._shell.events.unregister("pre_run_cell", self._on_cell)
            self._shell.events.unregister("post_run_cell", self._after_cell)
        self._shell = self.outlet = self._busy_since = None

    def _after_cell(self, result: object = None) -> None:
        self._busy_since = None

    def _on_cell(self, info: object = None) -> None:
        self._busy_since = time.monotonic()
        if _publishes_directly(self._shell):
            self.outlet = KernelOutlet(self._shell)


LATEST_CELL = LatestCell()


def current_outlet() -> Outlet:
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    if not _publishes_directly(shell):
        return Outlet(shell)
    outlet = KernelOutlet(shell)
    LATEST_CELL.follow(shell, outlet)
    return outlet


def _publishes_directly(shell: Any) -> bool:
    """Return whether output goes straight to a Jupyter front end, unlike under `%%capture` or `redirect_stdout`."""
    in_kernel = hasattr(getattr(shell, "kernel", None), "iopub_socket")
    return in_kernel and hasattr(shell.display_pub, "parent_header") and hasattr(sys.stdout, "set_parent")
