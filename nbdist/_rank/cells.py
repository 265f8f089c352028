"""Runs one cell at a time, stops it on request, and tells what state it is in."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Collection
from types import CodeType, FrameType
from typing import Any

from nbdist._guard.backends.nccl.evidence import Evidence
from nbdist._guard.guard import Guard
from nbdist._process import borrowed_frames, stack_copies
from nbdist._process.background import POLL_SECONDS, BackgroundCall
from nbdist._process.frames import stack_of, walk
from nbdist._protocol import hosts
from nbdist._protocol.facts import Failure, Frame, OutsideWait, Snapshot, TensorInfo, Timeline
from nbdist._protocol.requests import Code, Hold, ListTensors, Observe, Resume, RunCell
from nbdist._protocol.scripts import Script
from nbdist._protocol.training import Progress
from nbdist._rank.clues.collector import Collector
from nbdist._rank.evidence import agents, failing_tensors, failures
from nbdist._rank.evidence.blocked_reads import BlockedReads
from nbdist._rank.evidence.outside_waits import OutsideWaits
from nbdist._rank.evidence.timelines import Timelines
from nbdist._rank.own_failures import OwnFailures
from nbdist._rank.uplink import Uplink
from nbdist._rank.with_blocks import WithBlocks
from nbdist._torch import autocast, ddp, process_groups
from nbdist._training import events
from nbdist._training.pausing import paused_run
from nbdist._training.steps import Steps
from nbdist._training.watching import Watcher

Work = Callable[[RunCell], Awaitable[Any]]


class Cells:
    def __init__(
        self,
        guard: Guard,
        uplink: Uplink,
        namespace: dict[str, Any],
        steps: Steps,
        outside_waits: OutsideWaits,
        clues: Collector,
        own_failures: OwnFailures,
        timelines: Timelines,
    ) -> None:
        self.cell = 0
        self.last_failure: tuple[int, BaseException] | None = None
        self.last_failure_of_code: tuple[int, BaseException] | None = None
        """The user's last failure, for %dist_debug. Only these two tracebacks are kept, since each pins tensors."""
        self.has_exited = False
        """A script has ended as its process would have, so the threads that it left count for nothing."""
        self.is_pausing = False
        self.watcher: Watcher | None = None
        self._paused_stack: tuple[Frame, ...] = ()
        self._paused_depth = 0
        """The number of frames that belong to a paused cell, and not to the one that runs inside it."""
        self._guard = guard
        self._gpu = Evidence(guard.gpu) if guard.gpu else None
        self._reads = BlockedReads(guard.gpu) if guard.gpu else None
        self._uplink = uplink
        self._namespace = namespace
        self._steps = steps
        self._outside_waits = outside_waits
        self._clues = clues
        self._held_cell = 0
        self._loop = asyncio.get_running_loop()
        self._our_threads = {thread.ident for thread in threading.enumerate()}
        self._main = threading.get_ident()
        self._pid = os.getpid()
        self._task: asyncio.Task[Any] | None = None
        self._runners = {Cells._stoppable.__code__}
        """SIGINT raises only while one of these functions is on the stack."""
        self._stop_cell = 0
        self._got_sigint = False
        self._with_blocks = WithBlocks()
        self._half_reduced = False
        self._operations_before = 0
        self._autocasts_before = 0
        self._timelines = timelines
        self._own_failures = own_failures
        signal.signal(signal.SIGINT, self._on_sigint)
        self._report_unraisable = sys.unraisablehook
        sys.unraisablehook = self._on_unraisable

    @property
    def is_running(self) -> bool:
        return self._task is not None

    async def run(self, request: RunCell, work: Work, afterwards: Callable[[bool], None]) -> None:
        if request.cell <= self.cell:
            return  # sent again, because the controller died
        try:
            value, failure = await self._run(request, work, afterwards)
            self._end(failure, value)
        except BaseException as error:  # a fault of nbdist's own, after which the coordinator would wait for good
            self.cell = request.cell
            self._task = None
            self._guard.broken = True
            text = "".join(traceback.format_exception(error, limit=-4)).encode(errors="replace").decode()
            failure = Failure("InternalError", f"nbdist itself failed on this rank. Please report it.\n{text}")
            snapshot = Snapshot(self._uplink.rank, self.cell, self._guard.journal.version + 1, broken=True)
            self._guard.journal.version += 1
            self._uplink.send(hosts.Ended(self._uplink.rank, self.cell, failure, snapshot, None))

    async def _run(
        self, request: RunCell, work: Work, afterwards: Callable[[bool], None]
    ) -> tuple[Any, Failure | None]:
        signal.signal(signal.SIGINT, self._on_sigint)  # Lightning, for one, leaves it ignored
        self._uplink.begin_cell()
        self._prepare(request)
        task = asyncio.ensure_future(self._stoppable(request, work))
        self._begin(request, task)
        try:
            value, error = await task
        except (asyncio.CancelledError, KeyboardInterrupt):
            value = None
            error = KeyboardInterrupt()
        return value, self._conclude(request, error, afterwards)

    def adopt(self, request: RunCell, task: asyncio.Task[Any], runner: CodeType, threads: Collection[int]) -> None:
        """Take on a script that is running already, inside the function `runner`, and has started these threads."""
        self._runners.add(runner)
        self._our_threads.difference_update(threads)
        self._prepare(request)
        self._begin(request, task)

    def end_adopted(self, request: RunCell, error: BaseException | None, afterwards: Callable[[bool], None]) -> None:
        self._end(self._conclude(request, error, afterwards), None)

    def _prepare(self, request: RunCell) -> None:
        self._operations_before = self._guard.journal.total
        self._autocasts_before = autocast.open_blocks()
        self._timelines.begin(_is_the_users(request))
        self._steps.begin_cell(request.cell)
        self._clues.begin_cell()
        events.cell_begins.emit()
        watched = request.work.watch if isinstance(request.work, Code) else ()
        self.watcher = Watcher(watched, self._namespace, self._guard) if watched else None
        if self.watcher:
            at_risk = "--watch may lack points"
            events.until_the_cell_ends(events.backward.subscribe(self.watcher.before_backward, at_risk))
            events.until_the_cell_ends(events.after_step.subscribe(self.watcher.after_step, at_risk))

    def _conclude(
        self, request: RunCell, error: BaseException | None, afterwards: Callable[[bool], None]
    ) -> Failure | None:
        self._uplink.interrupt_is_due = False
        self._with_blocks.forget()
        self._steps.safe_points.end_hold()
        events.cancel_the_cells_subscriptions()
        if self.watcher and self.watcher.samples_by_time and error is None:
            self.watcher.sample_now(None)
        failure = self._record_failure(error, isinstance(request.work, Code)) if error is not None else None
        afterwards(error is not None)
        events.cell_ends.emit(error)
        self._half_reduced = ddp.half_reduced()
        self._clues.end_cell(error, self._half_reduced)
        self._timelines.end()
        self._own_failures.tell_of_new_ones()
        return failure

    def _begin(self, request: RunCell, task: asyncio.Task[Any] | None) -> None:
        process_groups.set_group_count(max(process_groups.group_count(), request.group_count))
        self._half_reduced = self.has_exited = self._got_sigint = False
        if self._held_cell == request.cell:
            self._steps.safe_points.hold({}, blocked=False)
        self._task = task
        self.cell = request.cell  # after the task, so that no snapshot shows this cell as begun and over

    def pause(self, frame: FrameType, remark: str) -> Callable[[RunCell], None]:
        """Tell the coordinator that the cell has ended. The returned function resumes it as a new cell."""
        task = self._task
        handler = signal.signal(signal.SIGINT, self._on_sigint)
        operations_before = self._operations_before
        watcher = self.watcher
        self._paused_stack = stack_of(frame)
        self._paused_depth = len(list(traceback.walk_stack(frame)))
        self._task = None
        self._timelines.pause()
        resume_steps = self._steps.set_aside()
        self._end(None, remark)

        def resume(request: RunCell) -> None:
            self._operations_before = operations_before
            self.watcher = watcher
            self._timelines.resume()
            resume_steps(request.cell)
            self._paused_stack = ()
            self._paused_depth = 0
            self._guard.journal.version += 1
            self._begin(request, task)
            signal.signal(signal.SIGINT, handler)
            if self._stop_cell == request.cell or request.work == Resume(stop=True):
                self._stop_cell = request.cell
                raise KeyboardInterrupt

        return resume

    def _end(self, failure: Failure | None, value: Any) -> None:
        self._task = None
        self._guard.journal.version += 1
        self._uplink.send(hosts.Ended(self._uplink.rank, self.cell, failure, self.snapshot(), value))

    async def _stoppable(self, request: RunCell, work: Work) -> tuple[Any, BaseException | None]:
        """SIGINT raises only while this frame is on the stack."""
        try:
            if self._stop_cell == request.cell:
                raise KeyboardInterrupt
            with paused_run.running_a_cell() if _is_the_users(request) else contextlib.nullcontext():
                value = await self._in_this_process(work(request))
            self._guard.finish_cell()
            return value, None
        except BaseException as error:
            return None, error

    async def _in_this_process(self, work: Awaitable[Any]) -> Any:
        """A child of os.fork() that reaches the end of the cell must end there, and not go on as the rank."""
        status = 0
        try:
            return await work
        except BaseException as error:
            code = error.code if isinstance(error, SystemExit) else None
            status = code if isinstance(code, int) else 1
            if os.getpid() != self._pid and not isinstance(code, int):
                traceback.print_exc()
            raise
        finally:
            if os.getpid() != self._pid:
                sys.stdout.flush()
                os._exit(status)

    def _record_failure(self, error: BaseException, is_of_code: bool) -> Failure:
        induced = ""
        if self._stop_cell == self.cell or (self._got_sigint and isinstance(error, KeyboardInterrupt)):
            induced = "interrupted"
        elif failures.was_released(error):
            induced = "released"
        failure = failures.describe(error, induced)
        failures.clear_frames_if_out_of_memory(error)
        if autocast.open_blocks() > self._autocasts_before:
            failures.clear_frames(error)  # the traceback may hold a generator that has yielded inside the block
        earlier = [each[1] for each in (self.last_failure, self.last_failure_of_code) if each]
        self.last_failure = (self.cell, error)
        if is_of_code:
            self.last_failure_of_code = self.last_failure
        for each in earlier:
            if each is not error and not (self.last_failure_of_code and each is self.last_failure_of_code[1]):
                failures.clear_frames(each)
        return failure

    def interrupt(self, cell: int) -> None:
        self._stop_cell = cell
        if self.cell == cell and self._task is not None:
            signal.pthread_kill(self._main, signal.SIGINT)

    def hold(self, request: Hold) -> Progress:
        self._held_cell = request.cell
        if self._steps.cell != request.cell:
            return Progress()
        if watcher := self.watcher:
            watcher.end_if_overdue(is_stopping=True)
        return self._steps.safe_points.hold(request.limits, blocked=self._task is not None and not self.snapshot().free)

    def _on_sigint(self, number: int, frame: FrameType | None) -> None:
        stack = walk(frame)
        codes = [entry.f_code for entry in stack]
        if Cells._on_unraisable.__code__ in codes and self._stop_cell == self.cell:
            self._interrupt_again()
            return
        self._got_sigint = True
        depth = len(stack) - self._paused_depth
        is_in_the_cell = not self._runners.isdisjoint(codes[1:depth])
        if is_in_the_cell and os.getpid() == self._pid and self._with_blocks.should_put_off(stack[:depth]):
            self._put_the_interrupt_off()
            return
        self._steps.safe_points.end_hold()
        if not is_in_the_cell:
            if self._task is not None:  # the cell awaits something
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)
        elif Uplink.exchange.__code__ in codes:
            self._uplink.interrupt_is_due = True
        else:
            raise KeyboardInterrupt

    def _on_unraisable(self, unraisable: sys.UnraisableHookArgs) -> None:
        """Python drops an interrupt that lands in a finalizer, and the rank would then take a step alone."""
        if unraisable.exc_type is KeyboardInterrupt and self._stop_cell == self.cell and os.getpid() == self._pid:
            self._put_the_interrupt_off()
        else:
            self._report_unraisable(unraisable)

    def _put_the_interrupt_off(self) -> None:
        """Interrupt again in a moment, and let no step begin meanwhile."""
        self._steps.safe_points.hold({}, blocked=False)
        self._interrupt_again()

    def _interrupt_again(self) -> None:
        cell = self.cell

        def interrupt() -> None:
            time.sleep(POLL_SECONDS)  # for the main thread to get to a better place
            if self.cell == cell:
                self.interrupt(cell)

        BackgroundCall(interrupt)

    def snapshot(self, request: Observe | None = None) -> Snapshot:
        """Describe the rank for the diagnosis, from any thread. The cell goes on meanwhile."""
        journal = self._guard.journal
        version = journal.version
        cell = self.cell
        task = self._task
        is_running = task is not None

        posted, pending, recent = journal.evidence(self._guard.generation_began, request or Observe())
        queued, stalled_behind = self._gpu.collect(posted) if self._gpu else ((), ())
        if self._reads:
            queued = self._reads.with_waiters(queued, version)
        pending = (*queued, *pending)

        frames = stack_copies.innermost_frames()
        blocked = {op.waiter: frames.get(op.waiter) for op in pending if op.waiter}
        blocked |= agents.callers_of_backward(frames, blocked)
        main = frames.get(self._main)
        main_is_blocked = self._main in blocked or (bool(blocked) and agents.joins_a_thread(main, blocked))
        others = agents.live_agents(frames, self._our_threads, blocked)
        if not is_running:
            others += agents.live_tasks(self._loop)

        is_unblocked = is_running and not main_is_blocked
        is_at_work = is_unblocked and not stalled_behind
        may_wait_outside = is_unblocked and not self._uplink.prompt
        has_moved = version != journal.version  # a rank whose journal has changed meanwhile is not stuck
        return Snapshot(
            rank=self._uplink.rank,
            cell=cell,
            version=version,
            free=has_moved or is_unblocked,
            agents=() if self.has_exited else tuple(others),
            posted=posted,
            uncounted=journal.channels.are_reported_in_part,
            pending=pending,
            stalled_behind=stalled_behind if is_running and not has_moved else (),
            network_failed=bool(queued) and self._guard.nccl_has_failed(),
            recent=recent,
            stack=self._stack(task, main),
            outside_wait=self._outside_wait(main) if may_wait_outside else None,
            prompt=self._uplink.prompt,
            broken=self._guard.broken or journal.ends_in_void,
            half_reduced=self._half_reduced,
            clues=self._clues.collect(version, pending, main, is_at_work),
            group_count=process_groups.group_count(),
            steps=self._steps.pace.count,
            steps_per_second=self._steps.pace.steps_per_second,
            curves=self.watcher.curves() if self.watcher else (),
            has_communicated=journal.total > self._operations_before,
            is_pausing=self.is_pausing,
            is_paused=bool(self._paused_depth),
        )

    def _outside_wait(self, main: FrameType | None) -> OutsideWait | None:
        wait = self._outside_waits.look(main)
        watcher = self.watcher
        if wait and watcher and (expression := watcher.under_way):
            return dataclasses.replace(wait, what=f"{wait.what}, in `--watch {expression}`")
        return wait

    def _stack(self, task: asyncio.Task[Any] | None, main: FrameType | None) -> tuple[Frame, ...]:
        """Return where the cell is: paused, running on the main thread, or waiting in an `await`."""
        if task is None:
            return self._paused_stack
        return stack_of(main, self._paused_depth) or _awaiting_stack(task)

    def tensors(self, request: ListTensors) -> tuple[TensorInfo, ...]:
        """Describe this rank's counterparts of the tensors on a peer's failing line."""
        stack = None
        if self._task:
            innermost = borrowed_frames.keep(stack_copies.innermost(self._main))
            stack = list(traceback.walk_stack(innermost))[::-1]
        return failing_tensors.counterparts(request, stack, self._namespace)

    def timeline(self) -> Timeline:
        return self._timelines.timeline()


def _awaiting_stack(task: asyncio.Task[Any]) -> tuple[Frame, ...]:
    stack: tuple[Frame, ...] = ()
    coroutine: Any = task.get_coro()
    while getattr(coroutine, "cr_frame", None) and not coroutine.cr_running:
        stack += stack_of(coroutine.cr_frame)
        coroutine = coroutine.cr_await
    return stack


def _is_the_users(request: RunCell) -> bool:
    """Whether the cell is the user's code, and not a pull, a diff, a save or a refill."""
    return isinstance(request.work, (Code, Script))
