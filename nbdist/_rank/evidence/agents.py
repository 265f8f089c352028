"""Finds a rank's agents: the threads, tasks and callbacks beside the cell that could still post an operation."""

from __future__ import annotations

import asyncio
import signal
import threading
import traceback
from collections.abc import Collection, Mapping, Sequence
from multiprocessing.pool import ThreadPool
from types import CodeType, FrameType
from typing import Any

from nbdist._process import background
from nbdist._process.frames import is_user_file
from nbdist._torch import rpc_agent

# Threads that libraries keep for themselves. Some are not daemons, and some wrap the user's objects.
_IDLE_FILES = ("tqdm/_monitor.py", "multiprocessing/queues.py", "_utils/pin_memory.py", "torch/_inductor/")
_INFRASTRUCTURE = ("tornado", "zmq", "ipykernel", "ipyparallel", "asyncio")


def live_agents(
    frames: Mapping[int, FrameType], ours: Collection[int | None], blocked: Collection[int | None]
) -> list[str]:
    stacks = {ident: [entry for entry, _ in traceback.walk_stack(top)] for ident, top in frames.items()}
    threads = {thread.ident: thread for thread in threading.enumerate()}
    agents = [
        f"thread {thread.name}"
        for ident, thread in threads.items()
        if ident not in ours and ident not in blocked and ident in stacks and _may_post(thread, stacks[ident])
    ]
    # The main thread runs signal handlers and asyncio's callbacks between cells. The callbacks of torch's futures run
    # on native threads. So do the hooks of a backward pass, but they count as part of the thread that called it.
    in_backward = any(_is(top, "autograd/graph.py", "_engine_run_backward") for top in frames.values())
    for ident, stack in stacks.items():
        is_main = ident == threading.main_thread().ident
        in_cell = _find(stack, "shell.py", "run_notebook_cell") or _find(stack, "scripts/runner.py", "run_script")
        aside = not in_cell if is_main else not (ident in threads or in_backward)
        if aside and ident not in blocked and _runs_code_that_communicates(stack):
            agents.append("a callback")
    if signal.getitimer(signal.ITIMER_REAL)[0] and callable(signal.getsignal(signal.SIGALRM)):
        agents.append("the handler of an alarm")
    return [*agents, "the RPC agent"] if rpc_agent.is_running() else agents


def _may_post(thread: threading.Thread, stack: Sequence[FrameType]) -> bool:
    """When in doubt, say that the thread may: stopping a healthy cell is worse than showing a wait."""
    if thread.name == background.THREAD_NAME:
        return False
    files, innermost = [entry.f_code.co_filename for entry in stack], stack[0].f_code.co_name
    if isinstance(thread, threading.Timer) or _runs_code_that_communicates(stack):
        return True
    if worker := _find(stack, "concurrent/futures/thread.py", "_worker"):  # an idle worker waits in `_worker`
        return worker is not stack[0] or not worker.f_locals["work_queue"].empty()
    # A pool of processes has a thread that knows its unfinished jobs. Only their callbacks run on the rank.
    if manager := _find(stack, "concurrent/futures/process.py", "run"):
        jobs = list(manager.f_locals["self"].pending_work_items.values())
        return innermost != "select" or any(job.future._done_callbacks for job in jobs)
    if results := _find(stack, "/pool.py", "_handle_results"):
        jobs = list(results.f_locals["cache"].values())
        callbacks = (getattr(job, name, None) for job in jobs for name in ("_callback", "_error_callback"))
        return any(callbacks) or any(isinstance(job._pool, ThreadPool) for job in jobs)
    if any(part in file for part in _IDLE_FILES for file in files):
        return False
    if innermost == "select" and any("asyncio" in file for file in files):
        loops = [entry.f_locals.get("self") for entry in stack]
        return any(isinstance(loop, asyncio.AbstractEventLoop) and live_tasks(loop) for loop in loops)
    return not thread.daemon or any(file.endswith("/sched.py") for file in files)


def _runs_code_that_communicates(stack: Sequence[FrameType]) -> bool:
    return any(_may_communicate(entry.f_code) for entry in stack)


def _may_communicate(code: CodeType | None) -> bool:
    return code is not None and (is_user_file(code.co_filename) or "torch/distributed/" in code.co_filename)


def live_tasks(loop: Any, cell: object = None) -> list[str]:
    """Tasks and timers of the user's on an event loop."""
    found = [f"task {task.get_name()}" for task in asyncio.all_tasks(loop) if task is not cell and _is_the_users(task)]
    for timer in list(getattr(loop, "_scheduled", ())):
        module = getattr(timer._callback, "__module__", None) or ""
        if not timer.cancelled() and not module.startswith(_INFRASTRUCTURE):
            found.append("a scheduled callback")
    return found


def _is_the_users(task: Any) -> bool:
    """Judge a task by its coroutine and by its done callbacks, each of which may be a `partial`."""
    callbacks = [getattr(callback, "func", callback) for callback, _ in task._callbacks or ()]
    codes = [getattr(task.get_coro(), "cr_code", None), *(getattr(each, "__code__", None) for each in callbacks)]
    return any(map(_may_communicate, codes))


def callers_of_backward(
    frames: Mapping[int, FrameType], blocked: Mapping[int, FrameType | None]
) -> dict[int, FrameType]:
    """For CUDA tensors, autograd runs a backward pass on a thread of its own, while the caller waits."""
    python_threads = {thread.ident for thread in threading.enumerate() if type(thread).__name__ != "_DummyThread"}
    if python_threads.issuperset(blocked):
        return {}
    return {thread: top for thread, top in frames.items() if _is(top, "autograd/graph.py", "_engine_run_backward")}


def joins_a_thread(frame: FrameType | None, blocked: Mapping[int, FrameType | None]) -> bool:
    """Whether this stack waits, with no time-out, for a thread that is itself blocked in an operation."""
    for entry, _ in traceback.walk_stack(frame) if frame else ():
        if _is(entry, "/threading.py", "join"):
            return entry.f_locals.get("timeout") is None and entry.f_locals["self"].ident in blocked
        if _is(entry, "/threading.py", "_shutdown"):  # a script has ended, and waits for all but the daemons
            return any(thread.ident in blocked and not thread.daemon for thread in threading.enumerate())
        if _is(entry, "concurrent/futures/_base.py", "result"):
            stacks = (inner for top in blocked.values() if top for inner, _ in traceback.walk_stack(top))
            running = [inner.f_locals["self"].future for inner in stacks if _is(inner, "futures/thread.py", "run")]
            return entry.f_locals.get("timeout") is None and entry.f_locals.get("self") in running
        if is_user_file(entry.f_code.co_filename):
            break
    return False


def _find(stack: Sequence[FrameType], file: str, function: str) -> FrameType | None:
    return next((entry for entry in stack if _is(entry, file, function)), None)


def _is(frame: FrameType, file: str, function: str) -> bool:
    return frame.f_code.co_name == function and frame.f_code.co_filename.endswith(file)
