"""Keeps the values that an abort of NCCL has spoiled from the user's code, at no cost until there is a fault.

From then on the operators that bring a GPU's values to the host are watched, and a thread that is already inside a
call raises as that returns. Clean-up code then gets only the tensors that the abort is shown to have left alone.
`host_waits.py` covers each kind of synchronize().
"""

from __future__ import annotations

import contextlib
import ctypes
import io
import pickle
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch

from nbdist._guard.backends.nccl import host_waits, reads
from nbdist._guard.backends.nccl.launches import merged, storage_of
from nbdist._guard.backends.nccl.queue import Queue
from nbdist._guard.guard import Guard, Released
from nbdist._process import frames
from nbdist._process.background import THREAD_NAME, poll
from nbdist._process.threads import main_thread_id
from nbdist._torch import gpu_reads
from nbdist._torch.compiler import untraced
from nbdist._torch.tensors import untyped, without_torch_function
from nbdist._training import main_thread
from nbdist._training.recovery import storages
from nbdist._training.recovery.queued_copies import QueuedCopies
from nbdist._training.recovery.unchanged import Unchanged

_SECONDS_TO_LEAVE_A_CONVERSION = 0.1
_SECONDS_TO_RETURN_ONCE_FREED = 0.25
_NOT_SOUND = (
    "NCCL was aborted, and this tensor may have been computed from the aborted operation, so it cannot be read or "
    "saved in this cell. The next cell can look at it"
)


class ReadFence:
    def __init__(self, guard: Guard, gpu: Queue, unchanged: Unchanged, copies: QueuedCopies) -> None:
        self._guard = guard
        self._gpu = gpu
        self._patches = contextlib.ExitStack()
        self._unchanged = unchanged
        self._copies = copies
        self._is_watching = False
        self._is_lifted = False
        """The cell that met the fault has ended, so that nbdist and later cells may read anything."""
        self._comparing: set[int] = set()
        """The threads whose reads are those of a checksum."""
        self._is_closed = False
        self._main_has_answered = False
        self._main_was_blocked = False
        """The main thread stood in one native call for a while before the abort."""
        self._lock = threading.RLock()

    def begin_cell(self) -> None:
        """Remove the patches. This cell may be saving what is left."""
        with self._lock:
            self._patches.close()
            self._is_watching = False
            self._is_lifted = False
            self.lift()
            self._is_closed = False
            self._main_was_blocked = False
        # A rank that was stopped, or holds the GIL, has missed the request to freeze. This signal tells it.
        if not callable(signal.getsignal(signal.SIGCONT)):
            signal.signal(signal.SIGCONT, self._on_continue)
            signal.siginterrupt(signal.SIGCONT, False)

    def lift(self) -> None:
        """Note that the user's code has ended, if there has been a release."""
        if self._guard.released or self._gpu.frozen:
            self._is_lifted = True

    def watch_reads(self) -> None:
        """Look at each read from now on. Any thread may call this."""
        with self._lock:
            if self._gpu.busy and not self._is_watching:
                self._is_watching = True
                self._patches.enter_context(gpu_reads.watching_reads(self._around_read, self._around_copy))

    def close(self) -> None:
        """Refuse spoiled values from now on, if the GPU's queue is frozen. Any thread may call this."""
        gpu = self._gpu
        with self._lock:
            if self._is_closed or not host_waits.is_spoiled(self._guard, gpu, gpu.whole_clock()):
                return
            self._is_closed = True
            self.watch_reads()
        self._watch_main_thread()
        has_interrupted = self._interrupt_other_threads()
        if has_interrupted:
            self._copies.note_freed_thread()
        if self._guard.plan.heals:
            self._copies.take_checksums(is_a_thread_blocked=has_interrupted or self._main_was_blocked)

    def check_save(self, value: object, pickle_module: Any) -> None:
        """Raise unless all that torch.save would write is sound."""
        if self._must_compare():
            saved = _storages_in(value, pickle_module or pickle)
            readable = [each for each in saved if each.device.type == "cpu" or each.device == self._gpu.device]
            tensors = [torch.empty(0, dtype=torch.uint8, device=each.device).set_(each) for each in readable]
            self._require_sound(self._on_gpu(tensors))
            self._require_no_queued_copy(tensors)

    def _around_read(self, call: Callable[[], Any], tensors: Sequence[Any]) -> Any:
        if on_gpu := self._on_gpu(tensors):
            self._raise_if_spoiled()
            if self._must_compare():
                self._require_sound(on_gpu)
        if self._guard.has_raised and threading.get_ident() == main_thread_id() and self._must_compare():
            self._require_no_queued_copy(tensors)
        return call()

    def _around_copy(self, call: Callable[[], Any], target: torch.Tensor, source: object) -> Any:
        """Check a copy from the GPU. One that stays there, as in clone() or half(), is as sound as its source."""
        sources = self._on_gpu([source])
        if not self._on_gpu([target]):
            return self._around_read(call, [source])
        if not sources:
            self._raise_if_spoiled()
        result = call()
        if self._guard.has_raised and self._must_compare():
            with self._taking_checksums():
                if all(map(self._unchanged.is_sound, sources)):
                    self._unchanged.vouch_for(target)
        return result

    def _on_gpu(self, values: Sequence[object]) -> list[torch.Tensor]:
        with without_torch_function():
            return [each for each in values if isinstance(each, torch.Tensor) and each.device == self._gpu.device]

    def _must_compare(self) -> bool:
        """Whether this thread runs the user's code, on a GPU that has run past an aborted operation or is about to."""
        gpu = self._gpu
        guard = self._guard
        if self._is_lifted or not (guard.plan.heals and gpu.busy and (gpu.frozen or guard.released)):
            return False
        thread = threading.current_thread()
        if thread.name == THREAD_NAME or thread.ident in self._comparing or guard.is_inspection_thread:
            return False
        poll(lambda: gpu.frozen, lambda: None)  # a release freezes the queue at once, but on another thread
        return bool(merged(*list(gpu.streams.values())))

    def _require_sound(self, tensors: Sequence[torch.Tensor]) -> None:
        if not self._guard.has_raised:
            self._guard.check()
        with self._taking_checksums():
            if not all(map(self._unchanged.is_sound, tensors)):
                raise Released(_NOT_SOUND)

    def _require_no_queued_copy(self, values: Sequence[object]) -> None:
        self._copies.take_checksums(is_a_thread_blocked=False)  # if this thread has come before the abort
        with without_torch_function():
            tensors = [each for each in values if isinstance(each, torch.Tensor)]
            keys = [storage_of(each) for each in tensors if storages.is_plain(each, torch.device("cpu"))]
        if any(map(self._copies.may_be_spoiled, keys)):
            raise Released(_NOT_SOUND)

    @contextlib.contextmanager
    def _taking_checksums(self) -> Iterator[None]:
        thread = threading.get_ident()
        self._comparing.add(thread)
        try:
            with without_torch_function():
                yield
        finally:
            self._comparing.discard(thread)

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
        if frames.is_in(frame, "selectors.py", "select"):  # an exception in an idle event loop would end the rank
            return
        # Any operator may read the GPU, as torch.equal does. That shows in a call which returns just when it is freed.
        drained_at = self._gpu.drained_at
        is_just_freed = drained_at is None or time.monotonic() - drained_at < _SECONDS_TO_RETURN_ONCE_FREED
        if (self._main_was_blocked and is_just_freed) or reads.method_at(frame.f_code, frame.f_lasti):
            try:
                self._raise_if_spoiled()
            except Released:
                self._copies.note_freed_thread()
                self._copies.spoiled()  # now, before clean-up code writes anything
                raise

    @untraced
    def _on_continue(self, number: int, frame: FrameType | None) -> None:
        if frame is not None and self._gpu.frozen:
            self.close()
            self._after_native_call(frame)

    def _interrupt_other_threads(self) -> bool:
        """Have those that wait in a read raise as it returns, and return whether there are any.

        Python calls back only on the main thread.
        """
        before = reads.find()
        before.pop(main_thread_id(), None)
        if not before:
            return False
        time.sleep(_SECONDS_TO_LEAVE_A_CONVERSION)
        has_interrupted = False
        for thread, read in reads.find(before).items():
            clock = reads.clock_of_thread(self._gpu, thread)
            if read == before[thread] and host_waits.is_spoiled(self._guard, self._gpu, clock):
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Released))
                has_interrupted = True
        return has_interrupted


def _storages_in(value: object, pickle_module: Any) -> list[Any]:
    """Return the storages that torch.save would write, by pickling the value as it does."""
    found = []

    class Collector(pickle_module.Pickler):  # type: ignore[misc]
        def persistent_id(self, part: object) -> int | None:
            if not torch.is_storage(part):
                return None
            found.append(untyped(part))
            return len(found)

    Collector(io.BytesIO(), protocol=pickle.HIGHEST_PROTOCOL).dump(value)
    return found
