"""Interactive multi-GPU PyTorch. In a notebook, begin with `%load_ext nbdist`; in a program, with `nbdist.start`."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

from nbdist._errors import (
    DistributedError,
    HangError,
    Interrupted,
    OptionError,
    RankDiedError,
    RankError,
    StartupError,
    VerificationError,
)
from nbdist._protocol.report import Report
from nbdist._version import VERSION as __version__

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from nbdist._client import CellResult, Session
    from nbdist._launch.options import Options

__all__ = [
    "CellResult",
    "DistributedError",
    "HangError",
    "Interrupted",
    "OptionError",
    "RankDiedError",
    "RankError",
    "Report",
    "Session",
    "StartupError",
    "VerificationError",
    "__version__",
    "attach",
    "current",
    "load_ipython_extension",
    "start",
    "unload_ipython_extension",
]

# The supervisor imports this package too, so all that only a notebook needs is imported on first use.


def start(
    num_processes: int | None = None, *, quiet: bool = False, allow_rerun: bool = False, **options: Any
) -> Session:
    """Start a pool of ranks, with the options of `%dist_init` as keywords: see docs/reference.md.

    The ranks' output is shown as it happens, unless `quiet`. With `keep="NAME"`, a running pool of that name is joined.
    What could replace its variables is then refused, unless `allow_rerun`.
    """
    from nbdist._launch.options import Options

    return _open(Options(num_processes, **options), quiet, allow_rerun)


def attach(name: str | None = None, *, quiet: bool = False, allow_rerun: bool = False) -> Session:
    """Join a pool that was started with `keep`, and show what nobody has seen of it, unless `quiet`.

    In a notebook, the first request that could replace its variables stops Run All, unless `allow_rerun`.
    """
    return _open(name, quiet, allow_rerun)


def _open(pool: Options | str | None, quiet: bool, allow_rerun: bool) -> Session:
    from nbdist._client import Session
    from nbdist._protocol.listener import Listener
    from nbdist._views import new_listener

    def listen() -> Listener:
        return new_listener(send_to_widget=lambda rank, message: session.send_to_widget(rank, message))

    session: Session = Session(pool, Listener if quiet else listen, allow_rerun)
    return session


def current() -> Session | None:
    """The session that the magics use, if one is running."""
    if "nbdist._extension" not in sys.modules:
        return None
    from nbdist._extension import current_session

    return current_session()


def load_ipython_extension(shell: InteractiveShell) -> None:
    from nbdist._extension import load

    load(shell)


def unload_ipython_extension(shell: InteractiveShell) -> None:
    from nbdist._extension import unload

    unload(shell)


def __getattr__(name: str) -> Any:
    if name in ("CellResult", "Session"):
        return getattr(importlib.import_module("nbdist._client"), name)
    raise AttributeError(f"module 'nbdist' has no attribute {name!r}")
