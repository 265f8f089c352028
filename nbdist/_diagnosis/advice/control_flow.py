"""Explains why one rank, the `caller`, makes a call that the `others` do not."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from nbdist._diagnosis.advice.evidence import clues_of, counted, quote
from nbdist._diagnosis.paths import part_in_a_library
from nbdist._diagnosis.wait_graph import RankView
from nbdist._protocol import facts
from nbdist._protocol.clues import Detour, LoaderPass, Route, Tally
from nbdist._protocol.facts import Op
from nbdist._protocol.ranks import name_ranks, sentence

_MAX_DETOURS = 4
_JOIN = (
    " `with model.join()` serves too, but only if the loop has no collective of its own, and the optimizer no state "
    "such as momentum."
)
_DDP_ISSUERS = (facts.DDP_GRADIENTS, facts.DDP_REBUILD, facts.DDP_BUFFERS)
_RANK_TEST = re.compile(r"(?<![a-z])(rank|main|master|chief|leader|process_index|(global|process)_zero)(?![a-z])", re.I)
_ALWAYS_TRUE_RANK_TEST = re.compile(r"(!=|>) -1|>= 0")
"""Scripts test `local_rank != -1` to learn whether they run distributed at all."""
_SAME_NUMBER = "Give every rank the same number, as DistributedSampler does with one whole data set."
_SKIP_TOGETHER = "Skip a batch on every rank or on none: all_reduce a flag first, and decide by the result."
_STOP_TOGETHER = "Stop on every rank at once: all_reduce the decision, and break by the result."
_DETOURS = {
    "branch": "{} holds on only some ranks",
    "except": "{} caught an error on only some ranks, which then skipped the call",
    "continue": "only some ranks skipped a turn of the loop, at {}",
    "break": "only some ranks left the loop early, at {}",
    "return": "only some ranks returned early, at {}",
}


def proven(caller: RankView, op: Op, others: Sequence[RankView]) -> list[str]:
    """Return the cause, where the ranks' own counts show it."""
    return _by_loaders(caller, op, others) or caught_error(others, [caller])


def caught_error(views: Sequence[RankView], peers: Sequence[RankView]) -> list[str]:
    """Blame a caught out-of-memory error, unless the peers caught as many, as in a search for the batch size."""
    usual = max((len(clues_of(peer).out_of_memory) for peer in peers), default=0)
    caught = [view for view in views if len(clues_of(view).out_of_memory) > usual]
    if not caught:
        return []
    return [
        f"{sentence(name_ranks([view.rank for view in caught]))} caught an OutOfMemoryError from "
        f"{clues_of(caught[0]).out_of_memory[-1].place}. A rank that then skips the rest of its step "
        "misses the collectives in it.",
        f"{_SKIP_TOGETHER} That is too late once the step has begun to communicate: then use smaller batches.",
    ]


def _by_loaders(caller: RankView, op: Op, others: Sequence[RankView]) -> list[str]:
    route = _route(caller, op)
    current = _current_pass(caller, op, route)
    if current is None:
        return []
    trains = bool(current.backward_passes)

    def passes(view: RankView) -> list[LoaderPass]:
        """Keep training and other passes apart, since an evaluation may rightly run on one rank only."""
        return [each for each in clues_of(view).passes if bool(each.backward_passes) == trains]

    def find(test: Callable[[LoaderPass, LoaderPass], bool]) -> tuple[str, LoaderPass, LoaderPass] | None:
        own = passes(caller)
        hits = [(view.rank, *pair) for view in others for pair in zip(passes(view), own, strict=False) if test(*pair)]
        if not hits:
            return None
        return name_ranks({hit[0] for hit in hits if hit[1] == hits[0][1]}), hits[0][1], hits[0][2]

    if found := find(lambda theirs, own: theirs.has_run_out and theirs.batches < own.batches):
        ranks, theirs, own = found
        join = _JOIN if op.issuer in _DDP_ISSUERS and trains else ""
        return [
            f"The DataLoader of {ranks} ran out after {counted(theirs.batches, 'batch', 'batches')}, and that of "
            f"rank {caller.rank} gave {'' if own.is_exhausted else 'at least '}{own.batches}: uneven batches.",
            f"{_SAME_NUMBER}{join}",
        ]
    if found := find(_has_skipped):
        ranks, theirs, _ = found
        fact = (
            f"{sentence(ranks)} skipped a step: the DataLoader gave {theirs.batches} batches, and "
            f"{counted(theirs.backward_passes, 'backward pass', 'backward passes')} followed."
        )
        return [
            fact,
            *(caught_error(others, [caller]) or [*_where(route, "continue", "except", "branch"), _SKIP_TOGETHER]),
        ]
    if found := find(lambda theirs, own: theirs.is_abandoned and theirs.batches + (not trains) < own.batches):
        ranks, theirs, own = found
        fact = (
            f"{sentence(ranks)} left the loop early, after {counted(theirs.batches, 'batch', 'batches')} and before "
            f"the DataLoader ran out. Rank {caller.rank} took {own.batches}."
        )
        return [
            fact,
            *(caught_error(others, [caller]) or [*_where(route, "break", "return", "except"), _STOP_TOGETHER]),
        ]
    return []


def _current_pass(caller: RankView, op: Op, route: Route) -> LoaderPass | None:
    """Return the loader pass in which the call was made. On a GPU the rank may have run on to that pass's end."""
    passes = clues_of(caller).passes
    if op.issuer in (facts.DDP_GRADIENTS, facts.DDP_REBUILD):
        passes = tuple(each for each in passes if each.backward_passes)
    if under_way := [each for each in passes if not (each.is_exhausted or each.is_abandoned)]:
        return under_way[-1]
    may_have_run_on = op.on_stream and (route.is_in_loop or op.issuer in (*_DDP_ISSUERS, facts.FSDP))
    return passes[-1] if passes and may_have_run_on and not any(map(_tests_the_rank, route.detours)) else None


def _has_skipped(theirs: LoaderPass, own: LoaderPass) -> bool:
    """Whether the other rank skipped a batch, while the caller trained on all but perhaps its current one."""
    is_as_long = theirs.batches == own.batches if own.is_exhausted else theirs.batches >= own.batches
    has_used_all = own.backward_passes >= max(1, own.batches - (not own.is_exhausted))
    return theirs.is_exhausted and is_as_long and has_used_all and theirs.backward_passes < theirs.batches


def _where(route: Route, *kinds: str) -> list[str]:
    lines = [quote(detour.line) for detour in route.detours if detour.kind in kinds][:_MAX_DETOURS]
    return [f"The source allows that at {' and at '.join(lines)}."] if lines else []


def extra_call(caller: RankView, op: Op, others: Sequence[RankView]) -> list[str]:
    """Find the cause where the others made the awaited call as often, but an earlier one has shifted the pairs."""
    own = _tallies(caller, op)
    theirs = _tallies(others[0], op)
    awaited = (op.name, op.site.place if op.site else "")
    if awaited not in own or awaited not in theirs or own[awaited].count > theirs[awaited].count:
        return []
    extra = [tally for key, tally in own.items() if key not in theirs or tally.count > theirs[key].count]
    lacking = [tally for key, tally in theirs.items() if key not in own or tally.count > own[key].count]
    if not extra or lacking:  # ranks with different roles rightly pair different lines
        return []
    first = min(extra, key=lambda tally: tally.first_seq)
    key = (first.name, first.line.place)
    usual = theirs[key].count if key in theirs else 0
    return [
        f"Rank {caller.rank} called {quote(first.line)} {_times(first.count)}, and rank {others[0].rank} "
        f"{_times(usual)}. Operations pair up by their order and not by their lines, so the extra {first.name} paired "
        f"with another line's, and the one at {awaited[1]} is left over.",
        f"Remove the extra {first.name}, or call it on every rank.",
    ]


def _tallies(view: RankView, op: Op) -> dict[tuple[str, str], Tally]:
    return {(tally.name, tally.line.place): tally for tally in clues_of(view).tallies if tally.channel == op.channel}


def _times(count: int) -> str:
    return {0: "never", 1: "once", 2: "twice"}.get(count, f"{count} times")


def rank_condition(caller: RankView, op: Op, others: Sequence[RankView]) -> list[str]:
    """Find a test of the rank that leads to the call. Ignore one that a subgroup's other ranks passed too."""
    if op.site is None or (op.group and (op.name, op.site.place) in _tallies(others[0], op)):
        return []
    detour = next((each for each in _route(caller, op).detours if _tests_the_rank(each)), None)
    if detour is None:
        return []
    call = f"Rank {caller.rank} reached `{op.site.source}`" if op.site.source else f"Rank {caller.rank} reached it"
    if detour.kind == "branch":
        return [
            f"{call} under {quote(detour.line)}, which tests the rank. Move what communicates out of the condition, "
            "or remove it if the other ranks have no part in it."
        ]
    return [f"{call}. Probably {_DETOURS[detour.kind].format(quote(detour.line))}, since that tests the rank."]


def _tests_the_rank(detour: Detour) -> bool:
    text = detour.line.text
    return detour.kind != "except" and bool(_RANK_TEST.search(text)) and not _ALWAYS_TRUE_RANK_TEST.search(text)


def inside_a_library(calls: Sequence[tuple[RankView, Op]]) -> list[str]:
    """Name the library's function in which two ranks part. The user's loops and conditions do not explain that."""
    stacks = [view.snapshot.stack for view, _ in calls if view.snapshot]
    frame = part_in_a_library(*stacks) if len(stacks) == 2 else None
    if frame is None:
        return []
    if uneven := _last_batch_of_one(calls[0][0], calls[1][0]) or _last_batch_of_one(calls[1][0], calls[0][0]):
        return uneven
    return [
        f"The ranks are at the same line of your code, and part inside a library, in `{frame.function}` "
        f"({frame.file}). The frames under each row show what it was doing.",
        "Give it the same settings and values on every rank. Look for what only some ranks log, save or evaluate.",
    ]


def _last_batch_of_one(view: RankView, other: RankView) -> list[str]:
    """Find a loader that has just run out, where a library communicates before the other rank takes its next batch."""
    passes = clues_of(view).passes
    others = clues_of(other).passes
    if not passes or len(passes) != len(others):
        return []
    own = passes[-1]
    theirs = others[-1]
    if not (own.has_run_out and own.batches == theirs.batches < (theirs.length or 0)):
        return []
    return [
        f"The DataLoader of rank {view.rank} ran out after {counted(own.batches, 'batch', 'batches')}, and that of "
        f"rank {other.rank} has {theirs.length}: uneven batches.",
        _SAME_NUMBER,
    ]


def possible(calls: Sequence[tuple[RankView, Op]]) -> list[str]:
    """List the possible causes that the source around these calls suggests, and their fixes."""
    routes = [_route(view, op) for view, op in calls]
    detours = list(dict.fromkeys(detour for route in routes for detour in route.detours))[:_MAX_DETOURS]
    causes = [_DETOURS[detour.kind].format(quote(detour.line)) for detour in detours]
    fixes = ["Decide such things on all ranks together, by an all_reduce of a flag"] if detours else []
    if any(route.is_in_loop for route in routes):
        # Had a DataLoader given uneven batches, the counts of its passes would have proven that.
        has_counts = any(clues_of(view).passes for view, _ in calls)
        causes.append(f"the loop is longer on some ranks{'' if has_counts else ', as with uneven batches'}")
        fixes.append("give every rank the same number of turns")
    if not causes:
        return []
    lead = "Possible causes" if len(causes) > 1 else "Possible cause"
    return [f"{lead}: {'; or '.join(causes)}.", f"{sentence(', and '.join(fixes))}."]


def _route(view: RankView, op: Op) -> Route:
    return clues_of(view).routes.get(op.key, Route())
