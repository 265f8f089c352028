"""The nodes of autograd's graphs, whose kinds torch tells only by the names of their classes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

_ONLY_MOVE_VALUES = {
    f"{name}Backward0"
    for name in ("T", "Transpose", "Permute", "View", "UnsafeView", "ReshapeAlias", "Clone", "Alias", "Unsqueeze")
}


def nodes_behind(roots: Iterable[Any]) -> set[Any]:
    """Return these nodes, and all that a backward pass from them would reach."""
    waiting = list(roots)
    nodes = set(waiting)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in nodes:
                nodes.add(node)
                waiting.append(node)
    return nodes


def is_accumulator(node: Any) -> bool:
    """Whether the node stores the gradient of a leaf, which is its `variable`."""
    return type(node).__name__ == "AccumulateGrad"


def only_moves_values(node: Any) -> bool:
    """Whether the node passes one gradient on, with the same values."""
    return type(node).__name__ in _ONLY_MOVE_VALUES


def is_compiled_function(node: Any) -> bool:
    """Whether the node stands for all of a graph that torch.compile has made."""
    return bool(node.name().startswith("CompiledFunction"))
