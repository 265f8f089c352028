"""Pickles code with its cell's name and text, for tracebacks and the debugger."""

from __future__ import annotations

import linecache
import sys
import zlib
from collections.abc import Callable
from types import CodeType
from typing import Any

from nbdist._protocol.facts import cell_file, cell_label

typed_cells: dict[str, str] = {}
"""Each cell's whole text as the editor has it, by the name of its file here. The debugger knows a cell by that text.

The lines in `linecache` do not serve, since IPython has rewritten the magics in them.
"""


def reduce_code(code: CodeType, reduced: tuple[Any, ...], script: str | None) -> tuple[Any, ...]:
    """Add the file's name and lines to `reduced`, cloudpickle's result. `script` is the sender's `__file__`."""
    file = code.co_filename
    number = _execution_count(file)
    lines = linecache.getlines(file) if number is not None or cell_label(file) or file == script else []
    typed = typed_cells.get(file, "")
    dropped = 0
    if number is not None:
        typed = _typed_text(number, lines)
        dropped = _blank_lines_dropped(typed, lines)
        lines = ["\n"] * dropped + lines
        # The checksum tells apart cells that ran under one number.
        file = cell_file(f"In[{number}]", zlib.crc32("".join(lines).encode(errors="replace")))
    elif file.startswith("<timed "):  # the user's code too, though IPython keeps no text of it
        file = cell_file("%%time", 0)
    return _rebuild_code, (*reduced, file, lines, typed, dropped)


def _execution_count(file: str) -> int | None:
    """Return the number of the notebook's cell that was compiled under this file name."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None or cell_label(file):
        return None
    counts: dict[str, int] = getattr(shell.compile, "_filename_map", {})
    return counts.get(file)


def _typed_text(number: int, lines: list[str]) -> str:
    """Return the input from which IPython made these lines, or "" if its history does not have it."""
    history = sys.modules["IPython"].get_ipython().history_manager
    if history is None or number >= len(history.input_hist_parsed):
        return ""
    is_that_cell = history.input_hist_parsed[number].rstrip() == "".join(lines).rstrip()
    return str(history.input_hist_raw[number]) if is_that_cell else ""


def _blank_lines_dropped(typed: str, lines: list[str]) -> int:
    """Count the blank lines that IPython took off the cell's top. It keeps them only while its debugger is on."""
    typed_lines = typed.rstrip().splitlines()
    blank = next((index for index, line in enumerate(typed_lines) if line.strip()), 0)
    missing = len(typed_lines) - len("".join(lines).rstrip().splitlines())
    return max(0, min(blank, missing))


def _rebuild_code(
    make: Callable[..., CodeType],
    arguments: tuple[Any, ...],
    file: str,
    lines: list[str],
    typed: str = "",
    dropped: int = 0,
) -> CodeType:
    """Saves hold calls of this function, some of them without its last two arguments."""
    if typed:
        typed_cells[file] = typed
    if lines:
        linecache.cache[file] = (sum(map(len, lines)), None, lines, file)  # an entry without a date is never dropped
    code = make(*arguments)
    return code.replace(co_filename=file, co_firstlineno=code.co_firstlineno + dropped)
