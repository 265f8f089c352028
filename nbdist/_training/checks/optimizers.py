"""Finds an optimizer that steps parameters which the model no longer uses."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from nbdist._protocol.observations import StaleOptimizer
from nbdist._training.checks.subjects import Subjects
from nbdist._training.models.bundles import outermost_modules, trained_in
from nbdist._training.values.tensors import is_sharded, parameters_of

_MAX_SEARCHES = 3

Mark = tuple[float, int, float]
"""When a gradient was first seen, its version, and when the latest backward pass began."""


class StaleCheck:
    """Looks for stepped parameters without gradients and gradients without an optimizer. Either alone is common."""

    def __init__(self) -> None:
        self.found: StaleOptimizer | None = None
        self._marks: dict[int, Mark] | None = None
        """The marks from the last look: of the optimizer's gradients and, if some were idle, of those not stepped."""
        self._searches = 0

    def look(self, optimizer: Any, at_work: Collection[Any], subjects: Subjects, backward_began: float) -> None:
        """`at_work` holds the optimizers that have stepped in the cell."""
        if self.found or self._searches >= _MAX_SEARCHES:
            return
        earlier, marks = self._marks, dict[int, Mark]()
        self._marks = marks

        def is_fresh(parameter: Any) -> bool:
            if not parameter.is_leaf or parameter.grad is None:
                return False
            marks[id(parameter)] = mark = _mark(parameter, backward_began)
            return not _is_unchanged(mark, earlier, id(parameter))

        own = {id(parameter): parameter for parameter in parameters_of(optimizer)}
        trained = [parameter for parameter in own.values() if parameter.requires_grad]
        idle = [parameter for parameter in trained if parameter.is_leaf and not is_fresh(parameter)]
        if trained and not idle:
            return
        self._searches += 1
        models = outermost_modules(list(subjects.search())[-1])
        held = {id(parameter) for model in models for parameter in trained_in(model)}
        stepped = {id(parameter): parameter for each in at_work for parameter in parameters_of(each)}
        # A living model may merely have had no part in this step, but then another optimizer has had gradients.
        trains_nothing = earlier is not None and not any(map(is_fresh, stepped.values()))
        suspects = idle if trains_nothing else [parameter for parameter in idle if id(parameter) not in held]
        candidates = []
        for model in models:
            named = list(zip(dict(model.named_parameters()), trained_in(model), strict=True))
            left_out = {name: p for name, p in named if id(p) not in stepped and is_fresh(p)}
            is_its_own = any(id(parameter) in own for _, parameter in named)
            is_frozen = bool(left_out) and trains_nothing and is_its_own and not trained
            if is_frozen or _could_replace(list(left_out.values()), suspects, is_its_own):
                candidates.append((model, tuple(left_out), is_frozen or not is_its_own))
        # Old gradients are told from new ones only at the second look.
        if len(candidates) == 1 or (candidates and earlier is not None):
            model, names, is_whole = candidates[0]
            is_resharded = is_sharded(model) and bool(suspects) and not any(map(is_sharded, suspects))
            self.found = StaleOptimizer(subjects.of(optimizer), subjects.of(model).name, names, is_whole, is_resharded)


def _mark(parameter: Any, backward_began: float) -> Mark:
    """Stamp a gradient when it is first seen, since its id may be that of an earlier one."""
    stamp = vars(parameter.grad).setdefault("_nbdist_seen", backward_began)
    return stamp, getattr(parameter.grad, "_local_tensor", parameter.grad)._version, backward_began


def _is_unchanged(now: Mark, earlier: dict[int, Mark] | None, key: int) -> bool:
    """Whether the gradient is as it was at the earlier look, although a backward pass has run since."""
    then = earlier.get(key) if earlier else None
    return then is not None and then[:2] == now[:2] and then[2] < now[2]


def _could_replace(new: Sequence[Any], old: Sequence[Any], is_partly_trained: bool) -> bool:
    """Whether `new` may have replaced `old`. Sizes are ignored, since a rebuild or sharding can change them."""
    return bool(new) and (len(new) == len(old) or (not is_partly_trained and len(old) > 1))
