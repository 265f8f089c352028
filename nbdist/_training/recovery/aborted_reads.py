"""Keeps the values that an abort of NCCL has spoiled from the user's code, at no cost until there is a fault.

From then on the methods that copy from the GPU are patched, and a thread that is already inside one raises as that
returns. `host_waits.py` covers item(), saves and each kind of synchronize().
"""

from __future__ import annotations

import contextlib
import ctypes
import signal
import threading
import time
import warnings
from types import FrameType

import torch

from nbdist._guard.backends.nccl import host_waits, reads
from nbdist._guard.backends.nccl.queue import Queue
from nbdist._guard.guard import Guard, Released
from nbdist._process.background import poll
from nbdist._process.threads import main_thread_id
from nbdist._torch import cuda_waits
from nbdist._torch.compiler import untraced
from nbdist._training import main_thread

_SECONDS_TO_LEAVE_A_CONVERSION = 0.1
_SECONDS_TO_RETURN_ONCE_FREED = 0.25


class ReadFence:
    def __init__(self, guard: Guard, gpu: Queue) -> None:
        self._guard = guard
        self._gpu = gpu
        self._patches = contextlib.ExitStack()
        self._is_closed = False
        self._main_has_answered = False
        self._main_was_blocked = False
        """The main thread stood in one native call for a while before the abort."""
        self._lock = threading.RLock()

    def begin_cell(self) -> None:
        """Remove the patches. This cell may be saving what is left."""
        with self._lock:
            self._patches.close()
            self._is_closed = False
            self._main_was_blocked = False
        # A rank that was stopped, or holds the GIL, has missed the request to freeze. This signal tells it.
        if not callable(signal.getsignal(signal.SIGCONT)):
            signal.signal(signal.SIGCONT, self._on_continue)
            signal.siginterrupt(signal.SIGCONT, False)

    def close(self) -> None:
        """Refuse spoiled values from now on, if the GPU's queue is frozen. Any thread may call this."""
        gpu = self._gpu
        with self._lock:
            if self._is_closed or not host_waits.is_spoiled(self._guard, gpu, gpu.whole_clock()):
                return
            self._is_closed = True
            self._patches.enter_context(cuda_waits.watching_copies(gpu.device, self._raise_if_spoiled))
        if not self._guard.plan.heals and host_waits.is_spoiled(self._guard, gpu, {}):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that it is a prototype
                torch.cuda.set_sync_debug_mode("error")  # for every other way to read the GPU
        self._watch_main_thread()
        self._interrupt_other_threads()

    def _watch_main_thread(self) -> None:
        """Have it call back as soon as it runs Python code, and note whether a native call keeps it from that."""
        self._main_has_answered = False
        main_thread.call_soon(self._after_native_call)
        main = main_thread_id()
        if main != threading.get_ident() and main not in self._gpu.waits():
            deadline = time.monotonic() + _SECONDS_TO_LEAVE_A_CONVERSION
            poll(lambda: self._main_has_answered or time.monotonic() > deadline, lambda: None)
            self._main_was_blocked = not self._main_has_answered

    def _raise_if_spoiled(self) -> None:
        host_waits.raise_if_spoiled(self._guard, self._gpu, self._gpu.clock_of(self._gpu.current_stream()))

    def _after_native_call(self, frame: FrameType) -> None:
        """Drop the value of a read that the abort has ended. Python calls this before it does anything with that."""
        self._main_has_answered = True
        if not self._gpu.abort_has_begun:
            return
        # Any operator may read the GPU, as torch.equal does. That shows in a call which returns just when it is freed.
        drained_at = self._gpu.drained_at
        is_just_freed = drained_at is None or time.monotonic() - drained_at < _SECONDS_TO_RETURN_ONCE_FREED
        if (self._main_was_blocked and is_just_freed) or reads.method_at(frame.f_code, frame.f_lasti):
            self._raise_if_spoiled()

    @untraced
    def _on_continue(self, number: int, frame: FrameType | None) -> None:
        if frame is not None and self._gpu.frozen:
            self.close()
            self._after_native_call(frame)

    def _interrupt_other_threads(self) -> None:
        """Have those that wait in a read raise as it returns. Python calls back only on the main thread."""
        before = reads.find()
        before.pop(main_thread_id(), None)
        if not before:
            return
        time.sleep(_SECONDS_TO_LEAVE_A_CONVERSION)
        for thread, read in reads.find(before).items():
            clock = reads.clock_of_thread(self._gpu, thread)
            if read == before[thread] and host_waits.is_spoiled(self._guard, self._gpu, clock):
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Released))
