"""`%dist_stacks`: the stacks of all ranks as one tree, which branches where they part."""

from __future__ import annotations

import collections
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from nbdist._protocol.facts import Frame
from nbdist._protocol.ranks import name_ranks, sentence
from nbdist._protocol.report_text import stack_text
from nbdist._protocol.state import State
from nbdist._protocol.status import RankStack
from nbdist._views.markup import join, panel, tag
from nbdist._views.parts import View, header, in_words, plural, stack_html, state_label

_MAX_PLACES = 12
_NATIVE = "in native code that holds the GIL"


@dataclass(frozen=True)
class _Branch:
    ranks: list[int]
    frames: tuple[Frame, ...]
    children: list[_Branch]
    state: State | None = None
    """The ranks' state, which only the leaves of the tree have."""
    native: bool = False


def stacks_view(stacks: Sequence[RankStack]) -> View:
    places = collections.defaultdict(list)
    for stack in stacks:
        places[stack.frames, stack.state, stack.native].append(stack)
    by_size = sorted(places.values(), key=len)
    if len(by_size) > _MAX_PLACES:  # keep the rarest places, and the commonest for comparison
        by_size[_MAX_PLACES - 1 : -1] = []
    kept = sorted((stack for group in by_size for stack in group), key=lambda stack: stack.rank)
    left_out = {stack.rank for stack in stacks} - {stack.rank for stack in kept}
    note = (
        f"{sentence(name_ranks(left_out, 'is', 'are'))} elsewhere: see nbdist.current().stacks()." if left_out else ""
    )
    if all(stack.state == State.IDLE and not stack.frames for stack in stacks):
        summary = "No cell is running: every rank is idle."
        branches = []
    else:
        summary = f"{plural(len(stacks), 'rank')}, in {plural(len(places), 'place')}."
        branches = list(_branches(kept, 0))
    html = panel(
        header("Stacks", summary), map(_html, branches), tag("p.muted", note) if note else None, tone="busy", tools=True
    )
    return View("\n\n".join(filter(None, [summary, *map(_text, branches), note])), html)


def _branches(stacks: Sequence[RankStack], depth: int) -> Iterator[_Branch]:
    groups: dict[object, list[RankStack]] = collections.defaultdict(list)
    for stack in stacks:
        groups[stack.frames[depth] if depth < len(stack.frames) else (stack.state, stack.native)].append(stack)
    for group in groups.values():
        first = group[0]
        end = depth
        while end < len(first.frames) and all(stack.frames[end : end + 1] == (first.frames[end],) for stack in group):
            end += 1
        ranks = [stack.rank for stack in group]
        frames = first.frames[depth:end]
        if all((len(stack.frames), stack.state, stack.native) == (end, first.state, first.native) for stack in group):
            yield _Branch(ranks, frames, [], first.state, first.native)
        else:
            yield _Branch(ranks, frames, list(_branches(group, end)))


def _text(branch: _Branch) -> str:
    title = name_ranks(branch.ranks)
    if branch.state:
        title += f": {in_words(branch.state)}{_native_remark(branch)}"
    lines = [title, stack_text(branch.frames)]
    for child in branch.children:
        is_last = child is branch.children[-1]
        below = textwrap.indent(_text(child), "     " if is_last else "  │  ")
        lines.append(f"  {'└' if is_last else '├'}─ {below[5:]}")
    return "\n".join(filter(None, lines))


def _native_remark(branch: _Branch) -> str:
    return f", {_NATIVE}" if branch.native else ""


def _html(branch: _Branch) -> Markup:
    state = join(" ", state_label(branch.state), _native_remark(branch)) if branch.state else None
    title = tag("div", tag("strong", name_ranks(branch.ranks)), state)
    return tag("div.branch", title, stack_html(branch.frames), map(_html, branch.children))
