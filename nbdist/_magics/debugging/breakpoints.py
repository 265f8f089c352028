"""The front end's breakpoints, as the ranks need them, and which of them will be ignored."""

from __future__ import annotations

import ast
import contextlib
import secrets
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

from ipykernel.compiler import get_tmp_directory
from IPython.core.inputtransformer2 import TransformerManager

from nbdist._magics.routing import find_header
from nbdist._protocol.debugging import Breakpoints, Settings


class BreakpointTable:
    def __init__(self) -> None:
        self.settings = Settings(secrets.token_hex(8), 1, ())
        self.stops_at_exceptions = False
        self._has_extras: set[str] = set()

    def set(self, path: str, entries: Sequence[Mapping[str, Any]]) -> None:
        """`entries` are the Debug Adapter Protocol's, and replace those of the file."""
        kept = [each for each in self.settings.breakpoints if each.path != path]
        plain = [entry for entry in entries if not (entry.get("hitCondition") or entry.get("logMessage"))]
        (self._has_extras.add if len(plain) < len(entries) else self._has_extras.discard)(path)
        if conditions := {entry["line"]: entry.get("condition") or "" for entry in plain}:
            with contextlib.suppress(OSError):  # the kernel's debugger tells the front end of a missing file
                text = Path(path).read_text(encoding="utf-8", errors="replace")
                is_cell = Path(path).parent == Path(get_tmp_directory())
                if is_cell:
                    conditions = _moved_off_the_header(conditions, text)
                kept.append(Breakpoints(path, text, is_cell, conditions))
        self.settings = Settings(self.settings.owner, self.settings.version + 1, tuple(kept))

    def clear(self) -> None:
        self.settings = Settings(self.settings.owner, self.settings.version + 1, ())
        self.stops_at_exceptions = False
        self._has_extras.clear()

    def ignored_in(self, cell: str) -> Iterator[str]:
        """What the user should know before this cell runs on the ranks."""
        for source in self.settings.breakpoints:
            if source.is_cell and source.text == cell and (with_code := _lines_with_code(cell)) is not None:
                for line in sorted(source.conditions.keys() - with_code):
                    yield f"The breakpoint at line {line} is ignored, since the ranks run no code on that line."
        if self._has_extras:
            yield "The ranks ignore breakpoints that have a hit count or a log message."
        if self.stops_at_exceptions:
            yield "The ranks do not pause on exceptions. After one, %dist_debug opens where it was raised."


def has_foreign_breakpoints() -> bool:
    """An editor may attach pydevd to the kernel's process, without the kernel's debug requests."""
    find = getattr(sys.modules.get("pydevd"), "get_global_debugger", None)
    return any(getattr(find and find(), "breakpoints", {}).values())


def _moved_off_the_header(conditions: dict[int, str], cell: str) -> dict[int, str]:
    """Move a breakpoint on a line like `%%distributed` to the first line that runs. VS Code's Run by Line sets one."""
    headers, code = _compile(cell)
    first = next((line for _, _, line in code.co_lines() if line), 0) if code else 0
    if first <= headers:
        return conditions
    return {first if line <= headers else line: condition for line, condition in sorted(conditions.items())}


def _compile(cell: str) -> tuple[int, CodeType | None]:
    """Return the line of the cell's last cell magic, or 0, and the code below it. That is None if it is not Python."""
    lines = cell.splitlines(keepends=True)
    headers = 0
    while (first := find_header(lines)[0]) < len(lines) and lines[first].startswith("%%"):
        lines[first] = "\n"
        headers = first + 1
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            python = "\n" * first + TransformerManager().transform_cell("".join(lines[first:]))
            return headers, compile(python, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError):
        return headers, None


def _lines_with_code(cell: str) -> set[int] | None:
    """None if the cell is not Python."""
    _, module = _compile(cell)
    if module is None:
        return None
    pending = [module]
    found: set[int] = set()
    while pending:
        code = pending.pop()
        found.update(line for _, _, line in code.co_lines() if line)
        pending.extend(constant for constant in code.co_consts if isinstance(constant, CodeType))
    return found
