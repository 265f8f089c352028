"""Takes chance out of a step: each random number becomes a fixed value that is typical of it.

A seed would not do, since which number an element gets depends on how its tensor is split over the ranks.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from nbdist._torch import dispatch_modes

DROPOUT = "dropout"

# Both are off the middle, so that a comparison with 0.5 has a clear outcome, and a product with noise has a gradient.
_OF_UNIFORM = 0.55
_OF_NORMAL = 0.5


class Randomness:
    def __init__(self) -> None:
        self.fixed: set[str] = set()
        """The kinds of random numbers that the step has drawn."""
        self.unknown: set[str] = set()
        """The random operators that have no rule here, and so ran as they are."""

    def run(self, operator: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Run an operator for which `is_random` holds."""
        given = dispatch_modes.arguments_by_name(operator, arguments, named)
        name = dispatch_modes.name_of(operator)
        rate = _dropout_argument(operator)
        if rate:
            if given[rate]:
                self.fixed.add(DROPOUT)
            arguments, named = dispatch_modes.with_argument(operator, arguments, named, rate, 0.0)
            return operator(*arguments, **named)

        result = operator(*arguments, **named)  # for its shape, and for torch's own errors
        kind = name.partition("_")[0]  # also in place, and like another tensor
        typical = _typical_value(kind, given, result)
        if typical is None:
            self.unknown.add(name)
            return result
        self.fixed.add(DROPOUT if name == "bernoulli_" else kind)  # dropout on the CPU draws its mask so
        if isinstance(typical, torch.Tensor):
            return result.copy_(typical)
        return result.fill_(typical)


@functools.cache
def is_random(operator: Any) -> bool:
    return dispatch_modes.draws_random_numbers(operator) or bool(_dropout_argument(operator))


@functools.cache
def _dropout_argument(operator: Any) -> str:
    """Name the argument that gives a fused kernel its rate of dropout. The kernel for its backward pass has one too."""
    if dispatch_modes.name_of(operator) == "native_dropout":
        return "p"
    return next((name for name in dispatch_modes.argument_names(operator) if name in ("dropout_p", "dropout")), "")


def _typical_value(kind: str, given: dict[str, Any], result: Any) -> torch.Tensor | float | None:
    typical: torch.Tensor | float | None = None
    match kind:
        case "bernoulli":  # dropout divides its mask by this mean, and is then the identity
            typical = given.get("p", given["self"])
        case "rand" | "uniform":
            low = given.get("from", 0.0)
            typical = low + _OF_UNIFORM * (given.get("to", 1.0) - low)
        case "randn" | "normal":
            typical = given.get("mean", 0.0) + _OF_NORMAL * given.get("std", 1.0)
        case "exponential":
            typical = 1 / given["lambd"]
        case "randint":
            typical = (given.get("low", 0) + given["high"]) // 2
        case "random":
            low = given.get("from", 0)
            typical = (low + (given.get("to") or low + 2)) // 2
        case "randperm":
            typical = torch.arange(given["n"])
        case "multinomial":
            count = 1 if given["replacement"] else given["num_samples"]
            typical = given["self"].topk(count).indices.expand_as(result)
    return typical
