"""Finds an optimizer that steps parameters which the model no longer uses."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from nbdist._guard.checks.subjects import Subjects
from nbdist._guard.models.bundles import outermost_modules, trained_in
from nbdist._guard.models.tensors import is_sharded, parameters_of
from nbdist._protocol.observations import StaleOptimizer

_MOST_SEARCHES = 2

Mark = tuple[float, int, float]
"""When a gradient was first seen, its version, and when the latest backward pass began."""


class StaleCheck:
    """Parameters without gradients are common, and so are gradients without an optimizer. Both together are not."""

    def __init__(self) -> None:
        self.found: StaleOptimizer | None = None
        self._gradients: dict[int, Mark] | None = None
        self._searches = 0

    def look(self, optimizer: Any, at_work: Collection[Any], subjects: Subjects, backward_began: float) -> None:
        """`at_work` holds the optimizers that have stepped in the cell."""
        if self.found or self._searches >= _MOST_SEARCHES:
            return
        earlier, trained = self._gradients, [each for each in parameters_of(optimizer) if each.requires_grad]
        self._gradients = now = {id(p): _mark(p, backward_began) for p in trained if p.is_leaf and p.grad is not None}
        idle = [p for p in trained if p.is_leaf and (id(p) not in now or _is_unchanged(now[id(p)], earlier, id(p)))]
        if not idle:
            return
        self._searches += 1
        models = outermost_modules(list(subjects.search())[-1])
        held = {id(parameter) for model in models for parameter in trained_in(model)}
        # A living model may merely have had no part in this step.
        suspects = idle if earlier is not None and len(idle) == len(trained) else [p for p in idle if id(p) not in held]
        stepped = {id(parameter) for each in at_work for parameter in parameters_of(each)}
        own = set(map(id, trained))
        for model in models if suspects else ():
            named = list(zip(dict(model.named_parameters()), trained_in(model), strict=True))
            left_out = {name: p for name, p in named if p.is_leaf and p.grad is not None and id(p) not in stepped}
            is_partly_trained = any(id(parameter) in own for _, parameter in named)
            if _could_replace(list(left_out.values()), suspects, is_partly_trained):
                names, sharded = tuple(left_out), is_sharded(model) and not any(map(is_sharded, suspects))
                name = subjects.of(model).name
                self.found = StaleOptimizer(subjects.of(optimizer), name, names, not is_partly_trained, sharded)


def _mark(parameter: Any, backward_began: float) -> Mark:
    """The id of a gradient is used again, so a new one gets a stamp."""
    stamp = vars(parameter.grad).setdefault("_nbdist_seen", backward_began)
    return stamp, getattr(parameter.grad, "_local_tensor", parameter.grad)._version, backward_began


def _is_unchanged(now: Mark, earlier: dict[int, Mark] | None, key: int) -> bool:
    """Although there has been a backward pass since."""
    then = earlier.get(key) if earlier else None
    return then is not None and then[:2] == now[:2] and then[2] < now[2]


def _could_replace(new: Sequence[Any], old: Sequence[Any], is_partly_trained: bool) -> bool:
    """A model that was built again may have other sizes, and sharding may have joined its parameters."""
    return bool(new) and (len(new) == len(old) or (not is_partly_trained and len(old) > 1))
