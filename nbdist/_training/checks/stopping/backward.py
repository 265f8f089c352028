"""Follows one backward pass, and stops it before a parameter takes a gradient with NaN or inf."""

from __future__ import annotations

import bisect
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from nbdist._torch.compiler import untraced
from nbdist._training.checks.stopping.origins import Origin, Origins
from nbdist._training.checks.stopping.probes import flaw_of
from nbdist._training.checks.stopping.scenes import Scene
from nbdist._training.checks.stopping.trail import Call

_ACCUMULATES = "AccumulateGrad"
_COMPILED = "CompiledFunction"
_ONLY_MOVE_VALUES = {
    f"{name}Backward0"
    for name in ("T", "Transpose", "Permute", "View", "UnsafeView", "ReshapeAlias", "Clone", "Alias", "Unsqueeze")
}
_MAX_SCENES = 4


class Source(NamedTuple):
    """The node that made a bad gradient out of finite ones."""

    flaw: str
    operation: str
    call: Call | None
    scene: Scene | None
    time: float


class Backward:
    def __init__(
        self,
        roots: Sequence[Any],
        calls: Sequence[Call],
        origins: Origins,
        on_bad_gradient: Callable[[Origin], None],
    ) -> None:
        self.latest: Source | None = None
        self._origins = origins
        self._on_bad_gradient = on_bad_gradient
        self._sources: dict[Any, Source] = {}
        """For each node that was given a bad gradient, where that gradient arose."""
        self._scenes = 0
        self._handles: list[Any] = []
        self._roots = [
            node for root in roots if (node := getattr(root, "grad_fn", None) or getattr(root, "node", None))
        ]
        self._nodes = _graph(self._roots)
        numbers = sorted(node._sequence_nr() for node in self._nodes)
        self.calls = [
            call
            for call in calls
            if bisect.bisect_left(numbers, call.nodes.start) < bisect.bisect_left(numbers, call.nodes.stop)
        ]
        """The outermost calls that made this graph."""

    def watch(self, inherited: Source | None) -> None:
        """A pass that runs inside another, as for reentrant checkpoints, inherits the source of its gradients."""
        self._sources = dict.fromkeys(self._roots, inherited) if inherited else {}
        for node in self._nodes:
            kind = type(node).__name__
            if kind == _ACCUMULATES:
                # This runs after the user's hooks on the parameter, and before DDP's or FSDP's reduction.
                if isinstance(node.variable, torch.nn.Parameter):
                    self._handles.append(node.register_prehook(functools.partial(self._before_accumulating, node)))
            elif kind not in _ONLY_MOVE_VALUES:
                self._handles.append(node.register_hook(functools.partial(self._after_node, node)))

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles, self._nodes, self._roots, self._sources = [], set(), [], {}

    @property
    def has_unseen_modules(self) -> bool:
        """Whether a compiled function has run outside every module that was recorded."""
        numbers = (node._sequence_nr() for node in self._nodes if node.name().startswith(_COMPILED))
        return any(all(number not in call.nodes for call in self.calls) for number in numbers)

    def source_of(self, node: Any) -> Source | None:
        return self._sources.get(node)

    @untraced
    def _after_node(self, node: Any, results: Sequence[Any], given: Sequence[Any]) -> None:
        """A bad gradient is no fault yet, since torch.where or a mask may still drop it."""
        for index, result in enumerate(results):
            if result is not None and (flaw := flaw_of(result)):
                self.latest = self._sources.get(node) or self._source(node, flaw, results, given)
                following = node.next_functions[index][0]
                while type(following).__name__ in _ONLY_MOVE_VALUES:
                    following = following.next_functions[0][0]
                self._sources.setdefault(following, self.latest)

    def _source(self, node: Any, flaw: str, results: Sequence[Any], given: Sequence[Any]) -> Source:
        call, inner, number = None, self.calls, node._sequence_nr()
        while found := next((each for each in inner if number in each.nodes), None):
            call, inner = found, found.children
        self._scenes += 1
        variables = {"module": call and call.module(), "grad_outputs": given, "grad_inputs": results}
        scene = Scene(**variables) if self._scenes <= _MAX_SCENES else None
        return Source(flaw, node.name(), call, scene, time.monotonic())

    @untraced
    def _before_accumulating(self, node: Any, gradients: Sequence[Any]) -> None:
        if gradients[0] is None or not (flaw := flaw_of(gradients[0])):
            return
        what = f"{flaw} arose in the backward pass, at a parameter of shape {list(node.variable.shape)}"
        details = "It came from a hook on that parameter, or from the sum of its gradients."
        own = Origin(what, details, Scene(parameter=node.variable, gradient=gradients[0]), time.monotonic())
        self._on_bad_gradient(self.origin_of(self._sources[node]) if node in self._sources else own)

    def origin_of(self, source: Source) -> Origin:
        call = source.call
        if call and (call.bad_input or call.bad_output):
            follow = self._origins.of_output if call.bad_output else self._origins.of_input
            origin = follow(call, self.calls)
            masked = (
                f"The loss was finite, but {source.operation} gave {source.flaw}: a mask does not shield gradients."
            )
            return origin._replace(details=f"{origin.details} {masked}")
        where = f" of {self._origins.name(call)}" if call else " outside any module"
        details = "The loss was finite. The usual causes are a root, a norm or a power at 0, and a NaN behind a mask."
        if source.operation.startswith(_COMPILED):
            details += " The code is compiled: run it without torch.compile to find the operation."
        what = f"{source.flaw} arose in the backward pass{where}, at {source.operation}"
        return Origin(what, details, source.scene or Scene(), source.time)


def _graph(roots: Sequence[Any]) -> set[Any]:
    nodes, waiting = set(roots), list(roots)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in nodes:
                nodes.add(node)
                waiting.append(node)
    return nodes
