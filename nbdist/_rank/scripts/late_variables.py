"""Notices the environment variables that a script of `%dist_run` sets too late.

The script may set them in good time for torchrun, but a pool's rank has long imported torch and taken its GPU.
"""

from __future__ import annotations

import builtins
import contextlib
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from nbdist._errors import OptionError

_CHOOSES_GPUS = re.compile(r"\w+_VISIBLE_DEVICES|CUDA_DEVICE_ORDER")
_READ_BY_INIT_PROCESS_GROUP = {"MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE"}


class LateVariables:
    def __init__(self, notice: Callable[[str], None]) -> None:
        self._notice = notice
        self._of_the_pool = dict(os.environ)
        self._has_gpu: bool = torch.cuda.is_initialized()
        self._has_checked = False
        self._pid = os.getpid()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Check at the script's first `import torch`, which no finder sees, since the module is there already."""
        stock_import = builtins.__import__

        def watched_import(name: str, *arguments: Any, **named: Any) -> Any:
            if name.partition(".")[0] == "torch" and not self._has_checked:
                stop_watching()
                self.check()
            return stock_import(name, *arguments, **named)

        def stop_watching() -> None:
            if builtins.__import__ is watched_import:
                builtins.__import__ = stock_import

        builtins.__import__ = watched_import
        try:
            yield
        finally:
            stop_watching()
            self._tell_of_changes()

    def check(self) -> None:
        """Raise if the script wants other GPUs than the rank has, and tell of any other change."""
        names = self._changes_of_gpus()
        if names and self._has_gpu and os.getpid() == self._pid:
            self._has_checked = True
            self._has_gpu = False  # the error says it all
            value = os.environ.get(names[0])
            change = f"removes {names[0]}" if value is None else f"sets {names[0]}={value}"
            raise OptionError(
                f"the script {change}, but the pool's ranks have their GPUs already, and it would run on those. "
                "Choose the GPUs with %dist_init -g and leave that line out, or start the script with `nbdist run`"
            )
        self._tell_of_changes()

    def _tell_of_changes(self) -> None:
        if not self._has_checked:
            names = self._changes()
        elif self._has_gpu:  # under torchrun the GPUs can be chosen after the import too
            names = self._changes_of_gpus()
        else:
            names = []
        self._has_checked = True
        if names:
            self._notice(
                f"The script sets {', '.join(names)}, but the pool's ranks have imported torch already. Whatever "
                "torch, CUDA or NumPy read only as they start has no effect. To apply it, start the pool with "
                f"%dist_init --env {names[0]}=VALUE, or the script with `nbdist run`."
            )

    def _changes(self) -> list[str]:
        names = (self._of_the_pool.keys() | os.environ.keys()) - _READ_BY_INIT_PROCESS_GROUP
        return sorted(name for name in names if os.environ.get(name) != self._of_the_pool.get(name))

    def _changes_of_gpus(self) -> list[str]:
        return [name for name in self._changes() if _CHOOSES_GPUS.fullmatch(name)]
