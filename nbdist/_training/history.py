"""The steps that one model, optimizer, scheduler or scaler has taken."""

from __future__ import annotations

import collections
import time
from typing import Any

import torch

from nbdist._protocol.training import Position

_SAMPLES_KEPT = 6
_ELEMENTS_SAMPLED = 32


class History:
    def __init__(self) -> None:
        self.serial = time.time_ns()
        self.ended = 0.0
        """When its latest step ended."""
        self.position: Position = (0, 0)
        self.cut_short = False
        """Its latest step has begun to change things, and has not ended."""
        self.samples: collections.deque[Sample] = collections.deque(maxlen=_SAMPLES_KEPT)


class Sample:
    """An optimizer's rates after a step, and a few values of one parameter and its gradient.

    Taking it never waits for the GPU.
    """

    def __init__(self, position: Position, optimizer: Any) -> None:
        self.position = position
        self.rates = [group["lr"] for group in optimizer.param_groups if type(group.get("lr")) is float]
        self.parameter = 0
        """The parameter's id."""
        self.values: tuple[torch.Tensor, ...] = ()

        parameter = _last_with_a_gradient(optimizer)
        if parameter is None or (parameter.is_cuda and torch.cuda.is_current_stream_capturing()):
            return
        self.parameter = id(parameter)
        self.values = tuple(_first_elements(tensor) for tensor in (parameter, parameter.grad) if _is_dense(tensor))


def _last_with_a_gradient(optimizer: Any) -> Any:
    for group in reversed(optimizer.param_groups):
        for parameter in reversed(group["params"]):
            if parameter.is_leaf and parameter.grad is not None:
                return parameter
    return None


def _is_dense(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and tensor.layout is torch.strided and 0 not in tensor.stride()


def _first_elements(tensor: torch.Tensor) -> torch.Tensor:
    count = min(tensor.numel(), _ELEMENTS_SAMPLED)
    return tensor.detach().as_strided((count,), (1,)).clone()
