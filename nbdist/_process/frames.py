"""Stacks and tracebacks as Frames, with the user's code told apart from libraries."""

from __future__ import annotations

import contextlib
import csv
import functools
import glob
import linecache
import os
import re
import sysconfig
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import FrameType, TracebackType

from nbdist._protocol.facts import Frame, cell_label

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INDUCTOR_MODULE = re.compile(r"/c[a-z2-7]{51}\.py$")  # named by its hash, wherever the cache is
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
_MAX_FRAMES = 60
_SOURCE_CHARACTERS = 200
_user_prefixes: set[str] = set()


@functools.lru_cache(maxsize=4096)
def is_user_file(file: str) -> bool:
    if file.startswith("<"):
        return cell_label(file) is not None
    if file.startswith(tuple(_user_prefixes)):
        return True
    generated = "torchinductor" in file or _INDUCTOR_MODULE.search(file)
    return not (generated or file.startswith((PACKAGE, _STANDARD_LIBRARY)) or _installed_path(file))


def count_as_the_users(prefixes: Iterable[str]) -> None:
    _user_prefixes.update(prefixes)
    is_user_file.cache_clear()


def _installed_path(file: str) -> str:
    """Return the file's path within the folder that it was installed into, or "" if it was not installed."""
    for marker in _INSTALLED:
        if marker in file:
            return file.rpartition(marker)[2]
    # `pip --target` installs anywhere, even beside the user's own modules. Only its records tell them apart.
    for folder in Path(file).parents:
        if (path := os.path.relpath(file, folder)) in _recorded_files(folder):
            return path
    return ""


@functools.cache
def _recorded_files(folder: Path) -> frozenset[str]:
    files: set[str] = set()
    for record in glob.glob("*.dist-info/RECORD", root_dir=folder):
        with contextlib.suppress(OSError, ValueError, csv.Error), open(folder / record, encoding="utf-8") as rows:
            files.update(row[0] for row in csv.reader(rows) if row and row[0].endswith(".py"))
    return frozenset(files)


def make_frame(file: str, line: int, function: str) -> Frame:
    user = is_user_file(file)
    source = linecache.getline(file, line).strip()[:_SOURCE_CHARACTERS]
    return Frame(cell_label(file) or _short_path(file), line, plain_name(function), source, user)


def plain_name(function: str) -> str:
    return "<module>" if function.startswith("<cell line") else function  # IPython 7 names a cell's frame so


def stack_of(frame: FrameType | None, without_outermost: int = 0) -> tuple[Frame, ...]:
    entries = list(traceback.walk_stack(frame)) if frame else []
    return _frames(entries[::-1][without_outermost:])


def frames_of(tb: TracebackType | None) -> tuple[Frame, ...]:
    return _frames(list(traceback.walk_tb(tb)))


def trim(frames: Sequence[Frame]) -> tuple[Frame, ...]:
    """Drop what runs the cell, nbdist's own frames, and the middle of a deep recursion."""
    first = next((index for index, frame in enumerate(frames) if frame.user), len(frames))
    kept = [frame for frame in frames[first:] if not frame.file.startswith("nbdist" + os.sep)]
    if len(kept) > _MAX_FRAMES:
        del kept[_MAX_FRAMES // 2 : -_MAX_FRAMES // 2]
    return tuple(kept)


def _frames(entries: Sequence[tuple[FrameType, int]]) -> tuple[Frame, ...]:
    first = next((i for i, (frame, _) in enumerate(entries) if is_user_file(frame.f_code.co_filename)), len(entries))
    return trim([make_frame(f.f_code.co_filename, line or 0, f.f_code.co_name) for f, line in entries[first:]])


@functools.lru_cache(maxsize=4096)
def _short_path(file: str) -> str:
    if file.startswith(PACKAGE):
        return os.path.join("nbdist", file.removeprefix(PACKAGE))
    return _installed_path(file) or file.removeprefix(_STANDARD_LIBRARY)
