"""Runs a command, and ends it soon after standard input has closed: `python tether.py SECONDS COMMAND…`.

Without it ssh and srun would outlive a killed kernel while the network is down, and salloc would stay in the queue.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import sys

_SECONDS_TO_OBEY_SIGTERM = 1.0
# macOS's poll() forgets a wait for POLLHUP as soon as data arrives, so there it is renewed now and then.
_MILLISECONDS_PER_POLL = None if sys.platform == "linux" else 250


def tethered(command: list[str], grace: float) -> list[str]:
    return [sys.executable, "-I", "-S", __file__, str(grace), *command]


def main(grace: float, command: list[str]) -> int:
    ended, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    child = subprocess.Popen(command, start_new_session=True)
    poller = select.poll()
    poller.register(0, select.POLLHUP)
    poller.register(ended, select.POLLIN)
    while child.poll() is None and 0 not in (ready := dict(poller.poll(_MILLISECONDS_PER_POLL))):
        if ready:
            os.read(ended, 64)
    for seconds, number in ((grace, signal.SIGTERM), (_SECONDS_TO_OBEY_SIGTERM, signal.SIGKILL)):
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(seconds)
            break
        os.killpg(child.pid, number)  # a jump host's ssh goes with it
    status = child.wait()
    return 128 - status if status < 0 else status


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1]), sys.argv[2:]))
