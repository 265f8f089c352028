"""Lets the user's clients on other machines, such as a login node, reach a launcher's Unix socket without ssh.

It is a process of its own, so that a flood on its port cannot use up the launcher's descriptors.
"""

from __future__ import annotations

import os
import signal
import socket
import sys
from typing import NoReturn

from nbdist._errors import OptionError
from nbdist._launch.nodes import channel, secret, tunnel


def main(address: str) -> NoReturn:
    """Print the port, and serve until standard input closes."""
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):  # a scheduler signals every process
        signal.signal(number, signal.SIG_IGN)

    def dial() -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(address)
        except OSError:
            connection.close()
            raise
        return connection

    try:
        server = tunnel.serve("*", channel.Keys(secret.read_home_secret()), dial)
    except (OptionError, OSError) as error:
        sys.exit(f"Other machines cannot attach to this pool: {error}")
    try:
        print(server.port, flush=True)
        sys.stdin.read()
    finally:
        os._exit(0)
