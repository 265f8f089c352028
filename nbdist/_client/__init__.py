"""A pool's life: starting it, running one cell, healing it."""

from nbdist._client.recorder import CellResult
from nbdist._client.session import Session

__all__ = ["CellResult", "Session"]
