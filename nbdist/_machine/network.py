"""This machine's network interfaces, and connections that its operating system keeps watch on."""

from __future__ import annotations

import ipaddress
import math
import socket
import struct
import sys

import psutil

from nbdist._protocol.hosts import Interface

_TCP_INFO = struct.Struct("56xI")  # up to tcpi_last_ack_recv, in milliseconds
_MAX_PROBES = 127
_LONGEST_SECONDS = 2_000_000  # TCP_USER_TIMEOUT takes milliseconds in 31 bits


def list_interfaces() -> tuple[Interface, ...]:
    """List the interfaces that are up, each with its first IPv4 address: the one that gloo would use."""
    try:
        addresses = psutil.net_if_addrs()
        states = psutil.net_if_stats()
    except OSError:  # some sandboxes refuse, and a pool on one host needs no interfaces
        return ()
    found = []
    for name, entries in addresses.items():
        first = next((entry for entry in entries if entry.family == socket.AF_INET), None)
        if first and name in states and states[name].isup:
            network = ipaddress.ip_network(f"{first.address}/{first.netmask or 32}", strict=False)
            found.append(Interface(name, first.address, str(network), states[name].speed))
    return tuple(found)


def own_addresses() -> set[str]:
    """Return every IPv4 address of this machine."""
    try:
        interfaces = psutil.net_if_addrs().values()
    except OSError:  # as above
        return set()
    return {entry.address for entries in interfaces for entry in entries if entry.family == socket.AF_INET}


def keep_watch(connection: socket.socket, seconds: float) -> None:
    """Probe the peer every second, and fail the connection after this long without an answer.

    The peer's operating system answers, so a process that is busy or stopped there makes no difference.
    """
    seconds = min(seconds, _LONGEST_SECONDS)
    interval = 1 if sys.platform == "linux" else math.ceil(seconds / _MAX_PROBES)
    settings = {"TCP_KEEPIDLE": 1, "TCP_KEEPALIVE": 1, "TCP_KEEPINTVL": interval}
    settings["TCP_KEEPCNT"] = min(_MAX_PROBES, math.ceil(seconds / interval))
    settings["TCP_USER_TIMEOUT"] = math.ceil(seconds * 1000)  # on Linux, overrides the count
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in settings.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def seconds_unanswered(connection: socket.socket) -> float | None:
    """Return the seconds since the peer last answered a probe, or None where the operating system does not tell."""
    if sys.platform != "linux":
        return None
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    return _TCP_INFO.unpack(info)[0] / 1000 if len(info) == _TCP_INFO.size else None
