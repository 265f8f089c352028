"""The guard's side of a healing: gives up the old process groups, and builds new ones behind the same objects."""

from __future__ import annotations

import time

import torch.distributed as dist

from nbdist._guard import generations, tap
from nbdist._guard.guard import Guard
from nbdist._process import log
from nbdist._process.background import discard, poll
from nbdist._protocol.requests import Repair
from nbdist._torch import group_creation, process_groups

_SECONDS_TO_DRAIN = 0.1


class Rebuilder:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._is_tapped = False
        self.problem = ""
        """Why the guard had to be turned off, if it was."""

    def start_recording(self) -> None:
        """Lead torch's operations through the guard, or else turn the guard off."""
        try:
            self._tap()
        except Exception as error:  # this version of torch has moved something that the tap needs
            log.logger.exception("Could not tap torch's operations")
            self._guard.recording = False
            self.problem = f"{type(error).__name__}: {error}"
        # Torch's checks at that level block where nbdist cannot free them.
        if dist.get_debug_level() == dist.DebugLevel.DETAIL:
            dist.set_debug_level(dist.DebugLevel.INFO)

    def release(self) -> None:
        """Abort the old groups. What they left unfinished can be read until `discard`."""
        self._tap()  # without the guard, the tap only leads old group objects to the new backends
        self._drain()
        self._guard.release().result()
        self._guard.has_raised = True

    def discard(self) -> None:
        """Drop all that is left of the old groups."""
        closing = self._guard.closing
        self._guard.unfinished = []
        self._guard.closing = []
        discard(closing)
        process_groups.forget_open_batches()

    def build(self, request: Repair) -> None:
        assert request.generation is not None
        group_creation.refuse_torchcomms()
        generations.build(self._guard, request.generation, request.groups)
        process_groups.set_group_count(request.group_count)

    def _tap(self) -> None:
        if not self._is_tapped:
            tap.install(self._guard)
            self._is_tapped = True

    def _drain(self) -> None:
        """Let transfers finish, briefly. Closing a connection in the middle of one can strand a thread of gloo's."""
        deadline = time.monotonic() + (0 if self._guard.released else _SECONDS_TO_DRAIN)
        moving = [record for record in self._guard.journal.pending if record.group and record.polled]

        def is_over() -> bool:
            return time.monotonic() > deadline or all(record.transport.completed(record) for record in moving)

        poll(is_over, lambda: None)
