"""The models of a step, under the names that they have without their wrappers, and what this rank holds of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from nbdist._errors import OptionError
from nbdist._protocol.sharding import Shard
from nbdist._torch import fsdp1, fsdp2, unwrapping
from nbdist._torch.modules import WRAPPED_CHILDREN, children_of, own_parameters
from nbdist._torch.tensors import is_dtensor, is_flat_parameter, local_tensor, waited_for
from nbdist._training.models.adapters.fsdp1 import shard_of_slice
from nbdist._training.models.shards import shard_of
from nbdist._training.verify.paths import Reached

Place = tuple[torch.nn.Module, str]


@dataclass
class Parameter:
    names: list[str]
    """A tied parameter has several."""
    stored: torch.Tensor
    """The tensor that an optimizer holds. Under FSDP1 it may be a flat one, which holds other parameters too."""
    shard: Shard
    places: list[Place] = field(default_factory=list)
    """Each module that has it, with its name there. A tensor that no module has, has none."""
    flat: Any = None
    offset: int = 0

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def key(self) -> tuple[int, int]:
        """What tells it from any other parameter of the rank, under any name."""
        place = (id(self.places[0][0]), self.places[0][1]) if self.flat is not None else None
        return id(self.stored), hash(place)

    def weight(self) -> torch.Tensor:
        if self.flat is None:
            return local_tensor(self.stored).detach()
        return self._in_flat(fsdp1.local_shard(self.flat).detach())

    def require_values(self) -> None:
        if is_freed(self.weight()):
            raise OptionError(f"the memory of `{self.name}` is freed between steps, so its values cannot be read")

    def gradient(self) -> torch.Tensor | None:
        """Return this rank's part of the gradient. For a DTensor that is still a sum of terms, this communicates."""
        stored: Any = self.stored
        found: Any = stored.grad
        if found is None:
            found = getattr(stored, "main_grad", None)  # where Megatron and its heirs keep it
        if found is None:
            return None
        if is_dtensor(found):
            found = waited_for(local_tensor(found.redistribute(placements=stored.placements)))
        gradient: torch.Tensor = found.detach()
        if self.flat is None:
            return gradient
        has_own_view = self.stored is not self.flat
        expected = self.shard.elements if has_own_view else fsdp1.local_shard(self.flat).numel()
        if gradient.numel() != expected:
            raise OptionError(f"the step ends under no_sync, so FSDP has not reduced the gradient of `{self.name}`")
        return gradient.reshape(-1) if has_own_view else self._in_flat(gradient)

    def _in_flat(self, values: torch.Tensor) -> torch.Tensor:
        return values[self.offset : self.offset + self.shard.elements]


@dataclass
class Model:
    path: str
    parameters: list[Parameter]
    modules: list[torch.nn.Module] = field(default_factory=list)
    """The outermost first, with the wrappers."""
    names: dict[int, str] = field(default_factory=dict)
    """The name of each module that is no wrapper, by its id."""


def find_models(reached: Sequence[Reached]) -> list[Model]:
    """Return each outermost module that has parameters, and each other tensor that gets a gradient, as a model."""
    modules = [each for each in reached if isinstance(each.value, torch.nn.Module)]
    inner = {id(child) for each in modules for child in children_of(each.value).values()}
    models = [_model_of(each) for each in modules if id(each.value) not in inner]
    models = [model for model in models if model.parameters]

    known = {id(parameter.stored) for model in models for parameter in model.parameters}
    known |= fsdp2.shards_of_gathered().keys()
    for each in reached:
        tensor = each.value
        is_trained = isinstance(tensor, torch.Tensor) and tensor.requires_grad and tensor.grad_fn is None
        if is_trained and id(tensor) not in known and not is_flat_parameter(tensor):
            models.append(Model(each.path, [Parameter([""], tensor, shard_of(tensor))]))
    return models


def those_in_use(models: Sequence[Model], used: Collection[object], called: Collection[int]) -> list[Model]:
    """Keep the models that have a parameter whose key is in `used`, and give each parameter to only one of them.

    If there are several, their names begin with their paths. Only a sole model that trains keeps its plain names.
    """
    taken: set[object] = set()
    chosen = []
    for model in sorted(models, key=lambda model: not model.modules or id(model.modules[0]) not in called):
        parameters = [parameter for parameter in model.parameters if parameter.key not in taken]
        if any(parameter.key in used for parameter in parameters):
            taken.update(parameter.key for parameter in parameters)
            chosen.append(dataclasses.replace(model, parameters=parameters))
    training = [model for model in chosen if model.modules and any(p.stored.requires_grad for p in model.parameters)]
    sole = training[0] if len(training) == 1 else None
    return [model if model is sole else _with_path(model) for model in chosen]


def is_freed(tensor: torch.Tensor) -> bool:
    """Whether a sharding has taken the tensor's memory away for now. Reading it would crash the process."""
    local = local_tensor(tensor)
    return local.layout is torch.strided and local.numel() > 0 and not local.untyped_storage().nbytes()


def join_names(outer: str, inner: str) -> str:
    return f"{outer}.{inner}" if outer and inner else outer or inner


def _with_path(model: Model) -> Model:
    parameters = [
        dataclasses.replace(each, names=[join_names(model.path, name) for name in each.names])
        for each in model.parameters
    ]
    names = {key: join_names(model.path, name) for key, name in model.names.items()}
    return dataclasses.replace(model, parameters=parameters, names=names)


def _model_of(root: Reached) -> Model:
    modules = list(root.value.modules())
    names: dict[int, str] = {}
    for name, module in _without_wrappers(root.value, ""):
        names.setdefault(id(module), name)

    flattened = _flattened_parameters(modules)
    shards_of_gathered = fsdp2.shards_of_gathered()
    parameters: dict[object, Parameter] = {}
    for module in modules:
        for parameter in flattened.get(id(module), []):
            parameters[parameter.key] = parameter
        for name, tensor in own_parameters(module).items():
            if tensor is None or is_flat_parameter(tensor) or fsdp1.is_flattened(tensor):
                continue
            if torch.nn.parameter.is_lazy(tensor):
                raise OptionError(f"`{root.path}` has a lazy module without weights. Call it once before you verify it")
            stored = shards_of_gathered.get(id(tensor), tensor)
            new = Parameter([], stored, shard_of(stored))
            parameters.setdefault(new.key, new).places.append((module, name))
    for parameter in parameters.values():
        parameter.names = [join_names(names.get(id(module), ""), name) for module, name in parameter.places]
    return Model(root.path, list(parameters.values()), modules, names)


def _without_wrappers(module: torch.nn.Module, name: str) -> Iterator[tuple[str, torch.nn.Module]]:
    children = {key: child for key, child in children_of(module).items() if child is not None}
    if len(children) == 1 and next(iter(children)) in WRAPPED_CHILDREN and not own_parameters(module):
        yield from _without_wrappers(next(iter(children.values())), name)
        return
    yield name, module
    for key, child in children.items():
        yield from _without_wrappers(child, join_names(name, key))


def _flattened_parameters(modules: Sequence[torch.nn.Module]) -> dict[int, list[Parameter]]:
    """Return the parameters that FSDP1 keeps in flat ones, by the id of their module."""
    found: dict[int, list[Parameter]] = {}
    for wrapper in filter(unwrapping.is_fsdp1, modules):
        flat = fsdp1.flat_parameter(wrapper)
        for each in fsdp1.slices_of(flat) if flat is not None else ():
            places = [(each.module, each.name), *fsdp1.other_places(flat, each)]
            parameter = Parameter([], each.stored, shard_of_slice(wrapper, each), places, flat, each.offset)
            found.setdefault(id(each.module), []).append(parameter)
    return found
