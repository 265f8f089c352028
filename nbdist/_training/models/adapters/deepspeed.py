"""DeepSpeed, whose engines nbdist can neither check nor reset."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator
from typing import Any

from nbdist._protocol.sharding import Shard
from nbdist._torch.modules import own_parameters
from nbdist._training.models.adapters.base import Adapter, Fault, Hidden, Placed, Reset
from nbdist._training.models.shards import type_of
from nbdist._training.values.finder import Found

_ENGINE = "DeepSpeedEngine"


class DeepSpeed(Adapter):
    name = "DeepSpeed"

    def __init__(self) -> None:
        self._cut: weakref.WeakSet[Any] = weakref.WeakSet()

    def is_mid_step(self, fault: Fault, found: Found) -> bool:
        return any(f"{os.sep}deepspeed{os.sep}runtime{os.sep}" in file for file in fault.files)

    def reset(self, reset: Reset) -> None:
        if reset.mid_step:
            self._cut.update(reset.found.with_base(_ENGINE))

    def placed(self, found: Found) -> Iterator[Placed]:
        for module, name, parameter in _partitioned(found):
            part = parameter.ds_tensor
            shard = Shard(tuple(parameter.ds_shape), tuple(part.shape), *type_of(part), None, "DeepSpeed ZeRO-3")
            yield Placed(module, name, parameter, shard)

    def hidden_tensors(self, found: Found) -> Hidden:
        return Hidden([parameter.ds_tensor for _, _, parameter in _partitioned(found)])

    def cannot_check(self, found: Found) -> Iterator[tuple[Any, str]]:
        for engine in found.with_base(_ENGINE):
            if engine in self._cut:
                yield engine, "a DeepSpeed engine that was cut in mid-step and must be built again"
            else:
                yield (
                    engine,
                    "a DeepSpeed engine: if the cell ended between its forward pass and its step, build it again",
                )


def _partitioned(found: Found) -> Iterator[tuple[Any, str, Any]]:
    """Yield the parameters under ZeRO-3, each of which is empty and keeps this rank's shard in an attribute."""
    for module in found.modules():
        for name, parameter in list(own_parameters(module).items()):
            if parameter is not None and vars(parameter).get("ds_tensor") is not None:
                yield module, name, parameter
