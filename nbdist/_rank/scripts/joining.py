"""Gives a rank of `nbdist run` its GPU and its default group, when its script calls `init_process_group`.

Until then the script may choose its GPUs and its network, and no rank waits for another, as under torchrun.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Mapping

import torch

from nbdist._guard import generations
from nbdist._guard.guard import Guard
from nbdist._protocol.hosts import RankPlan
from nbdist._protocol.requests import Repair
from nbdist._torch.process_settings import following_set_device

_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
_WITHOUT_GPU = "ranks without a GPU"


class Joining:
    def __init__(self, guard: Guard, environment: Mapping[str, str], on_new_plan: Callable[[RankPlan], None]) -> None:
        """`environment` is the one that the script began with."""
        self._guard = guard
        self._environment = environment
        self._on_new_plan = on_new_plan
        self._is_settled = False
        self._has_set_device = False
        self._until_settled = contextlib.ExitStack()

    def begin(self, repair: Repair) -> None:
        """Reach the store, so that a wait for the other ranks can be judged. This waits for no rank."""
        assert repair.generation is not None
        self._repair = repair
        self._guard.begin_generation(repair.generation)
        self._guard.broken = False
        if self._guard.plan.device != "cpu":
            # Nothing else tells a script that has chosen GPU 0 from one that will choose after `init_process_group`.
            self._until_settled.enter_context(following_set_device(self._note_set_device))

    def _note_set_device(self) -> None:
        self._has_set_device = True

    def join(self, device_id: torch.device | int | None, meet: Callable[[], object]) -> None:
        """Make the default group. `meet` returns once every rank has called it."""
        guard = self._guard
        self.settle_device(device_id)
        planned_nccl = any("nccl" in spec.backend for spec in self._repair.groups)
        if planned_nccl and guard.plan.device == "cpu":
            guard.store.add(_WITHOUT_GPU, 1)
        meet()
        if planned_nccl and guard.store.add(_WITHOUT_GPU, 0):
            self._replan(dataclasses.replace(guard.plan, backend="gloo"))
        excepthook = sys.excepthook  # torch adds one that prints the traceback, which is the report's job
        specs = tuple(dataclasses.replace(spec, backend=guard.plan.backend) for spec in self._repair.groups)
        generations.make_groups(guard, specs)
        sys.excepthook = excepthook

    def settle_device(self, device_id: torch.device | int | None = None) -> None:
        """Follow the script's choice of GPU. This does not initialise CUDA."""
        plan = self._guard.plan
        if self._is_settled or plan.device == "cpu":
            return
        self._is_settled = True
        self._until_settled.close()
        current = {name: os.environ[name] for name in _GPU_VARIABLES if name in os.environ}
        changed = {name: value for name, value in current.items() if self._environment.get(name) != value}
        index = _chosen_index(torch.device(plan.device).index, device_id, self._has_set_device)
        if index is None:
            plan = dataclasses.replace(plan, device="cpu", backend="gloo" if "nccl" in plan.backend else plan.backend)
        else:
            plan = dataclasses.replace(plan, device=f"cuda:{index}")
        if changed or plan != self._guard.plan:
            self._replan(dataclasses.replace(plan, environment={**plan.environment, **changed}, gpu_uuid=""))

    def _replan(self, plan: RankPlan) -> None:
        guard = self._guard
        guard.plan = plan
        if plan.device == "cpu":
            guard.gpu = None
        elif guard.gpu:
            guard.gpu.move_to(torch.device(plan.device))
        self._on_new_plan(plan)


def _chosen_index(planned: int, device_id: torch.device | int | None, has_set_device: bool) -> int | None:
    """Return the GPU that the script has named or made current, or else the planned one. None if it sees none."""
    count = torch.cuda.device_count()
    if not count:
        return None
    named = device_id.index if isinstance(device_id, torch.device) else device_id
    if named is not None and 0 <= named < count:
        return named
    if torch.cuda.is_initialized() and (has_set_device or torch.cuda.current_device() != 0):
        return torch.cuda.current_device()
    return planned % count
