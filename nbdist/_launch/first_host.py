"""What a notebook runs on the first host through ssh, when the launcher is to be there: `start`, and then `relay`."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import subprocess
import sys
import threading
from typing import NoReturn

from nbdist._errors import OptionError
from nbdist._launch import registry
from nbdist._launch.interpreter import own_command
from nbdist._launch.launchers import present
from nbdist._launch.options import Options
from nbdist._launch.ssh_logins import AGENT_PREFIX
from nbdist._protocol.launcher import NoPool, Relaying, Setup
from nbdist._transport import wire

KEEP = b"."
_CHUNK_BYTES = 1 << 18
_LONGEST_WAIT_SECONDS = 1e8


def start() -> None:
    """Start the launcher for the notebook. Unless kept, the pool ends when the notebook's pulse stops."""
    line = sys.stdin.buffer.readline()
    setup = wire.from_line(line)
    if not isinstance(setup, Setup):
        return
    try:
        obstacle: object = setup.options.keep and _running_pool(setup.options.keep)
    except OptionError as error:
        obstacle = error
    if obstacle:
        _answer(obstacle)
        return
    command = own_command("nbdist._launch.main")
    launcher = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
    with launcher, contextlib.suppress(BrokenPipeError), present(launcher.stdin) as link:
        link.write(line)
        link.flush()
        answer = present(launcher.stdout).read()
        os.write(1, answer)
        if wire.MARK not in answer:
            sys.exit(1)
        if _await_keep_request(setup.options, launcher):
            link.write(KEEP)


def _await_keep_request(options: Options, launcher: subprocess.Popen[bytes]) -> bool:
    """Whether to keep the pool. False once the notebook has gone or has been cut off for too long."""
    while select.select([0], [], [], min(options.orphan_timeout, _LONGEST_WAIT_SECONDS))[0]:
        heard = os.read(0, 4096)
        if KEEP in heard:
            return True
        if not heard or (launcher.poll() is not None and not options.keep):  # a kept pool's launcher has forked
            break
    return False


def relay(address: str, name: str | None, hostname: str | None) -> NoReturn:
    """Joins the standard streams to the launcher's socket, after a line that says whether there is one.

    `name` and `hostname` are those of a kept pool's entry.
    """
    connection = _connect(address)
    if connection is None:
        if hostname not in (None, socket.gethostname()):  # one name often stands for several login nodes
            sys.exit(f"This login has reached {socket.gethostname()}, and the pool was started on {hostname}.")
        try:
            _answer(NoPool(_find_ending(address, name) if name else ""))
        except OptionError as error:
            sys.exit(str(error))
        os._exit(0)
    agent = os.path.join(os.path.dirname(address), f"{AGENT_PREFIX}{os.getpid()}")
    with contextlib.suppress(KeyError, OSError):
        os.symlink(os.environ["SSH_AUTH_SOCK"], agent)
    _answer(Relaying())
    threading.Thread(target=_pass_input_on, args=(connection,), daemon=True).start()
    with contextlib.suppress(OSError), open(1, "wb", closefd=False) as output:
        while data := connection.recv(_CHUNK_BYTES):
            output.write(data)
            output.flush()
    with contextlib.suppress(OSError):
        os.unlink(agent)
    os._exit(0)


def _pass_input_on(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := os.read(0, _CHUNK_BYTES):
            connection.sendall(data)
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_WR)


def _connect(address: str) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    with contextlib.suppress(FileNotFoundError, ConnectionRefusedError, PermissionError):
        if os.stat(address).st_uid == os.getuid():  # the notebook unpickles what this socket sends
            connection.connect(address)
            return connection
    connection.close()
    return None


def _running_pool(name: str) -> registry.KeptPool | None:
    """Find a running pool of that name, as another notebook may have started. An ended one is forgotten."""
    entry = registry.read(name)
    if entry is None:
        return None
    if not entry.why_ended:
        if entry.hostname != socket.gethostname():
            raise OptionError(
                f"a pool named {name} was started on {entry.hostname}: end it there, or choose another name"
            )
        if connection := _connect(entry.address):
            connection.close()
            return entry
        registry.require_ended(entry)
    registry.release(entry)
    return None


def _find_ending(address: str, name: str) -> str:
    """Why the pool has ended. Empty if the user has shut it down. Raises if it may still be running."""
    entry = None
    with contextlib.suppress(OptionError):
        entry = registry.read(name)
    if entry is None or entry.address != address:
        return ""
    if not entry.why_ended:
        registry.require_ended(entry)
    return entry.why_ended or registry.VANISHED


def _answer(message: object) -> None:
    os.write(1, wire.to_line(message))
