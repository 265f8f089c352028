"""Keeps a debugger of this process out of the processes that nbdist starts."""

from __future__ import annotations

import contextlib
import sys
from typing import Any


def undebugged() -> contextlib.AbstractContextManager[Any]:
    """pydevd rewrites the command of a Python child, which then waits for a front end that never attaches to it."""
    skip = getattr(sys.modules.get("pydevd"), "skip_subprocess_arg_patch", contextlib.nullcontext)
    return skip()
