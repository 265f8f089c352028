"""Folds a model's tensors into a few groups, however many layers and ranks there are."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field

from nbdist._protocol.ranks import span
from nbdist._protocol.sharding import Shard

_MAX_RUNS = 6


@dataclass
class Split:
    """Tensors of one shape that are cut alike."""

    shards: dict[int, Shard]
    names: list[str] = field(default_factory=list)

    @property
    def first(self) -> Shard:
        return next(iter(self.shards.values()))

    @property
    def parts(self) -> list[tuple[list[int], Shard]]:
        """The distinct parts, each with the ranks that hold it. The ranks that hold nothing come last."""
        alike = collections.defaultdict(list)
        for rank, shard in self.shards.items():
            alike[(shard.ranges, shard.local_shape) if shard.elements else None].append(rank)
        parts = [(ranks, self.shards[ranks[0]]) for ranks in alike.values()]
        return sorted(parts, key=lambda part: (not part[1].elements, part[1].ranges or ()))


@dataclass
class Whole:
    """Tensors that the same ranks hold whole, for the same reason."""

    ranks: tuple[int, ...]
    placement: str
    names: dict[str, list[str]] = field(default_factory=lambda: collections.defaultdict(list))
    """By the tensors' shape and type."""


def fold(tensors: Mapping[str, Mapping[int, Shard]]) -> tuple[list[Split], list[Whole]]:
    splits: dict[Hashable, Split] = {}
    wholes: dict[Hashable, Whole] = {}
    for name, by_rank in tensors.items():
        kinds: dict[Hashable, dict[int, Shard]] = collections.defaultdict(dict)
        for rank, shard in by_rank.items():  # a name may stand for different tensors, as in a pipeline's stages
            kinds[shard.shape, shard.dtype, shard.device, shard.placement][rank] = shard
        for kind, shards in kinds.items():
            holders = tuple(rank for rank, shard in shards.items() if shard.is_whole)
            if holders and all(each.is_whole or (each.is_flat and not each.elements) for each in shards.values()):
                first = shards[holders[0]]
                whole = wholes.setdefault((holders, first.placement), Whole(holders, first.placement))
                whole.names[describe(first)].append(name)
            else:
                cuts = tuple((rank, shard.ranges, shard.local_shape) for rank, shard in shards.items())
                splits.setdefault((kind, cuts), Split(shards)).names.append(name)
    return list(splits.values()), sorted(wholes.values(), key=lambda whole: (-len(whole.ranks), whole.ranks))


def describe(shard: Shard) -> str:
    return f"{list(shard.shape)} {shard.dtype} on {shard.device}"


def fold_names(names: Iterable[str]) -> list[str]:
    """Write names that differ only in their numbers as `layers.{0-31}.weight`, which covers exactly those names."""
    paths = [tuple(name.split(".")) for name in names]
    for position in reversed(range(max(map(len, paths), default=0))):
        alike: dict[tuple[tuple[str, ...], tuple[str, ...] | None], list[int]] = {}
        for path in paths:
            if position < len(path) and path[position].isascii() and path[position].isdecimal():
                alike.setdefault((path[:position], path[position + 1 :]), []).append(int(path[position]))
            else:
                alike[path, None] = []
        paths = [
            before if after is None else (*before, _numbers(numbers), *after)
            for (before, after), numbers in alike.items()
        ]
    return [".".join(path) for path in paths]


def _numbers(numbers: list[int]) -> str:
    runs = span(numbers).split(",")
    if len(runs) > _MAX_RUNS:
        runs[_MAX_RUNS - 2 : -1] = ["…"]
    return runs[0] if len(numbers) == 1 else f"{{{','.join(runs)}}}"
