"""A rank's line to the coordinator, through its supervisor, which keeps it in order with what the rank prints."""

from __future__ import annotations

import contextlib
import ctypes
import os
import queue
import socket
import sys
import threading

from nbdist._process import log
from nbdist._process.background import POLL_SECONDS
from nbdist._protocol import hosts
from nbdist._transport import wire

_libc = ctypes.CDLL(None)


class NoInputError(RuntimeError):
    pass


class Uplink:
    def __init__(self, rank: int, descriptor: int) -> None:
        self.rank = rank
        self.prompt = ""
        self.outside_cells = False
        self.interrupt_is_due = False
        """Set by the SIGINT handler in place of raising, which would tear a message."""
        self._socket = socket.socket(fileno=descriptor)
        self._has_trained = False
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._answers: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def send(self, event: hosts.RankEvent) -> None:
        self._send_line(wire.to_line(event))

    def notice(self, text: str) -> None:
        self.send(hosts.Notice(self.rank, text))

    def begin_cell(self) -> None:
        self.interrupt_is_due = False
        self._send_line(hosts.CELL_BEGINS)

    def begin_script(self) -> None:
        """From now on the supervisor passes output on byte for byte, and signals to the rank's children too."""
        self._send_line(hosts.SCRIPT_BEGINS)

    def begin_exit(self) -> None:
        """Say that the script has failed, so that its exit handlers run without a signal, as under torchrun."""
        self._send_line(hosts.SCRIPT_EXITS)

    def end_script(self) -> None:
        """Say that nothing of the script is left to run, so that the supervisor may end the rank at once."""
        self._send_line(hosts.SCRIPT_ENDS)

    def note_training(self) -> None:
        """The supervisor then imports what training needs, for the ranks of a later restart."""
        if not self._has_trained:
            self._has_trained = True
            self._send_line(hosts.TRAINING_BEGINS)

    def ask(self, text: str, kind: str) -> str:
        """Ask in the notebook's input box."""
        if os.getpid() != self._pid:
            raise NoInputError("a child process of a rank, such as a DataLoader worker, cannot ask for input")
        if self.outside_cells:
            raise NoInputError("only a cell can ask for input")
        self._answers = queue.SimpleQueue()
        self.prompt = "debugger" if kind == "debugger" else "input"
        try:
            self.send(hosts.Prompt(self.rank, text, kind))
            while True:
                with contextlib.suppress(queue.Empty):
                    answer = self._answers.get(timeout=POLL_SECONDS)
                    break
        finally:
            self.prompt = ""
        if answer is None:
            what = "The debugger" if kind == "debugger" else "input()"
            raise NoInputError(f"{what} needs a front end that can ask for input, and this one cannot.")
        return answer

    def answer(self, text: str | None) -> None:
        self._answers.put(text)

    def _send_line(self, line: bytes) -> None:
        if os.getpid() == self._pid:  # a forked DataLoader worker has the socket too
            flush_output()
            self.exchange(line)
            if self.interrupt_is_due and threading.current_thread() is threading.main_thread():
                self.interrupt_is_due = False
                raise KeyboardInterrupt

    def exchange(self, line: bytes) -> None:
        with self._lock:
            self._socket.sendall(line)
            self._socket.recv(1)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__):
        with log.swallowing("flush a standard stream"):  # the user may have closed or replaced it
            stream.flush()  # type: ignore[union-attr]
    _libc.fflush(None)
