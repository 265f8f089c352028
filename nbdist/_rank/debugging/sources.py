"""Matches the names under which this rank has compiled code with the cells and files that the front end knows."""

from __future__ import annotations

import linecache
import os
from collections.abc import Callable, Iterable
from types import FrameType

from nbdist._process.frames import PACKAGE, plain_name
from nbdist._protocol.debugging import Breakpoints, StackFrame
from nbdist._protocol.facts import cell_label
from nbdist._transport.sources import typed_cells


class Sources:
    def __init__(self) -> None:
        self._breakpoints: tuple[Breakpoints, ...] = ()
        self._matches: dict[str, Breakpoints | None] = {}

    def add_cell(self, file: str, text: str) -> None:
        typed_cells[file] = text

    def set_breakpoints(self, breakpoints: Iterable[Breakpoints]) -> None:
        self._breakpoints = tuple(breakpoints)
        self._matches = {}

    def breakpoints_in(self, file: str) -> Breakpoints | None:
        matches = self._matches  # the control thread may replace it meanwhile
        if file not in matches:
            matches[file] = next((each for each in self._breakpoints if self._is_same(file, each)), None)
        return matches[file]

    def warn_of_other_files(self, notice: Callable[[str], None]) -> None:
        """Warn of each file with breakpoints that this rank's host lacks, or has with other content."""
        for source in self._breakpoints:
            if source.is_cell:
                continue
            if not os.path.exists(source.path):
                notice(
                    f"A rank's host has no {source.path}. "
                    "The breakpoints in it stop that rank only in a file of the same name and content."
                )
            elif _read(source.path) != source.text:
                notice(f"A rank's {source.path} differs from the notebook's, so breakpoints in it may be missed.")

    def describe(self, frame: FrameType) -> StackFrame:
        file = frame.f_code.co_filename
        function = "<module>" if is_statement_of_a_cell(frame) else frame.f_code.co_name
        if source := self.breakpoints_in(file):
            return StackFrame(function, frame.f_lineno, source.path)
        if cell_label(file):
            return StackFrame(function, frame.f_lineno, "", self._cell_text(file))
        return StackFrame(function, frame.f_lineno, os.path.abspath(file))

    def _is_same(self, file: str, source: Breakpoints) -> bool:
        if cell_label(file):
            return source.is_cell and self._cell_text(file).rstrip() == source.text.rstrip()
        if source.is_cell or file.startswith(("<", PACKAGE)):
            return False
        if os.path.exists(source.path):
            return os.path.realpath(file) == os.path.realpath(source.path)
        return os.path.basename(file) == os.path.basename(source.path) and _read(file) == source.text

    def _cell_text(self, file: str) -> str:
        """Return a cell's text. A function that was pushed or restored has brought that of its cell."""
        return typed_cells.get(file) or "".join(linecache.getlines(file)).rstrip("\n")


def is_statement_of_a_cell(frame: FrameType) -> bool:
    """Whether this is the top level of a cell. IPython runs each statement in a frame of its own."""
    code = frame.f_code
    return plain_name(code.co_name) == "<module>" and cell_label(code.co_filename) is not None


def _read(path: str) -> str | None:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return None
