"""Passes the ranks' questions to the user one at a time, and lets the user move between stopped ranks."""

from __future__ import annotations

import re

from nbdist._coordinator.job import Job
from nbdist._coordinator.members import Member
from nbdist._coordinator.pool import Pool
from nbdist._protocol import requests as rq
from nbdist._protocol.clients import Question
from nbdist._protocol.debugging import PROMPT_KIND
from nbdist._protocol.ranks import name_ranks

_SECONDS_FOR_OTHERS_TO_STOP = 0.3
_SECONDS_FOR_A_STEP = 1.0
_CONTINUE = ("c", "cont", "continue")
_QUIT = ("q", "quit", "quit()", "exit", "exit()")


class Prompts:
    def __init__(self, pool: Pool, job: Job) -> None:
        self._pool = pool
        self._job = job
        self.closed = False
        """The cell is being stopped: a new input box would outlive it."""
        self._question: Question | None = None
        self._current: Member | None = None
        self._hold_until: float | None = None
        self._explained = False

    @property
    def waiting(self) -> list[Member]:
        return [m for m in self._pool.members if m.prompt and m.running in (None, self._job.cell)]

    @property
    def _asking(self) -> list[Member]:
        """A rank that the graphical debugger has stopped waits for the user too, but has no question."""
        return [member for member in self.waiting if member.prompt and member.prompt.kind != PROMPT_KIND]

    def serve(self) -> None:
        """Called now and then by the cell's job."""
        if self.closed:
            return
        question = self._question
        member = self._current
        if question and member:
            if member.prompt and question.id not in self._job.answers:
                return
            self._question = None
            if member.prompt:
                self._take_answer(member, self._job.answers.pop(question.id))
                self._pool.checkpoint()  # or a successor would take the prompt for unanswered
        waiting = self._asking
        if not waiting:
            return
        if self._hold_until is None:
            self._hold_until = self._pool.now + _SECONDS_FOR_OTHERS_TO_STOP
        everyone_is_here = all(member.prompt or member.running != self._job.cell for member in self._pool.members)
        if self._current in waiting or everyone_is_here or self._pool.now > self._hold_until:
            self._current = self._current if self._current and self._current in waiting else waiting[0]
            self._ask(self._current)

    def _ask(self, member: Member) -> None:
        assert member.prompt is not None
        text = f"[{member.rank}] {member.prompt.text}"
        if member.prompt.kind == "debugger":
            text = f"(rank {member.rank}) pdb> "
            stopped = self._in_debugger()
            if len(stopped) > 1 and not self._explained:
                self._explained = True
                names = name_ranks(stopped)
                self._job.listener.note(
                    f"Stopped on {names}. `rank N` switches rank, and `continue all` (or `ca`) resumes them all."
                )
        self._question = Question(self._pool.loop.new_id(), text, member.prompt.kind == "password")
        self._job.listener.publish(self._question)

    def _take_answer(self, member: Member, text: str | None) -> None:
        if text is None:
            for stopped in self._asking:
                self._answer(stopped, None)
        elif member.rank in self._in_debugger():
            self._take_command(member, text)
        else:
            self._answer(member, text)
            self._hold_until = None

    def _take_command(self, member: Member, command: str) -> None:
        stopped = self._in_debugger()
        words = " ".join(command.split())
        self._hold_until = None if words in _CONTINUE else self._pool.now + _SECONDS_FOR_A_STEP
        if switch := re.fullmatch(r"rank (\d+)", words):
            self._current = stopped.get(int(switch[1]), member)
            if int(switch[1]) not in stopped:
                self._job.listener.note(f"Rank {switch[1]} is not in the debugger; {name_ranks(stopped, 'is', 'are')}.")
        elif words in ("ca", "continue all", "c all", *_QUIT):
            self._hold_until = None
            for other in stopped.values():
                self._answer(other, "quit" if words in _QUIT else "continue")
        else:
            self._answer(member, command)

    def _in_debugger(self) -> dict[int, Member]:
        return {member.rank: member for member in self.waiting if member.prompt and member.prompt.kind == "debugger"}

    def _answer(self, member: Member, text: str | None) -> None:
        member.prompt = None
        self._pool.tell([member], rq.Answer(text))
