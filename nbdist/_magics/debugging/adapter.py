"""Presents the stopped ranks in the Debug Adapter Protocol, with a thread for each."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ipykernel.compiler import get_file_name

from nbdist._client import Session
from nbdist._errors import OptionError
from nbdist._magics.debugging.breakpoints import BreakpointTable
from nbdist._magics.debugging.ranks import Ranks
from nbdist._protocol import debugging as dbg

_FIRST_THREAD = 1_000_000
"""The thread id of rank 0. pydevd numbers the kernel's own threads, frames and variables from 1."""
_MAX_RANKS = 100_000

Body = dict[str, Any]


@dataclass(frozen=True)
class _Frame:
    rank: int
    visit: int
    depth: int


@dataclass(frozen=True)
class _Container:
    rank: int
    visit: int
    question: dbg.ListScope | dbg.ListChildren


class Adapter:
    def __init__(
        self, session: Callable[[], Session | None], table: BreakpointTable, on_news: Callable[[], None]
    ) -> None:
        self.ranks = Ranks(session, table, on_news)
        self.is_jupyterlab = True
        """True until the front end asks for threads. JupyterLab shows one stack, which must hold all ranks' frames."""
        self._selected = 0
        self._last_id = _FIRST_THREAD + _MAX_RANKS
        self._ids: dict[_Frame | _Container, int] = {}
        self._targets: dict[int, _Frame | _Container] = {}

    @property
    def threads(self) -> list[Body]:
        return [{"id": _FIRST_THREAD + rank, "name": _title(rank, at)} for rank, at in self.ranks.shown.items()]

    def has_issued(self, id: int) -> bool:
        """ipykernel names the variables of an idle kernel by their addresses, which are higher."""
        return _FIRST_THREAD <= id <= self._last_id

    def still_stands(self, thread: int | None, earlier: Mapping[int, dbg.Position]) -> bool:
        """Whether this thread is at the very stop at which it was earlier."""
        if thread is None:
            return False
        position = self.ranks.shown.get(thread - _FIRST_THREAD)
        return position is not None and position.state == "stopped" and position == earlier.get(thread - _FIRST_THREAD)

    def stopped_event(self) -> Body | None:
        shown = self.ranks.shown
        stopped = [rank for rank, position in shown.items() if position.state == "stopped"]
        if not stopped:
            return None
        rank = self._selected if self._selected in stopped else stopped[0]
        self._selected = rank
        return {"reason": shown[rank].reason, "threadId": _FIRST_THREAD + rank, "allThreadsStopped": True}

    def answer(self, command: str, arguments: Mapping[str, Any]) -> Body:
        """The body of the response. It waits for the ranks, and raises an `OptionError` for a failure."""
        match command:
            case "continue" | "next" | "stepIn" | "stepOut" | "pause":
                self._ids = {}
                self._targets = {}
                self.ranks.move(command)
                return {"allThreadsContinued": True} if command == "continue" else {}
            case "threads":
                return {"threads": self.threads}
            case "stackTrace":
                frames = self._stack(arguments["threadId"] - _FIRST_THREAD)
                start = arguments.get("startFrame", 0)
                count = arguments.get("levels") or len(frames)
                return {"stackFrames": frames[start : start + count], "totalFrames": len(frames)}
            case "scopes":
                return {"scopes": self._scopes(self._frame(arguments["frameId"]))}
            case "variables":
                target = self._targets.get(arguments["variablesReference"])
                if not isinstance(target, _Container):
                    raise OptionError("The rank has moved on.")
                variables = self.ranks.ask(target.rank, target.visit, target.question)
                return {"variables": [self._variable(target, variable) for variable in variables]}
            case "evaluate":
                return self._evaluate(self._frame(arguments.get("frameId")), arguments)
            case "richInspectVariables":
                frame = self._frame(arguments.get("frameId"))
                question = dbg.Render(frame.depth, name := arguments["variableName"])
                data, metadata = self.ranks.ask(frame.rank, frame.visit, question) if name.isidentifier() else ({}, {})
                return {"data": data, "metadata": metadata}
            case "copyToGlobals":
                frame = self._frame(arguments["srcFrameId"])
                copy = dbg.CopyToGlobals(frame.depth, arguments["srcVariableName"], arguments["dstVariableName"])
                self.ranks.ask(frame.rank, frame.visit, copy)
                return {}
            case "source":
                frame = self._frame(None)
                return {"content": self.ranks.ask(frame.rank, frame.visit, dbg.ReadFile(arguments["source"]["path"]))}
        raise OptionError(f"A rank does not support `{command}`. Use the debugger's console to change a variable.")

    def _stack(self, asked: int) -> list[Body]:
        shown = self.ranks.shown
        # JupyterLab selects the first frame after every step, so the rank that the user looks at comes first.
        ranks = sorted(shown, key=lambda rank: rank != self._selected) if self.is_jupyterlab else [asked]
        return [
            {
                "id": self._id(_Frame(rank, position.visit, depth)),
                "name": f"{_title(rank, position, depth)}: {frame.function}" if self.is_jupyterlab else frame.function,
                "line": frame.line,
                "column": 1,
                "source": {"path": frame.path or _file_of_cell(frame.cell_text), "sourceReference": 0},
            }
            for rank in ranks
            if (position := shown.get(rank))
            for depth, frame in enumerate(position.stack)
        ]

    def _scopes(self, frame: _Frame) -> list[Body]:
        self._selected = frame.rank
        position = self.ranks.shown.get(frame.rank)
        if position is None or position.state == "running":
            return []
        return [
            {
                "name": name,
                "variablesReference": self._id(_Container(frame.rank, frame.visit, dbg.ListScope(frame.depth, wide))),
                "expensive": False,
            }
            for name, wide in (("Locals", False), ("Globals", True))
        ]

    def _evaluate(self, frame: _Frame, arguments: Mapping[str, Any]) -> Body:
        try:
            value = self.ranks.ask(frame.rank, frame.visit, dbg.Evaluate(frame.depth, arguments["expression"]))
        except OptionError as error:
            if arguments.get("context") != "repl":
                raise
            value = dbg.DebugVariable("", str(error))  # JupyterLab's console hides the message of a failure
        if self.is_jupyterlab and frame.depth == 0:
            self._selected = frame.rank
            self._ids.pop(frame, None)  # JupyterLab has emptied its variables, and reads them only for a new frame
        body = self._variable(frame, value)
        return {"result": body["value"], "type": body["type"], "variablesReference": body["variablesReference"]}

    def _variable(self, place: _Frame | _Container, variable: dbg.DebugVariable) -> Body:
        children = _Container(place.rank, place.visit, dbg.ListChildren(variable.handle))
        # JupyterLab would show a tensor's type in place of its value.
        return {
            "name": variable.name,
            "evaluateName": variable.name,
            "value": variable.value,
            "type": None if self.is_jupyterlab else variable.type,
            "variablesReference": self._id(children) if variable.handle else 0,
        }

    def _frame(self, id: int | None) -> _Frame:
        if id is None and (position := self.ranks.shown.get(self._selected)):
            return _Frame(self._selected, position.visit, 0)
        frame = self._targets.get(id or 0)
        if not isinstance(frame, _Frame):
            raise OptionError("The rank has moved on.")
        return frame

    def _id(self, target: _Frame | _Container) -> int:
        if target not in self._ids:
            self._ids[target] = self._last_id = self._last_id + 1
            self._targets[self._last_id] = target
        return self._ids[target]


def _title(rank: int, position: dbg.Position, depth: int = 0) -> str:
    state = {"waiting": f" (waits in {position.reason})", "running": " (running)"}.get(position.state, "")
    return f"rank {rank}{'' if depth else state}"


def _file_of_cell(text: str) -> str:
    """The front end knows a cell by this name, and reads the file if the cell has since been edited."""
    path: str = get_file_name(text)
    if not os.path.exists(path):
        Path(path).write_text(text, encoding="utf-8", errors="replace")
    return path
