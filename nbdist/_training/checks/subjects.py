"""Names models, optimizers and loaders as the user would."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from nbdist._protocol.observations import Subject
from nbdist._training.models.bundles import name_of
from nbdist._training.values.finder import Found

Search = Callable[[], Iterator[Found]]
"""Yields a search of the notebook's variables, and then one that includes the running functions' variables."""


class Subjects:
    """A search can take milliseconds, so each object is named once."""

    def __init__(self, search: Search, first_serial: int) -> None:
        self.search = search
        self._serials = itertools.count(first_serial)
        self._known: dict[int, Subject] = {}

    def of(self, value: Any) -> Subject:
        if id(value) not in self._known:
            self._known[id(value)] = Subject(self._name(value), next(self._serials))
            weakref.finalize(value, self._known.pop, id(value), None).atexit = False
        return self._known[id(value)]

    def _name(self, value: Any) -> str:
        for found in self.search():
            with contextlib.suppress(KeyError):
                return name_of(found, value).removesuffix("._orig_mod")  # the model inside torch.compile
        return type(getattr(value, "module", value)).__name__
