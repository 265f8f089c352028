"""Tells what the cell's code is waiting for, when that is not a collective."""

from __future__ import annotations

import ast
import contextlib
import inspect
import linecache
import multiprocessing.synchronize
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from nbdist._guard import store_waits
from nbdist._process import borrowed_frames, log, stack_copies
from nbdist._process.frames import is_in, is_user_frame, walk
from nbdist._process.local_variables import locals_of
from nbdist._process.stack_dumps import StackRequest
from nbdist._protocol.facts import Frame, OutsideWait
from nbdist._torch import loaders, source_files

_SECONDS_UNTIL_IT_IS_READ = 0.4
_SECONDS_BETWEEN_WORKERS_STACKS = 2.0
_LOCKS = (type(threading.Lock()), type(threading.RLock()), multiprocessing.synchronize.SemLock)
_LOCK_FILES = ("/filelock/", "utils/file_baton.py")
_POLLING_WAITS = (loaders.WAITING_FILE, "/subprocess.py", "multiprocessing/popen_", "store_waits.py", *_LOCK_FILES)
_THREADING_FILES = ("/threading.py", "queue.py", "queues.py", "futures/_base.py", "/synchronize.py")
_THREADING_WAITS = {
    "join": "another thread",
    "acquire": "a semaphore",
    "result": "a future",
    "get": "an item of a queue",
}


class _Wait(NamedTuple):
    description: str
    batch: int | None = None
    """Tells one wait for a DataLoader from the next."""
    worker: int | None = None
    """The process id of the DataLoader's worker."""


class OutsideWaits:
    def __init__(self, childrens_stacks: Path) -> None:
        self._main = threading.get_ident()
        self._childrens_stacks = childrens_stacks
        self._place: object = None
        self._at_place_since = 0.0
        self._wait: _Wait | None = None
        self._waiting_since = 0.0
        self._workers_stack: tuple[Frame, ...] = ()
        self._stack_request: StackRequest | None = None

    def look(self, top: FrameType | None) -> OutsideWait | None:
        """Return what the main thread waits for.

        `top` is a copy of its stack. The real one is read only once it has stayed in one place.
        """
        now = time.monotonic()
        place = self._place_of(top)
        if place is None:
            return None
        if place != self._place:
            self._place = place
            self._at_place_since = now
            self._wait = None
        if now - self._at_place_since < _SECONDS_UNTIL_IT_IS_READ:
            return None

        wait = None
        with log.swallowing("tell what the cell waits for"):  # the main thread may have moved on meanwhile
            wait = self._identify()
        if wait != self._wait:
            self._wait = wait
            self._waiting_since = now
            self._workers_stack = ()
            self._stack_request = None
        if wait is None:
            return None
        if wait.worker is not None:
            self._follow_worker(wait.worker, now)
        return OutsideWait(wait.description, now - self._waiting_since, self._workers_stack)

    def _place_of(self, top: FrameType | None) -> object:
        """Return a value that stays equal while the user's code waits on one line, or None outside that code."""
        libraries, frame = _split_at_user(top)
        if frame is None:
            return None
        polls = any(part in each.f_code.co_filename for each in libraries for part in _POLLING_WAITS)
        return frame.f_code, frame.f_lineno, None if polls else self._processor_time()

    def _processor_time(self) -> float:
        """Return the main thread's CPU time, which stands still in a wait without a time-out."""
        if not hasattr(time, "pthread_getcpuclockid"):  # macOS has no such clock
            return time.monotonic()
        return time.clock_gettime(time.pthread_getcpuclockid(self._main))

    def _identify(self) -> _Wait | None:
        if keys := list(store_waits.awaited):
            noun = "keys" if len(keys) > 1 else "key"
            return _Wait(f"the {noun} {', '.join(map(repr, keys[:4]))} of a store")
        libraries, frame = _split_at_user(borrowed_frames.keep(stack_copies.innermost(self._main)))
        if frame is None:
            return None
        for library in reversed(libraries):
            if wait := _in_a_library(library):
                break
        else:
            wait = _on_the_line(frame)
        if wait and any(source_files.is_of_inductor(each.f_code.co_filename) for each in libraries):
            return _Wait("torch.compile to build its kernels")
        return wait

    def _follow_worker(self, pid: int, now: float) -> None:
        """Ask the DataLoader's worker to write its stack, and read what it has written since the last call."""
        with contextlib.suppress(OSError):  # it has ended
            if request := self._stack_request:
                stack = request.poll(now)
                self._workers_stack = stack or self._workers_stack
                if stack is None or now - request.made_at < _SECONDS_BETWEEN_WORKERS_STACKS:
                    return
            self._stack_request = StackRequest(pid, self._childrens_stacks, now)


def _split_at_user(top: FrameType | None) -> tuple[list[FrameType], FrameType | None]:
    """Return the frames inside the user's innermost one, beginning with the top, and that frame itself."""
    libraries: list[FrameType] = []
    for frame in walk(top):
        if is_user_frame(frame):
            return libraries, frame
        libraries.append(frame)
    return libraries, None


def _in_a_library(frame: FrameType) -> _Wait | None:
    """Recognise a wait by the function of a library that the frame runs."""
    file = frame.f_code.co_filename
    function = frame.f_code.co_name
    owner: Any = locals_of(frame, ["self"]).get("self")
    if is_in(frame, loaders.WAITING_FILE, loaders.WAITING_FUNCTION):
        batch, worker, pid = loaders.awaited_worker(owner)
        return _Wait(f"DataLoader worker {worker} (process {pid})", batch, pid)
    if any(part in file for part in _LOCK_FILES) and function in ("acquire", "wait"):
        return _Wait(f"the lock file {getattr(owner, 'lock_file', None) or owner.lock_file_path}")
    if file.endswith("/subprocess.py") and function in ("wait", "communicate"):
        command = owner.args if isinstance(owner.args, str) else " ".join(map(str, owner.args))
        return _Wait(f"its child process {owner.pid} (`{command[:80]}`)")
    if is_in(frame, "multiprocessing/process.py", "join"):
        return _Wait(f"its child process {owner.pid}")
    if is_in(frame, "multiprocessing/pool.py", "wait"):
        return _Wait("a pool of child processes")
    if not file.endswith(_THREADING_FILES):
        return None
    if isinstance(owner, threading.Thread):
        return _Wait(f"the thread {owner.name}")
    return _Wait(_THREADING_WAITS.get(function, f"a {type(owner).__name__} of `{type(owner).__module__}`"))


def _on_the_line(frame: FrameType) -> _Wait | None:
    """Recognise a wait by the names on the user's line, since a native call leaves no frame."""
    for name, value in _values_on_the_line(frame):
        if isinstance(value, _LOCKS):
            return _Wait(f"the lock `{name}`")
        if getattr(value, "__module__", None) == "fcntl":
            return _Wait("a lock on a file")
        if any(value is function for function in (os.system, os.wait, os.waitpid)):
            return _Wait("a child process")
    return None


def _values_on_the_line(frame: FrameType) -> Iterator[tuple[str, object]]:
    """Yield each name and dotted path on the frame's line, with its value. None of the user's code runs."""
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
    if line.endswith(":"):
        line += " pass"
    try:
        tree = ast.parse(line)
    except SyntaxError:  # the statement has several lines
        return
    variables = frame.f_globals | locals_of(frame)

    def value_of(node: ast.AST) -> object:
        if isinstance(node, ast.Attribute):
            return inspect.getattr_static(value_of(node.value), node.attr, None)
        return variables.get(node.id) if isinstance(node, ast.Name) else None

    for node in ast.walk(tree):
        if isinstance(node, (ast.Name, ast.Attribute)):
            yield ast.unparse(node), value_of(node)
