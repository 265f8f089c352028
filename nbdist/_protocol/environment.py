"""What has changed in the notebook's process since its pool started."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from nbdist._protocol.message import message

Kind = Literal["folder", "variable", "path", "notice"]


@message
class Change:
    number: int
    """The number grows with each change, so that a rank can tell which changes it has applied."""
    kind: Kind
    name: str
    """The name of an environment variable, or an entry of sys.path."""
    value: str | None
    """None for what was removed. An entry of sys.path goes `first` or `last`."""


@message
class EnvironmentChanges:
    changes: tuple[Change, ...]
    """The latest change of each thing, oldest first: all that a new rank needs to catch up."""


class ChangeMerger:
    """Joins the changes of a pool's clients into one history, in which the latest change of each thing wins.

    The folder is the exception: each client's cells go on in the folder in which its last one ran.
    """

    def __init__(self, folder: str) -> None:
        self._folder: str | None = folder
        self._changes: dict[tuple[Kind, str], Change] = {}
        self._last_of_client: dict[str, int] = {}
        self._folder_of_client: dict[str, str | None] = {}
        self._count = 0

    @property
    def merged(self) -> EnvironmentChanges | None:
        return EnvironmentChanges(tuple(self._changes.values())) if self._changes else None

    def pending(self, client: str, environment: EnvironmentChanges | None) -> list[Change]:
        """What would have to change on the ranks for a cell of this client, oldest first."""
        sent = environment.changes if environment else ()
        new = [change for change in sent if change.number > self._last_of_client.get(client, 0)]
        folders = [change.value for change in new if change.kind == "folder"]
        folder = folders[-1] if folders else self._folder_of_client.get(client, self._folder)
        others = [change for change in new if change.kind != "folder"]
        if folder == self._folder:  # a rank that has moved by itself stays there
            return others
        return [Change(0, "folder", "", folder), *others]

    def add(self, client: str, environment: EnvironmentChanges | None) -> bool:
        """Merge a client's changes, and return whether any of them was new."""
        pending = self.pending(client, environment)
        for change in pending:
            if change.kind == "folder":
                self._folder = change.value
            self._count += 1
            self._changes.pop((change.kind, change.name), None)
            self._changes[change.kind, change.name] = replace(change, number=self._count)
        self._folder_of_client[client] = self._folder
        if environment and environment.changes:
            self._last_of_client[client] = environment.changes[-1].number
        return bool(pending)
