"""Names models, optimizers, loaders and parameters as the user would."""

from __future__ import annotations

import itertools
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from nbdist._process.frames import make_frame
from nbdist._protocol.observations import Subject
from nbdist._torch import call_sites, modules
from nbdist._training.models.trainings import name_of, outermost_modules, trained_in
from nbdist._training.values.finder import Found

Search = Callable[[], Iterator[Found]]
"""Yields a search of the notebook's variables, and then one that includes the running functions' variables."""


class Namer:
    def __init__(self, search: Search) -> None:
        self._search = search
        self._serials = itertools.count(time.time_ns())  # a rank that replaces this one must not repeat them
        self._subjects: dict[int, Subject] = {}

    def subject_of(self, value: Any) -> Subject:
        """Name the object. That is done only once, since a search can take milliseconds."""
        key = id(value)
        if key not in self._subjects:
            self._subjects[key] = Subject(self._name_of(value), next(self._serials))
            weakref.finalize(value, self._subjects.pop, key, None).atexit = False
        return self._subjects[key]

    def models(self) -> Iterator[Any]:
        """Yield the outermost models in the notebook's variables, and then again with those of running functions."""
        for found in self._search():
            yield from outermost_modules(found)

    def all_models(self) -> list[Any]:
        """Return each outermost model once, including those that only a running function holds."""
        *_, widest = self._search()
        return outermost_modules(widest)

    def _name_of(self, value: Any) -> str:
        for found in self._search():
            try:
                name = name_of(found, value)
            except KeyError:
                continue
            return name.removesuffix(f".{modules.COMPILED_CHILD}")
        return type(getattr(value, "module", value)).__name__


def trained_by_name(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the model's parameters as an optimizer holds them, by their names."""
    names = [name for name, _ in model.named_parameters()]
    return dict(zip(names, trained_in(model), strict=True))


def without_wrappers(path: str) -> str:
    """Return the path of a module or a parameter as it was before DDP, FSDP or torch.compile wrapped anything."""
    return ".".join(part for part in path.split(".") if part not in modules.WRAPPED_CHILDREN)


def global_variables() -> list[tuple[str, Any]]:
    """Return the global variables of the user's code that is running."""
    frame, _, _ = call_sites.find_issuer(sys._getframe(1))
    return [] if frame is None else list(frame.f_globals.items())


def users_place() -> str:
    """Return the place of the user's line that is running, or "" if there is none."""
    code, line, *_ = call_sites.locate(sys._getframe(1))
    if code is None:
        return ""
    return make_frame(code.co_filename, line, "").place
