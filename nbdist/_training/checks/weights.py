"""Samples the weights that one optimizer trains, at steps that every rank chooses alike."""

from __future__ import annotations

import collections
import dataclasses
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from nbdist._guard.journal import Journal
from nbdist._protocol.observations import VALUES_OF_A_PARAMETER, Fact, Handling, NotFinite, Replica, Sample, Subject
from nbdist._torch.tensors import is_dtensor
from nbdist._training.checks.readback import Readback
from nbdist._training.checks.subjects import Subjects
from nbdist._training.checks.wrappers import Peers, Wrapping
from nbdist._training.models import shards
from nbdist._training.models.adapters.base import members_of
from nbdist._training.models.bundles import outermost_modules, trained_in
from nbdist._training.values.fingerprint import digest
from nbdist._training.values.tensors import parameters_of

_MAX_PARAMETERS = 1024
_LATEST_SAMPLES_KEPT = 3
_SECONDS_BETWEEN_SAMPLES = 10.0

Named = list[tuple[str, Any]]


class Part(NamedTuple):
    """Parameters that should be equal on the same ranks."""

    subject: Subject
    peers: Peers
    named: Named
    handling: Handling | None = None


def is_due(step: int, steps_per_second: float | None) -> bool:
    """Whether to sample: at multiples of a power of two, so that ranks which choose different ones share some steps."""
    most = max(1, min(step, int(steps_per_second * _SECONDS_BETWEEN_SAMPLES) if steps_per_second else step))
    return step % (1 << most.bit_length() - 1) == 0


class _Usage:
    """How the steps of one optimizer have used one DDP model."""

    def __init__(self, model: Any, wrapping: Wrapping) -> None:
        self.model = weakref.ref(model)
        self.wrapping = wrapping
        self.bypassed = self.unsynced = 0
        self._forward_passes: int | None = None

    def note_step(self) -> None:
        passes, earlier = self.wrapping.forward_passes, self._forward_passes
        self._forward_passes = passes
        self.bypassed += passes == (earlier or 0)
        self.unsynced += passes != earlier and not self.wrapping.is_synced


class WeightTrack:
    """`owner` is an optimizer, or a DDP model that is updated by hand."""

    def __init__(
        self,
        owner: Any,
        ddp: Mapping[Any, Wrapping],
        subjects: Subjects,
        journal: Journal,
        key_for: Callable[[object], str],
    ) -> None:
        self.owner = weakref.ref(owner)
        self.steps = 0
        self.pending: list[tuple[Readback, int | None, list[Replica], tuple[float, ...]]] = []
        self._subjects = subjects
        self._journal = journal
        self._key_for = key_for
        own = set(map(id, _parameters(owner)))
        trains = (model for model in list(ddp) if model is owner or not own.isdisjoint(map(id, model.parameters())))
        self.usages = [_Usage(model, ddp[model]) for model in trains]
        self._holder: tuple[Subject, dict[int, str]] | None = None
        self._keys: dict[str, str] = {}
        self._replicas: dict[str, Replica] = {}
        self._not_finite: NotFinite | None = None
        self._were_finite: set[str] = set()

    def note_step(self) -> None:
        self.steps += 1
        for usage in self.usages:
            usage.note_step()

    def sample(self, step: int | None) -> None:
        if (owner := self.owner()) is None:
            return
        parts = [part._replace(named=_readable(part.named)) for part in self._parts(owner, step)]
        tensors = [_local(parameter) for part in parts for _, parameter in part.named]
        if not tensors:
            return
        rates = tuple(rate for group in getattr(owner, "param_groups", ()) if (rate := _rate(group)) is not None)
        self.pending.append((Readback(_measure(tensors)), step, [self._replica(part) for part in parts], rates))

    def collect(self) -> bool:
        """Read the samples that are ready, and return whether there were any."""
        has_arrived = False
        while self.pending and self.pending[0][0].is_ready:
            (readback, step, replicas, rates), has_arrived = self.pending.pop(0), True
            rows = iter(readback.values())
            for replica in replicas:
                own = [next(rows) for _ in replica.parameters]
                sample = Sample(step, tuple(row[0] for row in own), tuple(v for row in own for v in row[1:]), rates)
                self._check_finite(replica, sample)
                if len(replica.peers) > 1:
                    earlier = self._replicas[replica.key].samples if replica.key in self._replicas else ()
                    samples = (*earlier[:1], *earlier[1:][1 - _LATEST_SAMPLES_KEPT :], sample)
                    self._replicas[replica.key] = dataclasses.replace(replica, samples=samples)
        return has_arrived

    def facts(self) -> Iterator[Fact]:
        yield from self._replicas.values()
        yield from filter(None, [self._not_finite])

    def _check_finite(self, replica: Replica, sample: Sample) -> None:
        """Note NaN or inf in the weights. A parameter that has always held inf may be a mask, and does not count."""
        norms = dict(zip(replica.parameters, sample.norms, strict=True))
        bad = [name for name, n in norms.items() if math.isnan(n) or (math.isinf(n) and name in self._were_finite)]
        self._were_finite.update(name for name, norm in norms.items() if math.isfinite(norm))
        if bad and self._not_finite is None:
            self._not_finite = NotFinite(replica.subject, tuple(bad), sample.step)

    def _replica(self, part: Part) -> Replica:
        names = tuple(name for name, _ in part.named)
        layout = digest((part.peers, part.subject.serial, names))
        if layout not in self._keys:
            self._keys[layout] = self._key_for((part.peers, names))
        return Replica(self._keys[layout], part.subject, part.peers, names, self.steps, (), part.handling)

    def _parts(self, owner: Any, step: int | None) -> Iterator[Part]:
        rest = {id(parameter): parameter for parameter in _parameters(owner)}
        for usage in self.usages:
            if (model := usage.model()) is not None and not any(_wraps(each.model(), model) for each in self.usages):
                named = [(n, p) for n, p in model.module.named_parameters() if n not in model.parameters_to_ignore]
                named = [(name, parameter) for name, parameter in named if not is_dtensor(parameter)]
                rest = {key: rest[key] for key in rest.keys() - {id(parameter) for _, parameter in named}}
                # Under join() a rank falls behind by design, until the block ends.
                peers = () if step and model._join_config.enable else members_of(model.process_group)
                yield Part(self._subjects.of(model), peers, named, self._handling(model, usage, named))
        if rest:
            yield from self._other_parts(owner, [each for each in _parameters(owner) if id(each) in rest])

    def _other_parts(self, owner: Any, parameters: Sequence[Any]) -> Iterator[Part]:
        subject, names = self._holder = self._holder or self._find_holder(owner, parameters)
        by_peers: dict[Peers, Named] = collections.defaultdict(list)
        known: dict[object, Peers] = {None: ()}
        for index, parameter in enumerate(parameters):
            layout = (id(parameter.device_mesh), parameter.placements) if is_dtensor(parameter) else None
            if layout not in known:
                known[layout] = shards.peers_of(parameter)
            by_peers[known[layout]].append((names.get(id(parameter), f"parameter {index}"), parameter))
        yield from (Part(subject, peers, named) for peers, named in by_peers.items())
        if (spread := next(filter(is_dtensor, parameters), None)) is not None:
            yield Part(subject, tuple(sorted(spread.device_mesh.mesh.flatten().tolist())), [])

    def _find_holder(self, owner: Any, parameters: Sequence[Any]) -> tuple[Subject, dict[int, str]]:
        wanted = set(map(id, parameters))
        for found in self._subjects.search():
            for model in outermost_modules(found):
                if not wanted.isdisjoint(ids := list(map(id, trained_in(model)))):
                    return self._subjects.of(model), dict(zip(ids, dict(model.named_parameters()), strict=True))
        return self._subjects.of(owner), {}

    def _handling(self, model: Any, usage: _Usage, named: Named) -> Handling:
        wrapping = usage.wrapping
        hooks = (getattr(hook, "__name__", "") for hook, _ in model._comm_hooks)
        wrapping.is_averaged |= any("localsgd" in name.lower() for name in hooks)
        if (usage.bypassed or usage.unsynced) and not wrapping.is_averaged:
            wrapping.is_averaged = self._sees_averaging([parameter.numel() for _, parameter in named])
        return Handling(
            wrapping.place,
            unfrozen=tuple(n for n, p in named if p.requires_grad and wrapping.was_trainable.get(id(p)) is False),
            added=tuple(name for name, parameter in named if id(parameter) not in wrapping.was_trainable),
            loaded_at=wrapping.loaded_at,
            bypassed_steps=usage.bypassed,
            unsynced_steps=usage.unsynced,
            is_averaged=wrapping.is_averaged,
        )

    def _sees_averaging(self, sizes: Sequence[int]) -> bool:
        """Whether a collective of the user's since the wrapping had the size of the largest parameter, or of all."""
        since = min(usage.wrapping.since for usage in self.usages)
        own = (record for record in list(self._journal.history) if not record.issuer and record.posted > since)
        sent = {math.prod(shape) for record in own if record.name != "all_gather" for shape in record.shapes}
        return not sent.isdisjoint({max(sizes, default=0), sum(sizes)} - {0, 1})


def _parameters(owner: Any) -> Iterator[Any]:
    return owner.parameters() if isinstance(owner, torch.nn.Module) else parameters_of(owner)


def _wraps(outer: Any, inner: Any) -> bool:
    return outer is not None and outer.module is inner


def _rate(group: Mapping[str, Any]) -> float | None:
    rate = group.get("lr")
    is_at_hand = isinstance(rate, (int, float)) or (
        isinstance(rate, torch.Tensor) and rate.is_cpu and rate.numel() == 1
    )
    return float(rate) if is_at_hand and rate is not None else None


def _local(parameter: Any) -> torch.Tensor:
    local: torch.Tensor = parameter._local_tensor if is_dtensor(parameter) else parameter
    return local


def _readable(named: Named) -> Named:
    def is_readable(tensor: torch.Tensor) -> bool:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) or hasattr(tensor, "_is_flat_param")
        is_dense = is_plain and tensor.layout is torch.strided and not tensor.is_meta
        is_real = is_dense and tensor.is_floating_point() and tensor.element_size() > 1
        return is_real and tensor.untyped_storage().nbytes() > 0 and tensor.numel() > 0 and 0 not in tensor.stride()

    found = [(name, parameter) for name, parameter in named if is_readable(_local(parameter))]
    return found[:: -(-len(found) // _MAX_PARAMETERS) or 1]


@torch.no_grad()
def _measure(tensors: list[torch.Tensor]) -> torch.Tensor:
    """A row for each tensor: its norm, and then a few of its values."""
    rows: dict[int, torch.Tensor] = {}
    alike = collections.defaultdict(list)
    for index, tensor in enumerate(tensors):
        alike[tensor.device, tensor.dtype].append(index)
    device = next((device for device, _ in alike if device.type != "cpu"), tensors[0].device)
    for (_, dtype), indices in alike.items():
        some = [tensors[index] for index in indices]
        norms = torch._foreach_norm(some, 2, dtype=torch.promote_types(dtype, torch.float32))
        values = [t.as_strided((VALUES_OF_A_PARAMETER,), ((t.numel() - 1) // VALUES_OF_A_PARAMETER,)) for t in some]
        table = (
            torch.cat([torch.stack(norms).unsqueeze(1), torch.stack(values)], 1).double().to(device, non_blocking=True)
        )
        if len(alike) == 1:
            return table
        rows.update(zip(indices, table, strict=True))
    return torch.stack([rows[index] for index in range(len(tensors))])
