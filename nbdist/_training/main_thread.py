"""Has the main thread make a call between two of its bytecodes, through a signal that is only simulated.

Py_AddPendingCall will not do: on Python 3.11 a traced thread spins for good if a call is added while another runs.
"""

from __future__ import annotations

import _thread
import collections
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from nbdist._process.threads import signal_main_thread
from nbdist._torch.compiler import untraced

_SIGNAL = signal.SIGIO  # programs seldom use it

_calls: collections.deque[Callable[[FrameType], object]] = collections.deque()
_interruptions: dict[str, Callable[[FrameType], object]] = {}  # at most one, which `pop` takes without a race
_is_calling = False
_is_deferring = False


def install() -> None:
    signal.signal(_SIGNAL, _make_calls)


def call_soon(function: Callable[[FrameType], object]) -> None:
    """From any thread: have the main thread call the function, with the frame that it is running then."""
    if function not in tuple(_calls):
        _calls.append(function)
    _thread.interrupt_main(_SIGNAL)


def interrupt_with(function: Callable[[FrameType], object]) -> None:
    """From another thread: as `call_soon`, but even while the main thread sleeps, or defers other calls."""
    _interruptions["latest"] = function
    wake()


def wake() -> None:
    """Interrupt the main thread's sleep with a real signal. Python runs any pending handlers, and then sleeps on.

    A handler stays pending if its signal reached another thread, or came as the main thread was handing over the GIL.
    """
    if signal.getsignal(_SIGNAL) is _make_calls:
        signal_main_thread(_SIGNAL)


@contextlib.contextmanager
def deferring() -> Iterator[None]:
    """Make no call on the main thread until the block ends. On any other thread this does nothing."""
    global _is_deferring
    if _is_deferring or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        _is_deferring = True
        yield
    finally:
        _is_deferring = False
        if _calls:
            _thread.interrupt_main(_SIGNAL)


def is_deferring() -> bool:
    return _is_deferring


@untraced
def _make_calls(number: int, frame: FrameType | None) -> None:
    """Handle the signal. A handler can interrupt itself, and the inner one then leaves the calls to the outer."""
    global _is_calling
    if frame and (interruption := _interruptions.pop("latest", None)):
        interruption(frame)
    while frame and not (_is_calling or _is_deferring) and _calls:
        try:
            _is_calling = True
            if _calls:  # an inner handler may have made them all since the loop's test
                function = _calls.popleft()
                function(frame)
        finally:
            _is_calling = False
