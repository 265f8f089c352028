"""Gives a replaced rank a survivor's imports, definitions and replicated variables."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from nbdist._protocol import recovering
from nbdist._protocol.recovering import GROUP, PROCESS, Refill, Refilled
from nbdist._torch import autograd, ddp, process_groups
from nbdist._torch.tensors import is_dtensor
from nbdist._training.errors import brief
from nbdist._training.recovery import process, reducers, sending
from nbdist._training.recovery.choosing import Choice
from nbdist._training.recovery.variables import Binding, Variables
from nbdist._training.values import finder
from nbdist._training.values.tensors import is_sharded
from nbdist._transport import values

_HOOKS = "<hooks of parameters>"


class _IsWithheld(Exception):
    """Its message is the reason."""


def refill(request: Refill, variables: Variables, namespace: dict[str, Any], device: Any) -> Refilled | None:
    """Do this rank's share. Only the source returns a result."""
    result = None
    if dist.get_rank() == request.source:
        result = _Source(request, variables, namespace, device).give()
    elif dist.get_rank() == request.target:
        _take(request, namespace, device)
    ddp.reset_all()  # a model that is new to one rank must lay out its buckets as the others do
    return result


class _Source:
    def __init__(self, request: Refill, variables: Variables, namespace: dict[str, Any], device: Any) -> None:
        self._request = request
        self._variables = variables
        self._namespace = namespace
        self._device = device
        self._choice = Choice(request, variables)
        self._lost = self._choice.lost

    def give(self) -> Refilled:
        request = self._request
        choice = self._choice
        homes = {id(binding.home) for binding in choice.bindings if binding.path}
        for binding in choice.bindings:
            if binding.label in self._lost:
                continue
            reason = self._obstacle(binding, homes)
            if reason:
                self._lost[binding.label] = reason
        setup = process.read(request.wanted[PROCESS], request.same_host)
        sending.send_object((setup, choice.own), request.target)
        settings = sending.receive_object(request.target)
        with _without([binding for binding in choice.bindings if binding.path and binding.label in self._lost]):
            copied = self._send()
        return Refilled(
            copied,
            self._lost,
            replicas=self._arrived(choice.replicas),
            changed=self._arrived(choice.changed),
            unchanged=self._arrived(choice.unchanged),
            stand_ins=self._arrived(choice.stand_ins),
            own=self._arrived([name + path for name, paths in choice.own.items() for path in paths]),
            settings=tuple(settings),
            generators=tuple(setup.generators),
        )

    def _arrived(self, labels: Sequence[str]) -> tuple[str, ...]:
        """Leave out whatever is lost, or lies within something that is."""
        return tuple(label for label in labels if self._lost.keys().isdisjoint(recovering.enclosing(label)))

    def _send(self) -> tuple[str, ...]:
        """Send the variables, and try again without each one that fails to pickle here or to load on the target."""
        while True:
            names = (binding.name for binding in self._choice.bindings if binding.name not in self._lost)
            chosen = {name: self._variables.by_name[name] for name in names}
            try:
                buffers = values.dump(chosen | self._hooks(), self._namespace, self._special, bring_globals=False)
            except values.Unpicklable as error:
                self._lost[error.name] = _reason(error)
                continue
            sending.send(buffers, self._request.target)
            failure = sending.receive_object(self._request.target)
            if failure is None:
                return tuple(chosen)
            name, reason = failure
            self._lost[name] = reason

    def _hooks(self) -> dict[str, Any]:
        """Return the parameters' hooks as one more variable to send, since pickling drops them."""
        hooked = []
        for training in self._variables.state.trainings:
            for parameter in training.parameters.values():
                before = autograd.gradient_hooks(parameter)
                after = autograd.accumulation_hooks(parameter)
                if (before or after) and id(parameter) not in self._choice.withheld:
                    hooked.append((parameter, before, after))
        return {_HOOKS: hooked} if hooked and _HOOKS not in self._lost else {}

    def _obstacle(self, binding: Binding, homes: set[int]) -> str:
        """Return why the binding cannot be pickled, or "". The trial skips tensors, and objects that are split up."""

        def stub(value: Any) -> Any:
            if not isinstance(value, type) and id(getattr(value, "__dict__", None)) in homes:
                return int, ()
            special = self._special(value)
            if not special and type(value) in (torch.Tensor, torch.nn.Parameter):
                return int, ()
            return special or None

        try:
            values.dump({"": binding.value}, self._namespace, stub, bring_globals=False)
        except values.Unpicklable as error:
            return _reason(error)
        return ""

    def _special(self, value: Any) -> Any:
        if id(value) in self._choice.withheld:
            raise _IsWithheld(self._choice.withheld[id(value)])
        if is_dtensor(value) and is_sharded(value):
            raise _IsWithheld(recovering.SHARDED)
        return reducers.for_another_rank(value, self._device)


def _take(request: Refill, namespace: dict[str, Any], device: Any) -> None:
    setup, own = sending.receive_object(request.source)
    sending.send_object(process.apply(setup), request.source)
    while True:
        try:
            arrived = values.load(sending.receive(request.source), namespace, device)
            for name in arrived.keys() & own.keys():
                _put_back(arrived, name, own[name])
            break
        except values.Unloadable as error:
            sending.send_object((error.name, _reason(error)), request.source)
    for parameter, before, after in arrived.pop(_HOOKS, ()):
        for hook in before:
            parameter.register_hook(hook)
        for hook in after:
            parameter.register_post_accumulate_grad_hook(hook)
    namespace.update(arrived)
    process.set_generators(setup)
    sending.send_object(None, request.source)


def _put_back(arrived: dict[str, Any], name: str, own: Mapping[str, str]) -> None:
    """Restore the small values that were this rank's own, such as a sampler's `rank`."""
    for path, token in own.items():
        try:
            marker = token[0]
            text = token[1:]
            value = process_groups.group_named(text) if marker == GROUP else ast.literal_eval(text)
            finder.assign(arrived, name + path, value)
        except (AttributeError, LookupError):  # the object's own __getstate__ has left that part out
            continue
        except Exception as error:
            raise values.Unloadable(name, error) from error


@contextlib.contextmanager
def _without(bindings: Sequence[Binding]) -> Iterator[None]:
    """Take the bindings out of their dicts for a while, which is the only way to hide an item from the pickler."""
    homes = {id(binding.home): (binding.home, dict(binding.home)) for binding in bindings}
    try:
        for binding in bindings:
            binding.home.pop(binding.key, None)
        yield
    finally:
        for home, before in homes.values():
            home.clear()
            home.update(before)


def _reason(error: Exception) -> str:
    if isinstance(error.__cause__, _IsWithheld):
        return str(error.__cause__)
    return f"{recovering.UNCOPYABLE}: {brief(error.__cause__ or error)}"
