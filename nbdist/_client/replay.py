"""Hands the coordinator's events to a Listener, as they come or from its log."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Sequence

from nbdist._protocol import clients
from nbdist._protocol.hosts import Notice, Published, RankEvent, Text
from nbdist._protocol.listener import Listener, ListenerFactory
from nbdist._protocol.report_text import report_body


def show(body: clients.EventBody, listener: Listener) -> None:
    match body:
        case Text() | Published() | Notice():
            listener.output(body)
        case clients.CellSent(ranks):
            listener.begin(ranks)
        case clients.RankEnded(rank):
            listener.rank_ended(rank)
        case clients.ScriptExited(rank, status):
            listener.script_exited(rank, status)
        case clients.ProgressText(text):
            listener.progress(text)
        case clients.Note(text):
            listener.note(text)
        case clients.Update(report):
            listener.update(report)


def replay(events: Sequence[clients.Event], listen: ListenerFactory, names_silent_cells: bool = False) -> bool:
    """Show each job that has anything to show, under a heading. Return False if no job had."""
    jobs: dict[str, list[clients.EventBody]] = collections.defaultdict(list)
    for event in events:
        if not _needs_a_widget(event.body):
            jobs[event.id].append(event.body)
    shown = 0
    for bodies in jobs.values():
        began = next((body for body in bodies if isinstance(body, clients.Began)), None)
        end = next((body for body in bodies if isinstance(body, clients.Finished)), None)
        is_cell = began is None or began.is_cell
        if not (any(map(_is_news, bodies)) or (names_silent_cells and is_cell and end)):
            continue
        listener = listen()
        shown = shown + 1
        if is_cell:
            listener.note(f"{began.title if began else 'An earlier cell'}{_outcome(end)}:")
        for body in bodies:
            show(body, listener)
        if end and end.report and end.report.is_fault and not listener.shows_faults:
            listener.note(f"{end.report.summary}\n\n{report_body(end.report)}")
        listener.finish(end.report if end else None)
    return bool(shown)


def select(events: Sequence[clients.Event], ranks: Collection[int], tail: int | None) -> list[clients.Event]:
    """The output of these ranks. With `tail`, only each rank's last lines and the reports since then."""
    line_ends = dict.fromkeys(ranks, 0)
    kept: list[clients.Event] = []
    oldest = 0
    for event in reversed(events):
        body = event.body
        if isinstance(body, clients.CellSent):
            body = clients.CellSent(tuple(rank for rank in body.ranks if rank in ranks))
        elif isinstance(body, RankEvent):
            if body.rank not in ranks or (tail and line_ends[body.rank] > tail):
                continue
            if tail and isinstance(body, Text):
                pieces = body.text.split("\n")
                text = "\n".join(pieces[line_ends[body.rank] - tail - 1 :])
                line_ends[body.rank] += len(pieces) - 1
                if not text:
                    continue
                body = dataclasses.replace(body, text=text)
            oldest = event.number
        kept.append(dataclasses.replace(event, body=body))
    was_cut = bool(tail) and any(count > (tail or 0) for count in line_ends.values())
    jobs = {event.id for event in kept if event.number >= oldest or not was_cut}
    return [event for event in reversed(kept) if event.id in jobs]


def _needs_a_widget(body: clients.EventBody) -> bool:
    """Such events are not replayed: the widget may have gone, and its text form shows only its first state."""
    if not isinstance(body, Published):
        return False
    return body.type.startswith("comm_") or "application/vnd.jupyter.widget-view+json" in body.content.get("data", ())


def _outcome(end: clients.Finished | None) -> str:
    if end is None:
        return ""
    if isinstance(end.error, KeyboardInterrupt):
        return ", which was stopped"
    return ", which failed" if end.error else ", which finished"


def _is_news(body: clients.EventBody) -> bool:
    if isinstance(body, clients.Finished):
        return bool(body.report and (body.report.is_fault or body.report.has_remarks))
    return not isinstance(body, (clients.Began, clients.CellSent))
