"""Decides where a cell runs, before IPython reads it."""

from __future__ import annotations

import re
import sys
import traceback

from nbdist._magics import environment_sync
from nbdist._magics.notebook import NBDist

_HEADER = re.compile(r"%%(distributed|rank|local)\b(?!\?)")
_FOR_THE_NOTEBOOK = re.compile(r"\s*(\w+\s*=\s*)?%+(dist_\w+|sync\b|timeline_\w+|config\b|\w*load_ext\s+nbdist)")
_ASKS_ABOUT_A_MAGIC = re.compile(r"\?+\s*(%+\w|dist_)\w*\s*|(%+\w|dist_)\w*\?+\s*")
_LEAVES = re.compile(r"\s*(exit|quit)(\(\))?\s*")
_RUNS_PYTHON = re.compile(r"%+(time|timeit|capture|prun|run|whos?|autoreload|aimport|load_ext\s+autoreload)\b")


class Router:
    """An input transformer."""

    has_side_effects = True  # IPython then leaves it out when it asks whether a terminal's input is complete

    def __init__(self, notebook: NBDist) -> None:
        self._notebook = notebook
        environment_sync.before_cell(notebook.session)

    def __call__(self, lines: list[str]) -> list[str]:
        environment_sync.before_cell(self._notebook.session)
        index, header = find_header(lines)
        if header is None:
            return ["%%distributed\n", *lines] if self.sends_to_ranks(lines) and self._typed_by_the_user() else lines
        if header[1] == "local":
            return (
                lines[index + 1 :]
                if _starts_a_cell_magic(lines[index + 1 :])
                else ["\n"] * (index + 1) + lines[index + 1 :]
            )
        # IPython takes a cell magic only on the first line, and `%%rank[0]` for the magic's name.
        return [f"{header[0]} {lines[index][header.end() :]}", *lines[index + 1 :]]

    def sends_to_ranks(self, lines: list[str]) -> bool:
        """Whether a cell that has none of our cell magics runs on the ranks."""
        code = [line for line in lines if _is_code(line)]
        if not (self._notebook.auto and self._notebook.session and code) or any(map(_FOR_THE_NOTEBOOK.match, code)):
            return False
        if _ASKS_ABOUT_A_MAGIC.fullmatch("".join(code)):
            return False
        if _LEAVES.fullmatch("".join(code)) and not hasattr(self._notebook.shell, "kernel"):  # a terminal
            return False
        if code[0].startswith("%%"):
            return bool(_RUNS_PYTHON.match(code[0])) and find_header(code[1:])[1] is None
        # `%pip install` and `!wget` must not run once per rank.
        return any(not line.startswith(("%", "!")) or _RUNS_PYTHON.match(line) for line in code)

    def _typed_by_the_user(self) -> bool:
        """False for the body of `%%time`, and for what a front end runs for its variable inspector."""
        if any(frame.f_code.co_name == "run_code" for frame, _ in traceback.walk_stack(sys._getframe())):
            return False
        kernel = getattr(self._notebook.shell, "kernel", None)
        request = kernel.get_parent().get("content", {}) if kernel else {}
        return not request.get("silent") and request.get("store_history", True)


def find_header(lines: list[str]) -> tuple[int, re.Match[str] | None]:
    """The first line that is no comment, and which of our cell magics it is."""
    index = next((index for index, line in enumerate(lines) if _is_code(line)), 0)
    return index, _HEADER.match(lines[index]) if lines else None


def _is_code(line: str) -> bool:
    return bool(line.strip()) and not line.lstrip().startswith("#")


def _starts_a_cell_magic(lines: list[str]) -> bool:
    return bool(lines) and lines[0].startswith("%%")
