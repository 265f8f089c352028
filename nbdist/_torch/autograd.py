"""autograd's engine, the nodes of its graphs, and the hooks on backward passes."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.utils import checkpoint

from nbdist._process.events import Span
from nbdist._torch import patches
from nbdist._torch.compiler import call_untraced, calling_first, run_eagerly
from nbdist._torch.names import find, native

BACKWARD_FILE = "autograd/graph.py"
BACKWARD_FUNCTION = "_engine_run_backward"
"""The Python function in which a thread waits for the whole of a backward pass."""

_graph_task = find("_C._current_graph_task_id")
_saved_names: weakref.WeakKeyDictionary[type, list[str]] = weakref.WeakKeyDictionary()

_ONLY_MOVE_VALUES = {
    f"{name}Backward0"
    for name in ("T", "Transpose", "Permute", "View", "UnsafeView", "ReshapeAlias", "Clone", "Alias", "Unsqueeze")
}


def in_backward() -> bool:
    return bool(_graph_task() != -1)


def after_backward(callback: Callable[[], None]) -> None:
    """Have the running backward pass call this at its end."""
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(callback)


def next_node_number() -> int:
    """Return the number that this thread's next node will get."""
    return int(native._autograd._get_sequence_nr())


def number_of(node: Any) -> int:
    return int(node._sequence_nr())


def current_node() -> Any:
    """Return the node that the running backward pass is in, or None."""
    return native._current_autograd_node()


def follow_backward(event: Span[[Sequence[Any]], None]) -> None:
    with patches.feature("backward passes"):
        original = getattr(torch.autograd, BACKWARD_FUNCTION)

        @functools.wraps(original)
        def run_backward(roots: Sequence[Any], *arguments: Any, **named: Any) -> Any:
            if not named.get("accumulate_grad"):
                return original(roots, *arguments, **named)
            ending = call_untraced(event.begin, roots)
            try:
                return original(roots, *arguments, **named)
            finally:
                call_untraced(ending.end, None)

        patches.replace(torch.autograd, BACKWARD_FUNCTION, run_eagerly(run_backward))


def follow_reentrant_checkpoints(callback: Callable[[Any, Sequence[Any]], None]) -> None:
    """Call back with the function and the arguments of each checkpoint that has `use_reentrant=True`."""

    def before_forward(context: Any, function: Any, *arguments: Any) -> None:
        callback(function, arguments)

    with patches.feature("advice on checkpointing"):
        forward = calling_first(before_forward, checkpoint.CheckpointFunction.forward)
        patches.replace(checkpoint.CheckpointFunction, "forward", staticmethod(forward))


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


def saved_by(node: Any) -> list[Any]:
    """Return what the node keeps for the backward pass, without running a hook that would unpack or recompute it."""
    kind = type(node)
    if kind not in _saved_names:
        _saved_names[kind] = [name for name in dir(kind) if name.startswith("_raw_saved_")]
    kept = list(getattr(node, "__dict__", {}).values())  # what a custom Function has put on its context
    for name in _saved_names[kind]:
        try:
            saved = getattr(node, name)
        except RuntimeError:  # a backward pass has freed it
            continue
        for each in saved if isinstance(saved, tuple) else (saved,):
            kept.append(getattr(each, "data", None))
    return kept


def is_accumulator(node: Any) -> bool:
    """Whether the node stores the gradient of a leaf, which is its `variable`."""
    return type(node).__name__ == "AccumulateGrad"


def only_moves_values(node: Any) -> bool:
    """Whether the node passes one gradient on, with the same values."""
    return type(node).__name__ in _ONLY_MOVE_VALUES


def is_compiled_function(node: Any) -> bool:
    """Whether the node stands for all of a graph that torch.compile has made."""
    return bool(node.name().startswith("CompiledFunction"))


def gradient_hooks(tensor: Any) -> list[Callable[..., Any]]:
    """Return the hooks from `register_hook`."""
    return list((tensor._backward_hooks or {}).values())


def accumulation_hooks(tensor: Any) -> list[Callable[..., Any]]:
    """Return the hooks from `register_post_accumulate_grad_hook`."""
    return list((tensor._post_accumulate_grad_hooks or {}).values())
