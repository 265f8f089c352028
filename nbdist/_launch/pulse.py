"""Runs a command, passes its input on, and adds a newline each second after the first line: `python pulse.py COMMAND…`.

The reader of the newlines can tell a cut link from a quiet one. A thread of the kernel would fall silent in a debugger.
"""

from __future__ import annotations

import contextlib
import os
import select
import subprocess
import sys
import threading
from typing import IO

_SECONDS_BETWEEN_PULSES = 1.0


def with_pulse(command: list[str]) -> list[str]:
    return [sys.executable, "-I", "-S", __file__, *command]


def main(command: list[str]) -> int:
    child = subprocess.Popen(command, stdin=subprocess.PIPE)
    threading.Thread(target=_feed, args=(child.stdin,), daemon=True).start()
    return child.wait()


def _feed(link: IO[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), link, open(0, "rb", buffering=0, closefd=False) as source:
        data = source.readline()
        while data:
            link.write(data)
            link.flush()
            data = os.read(0, 4096) if select.select([0], [], [], _SECONDS_BETWEEN_PULSES)[0] else b"\n"


if __name__ == "__main__":
    os._exit(main(sys.argv[1:]))
