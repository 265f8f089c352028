"""What in this process, besides the cell's own code, could still post an operation."""

from __future__ import annotations

import asyncio
import threading
import traceback
from collections.abc import Collection, Mapping
from multiprocessing.pool import ThreadPool
from types import FrameType
from typing import Any

from nbdist._worker.frames import is_user_file
from nbdist._worker.guard import errands, internals

# Threads that libraries keep for themselves. Some are no daemons, and some wrap the user's objects.
_IDLE_FILES = ("tqdm/_monitor.py", "multiprocessing/queues.py", "_utils/pin_memory.py", "torch/_inductor/")
_INFRASTRUCTURE = ("tornado", "zmq", "ipykernel", "ipyparallel", "asyncio")


def live_agents(
    frames: Mapping[int, FrameType], ours: Collection[int | None], blocked: Collection[int | None]
) -> list[str]:
    agents = [
        f"thread {thread.name}"
        for thread in threading.enumerate()
        if thread.ident not in ours and thread.ident not in blocked and _may_post(thread, frames.get(thread.ident or 0))
    ]
    return [*agents, "the RPC agent"] if internals.rpc_is_running() else agents


def _may_post(thread: threading.Thread, frame: FrameType | None) -> bool:
    """When in doubt, yes: stopping a healthy cell is worse than showing a wait."""
    if thread.name == errands.THREAD_NAME or frame is None:
        return False
    codes = [entry.f_code for entry, _ in traceback.walk_stack(frame)]
    files = [code.co_filename for code in codes]
    if isinstance(thread, threading.Timer) or any(is_user_file(f) or "torch/distributed/" in f for f in files):
        return True
    if any("concurrent/futures/thread.py" in file for file in files):
        return codes[0].co_name != "_worker"  # an idle worker waits right there
    # A multiprocessing pool has a thread that knows its unfinished jobs.
    if results := [entry for entry, _ in traceback.walk_stack(frame) if _is(entry, "/pool.py", "_handle_results")]:
        return any(
            getattr(job, "_callback", None) or isinstance(job._pool, ThreadPool)
            for job in list(results[0].f_locals["cache"].values())
        )
    if any(part in file for part in (*_IDLE_FILES, "concurrent/futures/process.py") for file in files):
        return False
    if codes[0].co_name == "select" and any("asyncio" in file for file in files):
        loops = [entry.f_locals.get("self") for entry, _ in traceback.walk_stack(frame)]
        return any(isinstance(loop, asyncio.AbstractEventLoop) and live_tasks(loop) for loop in loops)
    return not thread.daemon or any(file.endswith("/sched.py") for file in files)


def live_tasks(loop: Any, cell: object = None) -> list[str]:
    """Tasks and timers of the user's on an event loop."""
    tasks = [task for task in asyncio.all_tasks(loop) if task is not cell]
    files = {task: getattr(getattr(task.get_coro(), "cr_code", None), "co_filename", "") for task in tasks}
    found = [f"task {task.get_name()}" for task, file in files.items() if is_user_file(file) and file]
    for timer in list(getattr(loop, "_scheduled", ())):
        module = getattr(timer._callback, "__module__", None) or ""
        if not timer.cancelled() and not module.startswith(_INFRASTRUCTURE):
            found.append("a scheduled callback")
    return found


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
        if _is(entry, "concurrent/futures/_base.py", "result"):
            stacks = (inner for top in blocked.values() if top for inner, _ in traceback.walk_stack(top))
            running = [inner.f_locals["self"].future for inner in stacks if _is(inner, "futures/thread.py", "run")]
            return entry.f_locals.get("timeout") is None and entry.f_locals.get("self") in running
        if is_user_file(entry.f_code.co_filename):
            break
    return False


def _is(frame: FrameType, file: str, function: str) -> bool:
    return frame.f_code.co_name == function and frame.f_code.co_filename.endswith(file)
