"""What Python does between a script's last line and the end of its process. A rank's process goes on."""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import logging
import multiprocessing.util
import threading
import traceback
import weakref
from collections.abc import Collection, Iterator
from typing import Any

from nbdist._process import log

_finalize: Any = weakref.finalize


class Exit:
    """Create this before the script starts, so that it can tell the script's files and finalizers from the rank's."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._finalizers = set(_finalize._registry)
        _finalize._registered_with_atexit = True  # or `run_handlers` would run the rank's finalizers too
        self._files = weakref.WeakSet(_open_files())
        # The rank has dropped the supervisor's handlers. These two are registered only when first imported.
        atexit.register(logging.shutdown)
        atexit.register(vars(multiprocessing.util)["_exit_function"])

    @contextlib.contextmanager
    def sparing_finalizers(self) -> Iterator[None]:
        """Count the finalizers that the block makes as the rank's."""
        before = set(_finalize._registry)
        try:
            yield
        finally:
            self._finalizers |= _finalize._registry.keys() - before

    def run_handlers(self) -> None:
        """Wait for the threads that are not daemons, and then run the atexit handlers."""
        vars(threading)["_shutdown"]()
        atexit._run_exitfuncs()

    def flush_files(self) -> None:
        """Flush the files that the script has left open."""
        for file in _open_files():
            if file in self._files:
                continue
            # A ValueError says that it is closed, or only for reading.
            with log.swallowing("flush a file of the script's"), contextlib.suppress(ValueError):
                file.flush()

    def drop_variables(self) -> None:
        """Finalise the script's objects, so that a temporary folder goes and an open gzip file gets its last block."""
        threading.excepthook = lambda _: None  # Python would have frozen the daemons that now lose their globals
        for finalizer in reversed(list(_finalize._registry)):
            if finalizer not in self._finalizers and finalizer.atexit:
                try:
                    finalizer()
                except Exception:
                    traceback.print_exc()
        self.flush_files()
        for name in [name for name in self._namespace if not name.startswith("__")]:
            self._namespace.pop(name, None)
        gc.collect()


def join_threads(earlier: Collection[threading.Thread]) -> None:
    """Wait for the script's threads on a pool that goes on. An executor's workers end only with the process."""
    while True:
        for thread in threading.enumerate():
            if not (thread.daemon or thread in earlier or _serves_an_executor(thread)):
                thread.join()
                break  # it may have started others
        else:
            return


def _serves_an_executor(thread: threading.Thread) -> bool:
    owner = getattr(thread, "_target", None) or type(thread)
    return str(getattr(owner, "__module__", "")).startswith("concurrent.futures")


def _open_files() -> list[Any]:
    """Return the file objects. gc leaves out those that were frozen before the fork, which are all the rank's."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if io.IOBase.__base__ in kind.__mro__}
    return [value for value in objects if type(value) in kinds]
