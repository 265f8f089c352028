"""What the supervisor imports before it forks, so that its children need not each do the same work."""

from __future__ import annotations

import contextlib
import importlib

_WITHOUT_TORCH = (
    "nbdist._host.controller",
    # An engine imports these as it starts.
    "IPython.core.oinspect",
    "IPython.core.completerlib",
    "IPython.core.logger",
    "IPython.extensions.storemagic",
    "tornado.platform.asyncio",
    "importlib.readers",
)
_WITH_TORCH = ("nbdist._host.ledger", "nbdist._host.store", "nbdist._rank.service")


def load(with_torch: bool) -> None:
    """Import what the children need.

    Without torch, NumPy stays out too: it also reads variables such as OMP_NUM_THREADS as it is imported.
    """
    from nbdist._rank import engine

    engine.leave_out_debugpy()
    for module in _WITHOUT_TORCH:
        importlib.import_module(module)
    if with_torch:
        from nbdist._torch import c10d_operators

        for module in _WITH_TORCH:
            importlib.import_module(module)
        with contextlib.suppress(AttributeError):  # if torch has moved a private API, each rank reports it
            c10d_operators.operators()
