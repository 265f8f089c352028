"""Lightning's Trainer, whose counts of steps nbdist does not mend."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from nbdist._training.models.adapters.base import Adapter
from nbdist._training.values.finder import Found


class Lightning(Adapter):
    name = "Lightning"

    def cannot_check(self, found: Found) -> Iterator[tuple[Any, str]]:
        for trainer in found.with_base("Trainer"):
            if "fit_loop" in getattr(trainer, "__dict__", ()) and trainer.interrupted:
                yield trainer, "a Lightning Trainer that was cut short: its counts may be apart, so make a new one"
