"""Finds an optimizer that steps parameters which the model no longer uses.

The sign is stepped parameters without gradients, together with gradients without an optimizer. Either alone is common.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from nbdist._protocol.observations import Fact, StaleOptimizer
from nbdist._torch.autograd import in_backward
from nbdist._torch.cuda_streams import is_capturing
from nbdist._torch.tensors import local_tensor, version_of
from nbdist._training import events
from nbdist._training.checks.base import AT_RISK, MAX_SAMPLED, Cell, Check
from nbdist._training.checks.naming import trained_by_name
from nbdist._training.checks.weights.measuring import is_due
from nbdist._training.models.trainings import trained_in
from nbdist._training.values.tensors import is_sharded, parameters_of

_MAX_SEARCHES = 3


class _Mark(NamedTuple):
    """A parameter's gradient, as one look has seen it."""

    first_seen: float
    version: int
    backward_began: float


class _Gradients:
    """One look at gradients, which tells new ones from those that have lain unchanged since the look before."""

    def __init__(self, earlier: dict[int, _Mark], backward_began: float) -> None:
        self.marks: dict[int, _Mark] = {}
        self._earlier = earlier
        self._backward_began = backward_began

    def is_fresh(self, parameter: torch.Tensor) -> bool:
        if not parameter.is_leaf or parameter.grad is None:
            return False
        # The gradient is stamped, since its id may be that of an earlier one.
        first_seen = vars(parameter.grad).setdefault("_nbdist_seen", self._backward_began)
        now = _Mark(first_seen, version_of(local_tensor(parameter.grad)), self._backward_began)
        self.marks[id(parameter)] = now
        then = self._earlier.get(id(parameter))
        if then is None or then.backward_began >= now.backward_began:
            return True
        return then.first_seen != now.first_seen or then.version != now.version


class _Watched:
    """An optimizer that has stepped in the cell."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = weakref.ref(optimizer)
        self.steps = 0
        self.searches = 0
        self.marks: dict[int, _Mark] | None = None
        """Those of the last look: of the optimizer's gradients and, if some were idle, of those not stepped."""
        self.found: StaleOptimizer | None = None


class _Candidate(NamedTuple):
    """A model that the optimizer may have been meant to train."""

    model: torch.nn.Module
    untrained: tuple[str, ...]
    is_whole: bool


class StaleOptimizerCheck(Check):
    code = "stale-optimizer"

    def __init__(self, cell: Cell) -> None:
        self._steps = cell.steps
        self._namer = cell.namer
        self._watched: list[_Watched] = []
        cell.keep(events.before_step.subscribe(self._before_step, AT_RISK))

    def facts(self) -> Iterable[Fact]:
        return [watched.found for watched in self._watched if watched.found]

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if in_backward():
            return
        watched = self._watch(optimizer)
        if watched is None or watched.found or watched.searches >= _MAX_SEARCHES:
            return
        watched.steps += 1
        if is_due(watched.steps, self._steps.pace.rate) and self._steps.has_run_backward and not is_capturing():
            watched.found = self._look(optimizer, watched)

    def _watch(self, optimizer: torch.optim.Optimizer) -> _Watched | None:
        for watched in self._watched:
            if watched.optimizer() is optimizer:
                return watched
        if len(self._watched) >= MAX_SAMPLED:
            return None
        self._watched.append(_Watched(optimizer))
        return self._watched[-1]

    def _look(self, optimizer: torch.optim.Optimizer, watched: _Watched) -> StaleOptimizer | None:
        is_first_look = watched.marks is None
        gradients = _Gradients(watched.marks or {}, self._steps.backward_began)
        watched.marks = gradients.marks
        own = {id(parameter): parameter for parameter in parameters_of(optimizer)}
        trainable = [parameter for parameter in own.values() if parameter.requires_grad]
        idle = [parameter for parameter in trainable if parameter.is_leaf and not gradients.is_fresh(parameter)]
        if trainable and not idle:
            return None

        watched.searches += 1
        models = self._namer.all_models()
        stepped = self._stepped_parameters()
        # A living model may merely have had no part in this step, but then another optimizer has had gradients.
        trains_nothing = not is_first_look and not any(map(gradients.is_fresh, stepped.values()))
        suspects = idle if trains_nothing else _in_no_model(idle, models)

        candidates = []
        for model in models:
            named = trained_by_name(model)
            untrained = [name for name, each in named.items() if id(each) not in stepped and gradients.is_fresh(each)]
            if not untrained:
                continue
            is_its_own = any(id(parameter) in own for parameter in named.values())
            if trains_nothing and is_its_own and not trainable:  # it holds only the frozen part of its model
                candidates.append(_Candidate(model, tuple(untrained), is_whole=True))
            elif _could_replace([named[name] for name in untrained], suspects, is_its_own, len(idle) < len(trainable)):
                candidates.append(_Candidate(model, tuple(untrained), is_whole=not is_its_own))
        if not candidates:
            return None
        if len(candidates) > 1 and is_first_look:  # old gradients are told from new ones only at the second look
            return None
        return self._describe(optimizer, candidates[0], suspects)

    def _stepped_parameters(self) -> dict[int, torch.Tensor]:
        stepped = {}
        for watched in self._watched:
            optimizer = watched.optimizer()
            if optimizer is not None:
                stepped.update({id(parameter): parameter for parameter in parameters_of(optimizer)})
        return stepped

    def _describe(self, optimizer: object, candidate: _Candidate, suspects: Sequence[torch.Tensor]) -> StaleOptimizer:
        was_sharded_later = is_sharded(candidate.model) and bool(suspects) and not any(map(is_sharded, suspects))
        return StaleOptimizer(
            self._namer.subject_of(optimizer),
            self._namer.subject_of(candidate.model).name,
            candidate.untrained,
            candidate.is_whole,
            was_sharded_later,
        )


def _in_no_model(parameters: Iterable[torch.Tensor], models: Iterable[Any]) -> list[torch.Tensor]:
    held = {id(parameter) for model in models for parameter in trained_in(model)}
    return [parameter for parameter in parameters if id(parameter) not in held]


def _could_replace(
    new: Sequence[torch.Tensor], old: Sequence[torch.Tensor], is_partly_trained: bool, trains_others: bool
) -> bool:
    """Whether the new parameters may have replaced the old ones.

    An optimizer that trains nothing is surely stale, and a rebuild or sharding may have changed any size. One that is
    at work may just have some idle parameters, beside a teacher that gets gradients, so the two must look alike.
    """
    if is_partly_trained:  # a new head may have another width
        return sorted(each.ndim for each in new) == sorted(each.ndim for each in old)
    if trains_others:
        return sorted(each.shape for each in new) == sorted(each.shape for each in old)
    return len(new) == len(old) or len(old) > 1
