"""Lets the control thread read the other threads' frames, without ever being the last to hold one.

A frame that is held keeps its variables after its function has returned. Some of torch's objects crash the process
when another thread destroys them, as TorchScript's call stack does. So the frames are given back to the main thread.
"""

from __future__ import annotations

import ctypes
import threading
from types import FrameType

from nbdist._process.frames import walk

_borrowed: list[FrameType] = []
_returned: set[FrameType] = set()
_add_pending_call = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object)(
    ("Py_AddPendingCall", ctypes.pythonapi)
)
_CLEAR_SET = ctypes.cast(ctypes.pythonapi.PySet_Clear, ctypes.c_void_p)


def keep(top: FrameType | None) -> FrameType | None:
    """Hold a stack until it is given back."""
    if top and threading.current_thread() is not threading.main_thread():
        _borrowed.extend(walk(top))
    return top


def give_back() -> None:
    """Have the main thread drop the frames. Call this once the control thread has no other reference to them."""
    if not _borrowed:
        return
    while _borrowed:
        _returned.add(_borrowed.pop())
    _add_pending_call(_CLEAR_SET, _returned)  # if Python's queue is full, an earlier call is still to come
