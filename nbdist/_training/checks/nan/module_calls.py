"""Records which modules took and gave NaN or inf. That alone is no fault: masks are made of them."""

from __future__ import annotations

import collections
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from nbdist._torch import modules
from nbdist._torch.autograd import next_node_number
from nbdist._torch.tensors import version_of
from nbdist._training.checks.nan.probes import MINUS_INF, flaw_of, tensors_in
from nbdist._training.checks.stopping.saved_stack import SavedStack

_MAX_CALLS = 20_000
_MAX_CALLS_WITHOUT_A_GRAPH = 8
_MAX_STACKS_AT_EACH_DEPTH = 3
_BATCH_NORM_STATISTICS = ("running_mean", "running_var")


class FlawedTensor(NamedTuple):
    """A tensor that held NaN or inf."""

    path: str
    flaw: str
    tensor_id: int
    shape: torch.Size
    is_computed: bool
    """Whether the tensor was computed from trained weights, and so is not input data."""

    def is_same_tensor(self, other: FlawedTensor) -> bool:
        return self.tensor_id == other.tensor_id and self.shape == other.shape


class ModuleCall:
    """One forward pass of one module."""

    def __init__(self, module: torch.nn.Module, parent: ModuleCall | None) -> None:
        self.module = weakref.ref(module)
        self.class_name = type(module).__name__
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.is_training: bool = parent.is_training if parent else torch.is_grad_enabled()
        self.is_compiled = modules.is_compiled(module)
        self.children: list[ModuleCall] = []
        self.size = 1
        """The number of calls in its subtree, itself included."""
        self.flawed_inputs: list[FlawedTensor] = []
        self.bad_input: FlawedTensor | None = None
        """The first of the flawed inputs that does not look like a mask."""
        self.bad_output: FlawedTensor | None = None
        self.stack: SavedStack | None = None
        first_node = next_node_number()
        self.nodes = range(first_node, first_node)
        """The numbers of the autograd nodes that it made."""
        self.began = time.monotonic()
        self.ended = self.began

    def subtree(self) -> Iterator[ModuleCall]:
        yield self
        for child in self.children:
            yield from child.subtree()


class CallRecorder(threading.local):
    """The recent calls of modules. Each thread has its own, since autograd numbers its nodes by thread."""

    def __init__(self) -> None:
        self.with_a_graph: collections.deque[ModuleCall] = collections.deque()
        """The outermost calls that made a graph."""
        self.without_a_graph: collections.deque[ModuleCall] = collections.deque(maxlen=_MAX_CALLS_WITHOUT_A_GRAPH)
        """The outermost calls that gave a bad output and made no graph, as a frozen encoder does."""
        self.running: ModuleCall | None = None
        """The innermost call that is under way."""
        self._size = 0
        self._last_step = 0.0
        self._masks: set[tuple[int, str, str]] = set()
        """The flaws that have led to finite gradients: the id of each one's module, its path and the flaw."""
        self._maybe_masks: list[tuple[ModuleCall, list[FlawedTensor]]] = []
        self._stacks_by_depth: collections.Counter[int] = collections.Counter()
        self._with_a_stack: weakref.WeakSet[ModuleCall] = weakref.WeakSet()
        self._last_finite: tuple[weakref.ref[torch.Tensor], int] | None = None
        """The tensor that was last found finite, and its version then."""
        self._statistics: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        """Each of BatchNorm's buffers, with a copy from before this forward pass."""

    def enter(self, module: torch.nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> ModuleCall:
        call = ModuleCall(module, self.running)
        inputs: list[tuple[str, torch.Tensor]] = []
        for label, value in (*enumerate(arguments, 1), *named.items()):
            inputs += tensors_in(value, f"argument {label}")
        call.flawed_inputs, call.bad_input = self._find_flaws(call, inputs)
        if module.training:
            self._copy_statistics(module)
        self.running = call
        return call

    def leave(self, call: ModuleCall, arguments: tuple[Any, ...], named: dict[str, Any], output: Any) -> None:
        self.running = call.parent
        _, call.bad_output = self._find_flaws(call, tensors_in(output, "output"))
        call.nodes = range(call.nodes.start, next_node_number())
        call.ended = time.monotonic()
        # A stack keeps tensors alive, and after an overflow every later module would have one.
        if (call.bad_output or call.bad_input) and self._stacks_by_depth[call.depth] < _MAX_STACKS_AT_EACH_DEPTH:
            self._stacks_by_depth[call.depth] += 1
            self._with_a_stack.add(call)
            module = call.module()
            call.stack = SavedStack(module=module, module_args=arguments, module_kwargs=named, module_output=output)
        self._file(call)

    def note_backward(self, calls: Iterable[ModuleCall], was_finite: bool) -> None:
        """Note a backward pass through these calls. A flaw that led to finite gradients is not suspected again."""
        self._stacks_by_depth.clear()
        self._statistics.clear()
        if not self._maybe_masks:
            return
        passed = {each for call in calls for each in call.subtree()}
        undecided = []
        for call, flawed in self._maybe_masks:
            if call not in passed:
                undecided.append((call, flawed))
                continue
            call.stack = None
            if was_finite:
                self._masks.update((id(call.module()), each.path, each.flaw) for each in flawed)
        self._maybe_masks = undecided

    def note_step(self) -> None:
        """Forget the calls from before the previous step. A GAN steps one model while the other's graph lives on."""
        while self.with_a_graph and self.with_a_graph[0].ended < self._last_step:
            self._forget_the_oldest()
        self._last_step = time.monotonic()

    def drop_stacks(self) -> None:
        """Free the tensors in the saved stacks. Calls refer to each other, so those would await a collection."""
        for call in list(self._with_a_stack):
            call.stack = None

    def restore_statistics(self) -> None:
        """Put back the buffers of BatchNorm that a NaN has reached, which happens before it shows to be harmful."""
        for buffer, before in self._statistics.values():
            if flaw_of(buffer):
                buffer.detach().copy_(before)

    def _file(self, call: ModuleCall) -> None:
        if call.parent:
            call.parent.children.append(call)
            call.parent.size += call.size
        elif call.nodes:
            self.with_a_graph.append(call)
            self._size += call.size
            while self._size > _MAX_CALLS and len(self.with_a_graph) > 1:
                self._forget_the_oldest()
        elif call.bad_output:
            self.without_a_graph.append(call)

    def _forget_the_oldest(self) -> None:
        self._size -= self.with_a_graph.popleft().size

    def _copy_statistics(self, module: torch.nn.Module) -> None:
        buffers = modules.own_buffers(module)
        for name in _BATCH_NORM_STATISTICS:
            buffer = buffers.get(name)
            if type(buffer) is torch.Tensor and id(buffer) not in self._statistics:
                self._statistics[id(buffer)] = (buffer, buffer.clone())

    def _find_flaws(
        self, call: ModuleCall, tensors: Iterable[tuple[str, torch.Tensor]]
    ) -> tuple[list[FlawedTensor], FlawedTensor | None]:
        """Return the tensors that have a flaw, and the first of them that does not look like a mask."""
        flawed = []
        first_bad = None
        for index, (path, tensor) in enumerate(tensors):
            flaw = self._flaw_of(tensor)
            if not flaw:
                continue
            flawed.append(FlawedTensor(path, flaw, id(tensor), tensor.shape, is_computed=tensor.grad_fn is not None))
            is_mask = (flaw == MINUS_INF and index > 0) or (id(call.module()), path, flaw) in self._masks
            if first_bad is None and not is_mask:
                first_bad = flawed[-1]
        if flawed and call.is_training:
            self._maybe_masks.append((call, flawed))
            del self._maybe_masks[:-_MAX_CALLS]
        return flawed, first_bad

    def _flaw_of(self, tensor: torch.Tensor) -> str:
        """As `flaw_of`, but one module's output is not read again as the next one's input."""
        if tensor.grad_fn is None:
            return flaw_of(tensor)
        if self._last_finite is not None:
            reference, version = self._last_finite
            if reference() is tensor and version == version_of(tensor):
                return ""
        flaw = flaw_of(tensor)
        self._last_finite = None if flaw else (weakref.ref(tensor), version_of(tensor))
        return flaw
