"""Pickles code with its cell's name and text, for tracebacks and the debugger."""

from __future__ import annotations

import linecache
import sys
import zlib
from collections.abc import Callable
from types import CodeType
from typing import Any

from nbdist._protocol.facts import cell_file, cell_label


def reduce_code(code: CodeType, reduced: tuple[Any, ...], script: str | None) -> tuple[Any, ...]:
    """Add the file's name and lines to `reduced`, cloudpickle's result. `script` is the sender's `__file__`."""
    file = code.co_filename
    number = _execution_count(file)
    lines = linecache.getlines(file) if number is not None or cell_label(file) or file == script else []
    if number is not None:
        # The checksum tells apart cells that ran under one number.
        file = cell_file(f"In[{number}]", zlib.crc32("".join(lines).encode(errors="replace")))
    elif file.startswith("<timed "):  # the user's code too, though IPython keeps no text of it
        file = cell_file("%%time", 0)
    return _rebuild_code, (*reduced, file, lines)


def _execution_count(file: str) -> int | None:
    """Return the number of the notebook's cell that was compiled under this file name."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None or cell_label(file):
        return None
    counts: dict[str, int] = getattr(shell.compile, "_filename_map", {})
    return counts.get(file)


def _rebuild_code(make: Callable[..., CodeType], arguments: tuple[Any, ...], file: str, lines: list[str]) -> CodeType:
    if lines:
        linecache.cache[file] = (sum(map(len, lines)), None, lines, file)  # an entry without a date is never dropped
    return make(*arguments).replace(co_filename=file)
