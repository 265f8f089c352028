"""Samples the weights that one optimizer trains, in groups that should be equal on the same ranks."""

from __future__ import annotations

import collections
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any, NamedTuple

import torch

from nbdist._protocol.observations import Handling, Replica, Sample, Subject
from nbdist._torch import ddp
from nbdist._torch.tensors import is_dtensor, local_tensor
from nbdist._training.checks.base import Cell
from nbdist._training.checks.naming import global_variables, trained_by_name
from nbdist._training.checks.readback import Readback, Rows
from nbdist._training.checks.weights.averaging import Averaging
from nbdist._training.checks.weights.ddp_usage import DdpUsage
from nbdist._training.checks.weights.measuring import choose_parameters, learning_rates, measure
from nbdist._training.models import shards
from nbdist._training.models.adapters.base import members_of
from nbdist._training.values.tensors import is_sharded, parameters_of

_LATEST_SAMPLES_KEPT = 3

Peers = tuple[int, ...]
Named = list[tuple[str, torch.Tensor]]


class Group(NamedTuple):
    """Parameters that should be equal on the same ranks."""

    subject: Subject
    peers: Peers
    named: Named
    handling: Handling | None = None
    is_undeclared: bool = False
    """Nothing says which other ranks have copies of them."""
    is_own: bool = False
    """DDP has been told to leave them alone."""
    model: torch.nn.Module | None = None
    """The model that has undeclared ones, if any does."""


class _Holder(NamedTuple):
    """The model that holds the parameters which no DDP model has."""

    subject: Subject
    names: dict[int, str]
    model: weakref.ref[torch.nn.Module] | None = None


class WeightTrack:
    def __init__(
        self,
        cell: Cell,
        owner: Any,
        before_sample: Callable[[WeightTrack, Replica, Group], None],
        on_sample: Callable[[WeightTrack, Replica, Sample], None],
    ) -> None:
        """`owner` is an optimizer, or a DDP model that is updated by hand."""
        self.owner = weakref.ref(owner)
        self.steps = 0
        self.replicas: dict[str, Replica] = {}
        """The groups that peers share, by their keys, each with its first sample and its latest ones."""
        self.undeclared: dict[str, Replica] = {}
        """Likewise for the groups whose peers are unknown."""
        self._cell = cell
        self._averaging = cell.shared(Averaging)
        self._before_sample = before_sample
        self._undeclared_keys: set[str] = set()
        self._on_sample = on_sample
        self._has_loaded_since_a_step = False
        self._holder: _Holder | None = None
        self._keys: dict[object, str] = {}
        self._usages: list[DdpUsage] = []
        own = {id(parameter) for parameter in _parameters(owner)}
        for model, history in cell.ddp_histories.items():
            if model is owner or any(id(parameter) in own for parameter in model.parameters()):
                self._usages.append(DdpUsage(model, history))

    def ddp_models(self) -> list[Any]:
        models = (usage.model() for usage in self._usages)
        return [model for model in models if model is not None]

    def note_step(self) -> None:
        self.steps += 1
        self._has_loaded_since_a_step = False
        for usage in self._usages:
            usage.note_step()

    def note_loading(self, parameter_ids: Set[int]) -> None:
        owner = self.owner()
        if owner is not None and not parameter_ids.isdisjoint(map(id, _parameters(owner))):
            self._has_loaded_since_a_step = True

    def sample(self, step: int | None) -> None:
        """Have the device compute a sample before this step, or with None at the cell's end. It is read later."""
        owner = self.owner()
        if owner is None:
            return
        groups = [group._replace(named=choose_parameters(group.named)) for group in self._groups(owner, step)]
        tensors = [local_tensor(parameter) for group in groups for _, parameter in group.named]
        if not tensors:
            return
        replicas = [self._as_replica(group) for group in groups]
        for group, replica in zip(groups, replicas, strict=True):
            if group.is_undeclared and group.named:
                self._undeclared_keys.add(replica.key)
            self._before_sample(self, replica, group)
        empty = Sample(step, (), (), learning_rates(owner), self._has_loaded_since_a_step)
        receive = functools.partial(self._receive, replicas, empty)
        self._cell.readbacks.add(Readback(measure(tensors)), receive)

    def _receive(self, replicas: list[Replica], empty: Sample, rows: Rows) -> None:
        remaining = iter(rows)
        for replica in replicas:
            if replica.handling and any(usage.history.is_averaged for usage in self._usages):  # a probe may be newer
                replica = dataclasses.replace(replica, handling=dataclasses.replace(replica.handling, is_averaged=True))
            own = [next(remaining) for _ in replica.parameters]
            norms = tuple(row[0] for row in own)
            values = tuple(value for row in own for value in row[1:])
            sample = dataclasses.replace(empty, norms=norms, values=values)
            if len(replica.peers) > 1:
                _keep(self.replicas, replica, sample)
            elif replica.key in self._undeclared_keys:
                _keep(self.undeclared, replica, sample)
            self._on_sample(self, replica, sample)

    def _as_replica(self, group: Group) -> Replica:
        names = tuple(name for name, _ in group.named)
        layout = (group.peers, group.subject.serial, names)
        if layout not in self._keys:
            self._keys[layout] = self._cell.new_key((group.peers, names))
        return Replica(self._keys[layout], group.subject, group.peers, names, self.steps, (), group.handling)

    def _groups(self, owner: Any, step: int | None) -> list[Group]:
        groups = []
        models = self.ddp_models()
        for usage in self._usages:
            model = usage.model()
            if model is not None and not any(outer.module is model for outer in models):
                groups.append(self._group_under_ddp(model, usage, step))
        under_ddp = {id(parameter) for group in groups for _, parameter in group.named}
        rest = [parameter for parameter in _parameters(owner) if id(parameter) not in under_ddp]
        if rest:
            groups += self._groups_outside_ddp(owner, rest)
        return groups

    def _group_under_ddp(self, model: Any, usage: DdpUsage, step: int | None) -> Group:
        named = []
        for name, parameter in model.module.named_parameters():
            if name not in model.parameters_to_ignore and not is_dtensor(parameter):
                named.append((name, parameter))
        # Under join() a rank falls behind by design, until the block ends.
        is_behind = step is not None and ddp.is_under_join(model)
        peers = () if is_behind else members_of(model.process_group)
        first_wrapping = min(each.history.wrapping_time for each in self._usages)
        usage.look_for_averaging(self._averaging, [parameter for _, parameter in named], since=first_wrapping)
        return Group(self._cell.namer.subject_of(model), peers, named, usage.describe(named))

    def _groups_outside_ddp(self, owner: Any, parameters: Sequence[Any]) -> Iterator[Group]:
        if self._holder is None:
            self._holder = self._find_holder(owner, parameters)
        subject, names, model = self._holder
        ignored = {id(parameter) for model in self.ddp_models() for parameter in _ignored_by(model)}
        declared: dict[Peers, Named] = collections.defaultdict(list)
        undeclared: dict[tuple[int, bool], Named] = collections.defaultdict(list)
        peers_by_layout: dict[object, Peers] = {None: ()}
        for index, parameter in enumerate(parameters):
            mesh = id(parameter.device_mesh) if is_dtensor(parameter) else 0
            layout = (mesh, parameter.placements) if mesh else None
            if layout not in peers_by_layout:
                peers_by_layout[layout] = shards.peers_of(parameter)
            peers = peers_by_layout[layout]
            name = names.get(id(parameter), f"parameter {index}")
            if len(peers) > 1 or (not mesh and is_sharded(parameter)):
                declared[peers].append((name, parameter))
            else:
                undeclared[mesh, id(parameter) in ignored].append((name, parameter))
        for peers, named in declared.items():
            yield Group(subject, peers, named)
        for (_, is_own), named in undeclared.items():
            yield Group(subject, (), named, is_undeclared=True, is_own=is_own, model=model() if model else None)
        # The ranks of a mesh may share no weights, but their learning rates must still agree.
        dtensor = next(filter(is_dtensor, parameters), None)
        if dtensor is not None:
            yield Group(subject, tuple(sorted(dtensor.device_mesh.mesh.flatten().tolist())), [])

    def _find_holder(self, owner: Any, parameters: Sequence[Any]) -> _Holder:
        namer = self._cell.namer
        wanted = {id(parameter) for parameter in parameters}
        for model in namer.models():
            names = {id(parameter): name for name, parameter in trained_by_name(model).items()}
            if not wanted.isdisjoint(names):
                return _Holder(namer.subject_of(model), names, weakref.ref(model))
        names = {id(value): name for name, value in reversed(global_variables()) if id(value) in wanted}
        return _Holder(namer.subject_of(owner), names)


def _keep(kept: dict[str, Replica], replica: Replica, sample: Sample) -> None:
    earlier = kept[replica.key].samples if replica.key in kept else ()
    first, *later = (*earlier, sample)
    kept[replica.key] = dataclasses.replace(replica, samples=(first, *later[-_LATEST_SAMPLES_KEPT:]))


def _ignored_by(model: Any) -> Iterator[torch.Tensor]:
    return (parameter for name, parameter in model.module.named_parameters() if name in model.parameters_to_ignore)


def _parameters(owner: Any) -> Iterator[Any]:
    return owner.parameters() if isinstance(owner, torch.nn.Module) else parameters_of(owner)
