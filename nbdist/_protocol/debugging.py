"""What the kernel and the ranks tell each other for a front end's graphical debugger."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

from nbdist._protocol.message import message

PROMPT_KIND = "graphical"
"""The kind of the `Prompt` that a stopped rank sends. It stops the cell's clock, and opens no input box."""

Movement = Literal["continue", "next", "stepIn", "stepOut", "pause"]
"""Named as in the Debug Adapter Protocol."""


@message
class Breakpoints:
    """The breakpoints of one cell or file."""

    path: str
    """The path on the kernel's machine, where the front end's debugger has a file for each cell."""
    text: str
    is_cell: bool
    conditions: Mapping[int, str]
    """Each breakpoint's condition, by line. An empty condition always holds."""


@message
class Settings:
    owner: str
    """Tells apart the notebooks that share a kept pool."""
    version: int
    breakpoints: tuple[Breakpoints, ...]


@message
class CellSetup:
    """Goes with every cell, since a breakpoint may later be set in a function that the cell defines."""

    text: str
    """The whole cell as it was typed, by which its breakpoints are known."""
    settings: Settings | None
    """None while the debugger is off."""


@message
class StackFrame:
    function: str
    line: int
    path: str
    """Empty for a cell that has no breakpoint."""
    cell_text: str = ""


@message
class Position:
    """Where a rank is in the running cell."""

    state: Literal["stopped", "waiting", "running"]
    cell: int
    visit: int
    """Changes whenever the rank has moved on, which makes its frames and variables stale."""
    stack: tuple[StackFrame, ...] = ()
    """The innermost frame comes first."""
    reason: str = ""
    """Why it has stopped, or the operation in which it waits."""


@message
class DebugVariable:
    name: str
    value: str
    type: str = ""
    handle: int = 0
    """The handle to pass to `ListChildren`, or 0 if the variable has no children."""


@message
class Request:
    owner: str


@message
class Poll(Request):
    """Replied to with a `Polled`."""

    settings: Settings | None
    """Left out once the rank has this version."""
    locate: bool
    """Tell the stack even if the rank has not stopped."""


@message
class Polled:
    version: int
    """The version of the owner's settings that the rank has, or 0."""
    position: Position | None
    """None if it runs no cell for this owner."""


@message
class Move(Request):
    movement: Movement
    visits: Mapping[int, int]
    """Each rank's `Position.visit` as the user saw it. A rank that has stopped again since then stays where it is."""


@message
class Disconnect(Request):
    pass


@message
class ListScope:
    depth: int
    is_global: bool


@message
class ListChildren:
    handle: int


@message
class Evaluate:
    depth: int
    code: str


@message
class Render:
    """Answered with the data and the metadata of a rich display."""

    depth: int
    name: str


@message
class CopyToGlobals:
    depth: int
    name: str
    new_name: str


@message
class ReadFile:
    path: str


Question = ListScope | ListChildren | Evaluate | Render | CopyToGlobals | ReadFile


@message
class Ask(Request):
    """Sent again until the reply is not None, since the control thread may not wait for the user's code."""

    id: int
    visit: int
    question: Question


AnyRequest = Poll | Move | Disconnect | Ask
