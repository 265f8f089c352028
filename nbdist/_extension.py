"""Puts the magics and their hooks into a shell, and takes every one out again."""

from __future__ import annotations

import contextlib
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics

from nbdist._client import Session
from nbdist._magics import debugging
from nbdist._magics.assistance import Assistance
from nbdist._magics.cells import CellMagics
from nbdist._magics.inspecting import InspectingMagics
from nbdist._magics.live import LiveMagics
from nbdist._magics.nbdistributed import NbdistributedMagics
from nbdist._magics.notebook import NBDist
from nbdist._magics.pool import PoolMagics
from nbdist._magics.profiling import ProfilingMagics
from nbdist._magics.recovery import RecoveryMagics
from nbdist._magics.routing import Router
from nbdist._magics.scripts import ScriptMagics
from nbdist._magics.showing import ShowingMagics
from nbdist._magics.variables import VariableMagics
from nbdist._magics.verifying import VerifyingMagics
from nbdist._tools.magics import ToolMagics

_GROUPS = (
    PoolMagics,
    CellMagics,
    LiveMagics,
    ScriptMagics,
    VariableMagics,
    RecoveryMagics,
    InspectingMagics,
    ProfilingMagics,
    ShowingMagics,
    VerifyingMagics,
    ToolMagics,
    NbdistributedMagics,
)
_loaded: dict[InteractiveShell, tuple[NBDist, contextlib.ExitStack]] = {}


def load(shell: InteractiveShell) -> None:
    if shell in _loaded:
        return
    notebook, undo = NBDist(shell), contextlib.ExitStack()
    _loaded[shell] = notebook, undo
    for magics in (notebook, *(group(notebook) for group in _GROUPS)):
        shell.register_magics(magics)
        undo.callback(_unregister, shell, magics)
        if isinstance(magics, ToolMagics):
            magics.install(undo)
    router = Router(notebook)
    shell.input_transformers_cleanup.append(router)
    undo.callback(shell.input_transformers_cleanup.remove, router)
    Assistance(notebook, router).install(undo)
    undo.callback(notebook.close_views)
    undo.callback(notebook.close)
    debugging.install(notebook, undo)  # last, so that stopped ranks are let go before a kept pool is left


def unload(shell: InteractiveShell) -> None:
    if shell in _loaded:
        _loaded.pop(shell)[1].close()


def current_session() -> Session | None:
    shell = get_ipython()
    return _loaded[shell][0].session if shell in _loaded else None


def _unregister(shell: InteractiveShell, magics: Magics) -> None:
    manager = shell.magics_manager
    assert manager is not None
    for kind, table in magics.magics.items():
        for name, function in table.items():
            if manager.magics[kind].get(name) == function:
                del manager.magics[kind][name]
    manager.registry.pop(type(magics).__name__, None)
    configurables: list[Any] = shell.configurables
    configurables.remove(magics)
