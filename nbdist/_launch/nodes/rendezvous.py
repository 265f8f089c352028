"""Where a job's nodes meet, and who this one is there."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
from dataclasses import dataclass
from pathlib import Path

from nbdist._machine import network
from nbdist._protocol.hosts import LOOPBACK
from nbdist._protocol.nodes import Hello

SECONDS_TO_THE_FIRST_NOTE = 5.0

_EVERY_ADDRESS = "0.0.0.0"
_MAX_SECONDS_BETWEEN_NOTES = 300.0


class StartFailed(Exception):
    """The nodes cannot begin the job together. The text says why, and what to do."""


@dataclass(frozen=True)
class Rendezvous:
    host: str
    port: int
    job: str
    size: int
    number: int | None
    """This node's rank. None under c10d, where the node that `host` names leads, and numbers the others."""
    seconds: float = 600.0
    """How long the nodes wait for each other. The default is torchrun's."""
    is_host: bool | None = None
    """Under c10d, whether this node leads, if the user has said so."""
    port_option: str = "--master-port"
    """How the user chooses another port."""

    @property
    def endpoint(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def is_on_loopback(self) -> bool:
        """Whether the user has named loopback. A machine's own name may resolve to it too, as on Debian."""
        with contextlib.suppress(ValueError):
            return ipaddress.ip_address(self.host).is_loopback
        return self.host == "localhost"

    @property
    def address_to_listen_on(self) -> str:
        if self.is_on_loopback:
            return LOOPBACK if self.host == "localhost" else self.host
        return _EVERY_ADDRESS

    def describe_place_of_waiting(self) -> str:
        """Say where this leader listens. A service may well forward the job's address to it, so that is no error."""
        if self.number is None or self.names_this_machine():
            return self.endpoint
        here = socket.gethostname()
        return (
            f"{here}:{self.port}, but the others call {self.host}, which is not this machine. Unless that forwards to "
            f"here, start rank 0 on {self.host}, or give all the address of {here}"
        )

    def may_lead(self) -> bool:
        """Whether this node leads, if it gets the port. The answer can change, once `host` resolves."""
        if self.number is not None:
            return self.number == 0
        return self.names_this_machine() if self.is_host is None else self.is_host

    def names_this_machine(self) -> bool:
        if self.host == socket.gethostname():
            return True
        try:
            address = socket.gethostbyname(self.host)
        except OSError:
            return False
        return address.startswith("127.") or address in network.own_addresses()


class Reminder:
    """Says when a wait is worth another line in the log: soon at first and after a change, and then ever less often."""

    def __init__(self, now: float) -> None:
        self._said = ""
        self._said_at = now
        self._pause = SECONDS_TO_THE_FIRST_NOTE

    def is_due(self, text: str, now: float) -> bool:
        pause = self._pause if text == self._said else SECONDS_TO_THE_FIRST_NOTE
        if now - self._said_at < pause:
            return False
        self._said = text
        self._said_at = now
        self._pause = min(4 * pause, _MAX_SECONDS_BETWEEN_NOTES)
        return True


def noun_for(hello: Hello) -> str:
    """What the job's commands are called in messages."""
    return "node" if hello.node.local_rank is None else "task"


def seconds_of_outage(host_timeout: float) -> float:
    """After how long a node that does not answer has gone for good. The coordinator has given it up by then."""
    return host_timeout + 1


def own_network() -> str:
    """Return a text that two processes have in common only if they share a loopback interface."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):  # only Linux has these, and only Linux has containers
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        parts.append(os.readlink("/proc/self/ns/net"))
    return " ".join(parts)


def own_files() -> str:
    """Return a text that two processes of one machine have in common only if they see the same files."""
    with contextlib.suppress(OSError):  # as above
        return os.readlink("/proc/self/ns/mnt")
    return ""
