"""autograd's engine, its nodes, and the hooks on backward passes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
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


def hooks_of(parameter: torch.Tensor) -> tuple[dict[int, Any], dict[int, Any]]:
    """Return the hooks from `register_hook`, and those from `register_post_accumulate_grad_hook`."""
    return parameter._backward_hooks or {}, parameter._post_accumulate_grad_hooks or {}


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
