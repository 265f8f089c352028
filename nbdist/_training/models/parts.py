"""Cuts a training into parts, each of which should be equal on the same ranks, and can be read and written."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
import torch.distributed as dist

from nbdist._protocol.training import (
    BUFFERS,
    EXTRAS,
    FROZEN,
    OPTIMIZER,
    RATES,
    SCALE,
    SCHEDULE,
    WEIGHTS,
    PartKey,
    Position,
)
from nbdist._training.models import contents, optimizers
from nbdist._training.models.trainings import LocalPart, LocalTraining, Peers, trained_in
from nbdist._training.steps import Steps
from nbdist._training.values.fingerprint import digest, fingerprint
from nbdist._training.values.tensors import is_zero, parameters_of


def parts_of(training: LocalTraining, peers: Mapping[int, Peers], steps: Steps) -> list[LocalPart]:
    """Cut the training. `peers` maps the id of each parameter to the ranks on which it should be equal."""
    return list(_Cutter(training, peers, steps).parts())


def part_of_scaler(scaler: Any, steps: Steps) -> LocalPart:
    position = steps.history(scaler).position
    key = PartKey(SCALE, 0, ())
    return LocalPart(key, scaler, scaler.state_dict, scaler.load_state_dict, position, updaters=[scaler])


class _Cutter:
    def __init__(self, training: LocalTraining, peers: Mapping[int, Peers], steps: Steps) -> None:
        self._training = training
        self._peers = peers
        self._steps = steps

        within_zero = {id(each.optim) for each in training.optimizers if is_zero(each) and hasattr(each, "optim")}
        self._optimizers = [each for each in training.optimizers if id(each) not in within_zero]

        # Each rank's optimizers may have been given only its share of the parameters.
        optimized = {id(parameter) for each in self._optimizers for parameter in parameters_of(each)}
        trainable = {key for key, parameter in training.parameters.items() if parameter.requires_grad}
        self._has_all_parameters = trainable <= optimized

        self._samples = collections.defaultdict(list)
        """By the id of a parameter: the samples of it after steps, each with the index of its optimizer."""
        for index, optimizer in enumerate(self._optimizers):
            for sample in steps.history(optimizer).samples:
                self._samples[sample.parameter].append((index, sample))

        self._schedulers = collections.defaultdict(list)
        """By the id of an optimizer's groups: its schedulers, each with its index."""
        for index, scheduler in enumerate(training.schedulers):
            self._schedulers[id(scheduler.optimizer.param_groups)].append((index, scheduler))

    def parts(self) -> Iterator[LocalPart]:
        unclaimed = dict(self._training.parameters)
        for index, holder in enumerate([*self._training.models, *self._optimizers]):
            is_model = isinstance(holder, torch.nn.Module)
            held = trained_in(holder) if is_model else parameters_of(holder)
            claimed = [unclaimed.pop(id(each)) for each in held if id(each) in unclaimed]
            yield from self._weights(index, holder, claimed)
            if is_model and next(holder.buffers(), None) is not None:
                yield LocalPart(PartKey(BUFFERS, index, ()), holder, partial(contents.read_buffers, holder), _refuse)
        for index, optimizer in enumerate(self._optimizers):
            stepping = getattr(optimizer, "optim", optimizer) if is_zero(optimizer) else optimizer
            position = self._steps.history(stepping).position
            yield from self._state(index, optimizer, stepping)
            yield from self._rates_and_schedules(index, optimizer, position)

    def _weights(self, index: int, holder: Any, parameters: Sequence[torch.Tensor]) -> Iterator[LocalPart]:
        by_key = collections.defaultdict(list)
        for parameter in parameters:
            peers = self._peers.get(id(parameter), ())
            if parameter.requires_grad:
                key = PartKey(WEIGHTS, index, peers)
            else:  # a wrapper keeps only what it trains equal: the user may have loaded other weights into the rest
                is_shard = len(peers) == 1
                key = PartKey(FROZEN, index, peers if is_shard else ())
            by_key[key].append(parameter)
        for key, chosen in by_key.items():
            read = partial(contents.read_tensors, chosen)
            write = partial(contents.write_tensors, chosen)
            updaters = self._training.optimizers if key.kind == WEIGHTS else []
            yield LocalPart(key, holder, read, write, samples=self._samples_of(chosen), updaters=updaters)

    def _state(self, index: int, optimizer: Any, stepping: Any) -> Iterator[LocalPart]:
        """`stepping` is the optimizer itself, or the one inside a ZeroRedundancyOptimizer."""
        position = self._steps.history(stepping).position
        is_unknown = not (optimizers.is_stock(optimizer) or is_zero(optimizer))
        may_be_sharded = is_unknown or not self._has_all_parameters
        own = (dist.get_rank(),) if is_zero(optimizer) else None
        by_peers = collections.defaultdict(list)
        for parameter in parameters_of(optimizer):
            by_peers[own or self._peers.get(id(parameter), ())].append(parameter)
        for peers, chosen in by_peers.items():
            read = partial(contents.read_state, optimizer, chosen, with_named_state=len(by_peers) == 1)
            write = partial(contents.write_state, optimizer, chosen)
            if is_unknown:  # equal weights say nothing about the state of an optimizer that may gather them from shards
                samples = optimizers.state_checksums(self._steps.history(optimizer), optimizer)
            else:
                samples = self._samples_of(chosen)
            key = PartKey(OPTIMIZER, index, peers)
            yield LocalPart(key, optimizer, read, write, position, samples, may_be_sharded, updaters=[stepping])
        if is_unknown and optimizers.extras(optimizer):
            yield LocalPart(PartKey(EXTRAS, index, ()), optimizer, partial(contents.read_extras, optimizer), _refuse)

    def _rates_and_schedules(self, index: int, optimizer: Any, position: Position) -> Iterator[LocalPart]:
        team = self._training.team
        initial = [group.get("initial_lr", group.get("lr")) for group in optimizer.param_groups]
        samples = {(0, 0): digest(initial)}
        for sample in self._steps.history(optimizer).samples:
            samples[sample.position] = digest(sample.rates)
        read = partial(contents.read_rates, optimizer)
        write = partial(contents.write_rates, optimizer)
        numbered = self._schedulers[id(optimizer.param_groups)]
        schedulers = [scheduler for _, scheduler in numbered]
        yield LocalPart(PartKey(RATES, index, team), optimizer, read, write, position, samples, updaters=schedulers)
        for number, scheduler in numbered:
            key = PartKey(SCHEDULE, number, team)
            stepped = self._steps.history(scheduler).position
            read, write = scheduler.state_dict, scheduler.load_state_dict
            yield LocalPart(key, scheduler, read, write, stepped, samples, updaters=[scheduler])

    def _samples_of(self, parameters: Sequence[torch.Tensor]) -> dict[Position, str]:
        """Fingerprint what was sampled of these parameters after each step. The last optimizer's sample counts."""
        taken = [entry for parameter in parameters for entry in self._samples.get(id(parameter), ())]
        taken.sort(key=itemgetter(0))
        latest = {sample.position: sample for _, sample in taken if sample.values}
        return {position: fingerprint(sample.values) for position, sample in latest.items()}


def _refuse(state: Any) -> None:
    raise AssertionError("buffers and an optimizer's extras are each rank's own")
