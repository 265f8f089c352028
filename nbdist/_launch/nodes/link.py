"""The launcher's link to a node of a batch job. It is a socket to the leading command, which passes all on."""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Callable

from nbdist._launch.launchers import HostLink
from nbdist._protocol import hosts
from nbdist._protocol.launcher import HostEvent, Loss
from nbdist._protocol.nodes import StopKeeper
from nbdist._transport.message_socket import MessageSocket


class NodeLink(HostLink):
    def __init__(self, name: str, descriptor: int) -> None:
        super().__init__(name)
        self._channel = MessageSocket(socket.socket(fileno=descriptor))

    def start(self, on_event: Callable[[HostEvent], None]) -> None:
        self._events = threading.Thread(target=self._read, args=(on_event,), name="nbdist-node-events", daemon=True)
        self._events.start()

    def send(self, command: hosts.Command) -> None:
        self._channel.send(command)

    def stop(self) -> None:
        self._channel.send(StopKeeper())

    def _abandon(self) -> None:
        self._channel.hang_up()

    def _read(self, on_event: Callable[[HostEvent], None]) -> None:
        loss = Loss(f"the command that connected {self.name} to the job has ended")
        with contextlib.closing(self._channel), contextlib.suppress(EOFError):
            while not isinstance(event := self._channel.receive(), Loss):
                on_event(event)
            loss = event
        on_event(loss)
