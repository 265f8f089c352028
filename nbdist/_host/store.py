"""The pool's TCPStore. It has a process of its own, so that any rank may die."""

from __future__ import annotations

import os
import signal
from collections.abc import Mapping

from torch.distributed import TCPStore


def main(listeners: Mapping[str, int], address: str, port: int) -> None:
    """Serve on the socket that the supervisor has bound, until the process is ended."""
    os.environ["RES_OPTIONS"] = "attempts:0"  # for all its threads: see _guard/resolver.py
    store = TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listeners["store"])
    while store:  # it serves on threads of its own, for as long as it is referenced
        signal.pause()
