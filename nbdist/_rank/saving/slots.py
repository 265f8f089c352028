"""What a save holds for each name, and how it is read from a variable and put back."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from nbdist._guard.models import finder
from nbdist._guard.models.adapters import fsdp1
from nbdist._guard.models.bundles import name_of, trained_in
from nbdist._guard.models.state import TrainingState
from nbdist._guard.models.tensors import has_base, parameters_of
from nbdist._rank.transfer import Refused

MODULE, OPTIMIZER, STATEFUL, VALUE = "module", "optimizer", "stateful", "value"
_LOOSE = "parameters"
_WRAPPERS = {"module", "_orig_mod", "_forward_module"}
_NAME_NODES = (ast.Expression, ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.Load)


class Slot:
    """A variable, or an attribute or item within one."""

    def __init__(self, name: str, value: Any, in_modules: Collection[int] = ()) -> None:
        """An optimizer's parameters are saved with it, unless their ids are `in_modules`."""
        self._in_modules = in_modules
        self.name = name
        self.value = value
        kinds = {torch.nn.Module: MODULE, torch.optim.Optimizer: OPTIMIZER}
        stateful = STATEFUL if finder.is_stateful(type(value)) else VALUE
        self.kind = next((kind for base, kind in kinds.items() if isinstance(value, base)), stateful)
        if has_base(value, "DeepSpeedEngine"):
            raise Refused(f"`{name}` is a DeepSpeed engine: use its own save_checkpoint and load_checkpoint")

    def read(self) -> Any:
        """Return the state without communicating. Its tensors are the object's own, not copies."""
        if self.kind == MODULE:
            state = self._module_state()
            return dict(zip(_unwrapped(state), state.values(), strict=True))
        if self._owner is not self.value:
            self.value._sync_param_groups(self.value.param_groups, self._owner.param_groups)  # as its next step would
        if self.kind == OPTIMIZER:
            loose = {index: p.detach() for index, p in enumerate(self.parameters()) if id(p) not in self._in_modules}
            return {**self._owner.state_dict(), _LOOSE: loose}
        return self.value if self.kind == VALUE else self.value.state_dict()

    def write(self, state: Any, namespace: dict[str, Any]) -> None:
        if self.kind == VALUE:
            finder.assign(namespace, self.name, state)
        elif self.kind != MODULE:
            for index, saved in state.pop(_LOOSE, {}).items() if self.kind == OPTIMIZER else ():
                self.parameters()[index].detach().copy_(saved)
            self._owner.load_state_dict(state)
            if self._owner is not self.value:
                self.value._sync_param_groups(self._owner.param_groups, self.value.param_groups)
        elif not self._is_fsdp1:  # FSDP1's shards were loaded in place
            own = self._module_state()
            own.update({key: state[plain] for key, plain in zip(own, _unwrapped(own), strict=True)})
            self.value.load_state_dict(own)

    def parameters(self) -> list[Any]:
        """List an optimizer's parameters, in the order in which its state_dict numbers them."""
        return list(parameters_of(self._owner)) if self.kind == OPTIMIZER else []

    @property
    def algorithm(self) -> str:
        """The name of an optimizer's class, inside any wrapper."""
        return type(getattr(self._owner, "optimizer", self._owner)).__name__ if self.kind == OPTIMIZER else ""

    def buffer_names(self) -> set[str]:
        names = [name for name, _ in self.value.named_buffers()] if self.kind == MODULE else []
        return {f"{self.name}.{name}" for name in (*names, *_unwrapped(names))}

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


def slots_for(names: Sequence[str], state: TrainingState, namespace: dict[str, Any]) -> list[Slot]:
    """An object that only holds models and optimizers stands for those."""
    every = [each for entry in state.entries for each in entry.objects]
    if not names:
        trained = (entry for entry in state.entries if entry.bundle.optimizers or not entry.bundle.models)
        names = [name_of(state.found, each) for entry in trained for each in entry.objects]
        if hidden := [name for name in names if " inside " in name]:
            raise Refused(f"no variable names the {hidden[0]}: assign it to one, or name what to save")
    holders = state.found.holders_of(every)
    found = dict(each for name in names for each in _expand(name, look_up(name, namespace), holders, ()))
    models = (model for entry in state.entries for model in entry.bundle.models)
    in_modules = {id(parameter) for model in models for parameter in trained_in(model)}
    return [Slot(name, value, in_modules) for name, value in found.items()]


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
        raise Refused(f"`{name}` is not defined") from None


def tensors_by_key(key: str, state: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(state, torch.Tensor):
        yield key, state
    elif isinstance(state, Mapping):
        for name, part in state.items():
            yield from tensors_by_key(f"{key}.{name}", part)
    elif isinstance(state, (list, tuple)):
        for index, part in enumerate(state):
            yield from tensors_by_key(f"{key}.{index}", part)


def _expand(name: str, value: Any, holders: set[int], above: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    if finder.is_stateful(type(value)) or not (above or id(value) in holders):
        yield name, value
    elif id(value) in holders and id(value) not in above:
        for edge in finder.edges_of(value, finder.MOST_OBJECTS):
            if edge.how is not finder.HIDDEN:
                yield from _expand(name + finder.spell(edge), edge.value, holders, (*above, id(value)))


def _unwrapped(keys: Any) -> list[str]:
    """Return keys that are the same whether or not DDP or torch.compile has wrapped the model."""
    plain = [".".join(part for part in key.split(".") if part not in _WRAPPERS) for key in keys]
    return plain if len(set(plain)) == len(plain) else list(keys)
