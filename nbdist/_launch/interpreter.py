"""The command that runs one of nbdist's modules in a new process of this interpreter."""

from __future__ import annotations

import sys
from pathlib import Path

IMPORT_ROOT = str(Path(__file__).parents[2])
"""The folder that holds nbdist. A child needs it if this process found nbdist through a change to `sys.path`."""


def own_command(module: str, *arguments: object) -> list[str]:
    """Return the command that calls the module's `main` with these arguments.

    The working folder is taken off the path, where `-c` puts it, since a user's random.py would shadow the real one.
    """
    path = f"import sys; sys.path[:] = [*filter(None, sys.path), {IMPORT_ROOT!r}]"
    return [sys.executable, "-c", f"{path}; from {module} import main; main(*{arguments!r})"]
