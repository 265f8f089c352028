"""Finds a model that DDP or FSDP1 wraps although it has wrapped it already."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch.nn.parallel import DistributedDataParallel

from nbdist._protocol.observations import Fact, Subject, WrappedTwice
from nbdist._torch import modules
from nbdist._training import events
from nbdist._training.checks.base import AT_RISK, Cell, Check
from nbdist._training.checks.naming import users_place
from nbdist._training.models.adapters import fsdp1


class _Unnamed(NamedTuple):
    model: weakref.ref[Any]
    wrapper: str
    place: str


class WrappedTwiceCheck(Check):
    code = "wrapped-twice"

    def __init__(self, cell: Cell) -> None:
        self._namer = cell.namer
        self._unnamed: list[_Unnamed] = []
        """A model has no name until the user's line has assigned it, so it is named only when it is reported."""
        self._found: dict[Subject, WrappedTwice] = {}
        self._checked: weakref.WeakSet[Any] = weakref.WeakSet()
        cell.keep(events.ddp_built.subscribe(self._check_built, AT_RISK))
        cell.keep(events.forward.subscribe(self._before_forward, AT_RISK))

    def facts(self) -> Iterable[Fact]:
        while self._unnamed:
            unnamed = self._unnamed.pop()
            model = unnamed.model()
            if model is not None:
                subject = self._namer.subject_of(model)
                self._found.setdefault(subject, WrappedTwice(subject, unnamed.wrapper, unnamed.place))
        return self._found.values()

    def _before_forward(self, model: Any, arguments: object, named: object) -> None:
        if model not in self._checked:
            self._check(model, place="")

    def _check_built(self, model: Any) -> None:
        self._check(model, users_place())

    def _check(self, model: Any, place: str) -> None:
        self._checked.add(model)
        if isinstance(model, DistributedDataParallel):
            inner = getattr(model.module, modules.COMPILED_CHILD, model.module)
            if isinstance(inner, DistributedDataParallel):
                self._unnamed.append(_Unnamed(weakref.ref(model), "DistributedDataParallel", place))
        elif fsdp1.is_wrapper(model) and fsdp1.is_wrapper(model.module):
            self._unnamed.append(_Unnamed(weakref.ref(model), "FullyShardedDataParallel", place))
