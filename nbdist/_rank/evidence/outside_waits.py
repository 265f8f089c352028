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
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from nbdist._guard import store_waits
from nbdist._process import borrowed_frames, stack_copies
from nbdist._process.frames import is_user_file
from nbdist._process.local_variables import locals_of
from nbdist._process.stack_dumps import DUMP_SIGNAL, split_dump
from nbdist._protocol.facts import Frame, OutsideWait

_SECONDS_UNTIL_IT_IS_READ = 0.4
_SECONDS_BETWEEN_WORKERS_STACKS = 2.0
_LOCKS = (type(threading.Lock()), type(threading.RLock()), multiprocessing.synchronize.SemLock)
_LOCK_FILES = ("/filelock/", "utils/file_baton.py")
_POLLING_WAITS = ("data/dataloader.py", "/subprocess.py", "multiprocessing/popen_", "store_waits.py", *_LOCK_FILES)
_THREADING_WAITS = {
    "join": "another thread",
    "acquire": "a semaphore",
    "result": "a future",
    "get": "an item of a queue",
}

Found = tuple[str, object]
"""A description of what the code waits for, and a value that tells this wait from the next of its kind."""


class OutsideWaits:
    def __init__(self, childrens_stacks: Path) -> None:
        self._main = threading.get_ident()
        self._childrens_stacks = childrens_stacks
        self._place: tuple[object, float] = (None, 0.0)
        self._wait: tuple[Found | None, float] = (None, 0.0)
        self._worker: int | None = None
        self._workers_stack: tuple[Frame, ...] = ()
        self._asked = 0.0

    def look(self, top: FrameType | None) -> OutsideWait | None:
        """`top` is a copy of the main thread's stack. The real one is read only once it has stayed in one place."""
        now, stack = time.monotonic(), [frame for frame, _ in traceback.walk_stack(top)] if top else []
        users = next((index for index, frame in enumerate(stack) if is_user_file(frame.f_code.co_filename)), None)
        if users is None:
            return None
        polls = any(part in frame.f_code.co_filename for frame in stack[:users] for part in _POLLING_WAITS)
        place = stack[users].f_code, stack[users].f_lineno, polls or self._processor_time()
        if place != self._place[0]:
            self._place, self._wait = (place, now), (None, now)
        if now - self._place[1] < _SECONDS_UNTIL_IT_IS_READ:
            return None
        found, self._worker = None, None
        with contextlib.suppress(Exception):  # the main thread has moved on meanwhile
            found = self._identify()
        if found != self._wait[0]:
            self._wait, self._workers_stack, self._asked = (found, now), (), 0.0
        return found and OutsideWait(found[0], now - self._wait[1], self._read_worker(now))

    def _processor_time(self) -> float:
        """The main thread's CPU time stands still in a wait without a time-out. macOS has no such clock."""
        if not hasattr(time, "pthread_getcpuclockid"):
            return time.monotonic()
        return time.clock_gettime(time.pthread_getcpuclockid(self._main))

    def _identify(self) -> Found | None:
        if keys := list(store_waits.awaited):
            return f"the key{'s' * (len(keys) > 1)} {', '.join(map(repr, keys[:4]))} of a store", None
        libraries: list[FrameType] = []
        for frame, _ in traceback.walk_stack(borrowed_frames.keep(stack_copies.innermost(self._main))):
            if is_user_file(frame.f_code.co_filename):
                found = next(filter(None, map(self._in_a_library, reversed(libraries))), None) or _on_the_line(frame)
                is_compiling = any("torch/_inductor/" in each.f_code.co_filename for each in libraries)
                return ("torch.compile to build its kernels", None) if found and is_compiling else found
            libraries.append(frame)
        return None

    def _in_a_library(self, frame: FrameType) -> Found | None:
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        owner: Any = locals_of(frame, ["self"]).get("self")
        if file.endswith("data/dataloader.py") and function == "_get_data":
            worker = owner._task_info[owner._rcvd_idx][0]
            self._worker = owner._workers[worker].pid
            return f"DataLoader worker {worker} (process {self._worker})", owner._rcvd_idx
        if any(part in file for part in _LOCK_FILES) and function in ("acquire", "wait"):
            return f"the lock file {getattr(owner, 'lock_file', None) or owner.lock_file_path}", None
        if file.endswith("/subprocess.py") and function in ("wait", "communicate"):
            command = owner.args if isinstance(owner.args, str) else " ".join(map(str, owner.args))
            return f"its child process {owner.pid} (`{command[:80]}`)", None
        if file.endswith("multiprocessing/process.py") and function == "join":
            return f"its child process {owner.pid}", None
        if file.endswith("multiprocessing/pool.py") and function == "wait":
            return "a pool of child processes", None
        if file.endswith(("/threading.py", "queue.py", "queues.py", "futures/_base.py", "/synchronize.py")):
            what = _THREADING_WAITS.get(function, f"a {type(owner).__name__} of `{type(owner).__module__}`")
            return (f"the thread {owner.name}" if isinstance(owner, threading.Thread) else what), None
        return None

    def _read_worker(self, now: float) -> tuple[Frame, ...]:
        """One call asks the DataLoader worker to write its stack, and the next call reads it."""
        if self._worker is None:
            return ()
        with contextlib.suppress(OSError):
            if self._asked:
                self._workers_stack = split_dump(self._childrens_stacks.read_text())[1] or self._workers_stack
            if now - self._asked > _SECONDS_BETWEEN_WORKERS_STACKS:
                self._asked = now
                self._childrens_stacks.write_text("")
                os.kill(self._worker, DUMP_SIGNAL)
        return self._workers_stack


def _on_the_line(frame: FrameType) -> Found | None:
    """A native call leaves no frame, so the line's own names tell what it is."""
    for name, value in _values_on_the_line(frame):
        if isinstance(value, _LOCKS):
            return f"the lock `{name}`", None
        if getattr(value, "__module__", None) == "fcntl":
            return "a lock on a file", None
        if any(value is function for function in (os.system, os.wait, os.waitpid)):
            return "a child process", None
    return None


def _values_on_the_line(frame: FrameType) -> Iterator[tuple[str, object]]:
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
    variables = frame.f_globals | locals_of(frame)

    def value_of(node: ast.AST) -> object:
        if isinstance(node, ast.Attribute):
            return inspect.getattr_static(value_of(node.value), node.attr, None)
        return variables.get(node.id) if isinstance(node, ast.Name) else None

    for node in ast.walk(ast.parse(line + " pass" * line.endswith(":"))):
        if isinstance(node, (ast.Name, ast.Attribute)):
            yield ast.unparse(node), value_of(node)
