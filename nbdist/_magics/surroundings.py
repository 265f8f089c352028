"""What the ranks follow of the notebook's process: its folder, environment and search path."""

from __future__ import annotations

from nbdist._session import Session


def describe(session: Session) -> object:
    return None
