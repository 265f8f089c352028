"""Imports torch's compiler in the supervisor, for the ranks that it forks from then on.

Every optimizer imports the compiler, which takes each rank about as long as importing torch does.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from nbdist._process import log
from nbdist._process.environment import set_environment
from nbdist._torch.compiler_config import import_compiler


class _ServingHook:
    """An import hook that finds nothing. It lets the supervisor do its work between two modules."""

    def __init__(self, serve: Callable[[], None]) -> None:
        self.error: Exception | None = None
        """The supervisor's own, which must not pass for a failure of the import."""
        self._serve = serve
        self._is_serving = False

    def find_spec(self, *_: object, **__: object) -> None:
        if self._is_serving or self.error:
            return
        self._is_serving = True
        try:
            self._serve()
        except Exception as error:
            self.error = error
        finally:
            self._is_serving = False


def preload(serve: Callable[[], None]) -> None:
    """Import the compiler. `serve` is called every few milliseconds meanwhile, and must not fork."""
    environment = dict(os.environ)
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # any other way of counting GPUs makes CUDA unusable in forks
    hook = _ServingHook(serve)
    sys.meta_path.insert(0, hook)
    with log.swallowing("import torch's compiler"):  # a rank that needs it raises the same, where the user sees it
        import_compiler()
    sys.meta_path.remove(hook)
    set_environment(environment)
    if hook.error:
        raise hook.error
