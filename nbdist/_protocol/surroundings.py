"""What has changed in the notebook's process since its pool started."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

Kind = Literal["folder", "variable", "path", "notice"]


@dataclass(frozen=True)
class Change:
    number: int
    """The number grows with each change, so that a rank can tell which changes it has applied."""
    kind: Kind
    name: str
    """The name of an environment variable, or an entry of sys.path."""
    value: str | None
    """None for what was removed. An entry of sys.path goes `first` or `last`."""


@dataclass(frozen=True)
class Surroundings:
    changes: tuple[Change, ...]
    """The latest change of each thing, oldest first: all that a new rank needs to catch up."""


class Merger:
    """Joins the changes of a pool's clients into one history, in which the latest change of each thing wins."""

    def __init__(self, folder: str) -> None:
        self._folder: str | None = folder
        self._changes: dict[tuple[Kind, str], Change] = {}
        self._last_of_client: dict[str, int] = {}
        self._count = 0

    @property
    def merged(self) -> Surroundings | None:
        return Surroundings(tuple(self._changes.values())) if self._changes else None

    def add(self, client: str, surroundings: Surroundings) -> bool:
        """Merge a client's changes, and return whether any of them was new."""
        new = [change for change in surroundings.changes if change.number > self._last_of_client.get(client, 0)]
        for change in new:
            self._last_of_client[client] = change.number
            if change.kind == "folder":
                if change.value == self._folder:  # a rank that has moved by itself stays there
                    continue
                self._folder = change.value
            self._count += 1
            self._changes.pop((change.kind, change.name), None)
            self._changes[change.kind, change.name] = replace(change, number=self._count)
        return bool(new)
