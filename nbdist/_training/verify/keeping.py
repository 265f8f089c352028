"""Keeps all that a step can change, and puts it back after each run. It is built from the parts of a look."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch.nn.parallel import DistributedDataParallel

from nbdist._torch import autograd, compiler, ddp, dispatch_modes, fsdp1, fsdp2, unwrapping
from nbdist._torch.tensors import local_tensor
from nbdist._training.looks import holders, stand_ins
from nbdist._training.looks.operators import TensorChanges
from nbdist._training.looks.reach import Code, Reach, is_sharding_wrapper
from nbdist._training.looks.snapshot import Snapshot
from nbdist._training.verify.models import Model
from nbdist._training.verify.paths import is_of_torch_distributed
from nbdist._training.verify.step import Step


class Gradients:
    """The gradients that the parameters had before. A step begins from zeros in the same tensors.

    Setting them to None would break code that keeps its gradients as views of one buffer.
    """

    def __init__(self, models: Sequence[Model]) -> None:
        parameters = [parameter for model in models for parameter in model.parameters]
        owners = [each.flat for each in parameters if each.flat is not None] + [each.stored for each in parameters]
        self._owners = [(owner, owner.grad) for owner in {id(owner): owner for owner in owners}.values()]
        buffers = [gradient for _, gradient in self._owners]
        buffers += [getattr(each.stored, "main_grad", None) for each in parameters]
        local = [local_tensor(each).detach() for each in buffers if each is not None and not each.is_sparse]
        self._values = [(tensor, tensor.to("cpu", copy=True)) for tensor in local]

    def clear(self) -> None:
        for owner, gradient in self._owners:
            owner.grad = None if gradient is None or gradient.is_sparse else gradient
        for tensor, _ in self._values:
            tensor.zero_()

    def put_back(self) -> None:
        for tensor, values in self._values:
            tensor.copy_(values)
        for owner, gradient in self._owners:
            # After a fault FSDP1's parameters may be gathered, and so of another shape. The healing then calls again.
            if gradient is None or gradient.shape == owner.shape:
                owner.grad = gradient


class KeptState:
    def __init__(self, step: Step, models: Sequence[Model]) -> None:
        modules = [module for model in models for module in model.modules]
        self._wrappers = [module for module in modules if isinstance(module, DistributedDataParallel)]
        self._new_wrappers = [wrapper for wrapper in self._wrappers if not ddp.has_run_a_step(wrapper)]
        self._sharded = [module for module in modules if fsdp2.is_sharded_module(module)]
        self._switches = [switch for module in self._sharded for switch in fsdp2.switches_of(module)]
        self._flattened = [module for module in modules if unwrapping.is_fsdp1(module)]
        # A look enters neither the state of one of torch's hooks, such as PowerSGD's, nor FSDP1's wrapper.
        hooks_states = [state for each in self._wrappers for _, state in ddp.comm_hooks(each)]
        unreached: list[holders.Holder] = [*map(holders.Slots, hooks_states)]
        unreached += [_users_attributes(module) for module in modules if is_sharding_wrapper(module)]

        roots: list[object] = [Code(step.code, step.variables), *modules, *hooks_states]
        roots += [value for holder in unreached for value in holder.read().values()]
        for parameter in (parameter for model in models for parameter in model.parameters):
            roots += autograd.gradient_hooks(parameter.stored) + autograd.accumulation_hooks(parameter.stored)
        self._found = Reach(roots)
        self._snapshot = Snapshot.of(self._found, [*holders.global_generators(), *unreached])
        self._gradients = Gradients(models)
        self._changes: TensorChanges | None = None
        self.draws_outside_torch = False
        self.changed: set[int] = set()
        """The ids of the objects that a run has changed, such as a list of losses."""

    @property
    def objects(self) -> Reach:
        return self._found

    @contextlib.contextmanager
    def running(self, run: dispatch_modes.RunOperator) -> Iterator[TensorChanges]:
        """Follow the block's operators, which `run` computes. The caller must call `put_back` afterwards."""
        self._changes = TensorChanges(
            lambda draws: None, may_communicate=True, has_own_graphs=True, may_change_sparse=self._is_new_sparse
        )
        self._gradients.clear()
        # A single draw, such as whether to skip a layer, is then the same on every rank and in the reference.
        random.seed(0)
        numpy.random.seed(0)
        generators = Snapshot(holders.global_generators()[1:3])
        with contextlib.ExitStack() as stack:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
            stack.enter_context(compiler.forcing_eager())
            stack.enter_context(stand_ins.standing_in(self._found, self._snapshot, may_train=True))
            stack.enter_context(self._changes.following(run))
            yield self._changes
        self.draws_outside_torch |= bool(generators.changes())
        self.changed.update(id(change.holder.owner) for change in self._snapshot.changes())

    def end_passes(self) -> None:
        """End what a run without an error has left open: a pass without its backward pass, or unused parameters."""
        for wrapper, _ in ddp.unfinished():
            if wrapper in self._wrappers:
                ddp.reset(wrapper)
        if any(map(fsdp1.is_mid_step, self._flattened)):
            for wrapper in self._flattened:
                fsdp1.reset(wrapper)

    def put_back(self) -> None:
        """Undo the last run. This can be called again, if a stop or a fault has cut it short."""
        mirrors = [(each, name, vars(each).get(name)) for each in self._wrappers for name in ddp.MIRRORS_THE_REDUCER]
        if self._changes is not None:
            self._changes.put_back()
        self._snapshot.put_back()
        for wrapper, name, value in mirrors:
            if value is not None:
                vars(wrapper)[name] = value
        for module in self._sharded:
            fsdp2.drop_step(module)
        for owner, name, value in self._switches:
            setattr(owner, name, value)
        self._gradients.put_back()
        self._changes = None

    def finish(self) -> None:
        """Put back for the last time, now that memory is no longer bounded."""
        self.put_back()
        # After its first step DDP reorders its buckets, and so rounds in another way.
        for wrapper in self._new_wrappers:
            if ddp.has_run_a_step(wrapper):
                ddp.replace_reducer(wrapper)

    def _is_new_sparse(self, tensor: torch.Tensor) -> bool:
        """A sparse gradient is new, since any earlier one is set aside."""
        return id(tensor) not in self._found.objects

    def variables(self) -> Iterator[tuple[holders.Holder, Any, Any]]:
        """Yield each variable, attribute and item that the step can reach, as its holder, its key and its value."""
        for holder, state in self._snapshot.states:
            for key, value in state.items():
                yield holder, key, value

    def substitute(self, replacements: Mapping[int, Sequence[Any]], stack: contextlib.ExitStack) -> None:
        """Put other values wherever those with these ids are, until the stack is closed. Lists take several."""
        replace = functools.partial(_replaced, replacements)
        for holder, key, value in self.variables():
            new: object
            if isinstance(holder, holders.Sequence):
                new = tuple(item for old in value for item in replacements.get(id(old), [replace(old)]))
            else:
                new = replace(value)
            if not holder.is_same(new, value):
                stack.callback(holder.write, key, value)
                holder.write(key, new)


def _replaced(replacements: Mapping[int, Sequence[Any]], value: Any) -> Any:
    if len(replacements.get(id(value), ())) == 1:
        return replacements[id(value)][0]
    if not issubclass(type(value), tuple):
        return value
    items = [_replaced(replacements, item) for item in value]
    if all(new is old for new, old in zip(items, value, strict=True)):
        return value
    return tuple.__new__(type(value), items)


def _users_attributes(wrapper: torch.nn.Module) -> holders.Holder:
    """FSDP's own records are private, or of its own classes."""
    attributes = vars(wrapper)
    names = [
        name for name in attributes if not name.startswith("_") and not is_of_torch_distributed(type(attributes[name]))
    ]
    return holders.Items(attributes, names)
