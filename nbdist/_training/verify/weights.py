"""Puts the ranks' shards of each weight together, as far as FSDP or a DTensor declares where they belong."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from nbdist._errors import OptionError
from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.sharding import Shard
from nbdist._training.verify.exchange import Exchange, Offer
from nbdist._training.verify.layouts import Part


class Held(NamedTuple):
    """What one rank holds of one parameter."""

    names: list[str]
    shard: Shard
    weight: Offer
    gradient: Offer | None
    has_an_optimizer: bool

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def part(self) -> Part:
        if self.shard.ranges is None:
            raise OptionError(f"nbdist cannot tell where the shards of `{self.name}` belong ({self.shard.placement})")
        return Part(self.shard.ranges, self.shard.is_flat)


@dataclass
class Weight:
    """A parameter as a model sees it: one rank's plain tensor, or the shards on the ranks of one mesh."""

    name: str
    held: list[Held]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.held[0].shard.shape

    @property
    def ranks(self) -> list[int]:
        return [each.weight.rank for each in self.held]

    @property
    def identity(self) -> object:
        """It is equal for weights that are equal bit for bit, and are sharded alike."""
        return self.shape, frozenset((each.part, each.weight.checksum) for each in self.held)

    def values(self, exchange: Exchange) -> torch.Tensor:
        return self._joined({each.part: each.weight for each in reversed(self.held)}, exchange)

    def gradient(self, exchange: Exchange) -> torch.Tensor:
        """Return one copy of the gradient, with zeros where the ranks have none."""
        return self._joined({each.part: each.gradient for each in self.held if each.gradient}, exchange)

    def check_replicas(self) -> None:
        first: dict[Part, Offer] = {}
        for each in self.held:
            other = first.setdefault(each.part, each.weight)
            if other.checksum != each.weight.checksum:
                ranks = name_ranks([other.rank, each.weight.rank])
                raise OptionError(
                    f"the copies of `{self.name}` differ between {ranks}, so no one process has their weights. "
                    "Give every rank the same seed before it builds the model. %dist_diff shows what else differs"
                )

    def _joined(self, offers: Mapping[Part, Offer], exchange: Exchange) -> torch.Tensor:
        if Part.whole(self.shape) in offers:
            return exchange.fetch(offers[Part.whole(self.shape)])
        dtype = next((offer.dtype for offer in offers.values()), self.held[0].weight.dtype)
        whole = torch.zeros(self.shape, dtype=dtype, device="cpu")
        for part, offer in offers.items():
            if part.elements:
                part.write(whole, exchange.fetch(offer))
        return whole


def weights_of(everyone: Sequence[Sequence[Held]]) -> list[Weight]:
    grouped: dict[object, list[Held]] = collections.defaultdict(list)
    for rank, held in enumerate(everyone):
        for each in held:
            team = each.shard.mesh.ranks if each.shard.mesh else (rank,)
            if rank in team:
                grouped[each.name, team].append(each)
    weights = [Weight(held[0].name, held) for held in grouped.values()]
    for weight in weights:
        weight.check_replicas()
    return weights
