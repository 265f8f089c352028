"""The debug log of a pool: its transitions, and whatever went wrong inside nbdist's own processes."""

from __future__ import annotations

import logging
import logging.handlers
import os
import re
import time
from pathlib import Path

import psutil

LOGS_KEPT = 50
_MAX_BYTES = 5_000_000


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "nbdist")


def log_folder() -> Path:
    return state_folder() / "logs"


def make_log_folder() -> Path:
    state_folder().mkdir(0o700, parents=True, exist_ok=True)
    log_folder().mkdir(0o700, exist_ok=True)
    return log_folder()


def new_log(name: str | None) -> Path:
    """Removes the oldest logs of pools that have ended. Raises OSError where the folder cannot be written."""
    folder = make_log_folder()
    for old in sorted(folder.glob("*.log*"), key=_last_written)[:-LOGS_KEPT]:
        if not any(psutil.pid_exists(int(pid)) for pid in re.findall(r"-(\d{1,8})\.log", old.name)):
            old.unlink(missing_ok=True)
    path = folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{name or 'pool'}-{os.getpid()}.log"
    path.touch(0o600)
    return path


def write_to(path: str) -> None:
    handler = logging.handlers.RotatingFileHandler(path, maxBytes=_MAX_BYTES, backupCount=1, encoding="utf-8")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s [%(process)d] %(message)s", handlers=[handler])


def _last_written(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except FileNotFoundError:  # another pool has just removed it
        return 0.0
