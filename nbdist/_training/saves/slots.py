"""What a save holds for each name, and how it is read from a variable and put back."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from nbdist._torch import ddp
from nbdist._torch.optimizers import copy_zero_settings
from nbdist._torch.state_dicts import unwrapped_keys
from nbdist._training.errors import Refused
from nbdist._training.models.adapters import fsdp1
from nbdist._training.models.state import TrainingState
from nbdist._training.models.trainings import name_of, trained_in
from nbdist._training.recovery.tokens import class_data
from nbdist._training.values import finder, walker
from nbdist._training.values.kinds import has_base, is_stateful, is_the_users
from nbdist._training.values.tensors import innermost_optimizer, parameters_of

MODULE, OPTIMIZER, STATEFUL, VALUE = "module", "optimizer", "stateful", "value"
_LOOSE = "parameters"
SCALARS = frozenset({type(None), bool, int, float, str})
_NAME_NODES = (ast.Expression, ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.Load)


class Undefined(Refused):
    pass


class Slot:
    """A variable, or an attribute or item within one."""

    def __init__(self, name: str, value: Any, in_modules: Collection[int] = ()) -> None:
        """An optimizer's parameters are saved with it, unless their ids are `in_modules`."""
        self._in_modules = in_modules
        self.name = name
        self.value = value
        self.kind = _kind_of(value)
        if has_base(value, "DeepSpeedEngine"):
            raise Refused(f"`{name}` is a DeepSpeed engine: use its own save_checkpoint and load_checkpoint")

    def read(self) -> Any:
        """Return the state without communicating. Its tensors are the object's own, not copies."""
        if self.kind == MODULE:
            state = self._module_state()
            return dict(zip(unwrapped_keys(state), state.values(), strict=True))
        if self._owner is not self.value:
            copy_zero_settings(self.value, self.value.param_groups, self._owner.param_groups)  # as its next step would
        if self.kind == OPTIMIZER:
            loose = {index: p.detach() for index, p in enumerate(self.parameters()) if id(p) not in self._in_modules}
            return {**self._owner.state_dict(), _LOOSE: loose}
        if self.is_a_class:  # pickle would keep only its name
            return class_data(self.value)
        return self.value if self.kind == VALUE else self.value.state_dict()

    def load_state(self, state: Any) -> None:
        """Load what `read` returned into an object that has a state_dict."""
        if self.kind == OPTIMIZER:
            self._load_optimizer(state)
        elif self.kind == STATEFUL:
            self.value.load_state_dict(state)
        elif not self._is_fsdp1:  # FSDP1's shards were loaded in place
            own = self._module_state()
            own.update({key: state[plain] for key, plain in zip(own, unwrapped_keys(own), strict=True)})
            self.value.load_state_dict(own)

    def _load_optimizer(self, state: Any) -> None:
        owner = self._owner
        parameters = self.parameters()
        for index, saved in state.pop(_LOOSE, {}).items():
            parameters[index].detach().copy_(saved)
        inner = innermost_optimizer(owner)
        groups = inner.param_groups
        owner.load_state_dict(state)
        # torch casts the state to each parameter's dtype, which would round the float32 moments of bfloat16 weights.
        for index, saved in state.get("state", {}).items():
            loaded = owner.state.get(parameters[index], {}) if type(index) is int else {}
            for key, tensor in loaded.items():
                original = saved.get(key)
                if isinstance(original, torch.Tensor) and original.dtype != tensor.dtype:
                    loaded[key] = original.to(tensor.device)
        # It also makes new groups, though the user or a wrapper may hold the old ones.
        if inner.param_groups is not groups:
            for group, new in zip(groups, inner.param_groups, strict=True):
                settings = dict(new)
                group.clear()
                group.update(settings)
            inner.param_groups = groups
        if owner is not self.value:
            copy_zero_settings(self.value, owner.param_groups, self.value.param_groups)

    @property
    def is_a_class(self) -> bool:
        """Whether this is a class of the user's, such as one that holds settings. Its attributes are then saved."""
        return isinstance(self.value, type) and is_the_users(self.value)

    def describe(self) -> dict[str, Any]:
        """Return the variable's entry in a manifest."""
        return {
            "kind": self.kind,
            "algorithm": self.algorithm,
            "is_a_class": self.is_a_class,
            "shapes": [list(parameter.shape) for parameter in self.parameters()],
            "is_training": self.kind == MODULE and self.value.training,
            "has_settled_buckets": self.has_settled_buckets,
        }

    def trainable_tensors(self) -> list[torch.Tensor]:
        """List the parameters of a model or an optimizer, or the tensors of a plain value that require gradients."""
        if self.kind == MODULE:
            return trained_in(self.value)
        if self.kind == OPTIMIZER:
            return list(parameters_of(self.value))
        tensors = tensors_by_key(self.name, self.value) if self.kind == VALUE else ()
        return [tensor for _, tensor in tensors if tensor.requires_grad and tensor.is_leaf]

    @property
    def has_settled_buckets(self) -> bool | None:
        """Whether DDP has regrouped its gradients, as it does after its first step. None where that changes no sum."""
        modules = self.value.modules() if self.kind == MODULE else ()
        wrapper = next((each for each in modules if isinstance(each, DistributedDataParallel)), None)
        if wrapper is None or wrapper.process_group.size() <= 2:
            return None
        if wrapper.find_unused_parameters and not wrapper.static_graph:
            return None
        return ddp.has_run_a_step(wrapper)

    def parameters(self) -> list[Any]:
        """List an optimizer's parameters, in the order in which its state_dict numbers them."""
        return list(parameters_of(self._owner)) if self.kind == OPTIMIZER else []

    @property
    def algorithm(self) -> str:
        """The name of an optimizer's or a scheduler's class, inside any wrapper."""
        if self.kind == OPTIMIZER:
            return type(getattr(self._owner, "optimizer", self._owner)).__name__
        return type(self.value).__name__ if isinstance(self.value, torch.optim.lr_scheduler.LRScheduler) else ""

    def buffer_names(self) -> set[str]:
        names = [name for name, _ in self.value.named_buffers()] if self.kind == MODULE else []
        return {f"{self.name}.{name}" for name in (*names, *unwrapped_keys(names))}

    @property
    def _owner(self) -> Any:
        """ZeRO's own state_dict would gather the shards."""
        return self.value.optim if has_base(self.value, "ZeroRedundancyOptimizer") else self.value

    @property
    def _is_fsdp1(self) -> bool:
        return any(map(fsdp1.is_wrapper, self.value.modules()))

    def _module_state(self) -> dict[str, Any]:
        if self._is_fsdp1:  # FSDP1's state_dict would gather the shards
            return {name: t.detach() for name, t in (*self.value.named_parameters(), *self.value.named_buffers())}
        state: dict[str, Any] = self.value.state_dict()
        return state


def _kind_of(value: Any) -> str:
    if isinstance(value, torch.nn.Module):
        return MODULE
    if isinstance(value, torch.optim.Optimizer):
        return OPTIMIZER
    return STATEFUL if is_stateful(type(value)) else VALUE


def names_of_all_training(state: TrainingState) -> list[str]:
    """Name every model that an optimizer trains, with its optimizers and schedulers, and every scaler."""
    trained = (training for training in state.trainings if training.optimizers or not training.models)
    names = [name_of(state.found, each) for training in trained for each in training.objects]
    hidden = [name for name in names if " inside " in name]
    if hidden:
        raise Refused(f"no variable names the {hidden[0]}: assign it to one, or name what to save")
    return names


def slots_for(names: Sequence[str], state: TrainingState, namespace: dict[str, Any]) -> list[Slot]:
    """Return the slots to save. An object that only holds models and optimizers stands for those."""
    objects = [each for training in state.trainings for each in training.objects]
    holders = state.found.holders_of(objects)
    values = {name: look_up(name, namespace) for name in names}
    found = {name: value for name, value in values.items() if is_stateful(type(value)) or id(value) not in holders}
    walk = walker.Walk((name, value) for name, value in values.items() if name not in found)
    for value in found.values():
        walk.enter(value)
    for name, holder in walk:
        for edge in walker.edges_of(holder, finder.MAX_OBJECTS):
            if edge.how is walker.HIDDEN or not walk.enter(edge.value):
                continue
            if not is_stateful(type(edge.value)):
                if id(edge.value) in holders:
                    walk.add([(name + walker.spell(edge), edge.value)])
            elif not is_a_librarys(holder) or _is_worth_saving(edge.value, objects, found.values()):
                found[name + walker.spell(edge)] = edge.value
    models = (model for each in state.trainings for model in each.models)
    in_modules = {id(parameter) for model in models for parameter in trained_in(model)}
    return [Slot(name, value, in_modules) for name, value in found.items()]


def is_a_librarys(holder: Any) -> bool:
    """Whether the object is a framework's, such as a Trainer, or of a subclass of one. Its parts are not the user's."""
    plain = ("builtins", "collections", "types", "argparse", "abc", "typing")
    return any(kind.__module__ not in plain and not is_the_users(kind) for kind in type(holder).__mro__)


def _is_worth_saving(value: Any, training: Sequence[Any], saved: Iterable[Any]) -> bool:
    """Whether to save a part of a framework. Its loaders have a state_dict too, and its wrappers come and go."""
    if isinstance(value, torch.nn.Module):
        covered = {id(each) for model in saved if isinstance(model, torch.nn.Module) for each in model.parameters()}
        return not covered.issuperset(map(id, value.parameters()))
    if isinstance(value, torch.optim.Optimizer) or has_base(value, "AcceleratedScheduler"):
        return True
    return any(value is each for each in training)


def look_up(name: str, namespace: dict[str, Any]) -> Any:
    try:
        is_name = all(isinstance(node, _NAME_NODES) for node in ast.walk(ast.parse(name, mode="eval")))
    except SyntaxError:
        is_name = False
    if not is_name or not name[0].isidentifier():
        raise Refused(f"`{name}` is not a variable, or an attribute or item of one")
    try:
        return eval(name, {"__builtins__": {}}, namespace)
    except (NameError, AttributeError, LookupError, TypeError):
        raise Undefined(f"`{name}` is not defined") from None


def is_defined(name: str, namespace: dict[str, Any]) -> bool:
    try:
        look_up(name, namespace)
    except Undefined:
        return False
    return True


def tensors_by_key(key: str, state: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors in nested dicts and lists. The keys are stored in saves, so they are not the walker's paths."""
    if isinstance(state, torch.Tensor):
        yield key, state
    elif isinstance(state, Mapping) and not SCALARS.issuperset(map(type, state.values())):
        for name, part in state.items():
            yield from tensors_by_key(f"{key}.{name}", part)
    elif isinstance(state, (list, tuple)) and not SCALARS.issuperset(map(type, state)):
        for index, part in enumerate(state):
            yield from tensors_by_key(f"{key}.{index}", part)
