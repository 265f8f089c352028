"""Exceptions and deaths, with the identical ones merged."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Callable, Hashable, Mapping, Sequence

from nbdist._diagnosis.judge import Finding
from nbdist._diagnosis.wait_graph import RankView
from nbdist._protocol.facts import DDP_GRADIENTS, FSDP, Death, Failure, Frame, Memory, Op
from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.report import Cause
from nbdist._protocol.requests import ListTensors
from nbdist._protocol.state import State

MAX_CAUSES = 4
_MAX_FRAMES = 24
_MAX_CHARACTERS = 4000
_MAX_VARIANTS = 3
_MAX_MEMORY_ENTRIES = 64
_SHORTEST_TITLE = 30
_LONGEST_TITLE = 300
_LEADING_RULES = re.compile(r"\A(?:\s*[-=*#_~]{3,}[ \t]*\n)+\s*")
_ANNOUNCED_ITEMS = ("Traceback", "File ")
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!e\.g\.)(?<!i\.e\.) +(?=[A-Z])")


def causes_of(finding: Finding, views: Sequence[RankView]) -> list[Cause]:
    failed = _blamed_failures(finding, views)
    deaths: dict[object, list[int]] = collections.defaultdict(list)
    for view in views:
        if view.death:
            deaths[view.death.how, view.death.stack].append(view.rank)
    groups = _grouped(failed, lambda failure: (title_of(failure), failure.frames))
    if len(groups) > MAX_CAUSES:  # if the messages differ only by a rank or an index, group by traceback
        groups = _grouped(failed, lambda failure: (failure.type, failure.frames))
    share = max(1, min(MAX_CAUSES, len(deaths) + len(groups)))
    causes = [_death(ranks, death, share) for ranks in deaths.values() if (death := views[ranks[0]].death)]
    first_with: dict[str, int] = {}
    for ranks in groups[:MAX_CAUSES]:
        shown = first_with.setdefault(title_of(failed[ranks[0]]), ranks[0])
        cause = _failure(ranks, failed[ranks[0]], share)
        opening = cause.text if shown == ranks[0] or not cause.text else f"The message goes on as on rank {shown}."
        variants = _variants(failed[shown], {rank: failed[rank] for rank in ranks}, share) if cause.text else []
        opening = _shortened(opening, _MAX_CHARACTERS // share - sum(map(len, variants))) if variants else opening
        causes.append(dataclasses.replace(cause, text="\n\n".join([opening, *variants])))
    return causes[:MAX_CAUSES]


def memory_of(finding: Finding, views: Sequence[RankView]) -> list[Memory]:
    """Return the memory use of the ranks that ran out of memory, even where another exception wraps that error."""
    entries = []
    for rank, failure in _blamed_failures(finding, views).items():
        while not failure.memory and failure.cause:
            failure = failure.cause
        entries += [dataclasses.replace(each, rank=rank) for each in failure.memory]
    return sorted(entries, key=lambda each: (-each.total, each.rank))[:_MAX_MEMORY_ENTRIES]


def healthy_peer(finding: Finding, views: Sequence[RankView], cause: Cause) -> tuple[int, ListTensors] | None:
    """Choose a finished or blocked rank whose tensors can be compared with the cause's, and the request for them."""
    if not (cause.tensors and (failure := views[cause.ranks[0]].failure)):
        return None
    candidates = []
    for view in (view for view in views if view.rank not in finding.blame and not view.failure):
        wait = finding.waits.get(view.rank)
        if view.status == State.FINISHED or (wait and view.snapshot and not view.snapshot.free):
            is_held = bool(wait and cause.ranks[0] in wait.absent and _holds_back(wait.op))
            candidates.append((view.rank, ListTensors(failure.visits, tuple(t.name for t in cause.tensors), is_held)))
    return max(candidates, key=lambda candidate: candidate[1].waits_for_it, default=None)


def title_of(failure: Failure) -> str:
    opening = _split(failure.message)[0]
    return f"{failure.type}: {opening}" if opening else failure.type


def _holds_back(op: Op) -> bool:
    """Whether a rank that waits for this cannot have run ahead since it posted it.

    Messages and a GPU's kernels are only queued, but no optimizer steps before its gradients' kernels have run.
    """
    holds_a_step = op.optional and op.issuer in (DDP_GRADIENTS, FSDP)
    return bool(op.waiter) and op.peer is None and op.needs is None and (holds_a_step or not op.on_stream)


def _blamed_failures(finding: Finding, views: Sequence[RankView]) -> dict[int, Failure]:
    blamed = sorted(finding.blame) if finding.kind in ("error", "died") else ()
    return {rank: view.failure for rank in blamed if (view := views[rank]).failure and not view.death}


def _grouped(failed: Mapping[int, Failure], key: Callable[[Failure], Hashable]) -> list[list[int]]:
    groups = collections.defaultdict(list)
    for rank, failure in failed.items():
        groups[key(failure)].append(rank)
    return list(groups.values())


def _split(message: str) -> tuple[str, str]:
    """Return a message's title and its rest. The title of a long line is its first whole sentences."""
    message = _LEADING_RULES.sub("", message.strip())
    line, _, rest = message.partition("\n")
    if line.startswith("Traceback (") and rest:  # such as a subprocess's stderr
        return rest.rpartition("\n")[2][:_LONGEST_TITLE], message
    following, _, after = rest.strip().partition("\n")
    if line.rstrip().endswith(":") and following and not following.startswith(_ANNOUNCED_ITEMS):
        line = f"{line.rstrip()} {following.rstrip()}"  # the first line only announces what is wrong
        rest = after
        message = f"{line}\n{rest}".rstrip()
    if len(line) <= _LONGEST_TITLE:
        return line, rest
    if ends := list(_SENTENCE_END.finditer(line[:_LONGEST_TITLE])):
        end = next((each for each in ends if each.start() >= _SHORTEST_TITLE), ends[-1])
        return line[: end.start()], message[end.end() :]
    return f"{line[:_LONGEST_TITLE].rsplit(' ', 1)[0]} …", message


def _variants(shown: Failure, failed: Mapping[int, Failure], share: int) -> list[str]:
    """Give only the sentences in which the ranks' messages differ from the one that is shown."""
    known = set(_sentences(shown.message))
    lines = []
    groups = _grouped({r: f for r, f in failed.items() if f.message != shown.message}, lambda failure: failure.message)
    for ranks in groups[:_MAX_VARIANTS]:
        own = " … ".join(each for each in _sentences(failed[ranks[0]].message) if each not in known)
        own = _shortened(own, _MAX_CHARACTERS // share // 8)
        lines.append(f"On {name_ranks(ranks)} it differs{': ' + own if own else ' by leaving parts out.'}")
    if rest := [rank for ranks in groups[_MAX_VARIANTS:] for rank in ranks]:
        lines.append(f"It also differs on {name_ranks(rest)}.")
    return lines


def _sentences(message: str) -> list[str]:
    return [each for line in message.splitlines() for each in _SENTENCE_END.split(line.strip())]


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}\n…\n{text[-(most // 2) :]}"


def _death(ranks: list[int], death: Death, share: int) -> Cause:
    words = f"Last output:\n{death.last_words}" if death.last_words else ""
    return Cause(ranks, death.how, fewer_frames(death.stack, _MAX_FRAMES // share), words)


def _failure(ranks: list[int], failure: Failure, share: int) -> Cause:
    """Build a cause within 1/`share` of the size limit. Its earlier exception gets a quarter of that."""
    text = _shortened(_split(failure.message)[1], _MAX_CHARACTERS // share)
    text = "\n".join(filter(None, [text, failure.wrapper]))
    earlier = _failure([], failure.cause, 4 * share) if failure.cause and 4 * share <= _MAX_FRAMES else None
    frames = fewer_frames(failure.frames, _MAX_FRAMES // share)
    tensors = failure.tensors if ranks else ()
    return Cause(ranks, title_of(failure), frames, text, list(tensors), earlier=earlier)


def fewer_frames(frames: Sequence[Frame], most: int) -> list[Frame]:
    """Keep `most` frames: first the innermost, then the user's, then the others from the inside out."""
    by_worth = sorted(range(len(frames)), key=lambda i: (i == len(frames) - 1, frames[i].user, i), reverse=True)
    return [frames[index] for index in sorted(by_worth[:most])]
