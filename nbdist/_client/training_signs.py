"""Guesses whether a pool will make an optimizer. A wrong guess only costs a second or two."""

from __future__ import annotations

import os
import re

_SIGNS = re.compile(rb"\boptim\b|DistributedDataParallel|\bfsdp\b|Trainer\b")
_BYTES_READ = 4 << 20


def file_trains(path: str) -> bool:
    try:
        if not os.path.isfile(path):  # reading a pipe would take a script from its interpreter
            return False
        with open(path, "rb") as file:
            return bool(_SIGNS.search(file.read(_BYTES_READ)))
    except OSError:
        return False


def notebook_trains() -> bool:
    """Of the notebook as it was last saved. Jupyter's server gives a kernel its path."""
    return file_trains(os.environ.get("JPY_SESSION_NAME", ""))
