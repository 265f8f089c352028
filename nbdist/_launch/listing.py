"""A launcher's entry in the registry, from its start to its end. Kept pools have one, and so has `nbdist run`."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import subprocess
import threading

from nbdist._errors import OptionError
from nbdist._launch import registry, slurm_jobs
from nbdist._launch.interpreter import own_command
from nbdist._launch.launchers import present
from nbdist._launch.options import Options
from nbdist._machine.network import list_interfaces
from nbdist._protocol.launcher import Setup

_log = logging.getLogger(__name__)


class Listing:
    def __init__(self, setup: Setup, address: str) -> None:
        """Claim a kept pool's name, or raise an `OptionError`."""
        options: Options = setup.options
        route = setup.notebook.route if setup.notebook else None
        slurm = slurm_jobs.enclosing_job(os.environ)
        self.entry: registry.KeptPool | None = None
        self._is_wanted = bool(options.keep or options.script_layout)
        self._needs_a_gateway = route is None and bool(slurm or len(options.batch_nodes) > 1)
        self._unlisted = registry.KeptPool(options.keep or "", address, os.getpid(), slurm=slurm)
        self._lock = threading.Lock()
        self._has_ended = False
        if options.keep:
            self.entry = dataclasses.replace(self._unlisted, route=route)
            registry.claim(self.entry)

    def complete(self) -> None:
        """List a job, and open the way from other machines. Neither may delay the pool, or keep it from running."""
        if self._is_wanted:
            threading.Thread(target=self._complete, daemon=True).start()

    def withdraw(self, why_ended: str) -> None:
        """Only for a kept pool does the reason stay, for the user who comes back to it."""
        with self._lock, contextlib.suppress(OSError, OptionError):
            self._has_ended = True
            if self.entry:
                registry.release(self.entry, why_ended if self.entry.is_kept else "")

    def _complete(self) -> None:
        try:
            entry = self.entry or self._unlisted
            if self._needs_a_gateway:
                addresses = tuple(each.address for each in list_interfaces() if not each.is_loopback)
                entry = dataclasses.replace(entry, port=self._open_gateway(entry.address), addresses=addresses)
            with self._lock:
                if self._has_ended or entry is self.entry:
                    return
                if self.entry:
                    registry.update(entry)
                    self.entry = entry
                else:
                    self.entry = registry.claim_for_a_job(entry)
        except (OptionError, OSError):
            _log.exception("the pool could not be listed, so nobody can attach to it")

    def _open_gateway(self, address: str) -> int:
        """Return its port, or 0 if it has failed and logged why. It ends with this process."""
        command = own_command("nbdist._launch.gateway", address)
        self._gateway = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        with present(self._gateway.stdout) as lines:
            return next((int(line) for line in lines if line.strip().isdigit()), 0)
