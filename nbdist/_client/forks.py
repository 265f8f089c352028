"""A fork of the kernel, such as a DataLoader worker, must not keep a pool alive after the kernel."""

from __future__ import annotations

import contextlib
import os
from typing import Protocol


class Closable(Protocol):
    def fileno(self) -> int: ...

    def close(self) -> None: ...


_links: set[Closable] = set()


def keep_from_forks(link: Closable) -> None:
    """Close this pipe or socket in every fork, since its other side ends only once all copies are closed."""
    _links.add(link)


def close(link: Closable) -> None:
    with contextlib.suppress(OSError):
        link.close()
    _links.discard(link)


def _drop_links() -> None:
    if _links:
        with open(os.devnull, "wb") as nothing:
            for link in _links:
                with contextlib.suppress(OSError, ValueError):
                    os.dup2(nothing.fileno(), link.fileno(), inheritable=False)


os.register_at_fork(after_in_child=_drop_links)
