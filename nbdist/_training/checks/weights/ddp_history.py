"""Keeps what has happened to each DDP model since it was wrapped, across cells. That explains a drift."""

from __future__ import annotations

import time
import weakref
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from nbdist._torch.function_modes import hidden_from_modes
from nbdist._training import events
from nbdist._training.checks.naming import users_place


class DdpHistory:
    def __init__(self, model: Any) -> None:
        self.wrapped_at = users_place()
        self.wrapping_time = time.monotonic()
        self.was_trainable = {id(parameter): parameter.requires_grad for parameter in model.module.parameters()}
        self.loaded_at = ""
        self.forward_passes = 0
        """Those with gradients."""
        self.is_synced = True
        """The latest forward pass has prepared a reduction."""
        self.is_averaged = False
        """The user brings the replicas together now and then, as in local SGD."""


class DdpHistories:
    def __init__(self) -> None:
        self._by_model: weakref.WeakKeyDictionary[Any, DdpHistory] = weakref.WeakKeyDictionary()

    def install(self, at_risk: str) -> None:
        events.ddp_built.subscribe(self._note_wrapping, at_risk)
        events.forward.subscribe(self._note_forward, at_risk)
        events.loading_weights.subscribe(self._note_loading, at_risk)

    def items(self) -> list[tuple[Any, DdpHistory]]:
        """Return each living model with its history."""
        return list(self._by_model.items())

    @hidden_from_modes
    def _note_wrapping(self, model: torch.nn.Module) -> None:
        if model not in self._by_model:  # a healing builds the reducer again
            self._by_model[model] = DdpHistory(model)

    def _note_forward(self, model: torch.nn.Module, arguments: object, named: object) -> None:
        if not (isinstance(model, DistributedDataParallel) and torch.is_grad_enabled()):
            return
        history = self._by_model.get(model)
        if history is not None:
            history.forward_passes += 1
            history.is_synced = model.require_backward_grad_sync

    def _note_loading(self, module: torch.nn.Module, state: object) -> None:
        if not self._by_model:
            return
        first = next(module.parameters(), None)
        for _, history in self.items():
            if id(first) in history.was_trainable:
                history.loaded_at = users_place()
