"""Holds the main thread between two steps, while the coordinator brings all ranks to the same one for a stop."""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping

import torch
from torch.nn.parallel import DistributedDataParallel

from nbdist._protocol.training import Progress, Site
from nbdist._training.events import Arguments, NamedArguments

_SECONDS_FOR_THE_REST_OF_A_STEP = 0.3  # such as zero_grad(), a counter, or the update of an average
_SECONDS_BETWEEN_POLLS = 0.002

Limits = Mapping[Site, int]
"""How many steps each of the user's lines may begin."""


class SafePoints:
    def __init__(self) -> None:
        self.begun: collections.Counter[Site] = collections.Counter()
        self._main = threading.get_ident()
        self._limits: Limits | None = None
        self._in_step = False
        self._held = False
        self._held_at: Site | None = None
        self._last_activity = 0.0

    def begin_cell(self) -> None:
        self.begun = collections.Counter()
        self._limits = None
        self._in_step = False
        self._last_activity = 0.0

    def hold(self, limits: Limits, blocked: bool) -> Progress:
        """Let the rank begin no step beyond these counts, and return where it is. The control thread calls this."""
        self._limits = limits
        in_step = self._in_step
        held = self._held
        held_at = self._held_at
        at_rest = time.monotonic() - self._last_activity > _SECONDS_FOR_THE_REST_OF_A_STEP
        return Progress(dict(self.begun), in_step and not held, held, held_at, at_rest, blocked)

    def end_hold(self) -> None:
        self._limits = None

    def before_step(self, site: Site) -> None:
        # This comes before the limits are read, so that `hold` either sees it or stops the step.
        self._in_step = True
        self._wait_while(site, lambda limits: self.begun[site] >= limits.get(site, 0))

    def after_step(self) -> None:
        self._last_activity = time.monotonic()
        self._in_step = False

    def before_forward(self, model: torch.nn.Module, arguments: Arguments, named: NamedArguments) -> None:
        """Hold before DDP's forward pass too, which is the only safe point of a loop that updates weights by hand."""
        is_training = isinstance(model, DistributedDataParallel) and torch.is_grad_enabled()
        if is_training and threading.get_ident() == self._main and not self._in_step:
            self._wait_while(None, self._has_reached_all)
            self._last_activity = time.monotonic()

    @contextlib.contextmanager
    def as_part_of_the_step(self) -> Iterator[None]:
        """Have a stop wait for this block, as it does for a step."""
        was_in_step = self._in_step
        self._in_step = True
        try:
            yield
        finally:
            self._last_activity = time.monotonic()
            self._in_step = was_in_step

    def _has_reached_all(self, limits: Limits) -> bool:
        return all(self.begun[site] >= limit for site, limit in limits.items())

    def _wait_while(self, site: Site | None, must_wait: Callable[[Limits], bool]) -> None:
        try:
            while (limits := self._limits) is not None and must_wait(limits):
                self._held_at = site
                self._held = True
                time.sleep(_SECONDS_BETWEEN_POLLS)
        finally:
            self._held = False
            self._held_at = None
