"""The log of what a process on a host has swallowed. It never shows in the user's output."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

# Made directly, and so outside the tree of loggers that the user's code may configure or disable.
logger = logging.Logger("nbdist")
logger.addHandler(logging.NullHandler())


@contextlib.contextmanager
def swallowing(what: str) -> Iterator[None]:
    """Log an Exception that the block raises, and go on. `what` completes the sentence "Could not …"."""
    try:
        yield
    except Exception:
        logger.exception("Could not %s", what)
