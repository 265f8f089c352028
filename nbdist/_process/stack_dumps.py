"""Reads what faulthandler writes: the only stack that a crashed rank, or one that holds the GIL, can give."""

from __future__ import annotations

import os
import re
import signal

from nbdist._process import native_sleeps
from nbdist._process.frames import make_frame, trim
from nbdist._protocol.facts import Frame

DUMP_SIGNAL = signal.SIGURG  # ignored by default, so harmless before a rank has registered its handler
PROBE_SIGNAL = signal.SIGWINCH  # harmless if it is not handled, and a rank has no terminal that would send it

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_HEADER = re.compile(r"^(?:Stack|Current thread \S+|Thread \S+)[^\n]*\(most recent call first\):$", re.MULTILINE)


def request_dump(pid: int) -> None:
    """Have the process write the stack of its main thread, unless that would cut a sleep short."""
    if not native_sleeps.would_be_cut_short(pid, thread=pid):
        os.kill(pid, DUMP_SIGNAL)


def split_dump(text: str) -> tuple[str, tuple[Frame, ...]]:
    """Return the text before a dump, and the stack of the last thread in it, which is the main one."""
    before, *threads = _HEADER.split(text)
    found = _FRAME.findall(threads[-1]) if threads else []
    frames = [make_frame(file, int(line), function) for file, line, function in reversed(found)]
    return before.strip("\n"), trim(frames)
