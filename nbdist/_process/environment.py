"""This process's environment variables."""

from __future__ import annotations

import os
from collections.abc import Mapping


def set_environment(variables: Mapping[str, str]) -> None:
    """Make these the only variables. Those that stay are never unset meanwhile, since another thread may read them."""
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
