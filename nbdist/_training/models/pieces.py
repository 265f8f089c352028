"""Cuts a bundle into pieces, each of which should be equal on the same ranks, and can be read and written."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from nbdist._protocol import training
from nbdist._protocol.training import PartKey, Position
from nbdist._torch.tensors import is_dtensor
from nbdist._training.models import optimizers
from nbdist._training.models.bundles import Bundle, trained_in
from nbdist._training.steps import Steps
from nbdist._training.values.fingerprint import digest, fingerprint, leaves_of
from nbdist._training.values.tensors import is_zero, parameters_of

Peers = tuple[int, ...]


@dataclass
class Piece:
    key: PartKey
    holder: Any
    read: Callable[[], Any]
    """This returns plain tensors and values, without communicating."""
    write: Callable[[Any], None]
    position: Position = (0, 0)
    samples: Mapping[Position, str] = field(default_factory=dict)
    may_be_sharded: bool = False


class _StateTensor(NamedTuple):
    """A tensor of an optimizer's state, with what a receiving rank needs to create it if it has none yet."""

    tensor: torch.Tensor
    is_beside_parameter: bool
    placements: tuple[Any, ...] = ()
    """The placements if the state is a DTensor, of which `tensor` is then the local part."""
    layout: Mapping[str, Any] = {}


def pieces_of(bundle: Bundle, peers: Mapping[int, Peers], team: Peers, steps: Steps) -> Iterator[Piece]:
    """`peers` maps the id of each parameter to the ranks on which it should be equal."""
    within_zero = {id(each.optim): each for each in bundle.optimizers if is_zero(each) and hasattr(each, "optim")}
    outer = [each for each in bundle.optimizers if id(each) not in within_zero]
    samples = collections.defaultdict(list)
    for order, optimizer in enumerate(outer):
        for sample in steps.history(optimizer).samples:
            samples[sample.parameter].append((order, sample))

    def seen(parameters: Sequence[torch.Tensor]) -> dict[Position, str]:
        found = sorted((entry for each in parameters for entry in samples.get(id(each), ())), key=itemgetter(0))
        last = {sample.position: sample for _, sample in found if sample.values}
        return {position: fingerprint(sample.values) for position, sample in last.items()}

    left = dict(bundle.parameters)
    for index, holder in enumerate([*bundle.models, *outer]):
        listed = trained_in(holder) if isinstance(holder, torch.nn.Module) else parameters_of(holder)
        by_key = collections.defaultdict(list)
        for parameter in (left.pop(id(each)) for each in listed if id(each) in left):
            # A wrapper keeps only what it trains equal: the user may have loaded other weights into the rest.
            spread = peers.get(id(parameter), ())
            kind = training.WEIGHTS if parameter.requires_grad else training.FROZEN
            by_key[PartKey(kind, index, spread if parameter.requires_grad or len(spread) == 1 else ())].append(
                parameter
            )
        for key, chosen in by_key.items():
            yield Piece(key, holder, partial(_locals, chosen), partial(_overwrite, chosen), samples=seen(chosen))
        if isinstance(holder, torch.nn.Module) and next(holder.buffers(), None) is not None:
            yield _never_copied(PartKey(training.BUFFERS, index, ()), holder, partial(_buffers, holder))

    # Each rank's optimizers may have been given only its share of the parameters.
    optimized = {id(parameter) for each in outer for parameter in parameters_of(each)}
    has_all = all(key in optimized for key, each in bundle.parameters.items() if each.requires_grad)
    schedulers = collections.defaultdict(list)
    for index, scheduler in enumerate(bundle.schedulers):
        schedulers[id(scheduler.optimizer.param_groups)].append((index, scheduler))
    for index, optimizer in enumerate(outer):
        is_opaque = not (optimizers.is_stock(optimizer) or is_zero(optimizer))
        history = steps.history(optimizer)
        by_peers = collections.defaultdict(list)
        for parameter in parameters_of(optimizer):
            by_peers[(dist.get_rank(),) if is_zero(optimizer) else peers.get(id(parameter), ())].append(parameter)
        position = steps.history(getattr(optimizer, "optim", optimizer) if is_zero(optimizer) else optimizer).position
        for spread, chosen in by_peers.items():
            which = optimizer, chosen, len(by_peers) == 1
            read, write = partial(_read_state, *which), partial(_write_state, *which)
            # Equal weights say nothing about the state of an optimizer that may gather them from shards.
            evidence = optimizers.state_checksums(history, optimizer) if is_opaque else seen(chosen)
            key = PartKey(training.OPTIMIZER, index, spread)
            yield Piece(key, optimizer, read, write, position, evidence, may_be_sharded=is_opaque or not has_all)
        if is_opaque and optimizers.extras(optimizer):
            key = PartKey(training.EXTRAS, index, ())
            yield _never_copied(key, optimizer, partial(_extra_tensors, optimizer))
        rates = {(0, 0): digest([group.get("initial_lr", group.get("lr")) for group in optimizer.param_groups])}
        rates |= {sample.position: digest(sample.rates) for sample in history.samples}
        key = PartKey(training.RATES, index, team)
        yield Piece(key, optimizer, partial(_read_rates, optimizer), partial(_write_rates, optimizer), position, rates)
        for number, scheduler in schedulers[id(optimizer.param_groups)]:
            key = PartKey(training.SCHEDULE, number, team)
            yield whole(key, scheduler, steps.history(scheduler).position, rates)


def whole(key: PartKey, holder: Any, position: Position, samples: Mapping[Position, str]) -> Piece:
    return Piece(key, holder, holder.state_dict, holder.load_state_dict, position, samples)


def _never_copied(key: PartKey, holder: Any, read: Callable[[], Any]) -> Piece:
    def refuse(state: Any) -> None:
        raise AssertionError("buffers and an optimizer's extras are each rank's own")

    return Piece(key, holder, read, refuse)


def _buffers(model: torch.nn.Module) -> list[torch.Tensor]:
    return _locals(list(model.buffers()))


def _extra_tensors(optimizer: Any) -> list[torch.Tensor]:
    leaves = leaves_of(optimizers.extras(optimizer)).values()
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _locals(tensors: Sequence[Any]) -> list[torch.Tensor]:
    return [(tensor._local_tensor if is_dtensor(tensor) else tensor).detach() for tensor in tensors]


def _overwrite(tensors: Sequence[Any], new: Sequence[torch.Tensor]) -> None:
    for ours, theirs in zip(_locals(tensors), new, strict=True):
        ours.copy_(theirs)


def _read_state(optimizer: Any, parameters: Sequence[Any], with_the_rest: bool) -> tuple[list[Any], dict[str, Any]]:
    """Read the parameters' state. `with_the_rest` adds what an optimizer such as MADGRAD keeps under other keys."""

    def local(value: Any) -> Any:
        if is_dtensor(value):
            return _StateTensor(
                value._local_tensor, True, value.placements, {"shape": value.shape, "stride": value.stride()}
            )
        return _StateTensor(value, not value.is_cpu) if isinstance(value, torch.Tensor) else value

    states = [{name: local(value) for name, value in optimizer.state.get(p, {}).items()} for p in parameters]
    return states, {key: value for key, value in optimizer.state.items() if with_the_rest and type(key) is str}


def _write_state(optimizer: Any, parameters: Sequence[Any], _: bool, new: tuple[list[Any], dict[str, Any]]) -> None:
    for parameter, state in zip(parameters, new[0], strict=True):
        old = optimizer.state.pop(parameter, {})
        for name, value in state.items():
            optimizer.state[parameter][name] = (
                _put(old.get(name), value, parameter) if type(value) is _StateTensor else value
            )
    optimizer.state.update(new[1])


def _put(old: Any, new: _StateTensor, parameter: Any) -> Any:
    if isinstance(old, torch.Tensor) and _locals([old])[0].shape == new.tensor.shape and old.dtype == new.tensor.dtype:
        _overwrite([old], [new.tensor])
        return old
    tensor = new.tensor.to(parameter.device) if new.is_beside_parameter else new.tensor
    if not new.placements:
        return tensor
    return type(parameter).from_local(tensor, parameter.device_mesh, new.placements, run_check=False, **new.layout)


def _read_rates(optimizer: Any) -> list[dict[str, Any]]:
    return [{k: v for k, v in group.items() if k not in ("params", "param_names")} for group in optimizer.param_groups]


def _write_rates(optimizer: Any, new: Sequence[Mapping[str, Any]]) -> None:
    for group, settings in zip(optimizer.param_groups, new, strict=True):
        group.update({name: _in_place(group.get(name), value) for name, value in settings.items()})


def _in_place(old: Any, new: Any) -> Any:
    """Overwrite a tensor in place, since a CUDA graph or compiled code may point at it."""
    if type(old) is type(new) is torch.Tensor and (old.shape, old.dtype) == (new.shape, new.dtype):
        return old.copy_(new)
    return new
