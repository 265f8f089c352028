"""Tells the user what nbdist cannot promise on this rank: because of a patch, a subscriber, or an untested torch."""

from __future__ import annotations

from collections.abc import Callable

import torch

from nbdist._process import events
from nbdist._torch import patches, table, versions


class OwnFailures:
    def __init__(self, notice: Callable[[str], None]) -> None:
        self._notice = notice
        self._told: set[str] = set()

    def tell_of_new_ones(self) -> None:
        """Show each notice once in the rank's life."""
        notices = [*table.describe_losses(patches.failed()), *list(events.failures.values())]
        if not versions.is_tested(torch.__version__):
            notices.append(versions.describe_untested(torch.__version__))
        for text in notices:
            if text not in self._told:
                self._told.add(text)
                self._notice(text)
