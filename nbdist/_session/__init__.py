"""A pool's life: starting it, running one cell, healing it."""

from nbdist._session.recorder import CellResult
from nbdist._session.session import Session

__all__ = ["CellResult", "Session"]
