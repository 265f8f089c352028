"""Tells whether a thread sleeps in a system call, and whether a signal would cut that short.

C's sleep(), usleep() and nanosleep() return early once any handler has run, even one that was installed with
SA_RESTART. Python's own sleep has a deadline, and goes on. Only Linux shows which call a thread is in.
"""

from __future__ import annotations

import platform
import struct
from pathlib import Path
from typing import NamedTuple


class _SystemCalls(NamedTuple):
    nanosleep: int
    clock_nanosleep: int
    restart_syscall: int
    """A sleep goes on as this call after the process was stopped."""


_SYSTEM_CALLS = {"x86_64": _SystemCalls(35, 230, 219), "aarch64": _SystemCalls(101, 115, 128)}
_TIMER_ABSTIME = 1
_TIMESPEC = struct.Struct("ll")
_SECONDS_OF_A_POLLING_LOOP = 0.01  # such a loop is nearly always asleep, and loses nothing by an early turn


def is_at_work(pid: int, thread: int) -> bool:
    """Whether the thread is in the middle of its work: running, or waiting for a core or for a page of memory."""
    try:
        call = _system_call(pid, thread)
    except OSError:
        return False
    return call.startswith(("running", "-1"))


def would_be_cut_short(pid: int, thread: int) -> bool:
    """Whether the thread with this native id is in such a sleep. Its process must be ours, or a descendant."""
    calls = _SYSTEM_CALLS.get(platform.machine())
    if calls is None:
        return False
    try:
        number, *arguments = [int(word, 0) for word in _system_call(pid, thread).split()]
        if number == calls.nanosleep:
            return _seconds_at(pid, arguments[0]) > _SECONDS_OF_A_POLLING_LOOP
        if number == calls.clock_nanosleep and not arguments[1] & _TIMER_ABSTIME:
            return _seconds_at(pid, arguments[2]) > _SECONDS_OF_A_POLLING_LOOP
    except (OSError, ValueError, struct.error):  # it is running, or has ended, or may not be looked at
        return False
    return number == calls.restart_syscall


def _system_call(pid: int, thread: int) -> str:
    return Path(f"/proc/{pid}/task/{thread}/syscall").read_text()


def _seconds_at(pid: int, address: int) -> float:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        memory.seek(address)
        seconds, nanoseconds = _TIMESPEC.unpack(memory.read(_TIMESPEC.size))
    return float(seconds + nanoseconds / 1e9)
