"""Finds data-parallel ranks that train on the same data."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence

from nbdist._diagnosis.warnings.base import Suspicion, among_peers, suspicion
from nbdist._protocol.observations import Fact, Inputs, Loader
from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.training import quoted

_BATCHES_DURING_A_CELL = 4
_MIN_COMMON_ROWS = 4
_MIN_SHARE_IN_COMMON = 0.1
_MIN_SHARE_DISTINCT = 0.98
_USE_A_SAMPLER = (
    "Give the DataLoader `sampler=DistributedSampler(dataset)` in place of `shuffle`, and call its set_epoch."
)
_SEED_APART = "Once the model is built, call `torch.manual_seed(seed + rank)`, and likewise for any other generator."

Batch = tuple[int, ...]
Finding = tuple[str, Sequence[int], str, str]
"""The cause's key, the ranks, what they do, and the evidence with the fix."""


def of_inputs(facts: Mapping[int, Sequence[Fact]], has_ended: bool) -> Iterator[Suspicion]:
    by_peers: dict[tuple[int, ...], list[dict[int, Inputs]]] = collections.defaultdict(list)
    for inputs in among_peers(facts, Inputs):
        by_peers[tuple(inputs)].append(inputs)
    for models in by_peers.values():
        findings = [_finding(inputs, has_ended) for inputs in models]
        # A generator may get the same noise everywhere, while its discriminator sees other data on each rank.
        if all(findings) and findings[0]:
            key, ranks, what, explanation = findings[0]
            subjects = {rank: models[0][rank].subject for rank in ranks}
            title = f"{name_ranks(ranks)} train {quoted(subjects[ranks[0]].name)} on {what}."
            yield suspicion("same-data", key, subjects, title, explanation)


def _finding(inputs: Mapping[int, Inputs], has_ended: bool) -> Finding | None:
    count = min(len(each.batches) for each in inputs.values())
    if count < (2 if has_ended else _BATCHES_DURING_A_CELL):
        return None
    loaders = {rank: each.loader for rank, each in inputs.items() if each.loader}
    loaders = loaders if len(loaders) == len(inputs) else {}
    return _same_batches(inputs, loaders, count) or _by_samplers(loaders) or _common_rows(inputs, loaders)


def _same_batches(inputs: Mapping[int, Inputs], loaders: Mapping[int, Loader], count: int) -> Finding | None:
    alike = collections.defaultdict(list)
    for rank, each in inputs.items():
        alike[each.batches[:count]].append(rank)
    batches, ranks = max(alike.items(), key=lambda entry: len(entry[1]))
    loader = loaders.get(ranks[0])
    # One batch over and over is a benchmark or a test. Some of the ranks may split each sequence among themselves.
    is_meant = len(ranks) < len(inputs) and not (loader and loader.shares == len(inputs))
    if len(ranks) < 2 or is_meant or len({row for batch in batches for row in batch}) <= len(batches[0]):
        return None
    key, fix = _cause_of_same_batches([loaders[rank] for rank in ranks] if loaders else [])
    return key, ranks, "the same batches", f"Their first {count} batches of inputs are equal. {fix}"


def _cause_of_same_batches(loaders: Sequence[Loader]) -> tuple[str, str]:
    if not loaders:
        return "same", "Give each rank its own share, as with a DistributedSampler, or its own seed for random data."
    loader = loaders[0]
    if loader.length is None:
        text = "An iterable dataset takes no DistributedSampler: it must yield only this rank's share."
        return "iterable", f"{text} If it draws rows at random, give each rank its own seed."
    shares = {each.share for each in loaders}
    if len({each.first_indices for each in loaders}) > 1 or len(shares) > 1:
        text = "Their samplers ask for different rows, so the dataset gives the same for any index."
        return "one-seed", f"{text} If it draws them at random, the ranks share one seed. {_SEED_APART}"
    if loader.shares:
        text = f"Their DistributedSamplers all take share {loader.share} of {loader.shares}."
        return "one-share", f"{text} Give each the data-parallel size and rank as `num_replicas` and `rank`."
    text = f"The loader's {loader.sampler} asks for the same rows on each. {_USE_A_SAMPLER}"
    if not loader.contents:
        text += " If the dataset draws its rows at random, give each rank its own seed."
    return "no-sampler", text


def _by_samplers(loaders: Mapping[int, Loader]) -> Finding | None:
    if len({(each.length, each.shares, each.contents) for each in loaders.values()}) != 1:
        return None
    first = next(iter(loaders.values()))
    ranks = list(loaders)
    seeds = {each.seed for each in loaders.values()}
    if first.shares > 1 and len(seeds) > 1 and len({each.share for each in loaders.values()}) == len(ranks):
        text = "Their DistributedSamplers shuffle differently, so some samples come twice in an epoch and others never."
        return "seeds", ranks, "overlapping shards", f"{text} Give them the same `seed`, and the same epoch."
    is_shuffled_apart = len({each.first_indices for each in loaders.values()}) == len(ranks)
    if first.contents and is_shuffled_apart and all(each.takes_all for each in loaders.values()):
        text = f"Each goes through all {first.length:,} samples of the same dataset, in an order of its own."
        return "whole", ranks, "overlapping data", f"{text} {_USE_A_SAMPLER}"
    return None


def _common_rows(inputs: Mapping[int, Inputs], loaders: Mapping[int, Loader]) -> Finding | None:
    """Find rows that several ranks got in one pass, unless a rank's own rows repeat beyond a sampler's padding."""
    if not loaders or any(each.may_repeat for each in loaders.values()):
        return None
    seen: dict[int, int] = {}
    ranks = set[int]()
    common = set[int]()
    fewest = 0
    for rank, each in inputs.items():
        rows = [row for batch in each.batches[: each.in_first_pass] for row in batch]
        if len(set(rows)) < _MIN_SHARE_DISTINCT * len(rows):
            return None
        fewest = min(fewest or len(rows), len(rows))
        for row in rows:
            if seen.setdefault(row, rank) != rank:
                ranks |= {rank, seen[row]}
                common.add(row)
    has_twins = len({each.batches[:1] for each in inputs.values()}) < len(inputs)
    if has_twins or len(common) < max(_MIN_COMMON_ROWS, len(inputs), _MIN_SHARE_IN_COMMON * fewest):
        return None
    text = f"Of the first {len(seen):,} different rows in an epoch, {len(common):,} came to more than one rank."
    fix = "Split the data once, as a DistributedSampler does."
    if all(each.shares for each in loaders.values()):
        fix = "A DistributedSampler needs the same dataset on every rank: seed whatever splits or shuffles it alike, "
        fix += "as with the `generator` of random_split."
    return "overlap", sorted(ranks), "overlapping shards", f"{text} {fix}"


def workers_repeat(first: Sequence[Batch], second: Sequence[Batch], is_iterable: bool) -> bool:
    """Whether two workers of a loader repeat each other, given the hashes of the rows in the batches of each."""
    if not all([*first, *second]):
        return False
    rows = [row for batch in first for row in batch]
    if len(set(rows)) < max(2, _MIN_SHARE_DISTINCT * len(rows)):  # the data repeats anyway
        return False
    if list(first) == list(second):
        return True
    # Each worker of an iterable dataset may shuffle all of it. A sampler, though, may repeat an index on purpose.
    others = [row for batch in second for row in batch]
    if not is_iterable or len(set(others)) < _MIN_SHARE_DISTINCT * len(others):
        return False
    return len(set(rows) & set(others)) >= max(2 * _MIN_COMMON_ROWS, _MIN_SHARE_IN_COMMON * len(rows))
