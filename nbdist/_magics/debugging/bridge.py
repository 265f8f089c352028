"""Takes the front end's debug requests, and gives each to the ranks, to the kernel's own debugger, or to both."""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from nbdist._client.job import JobHandle
from nbdist._errors import OptionError
from nbdist._magics.debugging.adapter import Adapter, Body
from nbdist._magics.debugging.breakpoints import BreakpointTable, has_foreign_breakpoints
from nbdist._magics.debugging.ranks import keep_running_at_local_breakpoints
from nbdist._magics.notebook import NBDist
from nbdist._process import stack_copies
from nbdist._process.threads import main_thread_id
from nbdist._protocol.debugging import CellSetup, Position

_COMMANDS_FOR_A_STOPPED_THREAD = ("continue", "next", "stepIn", "stepOut", "threads", "stackTrace", "evaluate")
_ID_ARGUMENTS = ("threadId", "frameId", "srcFrameId", "variablesReference")
_CALLS_OF_THE_RANKS = ("get_ipython().run_cell_magic('distributed'", "get_ipython().run_cell_magic('rank'")
_FOREIGN_BREAKPOINTS_WARNING = (
    "This editor's breakpoints do not stop the ranks. Write breakpoint() in the code, or use JupyterLab's debugger."
)

_bridges: dict[InteractiveShell, Bridge] = {}


def install(notebook: NBDist, undo: contextlib.ExitStack) -> None:
    shell = notebook.shell
    kernel: Any = getattr(shell, "kernel", None)
    if not hasattr(getattr(kernel, "debugger", None), "breakpoint_list"):  # a terminal, or debugpy is not installed
        return
    _bridges[shell] = bridge = Bridge(notebook, kernel)
    undo.callback(_bridges.pop, shell)
    undo.callback(bridge.turn_off)
    kernel.do_debug_request = bridge.handle
    undo.callback(vars(kernel).pop, "do_debug_request", None)
    shell.input_transformers_post.append(bridge.move_call_aside)
    undo.callback(shell.input_transformers_post.remove, bridge.move_call_aside)


def cell_setup(shell: InteractiveShell) -> CellSetup | None:
    """For the cell that is about to run on the ranks. Prints which breakpoints they will ignore."""
    bridge = _bridges.get(shell)
    if not (bridge and bridge.was_used) and has_foreign_breakpoints():
        print(_FOREIGN_BREAKPOINTS_WARNING, file=sys.stderr)
    return bridge.cell_setup() if bridge else None


class Bridge:
    def __init__(self, notebook: NBDist, kernel: Any) -> None:
        self._notebook = notebook
        self._kernel = kernel
        self._local = kernel.debugger
        self._handle_locally = kernel.do_debug_request
        self._table = BreakpointTable()
        self._adapter: Adapter | None = None
        """None while the debugger is off."""
        self._announced: int | None = None
        """The thread that the front end was last told has stopped."""
        self._announced_ranks: Mapping[int, Position] = {}
        self._lock = threading.Lock()
        self._worker = ThreadPoolExecutor(1, "nbdist-debugger", keep_running_at_local_breakpoints)
        if self._local.is_started:
            for path, entries in self._local.breakpoint_list.items():
                self._table.set(path, entries)
            self._turn_on()

    @property
    def was_used(self) -> bool:
        return bool(self._local.debugpy_initialized)

    def cell_setup(self) -> CellSetup:
        if self._adapter is None:
            return CellSetup(self._cell_text(), None)
        for warning in self._table.ignored_in(self._cell_text()):
            print(warning, file=sys.stderr)
        return CellSetup(self._cell_text(), self._table.settings)

    def move_call_aside(self, lines: list[str]) -> list[str]:
        """The kernel runs a distributed cell as a call on line 1, where the cell's first breakpoint would stop it."""
        if self._adapter and lines and lines[0].startswith(_CALLS_OF_THE_RANKS):
            return ["\n"] * (self._cell_text().count("\n") + 1) + lines
        return lines

    def turn_off(self) -> None:
        if adapter := self._adapter:
            adapter.ranks.close()
        self._adapter = None
        self._table.clear()

    async def handle(self, request: Body) -> Any:
        """On the kernel's control thread, which also carries the events of the kernel's own debugger."""
        command = request["command"]
        arguments = request.get("arguments") or {}
        adapter = self._adapter
        if adapter and command == "threads":
            adapter.is_jupyterlab = False
        if adapter and command == "pause" and not self._local.stopped_threads:
            await self._on_worker(adapter.ranks.poll)  # a cell may have begun since the last poll
        if adapter and self._is_for_ranks(adapter, command, arguments):
            reply = {"seq": request["seq"], "type": "response", "request_seq": request["seq"], "command": command}
            try:
                return {**reply, "success": True, "body": await self._on_worker(adapter.answer, command, arguments)}
            except OptionError as error:
                # JupyterLab reads these lists even from a failure.
                return {**reply, "success": False, "message": str(error), "body": {"scopes": [], "variables": []}}
        reply = await self._handle_locally(request)
        if command == "attach" and adapter is None and self._local.is_started:
            self._turn_on()
        elif command == "disconnect":
            await self._on_worker(self.turn_off)
        elif adapter:
            await self._follow_up(adapter, command, arguments, reply)
        return reply

    async def _follow_up(self, adapter: Adapter, command: str, arguments: Mapping[str, Any], reply: Body) -> None:
        if command == "setBreakpoints":
            asked = arguments.get("breakpoints") or []
            # pydevd moves a breakpoint to a line that has code, and the front end shows it there.
            placed = reply["body"]["breakpoints"] if reply.get("success") else asked
            entries = [
                {**entry, "line": at.get("line", entry["line"])} for entry, at in zip(asked, placed, strict=False)
            ]
            self._table.set(arguments["source"]["path"], entries)
            if not self._local.stopped_threads:  # a stopped thread may hold a lock of the pool's connection
                await self._on_worker(adapter.ranks.poll)
        elif command == "setExceptionBreakpoints":
            self._table.stops_at_exceptions = bool(arguments.get("filters"))
        elif command == "debugInfo" and self._announced is not None:
            reply["body"]["stoppedThreads"] = reply["body"]["stoppedThreads"] or [self._announced]

    async def _on_worker(self, function: Callable[..., Any], *arguments: object) -> Any:
        return await asyncio.wrap_future(self._worker.submit(function, *arguments))

    def _turn_on(self) -> None:
        self._adapter = Adapter(lambda: self._notebook.session, self._table, self._announce)

    def _is_for_ranks(self, adapter: Adapter, command: str, arguments: Mapping[str, Any]) -> bool:
        if any(adapter.has_issued(arguments.get(name) or 0) for name in _ID_ARGUMENTS):
            return True
        if self._local.stopped_threads:
            return False
        if command == "pause":
            return adapter.ranks.are_in_a_cell and not _runs_local_code()
        if command == "source":
            return bool(adapter.ranks.shown) and not os.path.exists(arguments["source"].get("path", ""))
        # JupyterLab forgets the stopped thread before it asks to continue, and names thread 1.
        return command in _COMMANDS_FOR_A_STOPPED_THREAD and bool(adapter.ranks.shown)

    def _announce(self) -> None:
        with self._lock:
            if self._local.stopped_threads:  # the front end shows one stop at a time, so the ranks' comes afterwards
                self._announced = None
                self._announced_ranks = {}
                return
            adapter = self._adapter
            if adapter is None or adapter.ranks.shown is self._announced_ranks:
                return
            earlier = self._announced_ranks
            self._announced_ranks = adapter.ranks.shown
            if not adapter.is_jupyterlab and adapter.still_stands(self._announced, earlier):
                # Only other ranks have moved. VS Code's Run by Line takes a step when it hears of one stop twice.
                self._publish("invalidated", {"areas": ["threads", "stacks"]})
            elif stopped := adapter.stopped_event():
                self._announced = stopped["threadId"]
                self._publish("stopped", stopped)
            elif self._announced is not None:
                thread = self._announced
                self._announced = None
                self._publish("continued", {"threadId": thread, "allThreadsContinued": True})

    def _publish(self, event: str, body: Body) -> None:
        """Send the event without a parent header, or JupyterLab would reload the kernel's variables each time."""
        content = {"seq": 0, "type": "event", "event": event, "body": body}
        self._kernel.session.send(self._kernel.iopub_socket, "debug_event", content, ident=b"debug_event")

    def _cell_text(self) -> str:
        return str(self._kernel.get_parent("shell").get("content", {}).get("code", ""))


def _runs_local_code() -> bool:
    """Whether the kernel is running the user's own code, rather than idling or waiting for the ranks."""
    top = stack_copies.innermost(main_thread_id())
    codes = [frame.f_code for frame, _ in traceback.walk_stack(top)]
    return InteractiveShell.run_code.__code__ in codes and JobHandle._wait.__code__ not in codes
