"""Lets a rank outlast a SIGTERM that has gone to every process, so that a cell with --save-every can save once more."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from nbdist._protocol.hosts import FILE_OF_A_TERMINATED_HOST

_SECONDS_FOR_THE_SUPERVISOR = 1.0
_SECONDS_BETWEEN_LOOKS = 0.02


class _Handler(partial[None]):
    """A type of its own tells this handler from any of the user's."""


@contextlib.contextmanager
def outlasting_sigterm(scratch: Path) -> Iterator[None]:
    """Within the block, SIGTERM ends the rank only if its supervisor has had none. A handler of the user's stays."""
    if signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    outlast_sigterm(scratch)
    try:
        yield
    finally:
        _remove_handler()


def outlast_sigterm(scratch: Path) -> None:
    """From now on, SIGTERM ends this process only if the host's supervisor has had none."""
    signal.signal(signal.SIGTERM, _Handler(_on_sigterm, scratch / FILE_OF_A_TERMINATED_HOST))


def _on_sigterm(sign: Path, *_: object) -> None:
    deadline = time.monotonic() + _SECONDS_FOR_THE_SUPERVISOR
    while not sign.exists():
        if time.monotonic() > deadline:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def _remove_handler() -> None:
    if isinstance(signal.getsignal(signal.SIGTERM), _Handler):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_remove_handler)  # multiprocessing ends its workers with SIGTERM
