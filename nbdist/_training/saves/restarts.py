"""Notices that a cell starts over with weights that it has trained, as a sweep does between two of its runs.

A loop may well change weights between its steps, as clipping and averaging do. So a change alone shows nothing here.
It is a new start if a new optimizer comes with it, if the weights are back at those of the cell's first step, or if
they bear no likeness to what they just were. What starts over more often than the cell saves is one loop, as the
rounds of federated learning are.

Weights are read only at a save, at an optimizer's first step, and after more writes than the step before had.
Only a save waits for the GPU.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence

import torch

from nbdist._torch.cuda_streams import is_capturing
from nbdist._torch.function_modes import hidden_from_modes
from nbdist._torch.tensors import local_tensor, version_of
from nbdist._training import events
from nbdist._training.values.tensors import is_readable, parameters_of, spread_over

_PARAMETERS_SAMPLED = 8
_ELEMENTS_SAMPLED = 256
_LEAST_LIKENESS = 0.5  # as a cosine. Weights that are drawn anew have about 0, and those in training nearly 1
_AT_RISK = "The saves of one run in a cell may give way to those of the next"


class Restarts:
    def __init__(self) -> None:
        self._is_following = False
        self._shortest_run = 0
        self._by_optimizer: dict[int, _Weights] = {}
        self._all: list[_Weights] = []

    def follow(self, steps_between_saves: int | None = None) -> None:
        """Begin to watch the steps. A rank that never saves does not pay for that."""
        if steps_between_saves is not None:
            self._shortest_run = steps_between_saves
        if not self._is_following:
            self._is_following = True
            events.before_step.subscribe(self._before_step, _AT_RISK)

    def begin_cell(self) -> None:
        self._shortest_run = 0
        for weights in self._all:
            weights.begin_cell()

    def take(self) -> set[int]:
        """Return the ids of the parameters that have been started over since the last call."""
        self._all = [weights for weights in self._all if weights.exist]
        return {key for weights in self._all if weights.take_restart(self._shortest_run) for key in weights.ids}

    def steps_of(self, ids: frozenset[int]) -> int:
        """Count the steps that have been seen to begin for any of these parameters."""
        return sum(weights.steps for weights in self._all if not ids.isdisjoint(weights.ids))

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        weights = self._by_optimizer.get(id(optimizer))
        is_new = weights is None
        if weights is None:
            weights = self._by_optimizer[id(optimizer)] = self._weights_of(list(parameters_of(optimizer)))
            weakref.finalize(optimizer, self._by_optimizer.pop, id(optimizer), None).atexit = False
        weights.before_step(is_new, self._shortest_run)

    def _weights_of(self, parameters: Sequence[torch.Tensor]) -> _Weights:
        """A new optimizer may take over the parameters of an earlier one."""
        ids = frozenset(map(id, parameters))
        self._all = [weights for weights in self._all if weights.exist]
        for weights in self._all:
            if weights.ids == ids:
                return weights
        self._all.append(_Weights(parameters))
        return self._all[-1]


class _Weights:
    """The parameters that one optimizer trains."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self.ids = frozenset(map(id, parameters))
        self.steps = 0
        self._steps_in_cell = 0
        self._run_began: torch.Tensor | float = -math.inf
        """The step of this cell at which they last started over."""
        trainable = [each for each in parameters if each.requires_grad]
        matrices = [each for each in trainable if each.ndim > 1] or trainable  # a bias may wander as if it were new
        stride = math.ceil(len(matrices) / _PARAMETERS_SAMPLED) or 1
        self._sampled = [weakref.ref(each) for each in matrices[::-stride]]
        self._first: torch.Tensor | None = None
        """A sample from the first step of the last cell that trained them."""
        self._latest: torch.Tensor | None = None
        self._has_restarted: torch.Tensor | bool = False
        self._writes = self._count_writes()
        """Their number when the latest step began."""
        self._writes_per_step = 0

    @property
    def exist(self) -> bool:
        return any(each() is not None for each in self._sampled)

    def begin_cell(self) -> None:
        self._steps_in_cell = 0
        self._run_began = -math.inf

    def before_step(self, has_new_optimizer: bool, shortest_run: int) -> None:
        writes = self._count_writes()
        was_written_to = self._are_more_than_a_steps(writes)
        if has_new_optimizer or was_written_to:
            self._compare(shortest_run, is_certain=has_new_optimizer and was_written_to)
        if not self._steps_in_cell:
            self._first = self._latest = self._sample()
        self._writes_per_step = writes - self._writes
        self._writes = writes
        self._steps_in_cell += 1
        self.steps += 1

    def take_restart(self, shortest_run: int) -> bool:
        if self._are_more_than_a_steps(self._count_writes()):
            self._compare(shortest_run, is_certain=False)
        else:
            self._latest = self._sample()
        has_restarted = bool(self._has_restarted)
        self._has_restarted = False
        return has_restarted

    def _count_writes(self) -> int:
        """torch counts each write to a tensor, except one through `.data`."""
        return sum(version_of(parameter) for each in self._sampled if (parameter := each()) is not None)

    def _are_more_than_a_steps(self, writes: int) -> bool:
        return writes - self._writes > self._writes_per_step

    @hidden_from_modes
    def _compare(self, shortest_run: int, is_certain: bool) -> None:
        first = self._first
        earlier = self._latest
        now = self._latest = self._sample()
        if first is None or earlier is None or now is None or not _are_alike_in_form(first, earlier, now):
            return
        is_back = (now == first).all() & (earlier != first).any()
        is_alike = torch.cosine_similarity(now, earlier, dim=0) >= _LEAST_LIKENESS
        is_drawn_anew = ~is_alike & earlier.any() & now.isfinite().all()
        starts_over = is_back | is_drawn_anew | is_certain
        was_long_enough = self._steps_in_cell - self._run_began >= shortest_run
        self._has_restarted = (starts_over & was_long_enough) | self._has_restarted
        self._run_began = torch.where(starts_over, float(self._steps_in_cell), self._run_began)

    @hidden_from_modes
    def _sample(self) -> torch.Tensor | None:
        if is_capturing():
            return None
        tensors = [local_tensor(parameter) for each in self._sampled if (parameter := each()) is not None]
        readable = [each for each in tensors if is_readable(each)]
        parts = [spread_over(each, _ELEMENTS_SAMPLED).float() for each in readable if each.device == readable[0].device]
        return torch.cat(parts) if parts else None


def _are_alike_in_form(*samples: torch.Tensor) -> bool:
    return len({(each.shape, each.device) for each in samples}) == 1
