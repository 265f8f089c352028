"""Steps outside asyncio's running task, and back in. A thread runs only one event loop at a time.

A cell runs in a task of the engine's loop, where `asyncio.run` and `run_until_complete` would refuse to start.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def own_event_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """Hide the running loop and its task within the block, and give a new loop that the block may run."""
    outer = asyncio._get_running_loop()
    task = asyncio.current_task(outer) if outer else None
    own = asyncio.new_event_loop()
    if outer and task:
        asyncio._leave_task(outer, task)
    try:
        with as_running(None):
            yield own
    finally:
        if not own.is_running():  # a thread of a script's may still be running it
            own.close()
        if outer and task:
            asyncio._enter_task(outer, task)


@contextlib.contextmanager
def as_running(loop: asyncio.AbstractEventLoop | None) -> Iterator[None]:
    """Make this the loop that `asyncio.get_running_loop` returns within the block."""
    earlier = asyncio._get_running_loop()
    asyncio._set_running_loop(loop)
    try:
        yield
    finally:
        asyncio._set_running_loop(earlier)
