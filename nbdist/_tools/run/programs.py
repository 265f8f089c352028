"""For --no-python: finds the Python script behind a command, such as `tune` or `fairseq-train`."""

from __future__ import annotations

import os
import re
import shutil
import sys
from dataclasses import dataclass

from nbdist._errors import OptionError

_BYTES_OF_HEAD = 4096
_PYTHON = re.compile(r"python[\d.]*t?")
# pip, uv and conda write this for an interpreter whose path is too long for a #! line, or has a space.
_THROUGH_SH = re.compile(r"#!/bin/sh\n'''exec' (?:\"([^\n]+?)\"|'([^\n]+?)'|(\S+)) \"\$0\" \"\$@\"")
_BESIDE_THE_SCRIPT = re.compile(r"#!/bin/sh\n'''exec' \"\$\(dirname [^\n]*\)\"/'?([\w.]+)'? ")


@dataclass(frozen=True)
class Program:
    path: str
    python: str | None
    """The interpreter that it names, unless that is this environment's."""


def find_program(name: str) -> Program:
    path = shutil.which(name)
    if path is None:
        raise OptionError(f"there is no program {name!r}, or it is not executable. For a script, leave --no-python out")
    try:
        with open(path, "rb") as file:
            head = os.fsdecode(file.read(_BYTES_OF_HEAD))
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}") from None
    interpreter = _interpreter(head, os.path.dirname(os.path.realpath(path)))
    if not _PYTHON.fullmatch(os.path.basename(interpreter)):
        raise OptionError(
            f"{path} is no Python script, and only Python code can be watched. Start it with `torchrun --no-python`, "
            "and in it write `nbdist wrap` in place of `python`"
        )
    interpreter = shutil.which(interpreter) or interpreter
    is_ours = os.path.dirname(interpreter) == os.path.dirname(sys.executable)
    is_ours = is_ours and os.path.realpath(interpreter) == os.path.realpath(sys.executable)
    return Program(path, None if is_ours else interpreter)


def _interpreter(head: str, folder: str) -> str:
    """Return the program that the file's first lines hand it to, or an empty text."""
    if match := _BESIDE_THE_SCRIPT.match(head):
        return os.path.join(folder, match[1])
    if match := _THROUGH_SH.match(head):
        return match[1] or match[2] or match[3]
    if not head.startswith("#!"):
        return ""
    words = head[2:].partition("\n")[0].split()
    if words and os.path.basename(words[0]) == "env":
        words = [word for word in words[1:] if not word.startswith("-")]
    return words[0] if words else ""
