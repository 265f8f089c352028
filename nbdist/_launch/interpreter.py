"""The command that runs one of nbdist's modules in a new process of this interpreter."""

from __future__ import annotations

import sys
from pathlib import Path


def own_command(module: str, *arguments: object) -> list[str]:
    """It calls the module's `main`.

    `-c` puts the working folder first on the path, where a user's random.py would break the standard library.
    And this process may have found nbdist through a change to its own path.
    """
    path = f"import sys; sys.path[:] = [*filter(None, sys.path), {str(Path(__file__).parents[2])!r}]"
    return [sys.executable, "-c", f"{path}; from {module} import main; main(*{arguments!r})"]
