"""One tile per rank, grouped by host."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Sequence

from markupsafe import Markup

from nbdist._protocol.ranks import name_ranks, span
from nbdist._protocol.report import Report
from nbdist._protocol.report_text import steps_text
from nbdist._protocol.state import State
from nbdist._views.markup import join, tag
from nbdist._views.parts import glyph, in_words, state_class, state_label

_MAX_FULL_BUTTONS = 128
_MAX_STATIC_TILES = 32
_MAX_HOSTS = 16


def tiles_html(report: Report, clickable: bool = False) -> Markup:
    """Render the tiles. In a large pool clickable tiles shrink, and a static tile stands for all ranks in a state."""
    states = {entry.rank: entry.state for entry in report.ranks}
    if len(states) < 2 and not clickable:
        return join()
    blame = set(report.blame)
    steps = {entry.rank: steps_text([entry]) for entry in report.ranks}
    hosts = [(name, [rank for rank in ranks if rank in states]) for name, ranks in report.hosts.items()]
    hosts = hosts or [("", list(states))]
    crowded = len(states) > (_MAX_FULL_BUTTONS if clickable else _MAX_STATIC_TILES)

    def alike(rank: int) -> tuple[State, bool]:
        return states[rank], rank in blame

    def tiles(ranks: Sequence[int]) -> Iterable[Markup]:
        if clickable or not crowded:
            return (_tile([rank], *alike(rank), clickable, steps[rank]) for rank in ranks)
        groups = collections.defaultdict(list)
        for rank in ranks:
            groups[alike(rank)].append(rank)
        return (_tile(members, *key, clickable=False) for key, members in groups.items())

    if crowded and not clickable:
        hosts = _fewer_hosts([(name, ranks, {alike(rank) for rank in ranks}) for name, ranks in hosts])
    groups = [
        tag("div.host", tag("span.hostname", name) if name else None, tag("div.tiles", tiles(ranks)))
        for name, ranks in hosts
    ]
    legend = [join(state_label(state, count), " ") for state, count in collections.Counter(states.values()).items()]
    shown = tag("div.hosts.crowded", groups) if crowded and clickable else groups
    return tag("div.hosts", shown, tag("div.legend", legend), role="group", aria_label="Ranks")


def _tile(ranks: Sequence[int], state: State, blamed: bool, clickable: bool, steps: str = "") -> Markup:
    name = f"tile.{state_class(state)}"
    if blamed:
        name += ".blamed"
    title = f"{name_ranks(ranks)}: {in_words(state)}{f', {steps}' if steps else ''}"
    text = span(ranks) if len(span(ranks)) <= 24 else f"{len(ranks)} ranks"
    face = tag("i", glyph(state), aria_hidden="true"), " ", tag("b", text)
    if clickable:
        return tag(f"button.{name}", face, type="button", title=title, aria_label=title, data_rank=ranks[0])
    return join(tag(f"span.{name}", face, title=title), " ")


def _fewer_hosts(hosts: Sequence[tuple[str, list[int], set[tuple[State, bool]]]]) -> list[tuple[str, list[int]]]:
    """Merge neighbouring hosts whose ranks are in the same states, and all the hosts beyond the first few."""
    runs = [list(run) for _, run in itertools.groupby(hosts, lambda host: host[2])]
    if len(runs) > _MAX_HOSTS:
        runs[_MAX_HOSTS:] = [[host for run in runs[_MAX_HOSTS:] for host in run]]
    return [
        (
            run[0][0] if len(run) == 1 else f"{run[0][0]} … {run[-1][0]} ({len(run)} hosts)",
            [rank for _, ranks, _ in run for rank in ranks],
        )
        for run in runs
    ]
