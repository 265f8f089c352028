"""The supervisor imports this before it forks, so that its children need not each do the same work."""

import contextlib
import importlib

from nbdist._guard import internals
from nbdist._host import controller, ledger, store
from nbdist._rank import engine, service

__all__ = ["controller", "engine", "ledger", "service", "store"]

engine.leave_out_debugpy()
with contextlib.suppress(AttributeError):  # if torch has moved a private API, each rank reports it
    internals.distributed_operators()
for _module in (
    *("IPython.core.oinspect", "IPython.core.completerlib", "IPython.core.logger", "IPython.extensions.storemagic"),
    *("tornado.platform.asyncio", "importlib.readers"),
):
    importlib.import_module(_module)  # an engine imports these as it starts
