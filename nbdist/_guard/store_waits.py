"""Makes a wait for a store's key one that the stop button can end, and that a report can name."""

from __future__ import annotations

import functools
import sys
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from nbdist._process.background import poll
from nbdist._process.frames import PACKAGE
from nbdist._torch import stores

awaited: list[str] = []
"""The keys that the main thread is waiting for."""


def install() -> None:
    stores.wrap_waits(_polling_first)


def _polling_first(native: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a store's method, so that it is called only once its keys are there.

    The native call ignores signals, and on another thread it would keep the connection locked after a stop.
    """

    @functools.wraps(native)
    def call(store: Any, *arguments: Any, **named: Any) -> Any:
        is_our_own_call = sys._getframe(1).f_code.co_filename.startswith(PACKAGE)
        if not is_our_own_call and stores.is_native(store) and threading.current_thread() is threading.main_thread():
            keys, timeout = _keys_and_timeout([*arguments, *named.values()])
            if keys:
                _await(store, keys, store.timeout if timeout is None else timeout)
        return native(store, *arguments, **named)

    return call


def _keys_and_timeout(arguments: Sequence[object]) -> tuple[list[str], timedelta | None]:
    """Read a call's arguments. If they are wrong, return no keys and leave the complaint to torch."""
    keys = arguments[0] if arguments else None
    if isinstance(keys, str):
        keys = [keys]
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        return [], None
    if len(arguments) > 1 and isinstance(arguments[1], timedelta):
        return keys, arguments[1]
    return keys, None


def _await(store: Any, keys: Sequence[str], timeout: timedelta) -> None:
    began = time.monotonic()
    seconds = timeout.total_seconds()

    def check() -> None:
        if 0 < seconds < time.monotonic() - began:
            raise dist.DistStoreError(f"wait timeout after {seconds * 1000:.0f}ms, keys: /{', /'.join(keys)}")

    try:
        awaited[:] = keys
        poll(lambda: store.check(keys), check)
    finally:
        awaited.clear()
