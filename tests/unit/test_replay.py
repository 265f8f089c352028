"""Which of the log's events a client shows."""

from nbdist._client import replay
from nbdist._protocol import clients
from nbdist._protocol.hosts import Published, Text
from nbdist._protocol.listener import Listener
from nbdist._protocol.report import Report
from support import table


def log(**jobs):
    bodies = [(job, body) for job, some in jobs.items() for body in some]
    return [clients.Event(job, body, number) for number, (job, body) in enumerate(bodies, 1)]


def printed(rank, text):
    return Text(rank, "stdout", text)


LOG = log(old=[printed(0, "a\nb\n"), printed(1, "x\n")], new=[printed(0, "c\nd"), printed(0, "e\n")])


@table(
    ("ranks", "tail", "text"),
    {
        "everything": ({0, 1}, None, "a\nb\nx\nc\nde\n"),
        "one rank": ({1}, None, "x\n"),
        "a line that came in pieces": ({0}, 1, "de\n"),
        "across cells": ({0}, 3, "b\nc\nde\n"),
        "each rank's own last line": ({0, 1}, 1, "x\nde\n"),
        "more than there is": ({0}, 99, "a\nb\nc\nde\n"),
    },
)
def test_the_tail_is_counted_in_each_ranks_lines(ranks, tail, text):
    assert "".join(event.body.text for event in replay.select(LOG, ranks, tail)) == text


class Notes(Listener):
    def __init__(self):
        self.notes = []

    def note(self, text):
        self.notes.append(text)


BEGAN = clients.Began("job", "In[2]", "a kernel", True)
FAULT = clients.Finished(report=Report("error", [0], "it broke."), error=ValueError())


@table(
    ("bodies", "notes"),
    {
        "running": ([BEGAN, printed(0, "a")], ["In[2]:"]),
        "finished": ([BEGAN, printed(0, "a"), clients.Finished()], ["In[2], which finished:"]),
        "stopped": (
            [BEGAN, printed(0, "a"), clients.Finished(error=KeyboardInterrupt())],
            ["In[2], which was stopped:"],
        ),
        "failed in silence": ([BEGAN, FAULT], ["In[2], which failed:", "it broke.\n\n"]),
        "its start has left the log": ([printed(0, "a")], ["An earlier cell:"]),
        "silent": ([BEGAN, clients.CellSent((0,)), clients.Finished()], []),
        "only a widget": ([BEGAN, Published(0, "comm_open", {}), clients.Finished()], []),
    },
)
def test_a_cell_is_replayed_under_a_heading_if_it_has_news(bodies, notes):
    listener = Notes()
    assert replay.replay(log(job=bodies), lambda: listener) == bool(notes)
    assert listener.notes == notes
