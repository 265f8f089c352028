"""What the ranks follow of the notebook's process: its folder, environment and search path."""

from __future__ import annotations

import os
import sys
import sysconfig
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import psutil
from IPython.core.getipython import get_ipython

from nbdist._client import Session
from nbdist._client.sent_variables import has_other_hosts, may_leave_this_machine
from nbdist._launch.options import Options
from nbdist._protocol.environment import Change, EnvironmentChanges, Kind

_PACKAGES = sysconfig.get_path("purelib")  # libraries add their own folders, and the ranks may run another Python


@dataclass(frozen=True)
class _State:
    folder: str | None
    variables: dict[str, str]
    path: list[str]


class _History:
    def __init__(self, start: _State) -> None:
        self._state = start
        self._changes: dict[tuple[Kind, str], Change] = {}
        self._count = 0

    def update(self, now: _State, options: Options) -> EnvironmentChanges | None:
        differences = _differences(self._state, now, options) if now != self._state else ()
        for kind, name, value in differences:
            self._count += 1
            self._changes.pop((kind, name), None)
            if kind == "variable":  # the notice on its earlier value is no longer true
                self._changes.pop(("notice", name), None)
            self._changes[kind, name] = Change(self._count, kind, name, value)
        self._state = now
        return EnvironmentChanges(tuple(self._changes.values())) if self._changes else None


_histories: weakref.WeakKeyDictionary[Session, _History] = weakref.WeakKeyDictionary()
_before_the_cell: _State | None = None


def before_cell(session: object) -> None:
    """A pool's history begins with the cell that started it, which may have gone on to make changes."""
    global _before_the_cell
    if isinstance(session, Session):  # an export only pretends to have one
        _history(session)
    _before_the_cell = _look()


def impose_on(session: Session) -> None:
    """Gives a kept pool the folder and the variables that a new one would have got from this kernel's earlier cells."""
    now = _look()
    inherits = bool(session.options.slurm) or all(host.is_local for host in session.options.host_list)
    _histories[session] = _History(_State(None, psutil.Process().environ() if inherits else now.variables, now.path))


def describe(session: Session) -> EnvironmentChanges | None:
    return _history(session).update(_look(), session.options)


def _history(session: Session) -> _History:
    return _histories.setdefault(session, _History(_before_the_cell or _look()))


def _look() -> _State:
    try:
        folder = os.getcwd()
    except OSError:  # it has been deleted
        folder = None
    path = [entry for entry in sys.path if isinstance(entry, str) and not entry.startswith(_PACKAGES)]
    return _State(folder, os.environ.copy(), path)


def _differences(old: _State, new: _State, options: Options) -> Iterator[tuple[Kind, str, str | None]]:
    if new.folder not in (old.folder, None):
        yield "folder", "", new.folder
    for name in sorted({name for name, _ in old.variables.items() ^ new.variables.items()}):
        yield from _variable_changes(name, new.variables.get(name), options)
    for entry in set(old.path) - set(new.path):
        yield "path", entry, None
    added = [entry for entry in new.path if new.path.count(entry) > old.path.count(entry)]
    last_kept = max((index for index, entry in enumerate(new.path) if entry not in added), default=-1)
    ahead = [e for e in added if new.path.index(e) < (old.path.index(e) if e in old.path else last_kept)]
    yield from (("path", entry, "first") for entry in reversed(ahead))
    yield from (("path", entry, "last") for entry in added if entry not in ahead and entry not in old.path)


def _variable_changes(name: str, value: str | None, options: Options) -> Iterator[tuple[Kind, str, str | None]]:
    """The change itself, unless it is withheld, and a notice if it is withheld or leaves this machine."""
    if name in options.env:
        if value != options.env[name]:
            yield "notice", name, f"The ranks keep the {name} that --env gave them."
    elif not has_other_hosts(options):
        yield "variable", name, value
    elif may_leave_this_machine(name, value, _typed_cells()):
        yield "variable", name, value
        if value is not None:
            yield "notice", name, f"The notebook's {name} was sent to the other hosts."
    else:
        advice = "If they need it, set it in a distributed cell or with --env."
        yield "notice", name, f"The notebook's new {name} may be private, and was not sent to the ranks. {advice}"


def _typed_cells() -> list[str]:
    shell = get_ipython()
    return list(shell.history_manager.input_hist_raw) if shell and shell.history_manager else []
