"""Records which modules took and gave NaN or inf. That alone is no fault: masks are made of them."""

from __future__ import annotations

import collections
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from nbdist._torch.names import native
from nbdist._training.checks.stopping.probes import MINUS_INF, flaw_of, tensors_in
from nbdist._training.checks.stopping.scenes import Scene

_MAX_CALLS = 20_000
_MAX_CALLS_WITHOUT_A_GRAPH = 8
_SCENES_AT_EACH_DEPTH = 3
_STATISTICS = ("running_mean", "running_var")

_next_node_number = native._autograd._get_sequence_nr


class Flawed(NamedTuple):
    """A tensor that held NaN or inf."""

    path: str
    flaw: str
    identity: tuple[int, torch.Size]
    is_computed: bool
    """Whether the tensor was computed from trained weights, and so is not input data."""


class Call:
    """One forward pass of one module."""

    def __init__(self, module: torch.nn.Module, parent: Call | None) -> None:
        self.module = weakref.ref(module)
        self.kind = type(module).__name__
        self.parent = parent
        self.is_training: bool = parent.is_training if parent else torch.is_grad_enabled()
        self.is_compiled = self.kind == "OptimizedModule" or module._compiled_call_impl is not None
        self.size = 1
        """The number of calls in its subtree, itself included."""
        self.children: list[Call] = []
        self.inputs: list[Flawed] = []
        self.bad_input: Flawed | None = None
        """The first of `inputs` that does not look like a mask."""
        self.bad_output: Flawed | None = None
        self.scene: Scene | None = None
        self.nodes = range(first := _next_node_number(), first)
        """The numbers of the autograd nodes that it made."""
        self.began = self.ended = time.monotonic()

    def subtree(self) -> Iterator[Call]:
        yield self
        for child in self.children:
            yield from child.subtree()


class Trail(threading.local):
    """The recent calls of modules. Each thread has its own trail, since autograd numbers its nodes by thread."""

    def __init__(self) -> None:
        self.calls: collections.deque[Call] = collections.deque()
        """The outermost calls that made a graph."""
        self.without_a_graph: collections.deque[Call] = collections.deque(maxlen=_MAX_CALLS_WITHOUT_A_GRAPH)
        """The outermost calls that gave a bad output and made no graph, as a frozen encoder does."""
        self.open: Call | None = None
        self._harmless: set[tuple[int, str, str]] = set()
        self._flawed: list[tuple[Call, list[Flawed]]] = []
        self._scenes: collections.Counter[int] = collections.Counter()
        self._with_a_scene: weakref.WeakSet[Call] = weakref.WeakSet()
        self._depth = self._size = 0
        self._last_step = 0.0
        self._latest: tuple[weakref.ref[torch.Tensor], int] | None = None
        self._statistics: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def enter(self, module: torch.nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> Call:
        call = Call(module, self.open)
        given = [(f"argument {index}", value) for index, value in enumerate(arguments, 1)]
        given += [(f"argument {name}", value) for name, value in named.items()]
        tensors = [entry for path, value in given for entry in tensors_in(value, path)]
        call.inputs, call.bad_input = self._look(call, tensors)
        if module.training:
            for buffer in (module._buffers[name] for name in _STATISTICS if name in module._buffers):
                if type(buffer) is torch.Tensor and id(buffer) not in self._statistics:
                    self._statistics[id(buffer)] = buffer, buffer.clone()
        self.open, self._depth = call, self._depth + 1
        return call

    def leave(self, call: Call, arguments: tuple[Any, ...], named: dict[str, Any], output: Any) -> None:
        self.open, self._depth = call.parent, self._depth - 1
        _, call.bad_output = self._look(call, list(tensors_in(output, "output")))
        call.nodes, call.ended = range(call.nodes.start, _next_node_number()), time.monotonic()
        # A scene keeps tensors alive, and after an overflow every later module would have one.
        if (call.bad_output or call.bad_input) and self._scenes[self._depth] < _SCENES_AT_EACH_DEPTH:
            self._scenes[self._depth] += 1
            self._with_a_scene.add(call)
            call.scene = Scene(module=call.module(), module_args=arguments, module_kwargs=named, module_output=output)
        if call.parent:
            call.parent.children.append(call)
            call.parent.size += call.size
        elif call.nodes:
            self.calls.append(call)
            self._size += call.size
            while self._size > _MAX_CALLS and len(self.calls) > 1:
                self._size -= self.calls.popleft().size
        elif call.bad_output:
            self.without_a_graph.append(call)

    def _look(self, call: Call, tensors: list[tuple[str, torch.Tensor]]) -> tuple[list[Flawed], Flawed | None]:
        found, bad = [], None
        for index, (path, tensor) in enumerate(tensors):
            if flaw := self._flaw_of(tensor):
                found.append(each := Flawed(path, flaw, (id(tensor), tensor.shape), tensor.grad_fn is not None))
                is_mask = (flaw == MINUS_INF and index > 0) or (id(call.module()), path, flaw) in self._harmless
                bad = bad or (None if is_mask else each)
        if found and call.is_training:
            self._flawed.append((call, found))
            del self._flawed[:-_MAX_CALLS]
        return found, bad

    def _flaw_of(self, tensor: torch.Tensor) -> str:
        """One module's output is mostly the next one's input, and need not be read again."""
        if tensor.grad_fn is None:
            return flaw_of(tensor)
        if self._latest and self._latest[0]() is tensor and self._latest[1] == tensor._version:
            return ""
        flaw = flaw_of(tensor)
        self._latest = None if flaw else (weakref.ref(tensor), tensor._version)
        return flaw

    def note_backward(self, calls: Iterable[Call], was_finite: bool) -> None:
        """A NaN or inf that led to finite gradients is a mask, and is not suspected in later steps."""
        passed = {each for call in calls for each in call.subtree()} if self._flawed else set()
        for call, found in self._flawed:
            if call in passed:
                call.scene = None
                self._harmless.update((id(call.module()), each.path, each.flaw) for each in found if was_finite)
        self._flawed = [entry for entry in self._flawed if entry[0] not in passed]
        self._scenes.clear()
        self._statistics.clear()

    def note_step(self) -> None:
        """The calls since the step before stay, since a GAN steps one model while the other's graph lives on."""
        while self.calls and self.calls[0].ended < self._last_step:
            self._size -= self.calls.popleft().size
        self._last_step = time.monotonic()

    def drop_scenes(self) -> None:
        """Calls refer to each other, so their tensors would await a collection."""
        for call in list(self._with_a_scene):
            call.scene = None

    def restore_statistics(self) -> None:
        """BatchNorm takes a NaN into its buffers in the forward pass, before anything shows that it is harmful."""
        for buffer, before in self._statistics.values():
            if flaw_of(buffer):
                buffer.detach().copy_(before)
