"""Wakes a thread that waits for one of gloo's messages.

Such a wait takes no time-out that leaves the connections open, and closing them does not end it in the middle of a
transfer, nor does the peer's death. The Work's `abort` does, and the message can be waited for again afterwards.
torch exports that method from its library, but does not bind it to Python.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import torch.distributed as dist

from nbdist._torch.names import native

_CLASSES = ("N4c10d16ProcessGroupGloo8SendWork", "N4c10d16ProcessGroupGloo8RecvWork")  # as the C++ ABI spells them
_VTABLE_HEADER_BYTES = 2 * ctypes.sizeof(ctypes.c_void_p)


@functools.cache
def _aborts() -> dict[int, Any]:
    """Return each class's `abort`, by the address of its virtual functions. It is empty if this torch has none."""
    if type(dist.Work).__name__ != "pybind11_type":
        return {}
    library = ctypes.CDLL(native.__file__)
    aborts = {}
    try:
        for name in _CLASSES:
            vtable = ctypes.addressof(ctypes.c_char.in_dll(library, f"_ZTV{name}E"))
            abort = library[f"_Z{name}5abortEv"]
            abort.restype = None
            aborts[vtable + _VTABLE_HEADER_BYTES] = abort
    except (AttributeError, ValueError):
        return {}
    return aborts


def _native_object(work: Any) -> ctypes.c_void_p:
    """Return the address of the C++ object, which pybind11 keeps right after Python's own header."""
    return ctypes.c_void_p.from_address(id(work) + object.__basicsize__)


def _abort_of(work: Any) -> Any:
    if type(work) is not dist.Work or not _aborts():
        return None
    vtable = ctypes.c_void_p.from_address(_native_object(work).value or 0).value
    return _aborts().get(vtable or 0)


def can_wake(work: Any) -> bool:
    return _abort_of(work) is not None


def wake(work: Any) -> None:
    """Make the current wait for the message return False, or the next one if there is none."""
    abort = _abort_of(work)
    if abort is not None:
        abort(_native_object(work))
