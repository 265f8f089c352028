"""The patches on how a DataLoader's workers end. Spawned children load this, so it imports no torch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from nbdist._torch import patches

SIGNALS_MODULE = "torch.utils.data._utils.signal_handling"


def after_setting_handlers(callback: Callable[[], object]) -> None:
    """Call back in each worker, once torch has set its signal handlers. `SIGNALS_MODULE` must be imported."""
    module = sys.modules[SIGNALS_MODULE]
    original = module._set_worker_signal_handlers

    def set_handlers() -> None:
        original()
        callback()

    patches.replace(module, "_set_worker_signal_handlers", set_handlers)


def kill_those_that_stay() -> None:
    """Follow with SIGKILL the SIGTERM by which a loader ends a stuck worker. torch's own handler exits at once too."""
    iterators = sys.modules["torch.utils.data.dataloader"]._MultiProcessingDataLoaderIter
    original = iterators._shutdown_workers

    @functools.wraps(original)
    def shutdown_workers(iterator: Any) -> None:
        was_running = not getattr(iterator, "_shutdown", True)
        try:
            original(iterator)
        finally:
            if was_running and iterator._shutdown:
                for worker in iterator._workers:
                    if worker.is_alive():
                        worker.kill()

    patches.replace(iterators, "_shutdown_workers", shutdown_workers)
