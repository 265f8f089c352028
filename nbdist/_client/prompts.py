"""Passes the ranks' questions to the user one at a time, and lets the user move between stopped ranks."""

from __future__ import annotations

import getpass
import re
import time
from typing import Any

from nbdist._client.job import Job
from nbdist._client.pool import Member, Pool
from nbdist._protocol import requests as rq
from nbdist._protocol.ranks import name_ranks

_SECONDS_FOR_OTHERS_TO_STOP = 0.3
_SECONDS_FOR_A_STEP = 1.0
_CONTINUE = ("c", "cont", "continue")
_QUIT = ("q", "quit", "exit")


class Prompts:
    def __init__(self, pool: Pool, job: Job[Any]) -> None:
        self._pool = pool
        self._job = job
        self.closed = False
        """The cell is being stopped: a new input box would outlive it."""
        self._asking = False
        self._current: Member | None = None
        self._hold_until: float | None = None
        self._explained = False

    @property
    def waiting(self) -> list[Member]:
        return [member for member in self._pool.members if member.prompt]

    def serve(self) -> None:
        """Called now and then by the cell's job."""
        if self._asking or self.closed or not (waiting := self.waiting):
            return
        if self._hold_until is None:
            self._hold_until = time.monotonic() + _SECONDS_FOR_OTHERS_TO_STOP
        everyone_is_here = all(member.prompt or member.running is None for member in self._pool.members)
        if self._current in waiting or everyone_is_here or time.monotonic() > self._hold_until:
            self._current = self._current if self._current in waiting else waiting[0]
            self._asking = True
            self._job.on_waiting_thread(self._ask)

    def _ask(self) -> None:
        member = self._current
        try:
            if member and member.prompt and not (self.closed or self._job.stop_requested):
                self._pool.listener.flush()
                self._converse(member, member.prompt.text, member.prompt.kind)
        except (NotImplementedError, EOFError, OSError):  # ipykernel raises the first when there is no input box
            for stopped in self.waiting:
                self._answer(stopped, None)
        except KeyboardInterrupt:
            self._job.stop()
        finally:
            self._asking = False

    def _converse(self, member: Member, text: str, kind: str) -> None:
        if kind != "debugger":
            self._answer(member, (getpass.getpass if kind == "password" else input)(f"[{member.rank}] {text}"))
            self._hold_until = None
            return
        stopped = self._in_debugger()
        if len(stopped) > 1 and not self._explained:
            self._explained = True
            names = name_ranks(stopped)
            self._pool.listener.note(
                f"Stopped on {names}. `rank N` switches rank, and `continue all` (or `ca`) resumes them all."
            )
        command = input(f"(rank {member.rank}) pdb> ")
        stopped, words = self._in_debugger(), " ".join(command.split())
        self._hold_until = None if words in _CONTINUE else time.monotonic() + _SECONDS_FOR_A_STEP
        if switch := re.fullmatch(r"rank (\d+)", words):
            self._current = stopped.get(int(switch[1]), member)
            if int(switch[1]) not in stopped:
                self._pool.listener.note(
                    f"Rank {switch[1]} is not in the debugger; {name_ranks(stopped, 'is', 'are')}."
                )
        elif words in ("ca", "continue all", "c all", *_QUIT):
            self._hold_until = None
            for other in stopped.values():
                self._answer(other, words if words in _QUIT else "continue")
        else:
            self._answer(member, command)

    def _in_debugger(self) -> dict[int, Member]:
        return {member.rank: member for member in self.waiting if member.prompt and member.prompt.kind == "debugger"}

    def _answer(self, member: Member, text: str | None) -> None:
        member.prompt = None
        self._pool.tell([member], rq.Answer(text))
