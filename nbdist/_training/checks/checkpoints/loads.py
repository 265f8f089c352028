"""Reports what dcp.load and `load_state_dict` have left unused."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import Any

import torch

from nbdist._process.frames import PACKAGE, is_user_file
from nbdist._protocol.observations import Fact, Load, UnusedWeights
from nbdist._torch.checkpoints import DcpLoad, is_in_dcp
from nbdist._training import events
from nbdist._training.checks.base import AT_RISK, MAX_SAMPLED, Cell, Check, is_recent
from nbdist._training.checks.checkpoints.skipped import skipped_by_mistake, unused_by_mistake
from nbdist._training.checks.naming import users_place, without_wrappers
from nbdist._training.values.fingerprint import digest

_MAX_KEYS = 256


class PartialLoadCheck(Check):
    code = "partial-load"

    def __init__(self, cell: Cell) -> None:
        self._namer = cell.namer
        self._loads: dict[str, tuple[Load, float]] = {}
        self._unused: weakref.WeakKeyDictionary[torch.nn.Module, UnusedWeights] = weakref.WeakKeyDictionary()
        self._loaded: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        cell.keep(events.dcp_loading.subscribe(self._note_dcp_load, AT_RISK))
        cell.keep(events.loading_weights.subscribe(self._before_load, AT_RISK))

    def facts(self) -> Iterable[Fact]:
        for load, when in list(self._loads.values()):
            yield dataclasses.replace(load, is_recent=is_recent(when))
        yield from list(self._unused.values())

    def _note_dcp_load(self, load: DcpLoad) -> None:
        keys = sorted(load.stored)
        checkpoint = digest((load.identity, keys))
        if checkpoint not in self._loads and len(self._loads) >= MAX_SAMPLED:
            return
        causes = dict(skipped_by_mistake(load))
        if "absent" in causes.values():
            self._excuse_chosen_keys(load, causes)
        loaded = sum(1 << index for index, key in enumerate(keys) if key in load.asked_for)
        skipped = tuple((index, key, causes[key]) for index, key in enumerate(keys) if key in causes)
        found = Load(checkpoint, users_place(), loaded, skipped[:: math.ceil(len(skipped) / _MAX_KEYS) or 1])
        if checkpoint in self._loads:  # a checkpoint may be loaded in several calls
            earlier, _ = self._loads[checkpoint]
            found = dataclasses.replace(found if skipped else earlier, loaded=loaded | earlier.loaded)
        self._loads[checkpoint] = (found, time.monotonic())

    def _excuse_chosen_keys(self, load: DcpLoad, causes: dict[str, str]) -> None:
        """An absent key is a mistake only among a model's weights, and only if that model lacks it.

        A state dict has all the parameters of its model, so the user has taken out any others.
        """
        models = [_names_in(model) for model in self._namer.all_models()]
        asked_for = collections.defaultdict(set)
        for key in load.asked_for & load.tensors:
            *holder, name = load.stored[key]
            asked_for[tuple(holder)].add(without_wrappers(str(name)))
        closest = {holder: _closest(models, names) for holder, names in asked_for.items()}
        for key, cause in list(causes.items()):
            *holder, name = load.stored[key]
            model = closest.get(tuple(holder))
            if cause == "absent" and (not model or without_wrappers(str(name)) in model):
                del causes[key]

    def _before_load(self, module: torch.nn.Module, state: object) -> Callable[[Any], None] | None:
        """Only the user's own calls count, also through `set_state_dict`.

        A library may try several spellings of the keys, or load in pieces.
        """
        if not isinstance(state, Mapping) or not _is_called_by_the_user():
            return None
        return functools.partial(self._after_load, module, list(state))

    def _after_load(self, module: torch.nn.Module, given: list[str], result: Any) -> None:
        if result is None:
            return
        missing = list(result.missing_keys)
        unused = unused_by_mistake(given, missing, result.unexpected_keys, is_first_load=module not in self._loaded)
        if unused:
            subject = self._namer.subject_of(module)
            self._unused[module] = UnusedWeights(subject, users_place(), tuple(unused), missing[0])
        elif len(given) > len(result.unexpected_keys):
            self._loaded.add(module)
            self._forget_what_is_loaded({id(each) for each in module.parameters()})

    def _forget_what_is_loaded(self, parameters: set[int]) -> None:
        """A second attempt has worked, on the model itself or on what wraps it or is wrapped by it."""
        for module in list(self._unused):
            if not parameters.isdisjoint(map(id, module.parameters())):
                del self._unused[module]


def _closest(models: list[set[str]], names: set[str]) -> set[str] | None:
    """Return the smallest model that has the most of these names. The one that was saved may still be there too."""
    fitting = [model for model in models if not names.isdisjoint(model)]
    return min(fitting, key=lambda model: (-len(model & names), len(model)), default=None)


def _names_in(model: torch.nn.Module) -> set[str]:
    named = (*model.named_parameters(), *model.named_buffers())
    return {without_wrappers(name) for name, _ in named}


def _is_called_by_the_user() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (frame.f_code.co_filename.startswith(PACKAGE) or is_in_dcp(frame)):
        frame = frame.f_back
    return frame is not None and is_user_file(frame.f_code.co_filename)
