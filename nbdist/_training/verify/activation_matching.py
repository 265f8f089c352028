"""Pairs the ranks' activations with the reference's, call by call, and measures them."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from nbdist._protocol.verification import Activation, Measurement, Noise
from nbdist._training.verify.activations import Key, Record
from nbdist._training.verify.exchange import Exchange, Offer
from nbdist._training.verify.layouts import Part, likely_parts, likeness_of
from nbdist._training.verify.measuring import Piece, measure, with_noise_of

Records = Sequence[tuple[Key, Record]]

_CLEAR_LIKENESS = 0.995
_MAX_CALLS_SEARCHED = 32


class Offered(NamedTuple):
    key: Key
    value: Offer
    gradient: Offer | None


class RankRecords(NamedTuple):
    records: Sequence[Offered]
    names: Mapping[str, str]
    """The reference's name for each of the rank's modules that has one."""
    held: Collection[str]
    """The reference's parameters of which the rank holds something."""
    lacking: Collection[str]


class Noises:
    """How far perturbed runs have moved each of the reference's records, by the record's id."""

    def __init__(self, records: Records) -> None:
        self.of_values: dict[int, Noise] = collections.defaultdict(Noise)
        self.of_gradients: dict[int, Noise] = collections.defaultdict(Noise)
        self._calls = _by_key(records)

    def add(self, perturbed: Records) -> None:
        seen = set()
        for key, moved_records in _by_key(perturbed).items():
            for record, moved in zip(self._calls.get(key, ()), moved_records, strict=False):
                number = id(record)
                if number in seen:
                    continue
                seen.add(number)
                self.of_values[number] = with_noise_of(self.of_values[number], moved.value, record.value)
                self.of_gradients[number] = with_noise_of(self.of_gradients[number], moved.gradient, record.gradient)


def compare(
    records: Records, noises: Noises, ranks: Sequence[RankRecords], exchange: Exchange, epsilon: float
) -> list[Activation]:
    calls = _by_key(records)
    counterparts: dict[tuple[Key, int], list[Offered]] = collections.defaultdict(list)
    partly_held = set()
    for rank in ranks:
        incomplete = {module for name in rank.lacking for module in _modules_around(name)}
        present = {module for name in rank.held for module in _modules_around(name)}
        for key, offers in _renamed(rank).items():
            if key.module in incomplete and key.module not in present:  # it is a placeholder, such as nn.Identity
                continue
            if key.module in incomplete:
                partly_held.add(key.module)
            for call, offered in _paired(offers, calls.get(key, []), exchange):
                counterparts[key, call].append(offered)

    measured: dict[object, tuple[Measurement | None, Measurement | None]] = {}
    counts: collections.Counter[Key] = collections.Counter()
    activations = []
    for key, record in records:
        offers = counterparts[key, counts[key]]
        counts[key] += 1
        identity = (id(record), tuple((each.value, each.gradient) for each in offers))
        if identity not in measured:
            measured[identity] = _measure(record, offers, noises, exchange, epsilon)
        value, gradient = measured[identity]
        if value:
            micro_batches = max(collections.Counter(each.value.rank for each in offers).values())
            is_of_a_part = key.module in partly_held
            activations.append(
                Activation(key.module, key.is_output, id(record), value, gradient, is_of_a_part, micro_batches)
            )
    return activations


def _paired(offers: Sequence[Offered], calls: Sequence[Record], exchange: Exchange) -> Iterator[tuple[int, Offered]]:
    """Yield each of a rank's calls of a module with the number of the reference's call that it is a part of.

    As a rule each micro-batch makes the reference's calls once more. But the reference may have micro-batches of its
    own, into which the batch is cut in another way.
    """
    is_multiple = bool(calls) and len(offers) % len(calls) == 0
    for number, offered in enumerate(offers if calls else ()):
        usual = number % len(calls) if is_multiple else None
        if 1 < len(calls) <= _MAX_CALLS_SEARCHED:
            value = exchange.fetch(offered.value)
            if usual is None or likeness_of(calls[usual].value, value) < _CLEAR_LIKENESS:
                likeness, best = max((likeness_of(record.value, value), call) for call, record in enumerate(calls))
                usual = best if likeness >= _CLEAR_LIKENESS else usual
        if usual is not None:
            yield usual, offered


def _measure(
    record: Record, offers: Sequence[Offered], noises: Noises, exchange: Exchange, epsilon: float
) -> tuple[Measurement | None, Measurement | None]:
    values = []
    gradients = []
    located: dict[str, tuple[torch.Tensor, list[Part]]] = {}
    ends = _ends_of(offers)
    for offered in offers:
        checksum = offered.value.checksum
        if checksum not in located:
            value = exchange.fetch(offered.value)
            located[checksum] = value, likely_parts(record.value, value, ends)
        value, parts = located[checksum]
        if not parts:  # the ranks' module takes or gives something else than the reference's
            return None, None
        values.append(Piece(offered.value.rank, (parts[0],), checksum, value.detach))
        if offered.gradient and offered.gradient.shape == offered.value.shape and len(parts) == 1:
            load = functools.partial(exchange.fetch, offered.gradient)
            gradients.append(Piece(offered.value.rank, (parts[0],), offered.gradient.checksum, load))
    if not values:
        return None, None
    of_value = measure(record.value, values, noises.of_values[id(record)], epsilon, with_shifts=True)
    if record.gradient is None or not gradients:
        return of_value, None
    return of_value, measure(record.gradient, gradients, noises.of_gradients[id(record)], epsilon)


def _ends_of(offers: Sequence[Offered]) -> list[int]:
    """Return where the pieces would end along the first dimension, if they are of uneven lengths."""
    lengths = [shape[0] for shape in {each.value.checksum: each.value.shape for each in offers}.values()]
    return list(itertools.accumulate(lengths)) if len(set(lengths)) > 1 else []


def _by_key(records: Records) -> dict[Key, list[Record]]:
    calls = collections.defaultdict(list)
    for key, record in records:
        calls[key].append(record)
    return dict(calls)


def _renamed(rank: RankRecords) -> dict[Key, list[Offered]]:
    calls = collections.defaultdict(list)
    for offered in rank.records:
        if offered.key.module in rank.names:
            calls[offered.key._replace(module=rank.names[offered.key.module])].append(offered)
    return calls


def _modules_around(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(len(parts))]
