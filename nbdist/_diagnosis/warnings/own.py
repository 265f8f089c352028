"""Warnings for which one rank's observations are enough."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence

from nbdist._diagnosis.warnings.base import Suspicion, some_of, suspicion
from nbdist._protocol.observations import (
    Fact,
    NotFinite,
    OwnFact,
    RepeatedOrder,
    RepeatingWorkers,
    StaleOptimizer,
    UnusedWeights,
    WrappedTwice,
)
from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.training import quoted


def of_single_ranks(facts: Mapping[int, Sequence[Fact]], label: str) -> Iterator[Suspicion]:
    alike: dict[tuple[type, str], dict[int, OwnFact]] = collections.defaultdict(dict)
    for rank in sorted(facts):
        for fact in facts[rank]:
            if isinstance(fact, OwnFact):
                alike[type(fact), fact.subject.name][rank] = fact
    for by_rank in alike.values():
        first = next(iter(by_rank.values()))
        ranks = list(by_rank)
        code, *paragraphs = _word(first, ranks, label)
        yield suspicion(code, "", {rank: fact.subject for rank, fact in by_rank.items()}, *paragraphs)


def _word(fact: OwnFact, ranks: Sequence[int], label: str) -> tuple[str, ...]:
    name = quoted(fact.subject.name)
    match fact:
        case RepeatedOrder(_, epoch):
            return (
                "same-order",
                f"{name} repeats an epoch's order, and gives each rank the same share again.",
                f"Its DistributedSampler shuffles by its epoch, which was {epoch} in two passes of training. "
                "Call the sampler's set_epoch() with a new number before each.",
            )
        case RepeatingWorkers(_, workers, is_iterable):
            fix = "Each worker has a copy of the dataset, and of any random generator in it. Seed that in each worker,"
            fix += " from `get_worker_info().seed`."
            if is_iterable:
                fix = "Each worker runs the whole of an iterable dataset. Have it yield only its worker's share, by"
                fix += " `get_worker_info()`. If it draws rows at random, seed it by the worker too."
            return "same-data", f"the {workers} workers of {name} repeat each other's rows.", fix
        case UnusedWeights(_, place, keys, expected):
            return (
                "partial-load",
                f"`load_state_dict` ({place}) skipped weights that it was given, so {name} keeps its old ones.",
                f"  {some_of(keys)}   match none of its keys, such as {expected}",
                "`strict=False` hides this. Load into the module that was saved, with or without its wrapper, or "
                "rename the keys.",
            )
        case StaleOptimizer(_, model, untrained, is_whole, is_sharded):
            what = "it is" if is_whole else "a part of it is"
            why = "Sharding has replaced them" if is_sharded else "The model was changed, or built again,"
            return (
                "stale-optimizer",
                f"{name} steps parameters that {quoted(model)} no longer trains, so {what} not being trained.",
                f"  {some_of(untrained)}   get gradients, but no update",
                f"{why} after the optimizer was made. Make {name} and any scheduler again, from the present model.",
            )
        case WrappedTwice(_, wrapper, place):
            where = f" ({place})" if place else ""
            return (
                "wrapped-twice",
                f"{name} is wrapped in {wrapper} twice{where}.",
                "Its `.module` is now a wrapper too, which changes the keys of what you save. That happens when a "
                "cell such as `model = DDP(model)` runs again. Build the model anew and wrap it once, in one cell.",
            )
        case NotFinite(_, parameters, step):
            when = f"at the end of {label}" if step is None else f"before step {step} of {label}"
            return (
                "nan",
                f"the weights of {name} hold NaN or inf on {name_ranks(ranks)}.",
                f"  {some_of(parameters)}   first seen {when}",
                "To find where it begins, build or load the model again, and train it with --check.",
            )
