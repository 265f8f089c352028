"""Finds copies that no wrapper declares, and that differ although the ranks mean to train one model."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from nbdist._diagnosis.warnings import drift
from nbdist._diagnosis.warnings.base import Suspicion, by_key, suspicion
from nbdist._protocol.observations import Copies, Fact, Replica, Tie
from nbdist._protocol.training import quoted

Ranks = tuple[int, ...]

_STRONGEST_FIRST = ("plan", "wrapper", "gradients", "loss", "data")
_AVERAGE = "Use DDP or FSDP, or all_reduce each gradient."
_START_AGAIN = "Then start again from equal weights."


class _Claim(NamedTuple):
    """These ranks should hold equal copies of these parameters, for this reason."""

    kind: str
    ranks: Ranks
    parameters: Sequence[str]


def of_copies(facts: Mapping[int, Sequence[Fact]], label: str, seconds: float, has_ended: bool) -> Iterator[Suspicion]:
    for copies in by_key(facts, Copies):
        if any(each.is_averaged or each.is_own for each in copies.values()):
            continue
        named: set[int] = set()
        for claim in _claims(copies):
            if named.isdisjoint(claim.ranks):
                found = _judge({rank: copies[rank] for rank in claim.ranks}, claim, label, seconds, has_ended)
                if found is not None:
                    named.update(claim.ranks)
                    yield found


def _claims(copies: Mapping[int, Copies]) -> Iterator[_Claim]:
    yield from _by_reductions(copies)
    names = next(iter(copies.values())).replica.parameters
    ties = {(tie.kind, tie.ranks) for each in copies.values() for tie in each.ties}
    for kind, tied in sorted(ties, key=lambda tie: (_STRONGEST_FIRST.index(tie[0]), tie[1])):
        members = {rank: copies[rank] for rank in tied or copies if rank in copies}
        members = {rank: each for rank, each in members.items() if _tie_of(each, kind, tied)}
        groups = [members] if kind == "plan" else _began_equal(members)
        for group in groups:
            if len(group) > 1 and not _may_differ_by_design(group, kind):
                yield _Claim(kind, tuple(group), [name for name in names if not _is_of_an_expert(name)])


def _by_reductions(copies: Mapping[int, Copies]) -> Iterator[_Claim]:
    """Gradients that met in one all_reduce belong to copies of one parameter, whatever else the ranks do."""
    ranks_of = collections.defaultdict(list)
    for rank, each in copies.items():
        for reduction in each.reductions:
            ranks_of[reduction].append(rank)
    names_of = collections.defaultdict(list)
    for reduction, ranks in ranks_of.items():
        names_of[tuple(ranks)].append(reduction.parameter)
    for group, names in names_of.items():
        if len(group) > 1:
            yield _Claim("reduced", group, names)


def _tie_of(copies: Copies, kind: str, ranks: Ranks) -> Tie | None:
    return next((tie for tie in copies.ties if (tie.kind, tie.ranks) == (kind, ranks)), None)


def _began_equal(members: Mapping[int, Copies]) -> list[dict[int, Copies]]:
    groups: dict[str, dict[int, Copies]] = collections.defaultdict(dict)
    for rank, each in members.items():
        if each.origin:
            groups[each.origin][rank] = each
    return list(groups.values())


def _may_differ_by_design(group: Mapping[int, Copies], kind: str) -> bool:
    """Whether the ranks may hold the parts of one model, or be the runs of a sweep."""
    exchanges = {ranks for each in group.values() for ranks in each.exchanges}
    if any(len(group.keys() & set(ranks)) > 1 for ranks in exchanges):
        return True
    if kind not in ("loss", "data"):
        return False
    if any(each.is_stage for each in group.values()) or len({each.settings for each in group.values()}) > 1:
        return True
    return kind == "data" and len({_tie_of(each, "data", ()) for each in group.values()}) < 2


def _is_of_an_expert(name: str) -> bool:
    """An expert may differ with no sign in the operations, if each rank routes its tokens only to its own."""
    return "expert" in name.lower()


def _judge(group: Mapping[int, Copies], claim: _Claim, label: str, seconds: float, has_ended: bool) -> Suspicion | None:
    replicas = {rank: each.replica for rank, each in group.items()}
    first = next(iter(replicas.values()))
    history = drift.common_samples(replicas)
    gaps = drift.lasting_gaps(first.parameters, history, drift.TOLERANCE, has_ended)
    claimed = set(claim.parameters)
    gaps = {name: gap for name, gap in gaps.items() if name in claimed}
    if not gaps:
        return None
    may_be_local_sgd = claim.kind in ("loss", "data")
    if may_be_local_sgd and not (has_ended or drift.would_have_averaged(seconds, first.steps)):
        return None
    cause = _cause(group, claim, list(gaps), history)
    return suspicion(
        "diverged",
        cause.key,
        {rank: each.subject for rank, each in replicas.items()},
        f"the ranks train different copies of {_name_what_differs(next(iter(group.values())), list(gaps), claim)}.",
        drift.describe_evidence(first.parameters, gaps, history, label, drift.TOLERANCE),
        cause.text,
    )


def _name_what_differs(copies: Copies, differing: Sequence[str], claim: _Claim) -> str:
    name = quoted(copies.replica.subject.name)
    if not copies.is_model:
        return f"some parameters that {name} steps"
    is_whole = claim.kind not in ("plan", "wrapper") and 2 * len(differing) > len(copies.replica.parameters)
    return name if is_whole else f"some parameters of {name}"


def _cause(
    group: Mapping[int, Copies], claim: _Claim, differing: Sequence[str], history: Sequence[drift.Samples]
) -> drift.Cause:
    began_equal = len({each.origin for each in group.values()}) == 1
    if claim.kind == "plan":
        whole = "The tensor-parallel plan leaves these layers whole, and nothing keeps the ranks' copies equal."
        if not began_equal and all(each.origin for each in group.values()):
            fix = "Build the model with one seed on all ranks, or broadcast these layers, before you train."
            return drift.Cause("plan-start", f"{whole} Some differed from the start. {fix}")
        why = "Their gradients or updates differ."
        fix = "Give these ranks the same batches and the same seed for dropout, or all_reduce these gradients."
        return drift.Cause("plan", f"{whole} {why} {fix}")
    if claim.kind == "reduced" and not began_equal and _differed_at_first(group, differing, history):
        text = "Your code reduces their gradients, but they differed before the first step, and so they stay apart."
        return drift.Cause("start", f"{text} Build the model with one seed on all ranks, or broadcast its parameters.")
    if claim.kind in ("reduced", "gradients") and (cause := drift.cause_in_steps(_replicas(group), history)):
        return cause
    return drift.Cause(claim.kind, f"{_explain(group, claim)} {_START_AGAIN}")


def _explain(group: Mapping[int, Copies], claim: _Claim) -> str:
    if claim.kind == "reduced":
        return (
            "Your code reduces their gradients, yet the updates differ. Wait for each all_reduce, and clip or scale "
            "by a value that all ranks share."
        )
    if claim.kind == "wrapper":
        return (
            "They began equal, and their optimizer also trains parameters under DDP or FSDP. These are outside the "
            "wrapper, so it does not average their gradients. Make them a part of the module that is wrapped."
        )
    if claim.kind == "gradients" or any(each.reductions for each in group.values()):
        return (
            "They began equal, and your code reduces gradients, yet these get other updates on each rank. Check that "
            "the average is over all these ranks, and reaches the `.grad` of every parameter before the step."
        )
    sign = "average a loss" if claim.kind == "loss" else "split their data"
    missing = "nbdist saw nothing average their gradients before a step"
    return f"They began equal and the ranks {sign}, but {missing}. {_AVERAGE}"


def _differed_at_first(group: Mapping[int, Copies], names: Sequence[str], history: Sequence[drift.Samples]) -> bool:
    parameters = next(iter(group.values())).replica.parameters
    return not drift.gaps_in(parameters, history[0], drift.TOLERANCE).keys().isdisjoint(names)


def _replicas(group: Mapping[int, Copies]) -> dict[int, Replica]:
    return {rank: each.replica for rank, each in group.items()}
