"""Keeps the main thread from changing tensors while another thread looks at them.

torch frees and replaces gradients and storages with the GIL released, so a reader beside it can crash the process.
FSDP also swaps a module's parameters, and a reader that saw half of that would take a shard for a whole tensor.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from nbdist._errors import OptionError
from nbdist._guard.backends.nccl import host_waits, reads
from nbdist._guard.guard import Guard
from nbdist._process import native_sleeps, stack_copies
from nbdist._process.background import BackgroundCall
from nbdist._process.frames import is_user_file
from nbdist._process.threads import main_thread_id
from nbdist._torch import gpu_reads
from nbdist._torch.autograd import BACKWARD_FUNCTION
from nbdist._torch.tensors import tree_leaves
from nbdist._training import main_thread
from nbdist._training.looks.look import Look

_SECONDS_TO_ARRIVE = 0.1
_SECONDS_TO_ARRIVE_FROM_BACKWARD = 1.0
_SECONDS_FOR_A_BACKWARD_PASS = 5.0
_MAX_SECONDS_HELD = 10.0
_SECONDS_TO_END = 0.25
_CPU_SECONDS_OF_A_WAKING = 0.005
_METADATA = (torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel, torch.Tensor.__len__)
_METADATA_ATTRIBUTES = ("shape", "dtype", "device", "ndim", "requires_grad")

_one_look_at_a_time = threading.Lock()  # or one would take the other's changes for the state to put back


class MainThreadHold:
    """Holds the main thread once, for one look."""

    def __init__(self, guard: Guard) -> None:
        self.is_interrupted = False
        """The main thread has been told to stop, and only the look keeps it from that."""
        self._guard = guard
        self._main = main_thread_id()
        self._is_wanted = False
        self._has_arrived = False
        self._cpu_seconds = 0.0
        self._last_computed = 0.0
        """How long the main thread had been waited for when its CPU time last grew."""
        self._released = threading.Lock()  # a KeyboardInterrupt could leave an Event's inner lock held

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Stop the main thread before its next bytecode. One that stays in a native call stops when that returns."""
        with self._released:
            try:
                self._is_wanted = True
                main_thread.call_soon(self._hold)
                self._await_stillness()
                yield
            finally:
                self._is_wanted = False

    def _await_stillness(self) -> None:
        began = time.monotonic()
        while not self._is_still(time.monotonic() - began):
            if time.monotonic() - began > _SECONDS_FOR_A_BACKWARD_PASS:
                raise OptionError(
                    "its tensors are changing, in a long backward pass, operator or watch. "
                    "Try again, or use %dist_pause"
                )
            time.sleep(0.001)

    def allocator_is_free(self) -> bool:
        """Whether torch's count of a GPU's memory can be read. torch waits for its lock with the GIL held.

        empty_cache, or an allocation that frees the cache, keeps that lock until the GPU is idle. Behind a collective
        that may be for good.
        """
        gpu = self._guard.gpu
        if gpu is None or self._has_arrived:
            return True
        functions = self._functions()
        if not functions:
            return True
        gpu.refresh()
        return not gpu.busy or (self._main in gpu.waits() and "empty_cache" not in functions)

    def _hold(self, frame: FrameType) -> None:
        """Wait until the look has been undone. If the run went on before that, the undoing would set it back."""
        try:
            self._has_arrived = True
            self._released.acquire()
        finally:
            if self._is_wanted:  # the stop button has ended the wait. A second press acts at once
                self.is_interrupted = True
                self._released.acquire()

    def _is_still(self, waited: float) -> bool:
        """Whether the main thread is held, or in a native call that sleeps or waits for the GPU or for a peer."""
        if self._has_arrived:
            return True
        functions = self._functions()
        if not functions:
            return True
        is_computing = self._is_computing(waited)
        if waited < _SECONDS_TO_ARRIVE or main_thread.is_deferring():
            return False
        guard = self._guard
        waits = self._waits_for_the_gpu() or any(record.waiter for record in list(guard.journal.pending))
        if BACKWARD_FUNCTION in functions:
            return bool(waits) and waited > _SECONDS_TO_ARRIVE_FROM_BACKWARD
        return bool(waits) or not is_computing

    def _waits_for_the_gpu(self) -> bool:
        gpu = self._guard.gpu
        if gpu is None:
            return False
        return bool(gpu.waits() or reads.behind_a_kernel(gpu, [self._main]))

    def _is_computing(self, waited: float) -> bool:
        """Whether the main thread has used the CPU of late. An operator under way may yet draw random numbers.

        On a busy machine it may also be in such an operator and get no CPU time at all.
        """
        if native_sleeps.is_at_work(os.getpid(), thread=os.getpid()):
            return True
        if not hasattr(time, "pthread_getcpuclockid"):  # as on macOS
            return False
        seconds = time.clock_gettime(time.pthread_getcpuclockid(self._main))
        if seconds > self._cpu_seconds + _CPU_SECONDS_OF_A_WAKING:
            self._cpu_seconds = seconds
            self._last_computed = waited
        return waited - self._last_computed < _SECONDS_TO_ARRIVE

    def _functions(self) -> list[str]:
        """The functions that the main thread is in, or none if it runs no code of the user's."""
        codes = [frame.f_code for frame, _ in traceback.walk_stack(stack_copies.innermost(self._main))]
        if not any(is_user_file(code.co_filename) for code in codes):
            return []
        return [code.co_name for code in codes]


@contextlib.contextmanager
def look_beside_the_cell(
    guard: Guard, seconds: float, main_thread_hold: MainThreadHold | None = None
) -> Iterator[Look]:
    """A look from another thread. It holds the main thread from the first tensor or object that the expression uses."""
    holder = _Holder(guard, min(seconds, _MAX_SECONDS_HELD), main_thread_hold)
    try:
        with holder.look as look, _BeforeReading(guard, look.hold_main_thread):
            yield look
    finally:
        holder.release()


class _Holder:
    """Holds the main thread for a look, and suspends the look if that takes too long."""

    def __init__(self, guard: Guard, seconds: float, first_hold: MainThreadHold | None) -> None:
        self.look = Look(hold=self._hold, seconds=seconds)
        self._guard = guard
        self._seconds = seconds
        self._next_hold = first_hold or MainThreadHold(guard)
        self._holding: list[contextlib.ExitStack] = []
        """The present hold, if any. Two threads may release it, and only one of them can pop it."""

    def release(self) -> None:
        with contextlib.suppress(IndexError):
            self._holding.pop().close()

    def _hold(self) -> None:
        if self._holding:
            return
        main_thread_hold = self._next_hold
        self._next_hold = MainThreadHold(self._guard)
        with contextlib.ExitStack() as stack:
            if not _one_look_at_a_time.acquire(timeout=self._seconds):
                raise OptionError("another peek is still under way. Try again")
            stack.callback(_one_look_at_a_time.release)
            stack.enter_context(main_thread_hold.held())
            is_released = threading.Event()
            stack.callback(is_released.set)
            self._holding.append(stack.pop_all())
        BackgroundCall(functools.partial(self._suspend_if_overdue, main_thread_hold, is_released))

    def _suspend_if_overdue(self, main_thread_hold: MainThreadHold, is_released: threading.Event) -> None:
        began = time.monotonic()
        while not is_released.wait(_SECONDS_TO_END):
            has_a_deadline = self.look.is_evaluating and not self.look.is_importing
            allowed = self._seconds + _SECONDS_TO_END if has_a_deadline else _MAX_SECONDS_HELD
            if time.monotonic() - began > allowed or main_thread_hold.is_interrupted:
                self.look.suspend(self.release)
                return


class _BeforeReading(TorchFunctionMode):
    """Holds the main thread before any use of a tensor that needs more than its metadata."""

    def __init__(self, guard: Guard, hold: Callable[[], None]) -> None:
        self._guard = guard
        self._hold = hold

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        attribute = getattr(getattr(func, "__self__", None), "__name__", "")
        if func not in _METADATA and attribute not in _METADATA_ATTRIBUTES:
            self._hold()
            if not attribute and any(map(_is_freed, tree_leaves((args, kwargs)))):
                raise OptionError("FSDP has freed that tensor's memory for now. Try again, or use %dist_pull")
            gpu = self._guard.gpu
            name = getattr(func, "__name__", "")
            if gpu and gpu.busy and gpu_reads.is_blocking_copy(name, args, kwargs or {}, gpu.device):
                host_waits.await_current_stream(self._guard)  # on this thread it gives up, where the copy would block
        return func(*args, **(kwargs or {}))


def _is_freed(value: Any) -> bool:
    """Whether the tensor's storage has been freed, so that reading it would crash the process."""
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided and not value.is_meta
    return is_plain and value.numel() > 0 and not value.untyped_storage().nbytes()
