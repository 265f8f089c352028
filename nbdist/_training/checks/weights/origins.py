"""Keeps, across cells, how parameters that no wrapper declares began, and what the user's code has sent since."""

from __future__ import annotations

import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from nbdist._protocol.observations import Subject

_MAX_SHAPES = 512
_MAX_ORIGINS = 64

Shape = tuple[int, ...]


class Origin:
    """Some parameters, from the first step that any optimizer has taken on them."""

    def __init__(self, subject: Subject, named: Iterable[tuple[str, torch.Tensor]], settings: str) -> None:
        self.subject = subject
        self.settings = settings
        self.began = time.monotonic()
        self.first_sample = ""
        """A digest, once that sample has reached the host."""
        self.is_averaged = False
        self.is_overwritten = False
        """A load has come since, so the first sample no longer says how the copies began."""
        self._references = {name: weakref.ref(parameter) for name, parameter in named}

    def named(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the parameters that are still alive."""
        for name, reference in self._references.items():
            parameter = reference()
            if parameter is not None:
                yield name, parameter


class Origins:
    def __init__(self) -> None:
        self.optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """Those that have been sampled, by their ids."""
        self.sharded_optimizers = WeakIdKeyDictionary()
        """Those whose step scatters the gradients, and which so keep state for one shard: the number of shards."""
        self._all: list[Origin] = []
        self._sent: dict[Shape, float] = {}

    def __iter__(self) -> Iterator[Origin]:
        return iter(self._all)

    def origin_of(self, subject: Subject, named: list[tuple[str, torch.Tensor]], settings: str) -> Origin:
        """Return the origin of exactly these parameters. If they have none, they begin now."""
        wanted = [id(parameter) for _, parameter in named]
        living = []
        for origin in self._all:
            held = [id(parameter) for _, parameter in origin.named()]
            if held == wanted:
                if origin.is_overwritten:
                    origin.is_overwritten = False
                    origin.first_sample = ""
                    origin.settings = settings
                return origin
            if held:
                living.append(origin)
        self._all = [*living[-_MAX_ORIGINS:], Origin(subject, named, settings)]
        return self._all[-1]

    def note_loading(self, module: torch.nn.Module) -> None:
        loaded = {id(parameter) for parameter in module.parameters()} if self._all else set()
        for origin in self._all:
            if any(id(parameter) in loaded for _, parameter in origin.named()):
                origin.is_overwritten = True

    def note_sent(self, shape: Shape) -> None:
        """Note that the user's code has sent a tensor at a moment when that could be weights."""
        self._sent.pop(shape, None)
        self._sent[shape] = time.monotonic()
        if len(self._sent) > _MAX_SHAPES:
            del self._sent[next(iter(self._sent))]

    def sent_since(self, moment: float) -> list[Shape]:
        return [shape for shape, when in list(self._sent.items()) if when > moment]
