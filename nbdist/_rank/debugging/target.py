"""Stops a rank for the notebook's graphical debugger, and answers that debugger's requests."""

from __future__ import annotations

import contextlib
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType

from nbdist._guard.guard import Guard
from nbdist._process import borrowed_frames, stack_copies
from nbdist._process.background import POLL_SECONDS, THREAD_NAME
from nbdist._protocol import debugging as dbg
from nbdist._protocol import hosts
from nbdist._protocol.facts import Snapshot, cell_file
from nbdist._protocol.requests import Code, Refusal
from nbdist._rank.debugging.sources import Sources
from nbdist._rank.debugging.tracer import Tracer
from nbdist._rank.debugging.variables import Inspector
from nbdist._rank.uplink import Uplink
from nbdist._training import main_thread

SECONDS_UNTIL_ABANDONED = 30.0
_SECONDS_FOR_THE_GPU = 0.3
_COMMUNICATES = "the debugger runs code on one rank, so it may not communicate"
_QUESTIONS_THAT_RUN_NO_CODE = (dbg.ListScope, dbg.ListChildren, dbg.ReadFile)
_MOVED_ON = Refusal("The rank has moved on.")


class Target:
    def __init__(self, guard: Guard, uplink: Uplink, snapshot: Callable[[], Snapshot]) -> None:
        self._guard = guard
        self._uplink = uplink
        self._snapshot = snapshot
        self._sources = Sources()
        self._tracer = Tracer(self._sources, self._stop, uplink.notice)
        self._main = threading.get_ident()
        self._settings: dbg.Settings | None = None
        self._traced_settings: dbg.Settings | None = None
        self._last_heard = 0.0
        self._cell = 0
        """The cell that is running, or 0."""
        self._visit = 0
        """Goes up whenever the rank stops or moves on, so that a request about an earlier stack can be refused."""
        self._stopped: dbg.Position | None = None
        self._waits_at: object = None
        self._inbox: queue.SimpleQueue[dbg.Ask | dbg.Move] = queue.SimpleQueue()
        self._answers: dict[int, object] = {}
        self._inspectors: dict[int, Inspector] = {}
        """By visit, for a rank that runs or waits. Only the main thread drops them: see `borrowed_frames`."""

    @contextlib.contextmanager
    def running(self, cell: int, code: Code) -> Iterator[None]:
        """Debug the cell that runs within the block, if the notebook's debugger is on."""
        setup = code.debugging if isinstance(code.debugging, dbg.CellSetup) else None
        if setup:
            self._sources.add_cell(cell_file(code.label, cell), setup.text)
        self._adopt(setup.settings if setup else None)
        paused_cell = self._cell
        self._cell = cell
        self._traced_settings = None
        self._tracer.reset()
        try:
            self.update_tracing()
            yield
        finally:
            self._cell = paused_cell
            self._traced_settings = None
            self._visit += 1
            self._tracer.reset()
            self.update_tracing()

    def update_tracing(self, frame: FrameType | None = None) -> None:
        """Turn tracing on or off, on the main thread. A rank pays for it only while it has a breakpoint or a step."""
        for visit in list(self._inspectors):
            if visit != self._visit:
                del self._inspectors[visit]
        if self._uplink.prompt:
            return
        settings = self._settings
        tracer = self._tracer
        has_stops = settings and (settings.breakpoints or tracer.movement != "continue")
        if not (self._cell and has_stops):
            tracer.uninstall()
            return
        is_new = settings is not self._traced_settings
        self._traced_settings = settings
        other = None if tracer.is_installed else sys.gettrace()
        if other is None:
            tracer.install()
        elif is_new and not _is_ours(other):
            self._notice_in_background("Breakpoints are ignored while another tool, such as a profiler, traces a rank.")
        if is_new:
            self._sources.warn_of_other_files(self._notice_in_background)

    def _notice_in_background(self, text: str) -> None:
        """Send a notice from another thread, since `call_soon` may have interrupted this one in mid-message."""
        threading.Thread(target=self._uplink.notice, args=(text,), name=THREAD_NAME, daemon=True).start()

    def answer(self, request: dbg.Request) -> object:
        """On the control thread."""
        if isinstance(request, dbg.Poll):
            return self._poll(request)
        if not self._belongs_to(request.owner):
            return _MOVED_ON
        self._last_heard = time.monotonic()
        match request:
            case dbg.Move():
                self._move(request)
            case dbg.Ask():
                return self._ask(request)
            case dbg.Disconnect():
                self._adopt(None)
                main_thread.call_soon(self.update_tracing)
        return None

    def _belongs_to(self, owner: str) -> bool:
        settings = self._settings
        return settings is not None and settings.owner == owner

    @property
    def _is_abandoned(self) -> bool:
        return time.monotonic() - self._last_heard > SECONDS_UNTIL_ABANDONED

    def _adopt(self, settings: dbg.Settings | None) -> None:
        """Follow these settings, unless newer ones have come from their owner. None turns the debugger off."""
        known = self._settings
        is_stale = settings and known and settings.owner == known.owner and settings.version <= known.version
        if not is_stale:
            self._sources.set_breakpoints(settings.breakpoints if settings else ())
            self._settings = settings
        if settings is None:
            self._tracer.movement = "continue"
        self._last_heard = time.monotonic()

    def _poll(self, request: dbg.Poll) -> dbg.Polled:
        if request.settings and (self._settings is None or self._belongs_to(request.owner) or self._is_abandoned):
            self._adopt(request.settings)
        settings = self._settings
        if settings is None or settings.owner != request.owner:
            return dbg.Polled(0, None)
        self._last_heard = time.monotonic()
        if not self._cell:
            return dbg.Polled(settings.version, None)
        main_thread.call_soon(self.update_tracing)
        if stopped := self._stopped:
            return dbg.Polled(settings.version, stopped)
        if request.locate:
            return dbg.Polled(settings.version, self._locate())
        return dbg.Polled(settings.version, dbg.Position("running", self._cell, self._visit))

    def _locate(self) -> dbg.Position:
        """Say where a rank is that has not stopped: it runs, or waits in an operation."""
        snapshot = self._snapshot()
        stack = tuple(map(self._sources.describe, self._main_stack()))
        blocking = next((op for op in snapshot.pending if op.waiter is not None), None)
        waits_at = None if snapshot.free or blocking is None else (blocking.channel, blocking.seq, stack)
        if waits_at != self._waits_at:
            self._waits_at = waits_at
            self._visit += 1
        if blocking and waits_at:
            return dbg.Position("waiting", self._cell, self._visit, stack, blocking.name)
        return dbg.Position("running", self._cell, self._visit, stack)

    def _main_stack(self) -> list[FrameType]:
        return self._tracer.stack(borrowed_frames.keep(stack_copies.innermost(self._main)))

    def _move(self, request: dbg.Move) -> None:
        if stopped := self._stopped:
            if request.movement != "pause" and request.visits.get(self._uplink.rank) == stopped.visit:
                self._stopped = None
                self._inbox.put(request)
        elif self._cell and (request.movement == "continue" or self._tracer.movement == "continue"):
            self._tracer.movement = request.movement
            main_thread.call_soon(self.update_tracing)

    def _ask(self, request: dbg.Ask) -> object:
        """Return the answer, or None while it is being worked out. The notebook asks again until it has one."""
        if request.id not in self._answers:
            refusal = self._begin_answer(request)
            if refusal is not None:
                return refusal
        if self._answers[request.id] is None:
            return None
        return self._answers.pop(request.id)

    def _begin_answer(self, request: dbg.Ask) -> Refusal | None:
        stopped = self._stopped
        visit = stopped.visit if stopped else self._visit
        if request.visit != visit:
            return _MOVED_ON
        if not (stopped or isinstance(request.question, _QUESTIONS_THAT_RUN_NO_CODE)):
            return Refusal(f"Rank {self._uplink.rank} has not stopped, so it cannot run code.")
        self._answers[request.id] = None
        if stopped:
            self._inbox.put(request)
            return None
        if visit not in self._inspectors:
            self._inspectors[visit] = Inspector(self._main_stack())
        arguments = (request, self._inspectors[visit])
        threading.Thread(target=self._compute_answer, args=arguments, name=THREAD_NAME, daemon=True).start()
        return None

    def _compute_answer(self, request: dbg.Ask, inspector: Inspector) -> None:
        answer: object = Refusal("It was interrupted.")
        try:
            with self._guard.refusing_operations(_COMMUNICATES):
                answer = inspector.answer(request.question, self._gpu_is_busy())
        except (Exception, SystemExit) as error:
            answer = Refusal(traceback.format_exception_only(error)[-1].strip())
        finally:
            self._answers[request.id] = answer

    def _gpu_is_busy(self) -> bool:
        """Whether the GPU still waits in a collective, as for one that a stopped peer has yet to join."""
        gpu = self._guard.gpu
        deadline = time.monotonic() + _SECONDS_FOR_THE_GPU
        while gpu and gpu.launches():
            if time.monotonic() > deadline:
                return True
            gpu.refresh(every_launch=True)
            time.sleep(0.001)
        return False

    def _stop(self, frame: FrameType, reason: str) -> None:
        """Hold the main thread until the user moves on. The stop button's KeyboardInterrupt passes through."""
        uplink = self._uplink
        stack = self._tracer.stack(frame)
        if uplink.prompt or uplink.outside_cells or not self._cell:
            return
        movement: dbg.Movement = "continue"
        self._visit += 1
        try:
            uplink.prompt = "debugger"
            uplink.outside_cells = True
            uplink.send(hosts.Prompt(uplink.rank, "", dbg.PROMPT_KIND))
            self._inbox = queue.SimpleQueue()
            self._stopped = dbg.Position(
                "stopped", self._cell, self._visit, tuple(map(self._sources.describe, stack)), reason
            )
            movement = self._serve(Inspector(stack))
        finally:
            self._stopped = None
            self._visit += 1
            uplink.prompt = ""
            uplink.outside_cells = False
            self._tracer.resume(frame, movement)
            uplink.send(hosts.PromptClosed(uplink.rank))
        self.update_tracing()

    def _serve(self, inspector: Inspector) -> dbg.Movement:
        """Answer questions until the user moves on, and return how."""
        while self._settings:
            try:
                request = self._inbox.get(timeout=POLL_SECONDS)
            except queue.Empty:
                if self._is_abandoned:
                    self._adopt(None)
                    self._uplink.notice("The notebook's debugger no longer answers, so the ranks go on.")
                continue
            if isinstance(request, dbg.Move):
                return request.movement
            self._compute_answer(request, inspector)
            self._last_heard = time.monotonic()  # the user's code may have starved the control thread
        return "continue"


def _is_ours(trace_function: object) -> bool:
    """Whether this is a method of one of nbdist's own tracers, such as pdb's or a pause's."""
    owner = getattr(trace_function, "__self__", None)
    return type(owner).__module__.startswith("nbdist.")
