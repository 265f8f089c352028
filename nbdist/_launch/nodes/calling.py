"""Calls a job's leader, or says why that is not possible."""

from __future__ import annotations

import socket

from nbdist._launch.nodes import secret
from nbdist._launch.nodes.channel import Client, HandshakeFailed, Keys
from nbdist._launch.nodes.rendezvous import Rendezvous, StartFailed

_SECONDS_TO_CONNECT = 3.0
_SECONDS_TO_GREET = 6.0
_FIRST_BYTE_OF_ZEROMQ = b"\xff"  # https://rfc.zeromq.org/spec/37/: a server sends its signature unasked


class NotYet(Exception):
    """The leader cannot be reached now, but may be later. The text says why."""


def call(rendezvous: Rendezvous, keys: Keys, seconds_of_outage: float) -> Client:
    """Return a channel to the leader. Raises `NotYet`, or `StartFailed` where waiting would not help."""
    for _ in range(2):  # the first failure may be that of a leader that was just closing
        address = _find_server(rendezvous)
        try:
            return Client(address, rendezvous.port, keys, seconds_of_outage)
        except HandshakeFailed:
            continue
    raise StartFailed(
        f"the job at {rendezvous.endpoint} has another secret than {socket.gethostname()}. Without a shared home "
        f"folder, each node makes its own. {secret.ADVICE}. If that job is another user's, change "
        f"{rendezvous.port_option}"
    )


def _find_server(rendezvous: Rendezvous) -> str:
    """Return the address at which ZeroMQ listens. ZeroMQ itself would try for ever, and never say what is wrong."""
    try:
        with socket.socket(socket.AF_INET) as connection:
            address = socket.gethostbyname(rendezvous.host)
            connection.settimeout(_SECONDS_TO_CONNECT)
            connection.connect((address, rendezvous.port))
            if connection.getsockname() == connection.getpeername():  # TCP may connect a free local port to itself
                raise ConnectionRefusedError
            first_byte = _read_first_byte(connection)
    except socket.gaierror:
        raise NotYet(f"the name {rendezvous.host} does not resolve") from None
    except ConnectionError:
        hint = ""
        if rendezvous.is_on_loopback:
            hint = ", which is this machine's own address"
        elif rendezvous.number and rendezvous.names_this_machine():
            hint = ", which is this machine, so rank 0 must be started here too"
        raise NotYet(f"nothing listens at {rendezvous.endpoint}{hint}") from None
    except OSError as error:
        raise NotYet(f"{rendezvous.endpoint} cannot be reached ({error.strerror or 'no answer'})") from None
    if first_byte == b"":  # as a proxy does, before the service behind it is up
        raise NotYet(f"{rendezvous.endpoint} closes the connection at once")
    if first_byte != _FIRST_BYTE_OF_ZEROMQ:
        raise StartFailed(
            f"port {rendezvous.port} on {rendezvous.host} is in use by another program, such as torchrun. "
            f"End that, or give every node another {rendezvous.port_option}"
        )
    return address


def _read_first_byte(connection: socket.socket) -> bytes | None:
    """None if the server stays silent."""
    connection.settimeout(_SECONDS_TO_GREET)
    try:
        return connection.recv(1)
    except TimeoutError:
        return None
