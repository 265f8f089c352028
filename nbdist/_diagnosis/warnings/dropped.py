"""Finds loaders whose splits leave some shares of the data to no rank."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from nbdist._diagnosis.warnings.base import Suspicion, by_key, suspicion
from nbdist._protocol.observations import Fact, Split, SplitLoader
from nbdist._protocol.training import quoted

_OF_ACCELERATE = ("BatchSamplerShard", "IterableDatasetShard")


def of_loaders(facts: Mapping[int, Sequence[Fact]], has_ended: bool) -> Iterator[Suspicion]:
    alike = by_key(facts, SplitLoader)
    for loaders in alike:
        if not has_ended and any(each.is_recent for each in loaders.values()):
            continue
        first = next(iter(loaders.values()))
        # A split that is the same on every rank, such as one into training and test data, is no split among them.
        columns = list(zip(*(each.splits for each in loaders.values()), strict=True))
        varying = [column for column in columns if _count_shares(column) > 1]
        taken = len({tuple(split.share for split in row) for row in zip(*varying, strict=True)})
        shares = math.prod(map(_count_shares, varying))
        if not varying or taken >= shares:
            continue
        splits = [column[0] for column in varying]
        if len(splits) == 1 and _takes_other_shares_later(loaders, alike):
            continue
        subjects = dict.fromkeys(loaders, (first.name, *(split.by for split in splits)))
        title = f"{_name_loader(first)} leaves {1 - taken / shares:.0%} of its data to no rank, in each epoch."
        yield suspicion("dropped-data", str(len(splits)), subjects, title, _explain(splits, taken))


def _takes_other_shares_later(loaders: Mapping[int, SplitLoader], alike: Sequence[Mapping[int, SplitLoader]]) -> bool:
    """Whether a rank moves from share to share, as when each round of federated learning picks other clients."""
    rank, loader = next(iter(loaders.items()))
    others = [each[rank] for each in alike if rank in each and each[rank].place == loader.place]
    return len({other.splits for other in others if other.splits[-1].shares == loader.splits[-1].shares}) > 1


def _name_loader(loader: SplitLoader) -> str:
    if loader.name:
        return quoted(loader.name)
    return f"the loader ({loader.place})" if loader.place else "a loader"


def _count_shares(column: Sequence[Split]) -> int:
    """Count the shares into which one layer splits the data, given that layer on each rank."""
    different = len({split.share for split in column})
    if different == 1:
        return 1
    if column[0].is_slice:
        return min(different, *(split.shares for split in column))
    return column[0].shares


def _explain(splits: Sequence[Split], taken: int) -> str:
    if len(splits) == 1:
        text = f"Its {splits[0].by} makes {splits[0].shares} shares, and the ranks take only {taken} of them."
        return f"{text} Give it the data-parallel size as `num_replicas`, and use it on every data-parallel rank."
    inner, outer = splits[-2:]
    text = f"It is split twice: first {_name(inner)}, and then each rank's share again {_name(outer)}."
    if outer.by in _OF_ACCELERATE:
        return f"{text} Give `prepare` a loader of the whole dataset, with no DistributedSampler."
    if outer.by == "DistributedSamplerWrapper":
        return f"{text} Give Lightning a loader of the whole dataset, or `use_distributed_sampler=False`."
    return f"{text} Keep only one of the two."


def _name(split: Split) -> str:
    if split.by in _OF_ACCELERATE:
        return "by accelerate's `prepare`"
    return f"by a {split.by}" + (" that differs on each rank" if split.is_slice else "")
