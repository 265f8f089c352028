"""Keeps a notebook or a program that is run again from replacing what a kept pool holds.

Attaching is not consent to run everything again, and nothing tells which cell builds the model. So the first request
that could change a variable is refused, whatever it is. In IPython that error stops Run All, and what the user runs
after reading it is meant. A program has nobody to read it, so there every such request is refused.
"""

from __future__ import annotations

import sys
import traceback
from dataclasses import dataclass
from typing import Any

from nbdist._client.connection import Connection
from nbdist._client.joining import describe_activity
from nbdist._client.reading_cells import only_reads
from nbdist._errors import OptionError
from nbdist._protocol import clients
from nbdist._protocol import requests as rq
from nbdist._protocol.scripts import Script

BARRIER = rq.Code("__import__('torch').distributed.barrier()", "%sync")


@dataclass
class _Stop:
    """A stop that the user has been shown."""

    refused: object
    was_running: bool
    has_gone_on: bool = False
    """The user has changed something since."""
    is_rerun: bool = False
    """The line that attaches has run since, so this may be another Run All."""

    def allows(self, request: clients.Request) -> bool:
        """After a stop the user may run any cell. Run All goes through only if it repeats just what was stopped.

        A stop during training does not count for that. Nobody who saw it was asked about the finished model, and in a
        pause Run All would start a second training inside the first.
        """
        if not self.is_rerun:
            return True
        return not (self.was_running or self.has_gone_on) and _identity(request) == self.refused


_stops_shown: dict[str, _Stop] = {}
"""By pool id. It outlives a session, as `%reload_ext` ends that."""


class RerunGuard:
    """One session's guard. Until it is armed, it lets everything through."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._is_armed = False

    def holds_back_changes(self) -> bool:
        """Whether the session has attached to a pool that holds variables, and has not yet been stopped."""
        stop = _stops_shown.get(self._connection.pool.id)
        if not self._is_armed or (stop and not stop.is_rerun):
            return False
        if not self._activity().has_variables:
            self.disarm()  # whatever the pool holds from now on, this session has seen it being made
        return self._is_armed

    def arm(self) -> None:
        self._is_armed = True
        self.start_over()

    def disarm(self) -> None:
        self._is_armed = False

    def start_over(self) -> None:
        """Note that the line which attaches has run, as it does in every Run All."""
        if stop := _stops_shown.get(self._connection.pool.id):
            stop.is_rerun = True

    def check(self, request: clients.Request) -> None:
        """Raise an `OptionError` if the request could replace the pool's variables unasked."""
        if not (self._is_armed and _uses_variables(request)) or _is_reading_cell(request):
            return
        stop = _stops_shown.get(self._connection.pool.id)
        if stop and stop.allows(request):
            stop.is_rerun = False
            stop.has_gone_on = True
            return
        if not self.holds_back_changes():
            return
        activity = self._activity()
        pool = self._connection.pool
        shell = _ipython()
        if shell is None:
            raise OptionError(_describe_for_a_program(pool.options.keep, activity))
        _remember_if_the_cell_fails(shell, pool.id, _Stop(_identity(request), was_running=bool(activity.jobs)))
        raise OptionError(_describe_for_a_notebook(pool.options.keep, activity))

    def _activity(self) -> clients.Activity:
        activity: clients.Activity = self._connection.ask(clients.GetActivity())
        return activity


def is_in_a_kernel() -> bool:
    """Whether there is a Run All at all. A terminal has none."""
    return hasattr(_ipython(), "kernel")


def _uses_variables(request: clients.Request) -> bool:
    """False for nbdist's own ways to look, to pause, to save and to repair, which keep the trained state."""
    match request:
        case clients.Run(work):
            return isinstance(work, rq.Code)
        case clients.Recover(names):
            return bool(names)  # models that are named are overwritten with one rank's
        case clients.Pull() | clients.ListOwnVariables() | clients.Pause() | clients.Resume() | clients.Save():
            return False
    return True


def _identity(request: clients.Request) -> object:
    """Return what stays the same when a request is made again: a cell's source, or else its kind."""
    if isinstance(request, clients.Run) and isinstance(request.work, rq.Code):
        return request.work.source
    return type(request).__name__


def _is_reading_cell(request: clients.Request) -> bool:
    if not isinstance(request, clients.Run) or not isinstance(request.work, rq.Code):
        return False
    if isinstance(request.work, Script):
        return False
    return request.work == BARRIER or only_reads(request.work.source)


def _ipython() -> Any:
    module = sys.modules.get("IPython")
    return module.get_ipython() if module else None


def _remember_if_the_cell_fails(shell: Any, pool_id: str, stop: _Stop) -> None:
    """Count the stop as shown once the user's cell has ended with an error.

    Until then it holds, also for a `finally` that shuts the pool down. An error that `%%capture` or an `except` has
    swallowed has stopped nothing.
    """

    def after_cell(result: Any) -> None:
        frames = traceback.walk_stack(sys._getframe())
        if any(frame.f_code.co_name == "run_code" for frame, _ in frames):  # a magic has run a cell inside the user's
            return
        shell.events.unregister("post_run_cell", after_cell)
        if result is not None and not result.success:
            _stops_shown[pool_id] = stop

    shell.events.register("post_run_cell", after_cell)


def _describe_for_a_notebook(name: str, activity: clients.Activity) -> str:
    if activity.paused:
        go_on = "%dist_resume goes on with the paused cell. Until then, run the cells that you want one by one."
    elif activity.jobs:
        go_on = "%dist_wait follows it, %dist_pause holds it, and %dist_interrupt stops it."
    else:
        go_on = "Run the cells that you want, and skip those that build the model."
    anew = "%dist_interrupt, and then %dist_restart," if activity.jobs else "%dist_restart"
    lines = [
        f"this was not run, since running the notebook again could replace what the pool {name} holds.",
        describe_activity(activity),
        f"  To go on:       {go_on}",
        "  To look:        %dist_peek, %dist_pull and %dist_show change nothing.",
        f"  To start anew:  {anew} empties the ranks.",
    ]
    if not activity.jobs:
        lines.append("nbdist stops only once: the cells that you run next, this one too, are not held back.")
    return "\n".join(lines)


def _describe_for_a_program(name: str, activity: clients.Activity) -> str:
    lines = [
        f"this was not run, since running the program again could replace what the pool {name} holds.",
        describe_activity(activity),
        f'  To go on:       use nbdist.attach("{name}"), or give nbdist.start allow_rerun=True.',
        f"  To start anew:  `nbdist stop {name}` ends the pool.",
    ]
    return "\n".join(lines)
