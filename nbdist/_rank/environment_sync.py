"""Follows the notebook's folder, environment and search path. Each change applies once, so the rank's own ones stay."""

from __future__ import annotations

import importlib
import os
import re
import socket
import sys
from collections.abc import Callable, Collection

from nbdist._protocol.environment import Change, EnvironmentChanges

# These variables place a rank or keep it healable, so the notebook may not change them, even if the plan has none.
_RESERVED_VARIABLES = re.compile(
    r"\w+_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|\w+_SOCKET_IFNAME|SLURM_\w+|TORCHELASTIC_\w+"
    r"|TORCH_NCCL_(ASYNC_ERROR_HANDLING|BLOCKING_WAIT|ENABLE_MONITORING|DESYNC_DEBUG|DUMP_ON_TIMEOUT|RETHROW_\w+)"
)


class EnvironmentSync:
    def __init__(self, planned: Collection[str], notice: Callable[[str], None]) -> None:
        self._planned = planned
        self._notice = notice
        self._followed = 0

    def follow(self, environment: EnvironmentChanges) -> None:
        for change in environment.changes:
            if change.number > self._followed:
                self._apply(change)
                self._followed = change.number

    def _apply(self, change: Change) -> None:
        match change.kind, change.value:
            case "folder", str(folder):
                self._enter(folder)
            case "variable", value:
                self._set(change.name, value)
            case "path", place:
                self._place(change.name, place)
            case "notice", str(text):
                self._notice(text)

    def _enter(self, folder: str) -> None:
        try:
            os.chdir(folder)
        except OSError as error:
            self._notice(
                f"The ranks on {socket.gethostname()} cannot follow the notebook to {folder} ({error.strerror}). "
                "They stay where they were, and do not see the notebook's files."
            )
        importlib.invalidate_caches()  # for relative entries of sys.path

    def _set(self, name: str, value: str | None) -> None:
        if os.environ.get(name) == value:
            return
        if name in self._planned or _RESERVED_VARIABLES.fullmatch(name):
            self._notice(f"The ranks keep their own {name}, which is settled when the pool starts.")
        elif value is None:
            del os.environ[name]
        else:
            os.environ[name] = value

    def _place(self, entry: str, place: str | None) -> None:
        if place == "last" and entry in sys.path:
            return
        sys.path[:] = [other for other in sys.path if other != entry]
        if place is not None:
            sys.path.insert(0 if place == "first" else len(sys.path), entry)
            if not os.path.exists(entry or "."):
                self._notice(f"The notebook's sys.path has {entry}, which is missing on {socket.gethostname()}.")
        importlib.invalidate_caches()
