"""Imports torch's compiler in the supervisor, for the ranks that it forks from then on.

Every optimizer imports the compiler, which takes each rank about as long as importing torch does.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Callable


class _ServingHook:
    """An import hook that finds nothing. It lets the supervisor do its work between two modules."""

    def __init__(self, serve: Callable[[], None]) -> None:
        self.error: Exception | None = None
        """The supervisor's own, which must not pass for a failure of the import."""
        self._serve = serve
        self._is_serving = False

    def find_spec(self, *_: object, **__: object) -> None:
        if not (self._is_serving or self.error):
            self._is_serving = True
            try:
                self._serve()
            except Exception as error:
                self.error = error
            finally:
                self._is_serving = False


def preload(serve: Callable[[], None]) -> None:
    """`serve` is called every few milliseconds, and must not fork."""
    environment, hook = dict(os.environ), _ServingHook(serve)
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # any other way of counting GPUs makes CUDA unusable in forks
    sys.meta_path.insert(0, hook)
    with contextlib.suppress(Exception):  # a rank that needs it will raise the same, where the user can see it
        importlib.import_module("torch._dynamo")
    sys.meta_path.remove(hook)
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment)
    if hook.error:
        raise hook.error
