"""A pool as a notebook, a terminal or a program sees it: one of its coordinator's clients."""

from nbdist._client.recorder import CellResult
from nbdist._client.session import Session

__all__ = ["CellResult", "Session"]
