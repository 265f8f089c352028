"""Follows one backward pass, and stops it before a parameter takes a gradient with NaN or inf."""

from __future__ import annotations

import bisect
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from nbdist._torch.autograd import is_accumulator, is_compiled_function, nodes_behind, number_of, only_moves_values
from nbdist._torch.compiler import untraced
from nbdist._training.checks.nan.module_calls import ModuleCall
from nbdist._training.checks.nan.origins import Origin, OriginFinder
from nbdist._training.checks.nan.probes import flaw_of
from nbdist._training.checks.stopping.saved_stack import SavedStack

_MAX_STACKS = 4


class Source(NamedTuple):
    """The node that made a bad gradient out of finite ones."""

    flaw: str
    operation: str
    is_compiled: bool
    call: ModuleCall | None
    stack: SavedStack | None
    time: float


class BackwardPass:
    def __init__(
        self,
        roots: Sequence[Any],
        recent_calls: Sequence[ModuleCall],
        origins: OriginFinder,
        on_bad_gradient: Callable[[Origin], None],
    ) -> None:
        self.latest_source: Source | None = None
        self._origins = origins
        self._on_bad_gradient = on_bad_gradient
        self._sources: dict[Any, Source] = {}
        """For each node that was given a bad gradient, where that gradient arose."""
        self._stacks_saved = 0
        self._handles: list[Any] = []
        self._roots = _nodes_of(roots)
        self._nodes = nodes_behind(self._roots)
        numbers = sorted(map(number_of, self._nodes))
        self.calls = [call for call in recent_calls if _has_any_within(numbers, call.nodes)]
        """The outermost calls that made this graph."""

    def add_hooks(self, inherited: Source | None) -> None:
        """Watch each node. A pass inside another, as for reentrant checkpoints, inherits its gradients' source."""
        if inherited is not None:
            self._sources = dict.fromkeys(self._roots, inherited)
        for node in self._nodes:
            if is_accumulator(node):
                # This runs after the user's hooks on the parameter, and before DDP's or FSDP's reduction.
                if isinstance(node.variable, torch.nn.Parameter):
                    self._handles.append(node.register_prehook(functools.partial(self._before_accumulating, node)))
            elif not only_moves_values(node):
                self._handles.append(node.register_hook(functools.partial(self._after_node, node)))

    def close(self) -> None:
        """Remove the hooks, and let go of the graph."""
        for handle in self._handles:
            handle.remove()
        self._handles.clear()
        self._nodes.clear()
        self._roots.clear()
        self._sources.clear()

    @property
    def has_unseen_modules(self) -> bool:
        """Whether a compiled function has run outside every module that was recorded."""
        return any(is_compiled_function(node) and self._call_that_made(node) is None for node in self._nodes)

    def source_of(self, node: Any) -> Source | None:
        return self._sources.get(node)

    def origin_of(self, source: Source) -> Origin:
        call = source.call
        if call and (call.bad_input or call.bad_output):
            follow = self._origins.of_output if call.bad_output else self._origins.of_input
            return follow(call, self.calls).with_detail(
                f"The loss was finite, but {source.operation} gave {source.flaw}: a mask does not shield gradients."
            )
        where = f"of {self._origins.name(call)}" if call else "outside any module"
        what = f"{source.flaw} arose in the backward pass {where}, at {source.operation}"
        details = "The loss was finite. The usual causes are a root, a norm or a power at 0, and a NaN behind a mask."
        if source.is_compiled:
            details += " The code is compiled: run it without torch.compile to find the operation."
        return Origin(what, details, source.stack or SavedStack(), source.time)

    @untraced
    def _after_node(self, node: Any, results: Sequence[Any], given: Sequence[Any]) -> None:
        """Pass the source of a bad gradient on. It is no fault yet, since torch.where or a mask may still drop it."""
        for index, result in enumerate(results):
            flaw = "" if result is None else flaw_of(result)
            if not flaw:
                continue
            self.latest_source = self._sources.get(node) or self._new_source(node, flaw, results, given)
            following, _ = node.next_functions[index]
            while only_moves_values(following):
                following, _ = following.next_functions[0]
            self._sources.setdefault(following, self.latest_source)

    @untraced
    def _before_accumulating(self, node: Any, gradients: Sequence[Any]) -> None:
        gradient = gradients[0]
        flaw = "" if gradient is None else flaw_of(gradient)
        if not flaw:
            return
        if node in self._sources:
            self._on_bad_gradient(self.origin_of(self._sources[node]))
            return
        what = f"{flaw} arose in the backward pass, at a parameter of shape {list(node.variable.shape)}"
        details = "It came from a hook on that parameter, or from the sum of its gradients."
        stack = SavedStack(parameter=node.variable, gradient=gradient)
        self._on_bad_gradient(Origin(what, details, stack, time.monotonic()))

    def _new_source(self, node: Any, flaw: str, results: Sequence[Any], given: Sequence[Any]) -> Source:
        call = self._call_that_made(node)
        stack = None
        if self._stacks_saved < _MAX_STACKS:
            self._stacks_saved += 1
            module = call.module() if call else None
            stack = SavedStack(module=module, grad_outputs=given, grad_inputs=results)
        return Source(flaw, node.name(), is_compiled_function(node), call, stack, time.monotonic())

    def _call_that_made(self, node: Any) -> ModuleCall | None:
        """Return the innermost such call."""
        number = number_of(node)
        innermost = None
        candidates = self.calls
        while True:
            call = next((each for each in candidates if number in each.nodes), None)
            if call is None:
                return innermost
            innermost = call
            candidates = call.children


def _nodes_of(roots: Sequence[Any]) -> list[Any]:
    """Return the node of each root, which is a tensor or a GradientEdge."""
    nodes = [getattr(root, "grad_fn", None) or getattr(root, "node", None) for root in roots]
    return [node for node in nodes if node is not None]


def _has_any_within(sorted_numbers: Sequence[int], span: range) -> bool:
    return bisect.bisect_left(sorted_numbers, span.start) < bisect.bisect_left(sorted_numbers, span.stop)
