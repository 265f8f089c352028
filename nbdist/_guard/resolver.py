"""Keeps torch's store away from DNS.

It looks up the name of each address that it connects to, even loopback's, only for its log. A lost query costs five
seconds, and with 64 ranks some are lost at every start and every recovery. https://github.com/pytorch/pytorch/issues/159007
"""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterator

_libc = ctypes.CDLL(None)
_RETRY = 1  # the second field of glibc's `_res`: see resolver(3)


@contextlib.contextmanager
def without_dns() -> Iterator[None]:
    """Turn DNS queries off for this thread. This works only with glibc, and does nothing elsewhere."""
    if not hasattr(_libc, "gnu_get_libc_version"):
        yield
        return
    _libc["__res_init"]()
    state_of_thread = _libc["__res_state"]
    state_of_thread.restype = ctypes.POINTER(ctypes.c_int)
    state = state_of_thread()
    usual = state[_RETRY]
    state[_RETRY] = 0
    try:
        yield
    finally:
        state[_RETRY] = usual


@contextlib.contextmanager
def without_stderr() -> Iterator[None]:
    """Hide the warning that torch prints about the first lookup that fails. It makes no more lookups after that."""
    saved = os.dup(2)
    with open(os.devnull, "wb") as nothing:
        os.dup2(nothing.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
