"""Has faulthandler write a stack: the only one that a crashed rank, or one that holds the GIL, can give.

faulthandler's own signal handler may run while the interpreter is pushing or popping a frame, and on Python 3.12 and
3.13 that can crash the process. So a process is first asked through a handler in Python, which runs between two
bytecodes. Only one that has got that signal and does not answer, and so is in native code, gets faulthandler's.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import re
import signal
from pathlib import Path
from types import FrameType

from nbdist._process import native_sleeps
from nbdist._process.frames import make_frame, trim
from nbdist._protocol.facts import Frame

DUMP_SIGNAL = signal.SIGURG  # ignored by default, so harmless before a rank has registered its handler
PROBE_SIGNAL = signal.SIGWINCH  # harmless if it is not handled, and a rank has no terminal that would send it

_SECONDS_TO_ANSWER = 0.1
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_PENDING_SIGNALS = re.compile(r"^ShdPnd:\s*(\w+)$", re.MULTILINE)
_HEADER = re.compile(r"^(?:Stack|Current thread \S+|Thread \S+)[^\n]*\(most recent call first\):$", re.MULTILINE)


def answer_requests(descriptor: int) -> None:
    """Have this process write its stack to the file on request. Whoever asks empties the file first."""

    def write_stack(number: int, frame: FrameType | None) -> None:
        with contextlib.suppress(OSError):  # the user's code has closed the descriptor
            if not os.fstat(descriptor).st_size:
                faulthandler.dump_traceback(descriptor, all_threads=False)

    signal.signal(PROBE_SIGNAL, write_stack)
    signal.siginterrupt(PROBE_SIGNAL, False)
    faulthandler.register(DUMP_SIGNAL, descriptor, all_threads=False)  # walking another thread's frames can crash


class StackRequest:
    """Asks a process to write the stack of its main thread to the file that it has passed to `answer_requests`."""

    def __init__(self, pid: int, file: Path, now: float) -> None:
        self.made_at = now
        self.due = now + _SECONDS_TO_ANSWER
        self._pid = pid
        self._file = file
        self._is_forced = False
        with contextlib.suppress(OSError):  # it has not opened the file yet
            os.truncate(file, 0)
        _signal_unless_asleep(pid, PROBE_SIGNAL)

    def poll(self, now: float) -> tuple[Frame, ...] | None:
        """Return the stack, which is empty if none came, or None if it may come until `due`."""
        _, stack = split_dump(self._file.read_text(errors="replace"))
        if stack:
            return stack
        if now < self.due:
            return None
        if self._is_forced:
            return ()
        self._is_forced = True
        self.due = now + _SECONDS_TO_ANSWER
        if not _has_yet_to_get_the_request(self._pid):
            _signal_unless_asleep(self._pid, DUMP_SIGNAL)
        return None


def _signal_unless_asleep(pid: int, number: int) -> None:
    if not native_sleeps.would_be_cut_short(pid, thread=pid):
        os.kill(pid, number)


def _has_yet_to_get_the_request(pid: int) -> bool:
    """On a busy machine the process may not have run since. Only Linux shows that."""
    try:
        status = Path(f"/proc/{pid}/status").read_text(errors="replace")
    except OSError:
        return False
    pending = _PENDING_SIGNALS.search(status)
    return bool(pending and int(pending[1], 16) >> (PROBE_SIGNAL - 1) & 1)


def split_dump(text: str) -> tuple[str, tuple[Frame, ...]]:
    """Return the text before a dump, and the stack of the last thread in it, which is the main one."""
    before, *threads = _HEADER.split(text)
    found = _FRAME.findall(threads[-1]) if threads else []
    frames = [make_frame(file, int(line), function) for file, line, function in reversed(found)]
    return before.strip("\n"), trim(frames)
