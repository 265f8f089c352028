"""Finds a rank's agents: the threads, tasks and callbacks beside the cell that could still post an operation."""

from __future__ import annotations

import asyncio
import signal
import threading
from collections.abc import Collection, Mapping, Sequence
from multiprocessing.pool import ThreadPool
from types import CodeType, FrameType
from typing import Any

from nbdist._process import background, threads
from nbdist._process.frames import is_in, is_user_file, is_user_frame, walk
from nbdist._torch import autograd, rpc_agent, source_files

# Threads that libraries keep for themselves. Some are not daemons, and some wrap the user's objects.
_IDLE_FILES = ("tqdm/_monitor.py", "multiprocessing/queues.py")
_INFRASTRUCTURE = ("tornado", "zmq", "ipykernel", "ipyparallel", "asyncio")

Stack = Sequence[FrameType]
"""Frames, beginning with the innermost."""


def live_agents(
    frames: Mapping[int, FrameType], ours: Collection[int | None], blocked: Collection[int | None]
) -> list[str]:
    """Name the agents, given each thread's top frame. `ours` are the rank's own threads."""
    stacks = {ident: walk(top) for ident, top in frames.items() if ident not in blocked}
    known = {thread.ident: thread for thread in threading.enumerate()}
    agents = []
    for ident, thread in known.items():
        if ident in stacks and ident not in ours and _may_post(thread, stacks[ident]):
            agents.append(f"thread {thread.name}")

    in_backward = any(map(_waits_for_backward, frames.values()))
    for ident, stack in stacks.items():
        if ident == threads.main_thread_id():
            # Between cells it runs signal handlers and asyncio's callbacks.
            runs_callbacks = not _runs_a_cell(stack)
        else:
            # Native threads run the callbacks of torch's futures. The hooks of a backward pass count as its caller.
            runs_callbacks = ident not in known and not in_backward
        if runs_callbacks and _runs_code_that_communicates(stack):
            agents.append("a callback")

    if signal.getitimer(signal.ITIMER_REAL)[0] and callable(signal.getsignal(signal.SIGALRM)):
        agents.append("the handler of an alarm")
    if rpc_agent.is_running():
        agents.append("the RPC agent")
    return agents


def _runs_a_cell(stack: Stack) -> bool:
    return bool(_find(stack, "shell.py", "run_notebook_cell") or _find(stack, "scripts/runner.py", "run_script"))


def _may_post(thread: threading.Thread, stack: Stack) -> bool:
    """Whether the thread may yet post. In doubt it may: stopping a healthy cell is worse than showing a wait."""
    if thread.name == background.THREAD_NAME:
        return False
    if isinstance(thread, threading.Timer) or _runs_code_that_communicates(stack):
        return True
    pool_may_post = _pool_may_post(stack)
    if pool_may_post is not None:
        return pool_may_post
    files = [frame.f_code.co_filename for frame in stack]
    if any(map(_is_of_an_idle_thread, files)):
        return False
    if stack[0].f_code.co_name == "select" and any("asyncio" in file for file in files):
        owners = [frame.f_locals.get("self") for frame in stack]
        return any(live_tasks(owner) for owner in owners if isinstance(owner, asyncio.AbstractEventLoop))
    return not thread.daemon or any(file.endswith("/sched.py") for file in files)


def _pool_may_post(stack: Stack) -> bool | None:
    """For a thread of an executor or a pool, whether work is left that runs on the rank. None for other threads."""
    if worker := _find(stack, "concurrent/futures/thread.py", "_worker"):
        is_busy = worker is not stack[0]
        return is_busy or not worker.f_locals["work_queue"].empty()
    # A pool of processes has a thread that knows its unfinished jobs. Only their callbacks run on the rank.
    if manager := _find(stack, "concurrent/futures/process.py", "run"):
        jobs = list(manager.f_locals["self"].pending_work_items.values())
        is_busy = stack[0].f_code.co_name != "select"
        return is_busy or any(job.future._done_callbacks for job in jobs)
    if results := _find(stack, "/pool.py", "_handle_results"):
        jobs = list(results.f_locals["cache"].values())
        return any(map(_runs_on_the_rank, jobs))
    return None


def _runs_on_the_rank(job: Any) -> bool:
    """Whether a job of `multiprocessing.pool` has a callback, or runs in a thread."""
    if getattr(job, "_callback", None) or getattr(job, "_error_callback", None):
        return True
    return isinstance(job._pool, ThreadPool)


def _is_of_an_idle_thread(file: str) -> bool:
    return any(part in file for part in _IDLE_FILES) or source_files.is_of_a_service_thread(file)


def _runs_code_that_communicates(stack: Stack) -> bool:
    return any(_may_communicate(frame.f_code) for frame in stack)


def _may_communicate(code: CodeType | None) -> bool:
    if code is None:
        return False
    return is_user_file(code.co_filename) or source_files.is_of_distributed(code.co_filename)


def live_tasks(loop: Any) -> list[str]:
    """Name the user's tasks and timers on an event loop."""
    found = [f"task {task.get_name()}" for task in asyncio.all_tasks(loop) if _is_the_users(task)]
    for timer in list(getattr(loop, "_scheduled", ())):
        module = getattr(timer._callback, "__module__", None) or ""
        if not timer.cancelled() and not module.startswith(_INFRASTRUCTURE):
            found.append("a scheduled callback")
    return found


def _is_the_users(task: Any) -> bool:
    """Judge a task by its coroutine and by its done callbacks."""
    codes = [getattr(task.get_coro(), "cr_code", None)]
    for callback, _ in task._callbacks or ():
        function = getattr(callback, "func", callback)  # it may be a `partial`
        codes.append(getattr(function, "__code__", None))
    return any(map(_may_communicate, codes))


def callers_of_backward(
    frames: Mapping[int, FrameType], blocked: Mapping[int, FrameType | None]
) -> dict[int, FrameType]:
    """Return the threads that wait for a backward pass, if a native thread is blocked.

    For CUDA tensors, autograd runs a backward pass on a thread of its own, while the caller waits.
    """
    if threads.python_thread_ids().issuperset(blocked):
        return {}
    return {thread: top for thread, top in frames.items() if _waits_for_backward(top)}


def _waits_for_backward(top: FrameType) -> bool:
    return is_in(top, autograd.BACKWARD_FILE, autograd.BACKWARD_FUNCTION)


def joins_a_thread(top: FrameType | None, blocked: Mapping[int, FrameType | None]) -> bool:
    """Whether this stack waits, with no time-out, for a thread that is itself blocked in an operation."""
    for frame in walk(top):
        if is_in(frame, "/threading.py", "join"):
            return frame.f_locals.get("timeout") is None and frame.f_locals["self"].ident in blocked
        if is_in(frame, "/threading.py", "_shutdown"):  # a script has ended, and waits for all but the daemons
            return any(thread.ident in blocked and not thread.daemon for thread in threading.enumerate())
        if is_in(frame, "concurrent/futures/_base.py", "result"):
            return frame.f_locals.get("timeout") is None and frame.f_locals.get("self") in _futures_run_by(blocked)
        if is_user_frame(frame):
            break
    return False


def _futures_run_by(tops: Mapping[int, FrameType | None]) -> list[object]:
    """Return the futures whose work these threads of an executor are doing."""
    futures = []
    for top in tops.values():
        for frame in walk(top):
            if is_in(frame, "futures/thread.py", "run"):
                futures.append(frame.f_locals["self"].future)
    return futures


def _find(stack: Stack, file: str, function: str) -> FrameType | None:
    return next((frame for frame in stack if is_in(frame, file, function)), None)
