"""The result of one check."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Verdict:
    status: Literal["ok", "warning", "failed"]
    finding: str
    fix: str = ""
