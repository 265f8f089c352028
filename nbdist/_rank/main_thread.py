"""Has the main thread make a call between two of its bytecodes, as it would for a signal, but with no signal."""

from __future__ import annotations

import collections
import ctypes
import sys
from collections.abc import Callable
from types import FrameType

from nbdist._guard.internals import untraced

add_pending_call = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object)(
    ("Py_AddPendingCall", ctypes.pythonapi)
)
_IS_TRUE = ctypes.cast(ctypes.pythonapi.PyObject_IsTrue, ctypes.c_void_p)


class _Calls(collections.deque[Callable[[FrameType], object]]):
    """The interpreter calls `__bool__`, since a ctypes callback would swallow the stop button's exception."""

    @untraced
    def __bool__(self) -> bool:
        while len(self):
            self.popleft()(sys._getframe(1))
        return False


_calls = _Calls()


def call_soon(function: Callable[[FrameType], object]) -> None:
    """The function gets the frame that was running."""
    if function not in tuple(_calls):
        _calls.append(function)
    add_pending_call(_IS_TRUE, _calls)  # if its queue is full, an earlier call is still to come
