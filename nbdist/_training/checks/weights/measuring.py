"""When weights are sampled, and what a sample reads of them."""

from __future__ import annotations

import collections
import math
from typing import Any

import torch

from nbdist._protocol.observations import VALUES_OF_A_PARAMETER
from nbdist._torch.tensors import local_tensor, norms_of
from nbdist._training.values.tensors import is_readable

_MAX_PARAMETERS = 1024
_MAX_SECONDS_BETWEEN_SAMPLES = 10.0


def is_due(step: int, steps_per_second: float | None) -> bool:
    """Whether to sample: at multiples of a power of two, so that ranks which choose different ones share some steps."""
    longest_gap = step
    if steps_per_second:
        longest_gap = min(step, int(steps_per_second * _MAX_SECONDS_BETWEEN_SAMPLES))
    exponent = max(1, longest_gap).bit_length() - 1
    return step % (1 << exponent) == 0


def choose_parameters(named: list[tuple[str, torch.Tensor]]) -> list[tuple[str, torch.Tensor]]:
    """Return the parameters that can be measured, or an even spread of them if they are many."""
    readable = [(name, parameter) for name, parameter in named if is_readable(local_tensor(parameter))]
    stride = max(1, math.ceil(len(readable) / _MAX_PARAMETERS))
    return readable[::stride]


def learning_rates(owner: Any) -> tuple[float, ...]:
    """Return those of an optimizer's learning rates that can be read without waiting for a GPU."""
    rates = []
    for group in getattr(owner, "param_groups", ()):
        rate = group.get("lr")
        is_on_the_host = isinstance(rate, torch.Tensor) and rate.is_cpu and rate.numel() == 1
        if is_on_the_host or isinstance(rate, (int, float)):
            rates.append(float(rate))
    return tuple(rates)


@torch.no_grad()
def measure(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Return a table with a row for each tensor: its norm, and then a few of its values."""
    alike = collections.defaultdict(list)
    for index, tensor in enumerate(tensors):
        alike[tensor.device, tensor.dtype].append(index)
    if len(alike) == 1:
        return _measure_alike(tensors)
    device = next((device for device, _ in alike if device.type != "cpu"), tensors[0].device)
    rows: dict[int, torch.Tensor] = {}
    for indices in alike.values():
        table = _measure_alike([tensors[index] for index in indices])
        rows.update(zip(indices, table.to(device, non_blocking=True), strict=True))
    return torch.stack([rows[index] for index in range(len(tensors))])


def _measure_alike(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Measure tensors of one device and dtype, with a few kernels for all of them."""
    norms = norms_of(tensors, torch.promote_types(tensors[0].dtype, torch.float32))
    values = []
    for tensor in tensors:
        stride = (tensor.numel() - 1) // VALUES_OF_A_PARAMETER
        values.append(tensor.as_strided((VALUES_OF_A_PARAMETER,), (stride,)))
    return torch.cat([torch.stack(tuple(norms)).unsqueeze(1), torch.stack(values)], 1).double()
