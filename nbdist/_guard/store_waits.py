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
from nbdist._torch import patches

awaited: list[str] = []
"""The keys that the main thread is waiting for."""


def install() -> None:
    with patches.feature("waits for a store"):
        patches.replace(dist.Store, "get", _polling_first(dist.Store.get))
        patches.replace(dist.Store, "multi_get", _polling_first(dist.Store.multi_get))
        patches.replace(dist.Store, "wait", _polling_first(dist.Store.wait))


def _polling_first(native: Callable[..., Any]) -> Callable[..., Any]:
    """The native call ignores signals, and on another thread it would keep the connection locked after a stop."""

    @functools.wraps(native)
    def call(store: Any, *arguments: Any, **named: Any) -> Any:
        is_stock = type(store).__module__.startswith("torch._C")
        is_ours = sys._getframe(1).f_code.co_filename.startswith(PACKAGE)
        if is_stock and not is_ours and threading.current_thread() is threading.main_thread():
            keys, timeout, *_ = *arguments, *named.values(), None, None
            keys = [keys] if isinstance(keys, str) else keys
            if isinstance(keys, list) and all(isinstance(key, str) for key in keys):
                _await(store, keys, timeout if isinstance(timeout, timedelta) else store.timeout)
        return native(store, *arguments, **named)

    return call


def _await(store: Any, keys: Sequence[str], timeout: timedelta) -> None:
    began, seconds = time.monotonic(), timeout.total_seconds()

    def check() -> None:
        if 0 < seconds < time.monotonic() - began:
            raise dist.DistStoreError(f"wait timeout after {seconds * 1000:.0f}ms, keys: /{', /'.join(keys)}")

    try:
        awaited[:] = keys
        poll(lambda: store.check(keys), check)
    finally:
        awaited.clear()
