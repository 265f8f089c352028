"""The supervisor's end of its link to the launcher: standard input and output."""

from __future__ import annotations

import os
import time
from typing import cast

from nbdist._protocol.hosts import Command, SupervisorEvent
from nbdist._transport import wire
from nbdist._transport.seal import Seal


class Link:
    def __init__(self, sealed: bool) -> None:
        # From here on a stray print cannot reach the launcher, nor a stray read take a command.
        self.commands = os.dup(0)
        self.events = os.dup(1)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        self.last_sent = time.monotonic()
        self.is_closed = False
        self._unread = b""
        self._seal = Seal(server=True) if sealed else None
        while self._seal and not self._seal.ready:
            self.read()
            if self.is_closed:
                raise BrokenPipeError
            self._write(self._seal.greet())

    def read(self) -> list[Command]:
        """The commands that have arrived."""
        data = os.read(self.commands, 1 << 16)
        if not data:
            self.close()
        *whole, self._unread = (self._unread + data).split(b"\n")
        lines = [line + b"\n" for line in whole]
        if self._seal:
            lines = [inner for line in lines for inner in self._seal.unwrap(line)]
        received = (wire.from_line(line) for line in lines)
        return [cast(Command, command) for command in received if command is not None]

    def tell(self, event: SupervisorEvent) -> None:
        self.send(wire.to_line(event))

    def send(self, line: bytes) -> None:
        self._write(self._seal.wrap(line) if self._seal else line)
        self.last_sent = time.monotonic()

    def close(self) -> None:
        """Drop all that is sent from now on. Called from a signal handler, this also ends a write that blocks."""
        self.is_closed = True
        with open(os.devnull, "w") as nothing:
            os.dup2(nothing.fileno(), self.events, inheritable=False)

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(self.events, rest) :]
            except BrokenPipeError:
                self.close()
