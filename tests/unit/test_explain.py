"""From a finding to the fields of its report: states, rows, causes, and waits outside collectives."""

import re
from dataclasses import replace

import pytest

from nbdist._diagnosis import Finding, causes, explain, judge
from nbdist._diagnosis.explain import MAX_ROWS
from nbdist._diagnosis.outside_waits import with_outside_waits
from nbdist._protocol.facts import DDP_GRADIENTS, Arguments, Failure, Frame, Memory, OutsideWait, TensorInfo, user_frame
from nbdist._protocol.report import Report
from nbdist._protocol.report_text import report_text
from nbdist._views.report_html import report_html
from support import table
from support.evidence import busy, collective, dead, exited, failed, finished, idle, line, recv, send, stopped, waiting

SUM = collective(site=line(2))
LIBRARY = Frame("torch/nn.py", 7, "forward", user=False)


def report_of(*views):
    return explain(judge(views), views, seconds=1.5)


def induced(rank, by):
    return failed(rank, Failure("RuntimeError", "gone", induced=by))


@table(
    ("views", "kind", "states", "summary"),
    {
        "ok": ([finished(0), idle(1)], "ok", "finished idle", "rank 0 finished in 1.5 s"),
        "running": ([finished(0), busy(1)], "running", "finished running", "rank 1 is running"),
        "slow": ([waiting(0, SUM), busy(1)], "waiting", "waiting running", "10 s in all_reduce #1 for rank 1"),
        "all posted": ([waiting(0, SUM), waiting(1, SUM)], "waiting", "waiting waiting", "every member has posted"),
        "a prompt": ([waiting(0, SUM), busy(1, prompt="debugger")], "waiting", "waiting debugger", "in the debugger"),
        "a signal": ([waiting(0, SUM), stopped(1)], "waiting", "waiting stopped", "(stopped)"),
        "missing": ([waiting(0, SUM), finished(1)], "missing", "waiting finished", "has finished the cell"),
        "left out": ([waiting(0, SUM), idle(1)], "missing", "waiting idle", "is not in the cell"),
        "exited": ([waiting(0, SUM), exited(1)], "missing", "waiting finished", "exited with status 0"),
        "a cycle": ([waiting(0, recv(0, 1)), waiting(1, recv(1, 0))], "deadlock", "waiting waiting", "each other"),
        "two operations": (
            [waiting(0, SUM), waiting(1, collective("barrier", signature=1, refused=True))],
            "mismatch",
            "waiting waiting",
            "all_reduce or barrier",
        ),
        "a message": (
            [waiting(0, send(0, 1)), waiting(1, recv(1, 0, refused=True))],
            "mismatch",
            "waiting waiting",
            "message #1",
        ),
        "an error": ([induced(0, "peer"), failed(1)], "error", "released failed", "rank 1 raised RuntimeError: boom"),
        "a stop": ([induced(0, "interrupted"), finished(1)], "interrupted", "interrupted finished", "you stopped"),
        "deaths": ([dead(0), dead(1)], "died", "dead dead", "ranks 0-1 were killed"),
        "a death and an error": ([failed(0), dead(1)], "died", "failed dead", "SIGKILL; rank 0 raised"),
        "three errors": ([failed(rank, str(rank)) for rank in range(3)], "error", "failed " * 3, "others failed too"),
    },
)
def test_the_kind_the_states_and_the_summary(views, kind, states, summary):
    report = report_of(*views)
    assert (report.kind, [each.state for each in report.ranks]) == (kind, states.split())
    assert summary in report.summary


def test_ranks_that_agree_share_a_row():
    third = collective(size=4, seq=3, site=line(2), issuer=DDP_GRADIENTS)
    done = finished(3, posted={"world": 2}, recent=(replace(third, seq=2, waiter=None),))
    rows = report_of(waiting(0, third), waiting(1, third), waiting(2, replace(third, site=line(9))), done).rows
    assert [(row.ranks, row.activity, row.waits_for) for row in rows] == [
        ([0, 1], "all_reduce #3", [3]),
        ([2], "all_reduce #3", [3]),
        ([3], "after all_reduce #2", []),
    ]
    assert (rows[0].site, rows[0].context, [step.seq for step in rows[2].history]) == (line(2), DDP_GRADIENTS, [2])


def test_rows_have_arguments_only_where_the_ranks_disagree():
    small, large = (collective(size=3, arguments=Arguments("float32", ((size,),)), signature=size) for size in (2, 3))
    report = report_of(waiting(0, small), waiting(1, small), waiting(2, replace(large, refused=True)))
    assert [(row.ranks, row.arguments) for row in report.rows] == [([0, 1], "float32 [2]"), ([2], "float32 [3]")]
    assert report_of(waiting(0, small), busy(1), busy(2)).rows[0].arguments == ""


def test_too_many_different_rows_are_merged_and_the_blamed_rank_keeps_its_own():
    size = 3 * MAX_ROWS
    views = [waiting(rank, collective(size=size + 1, site=line(rank))) for rank in range(size)]
    assert [row.ranks for row in report_of(*views, busy(size)).rows] == [list(range(size)), [size]]


@table(
    ("peer", "casualties"),
    {
        "waiting": (waiting(0, SUM), "Rank 0 was waiting for it in all_reduce #1."),
        "cut off": (induced(0, "peer"), "Rank 0 failed only because of it."),
        "at work": (busy(0), ""),
        "finished": (finished(0), ""),
    },
)
def test_casualties_are_kept_apart_from_the_cause(peer, casualties):
    report = report_of(peer, failed(1))
    assert ([cause.ranks for cause in report.causes], report.casualties) == ([[1]], casualties)


def test_an_unmatched_asynchronous_operation_is_a_remark_and_no_fault():
    left = collective(waiter=None, must_match=False)
    report = report_of(finished(0, pending=(left,), posted={"world": 1}), finished(1))
    assert report.kind == "ok" and len(report.pool) == 1


def test_a_rank_outside_the_cell_reports_no_steps_of_an_earlier_one():
    assert [each.steps for each in report_of(busy(0, steps=7), idle(1, steps=9)).ranks] == [7, 0]


def stack(*frames):
    """Each frame is a file and a line. Only `In[1]` is the user's."""
    return tuple(Frame(file, int(number), "f", user=file == "In[1]") for file, number in map(str.split, frames))


def waits_at(rank, name, *frames, **fields):
    frames = stack(*frames, "torch/c10d.py 1")
    op = collective(name, size=3, site=user_frame(frames), signature=len(name), refused=name != "barrier", **fields)
    return waiting(rank, op, stack=frames)


FIT = ("In[1] 1", "fit.py 1")


@table(
    ("views", "paths"),
    {
        "two ways through a framework": (
            [waits_at(0, "barrier", *FIT, "fit.py 2", "save.py 1"), waits_at(1, "broadcast", *FIT, "fit.py 3")],
            [["fit.py 2", "save.py 1"], ["fit.py 3"]],
        ),
        "one operation from two places": (
            [waits_at(0, "barrier", *FIT, "fit.py 2"), waits_at(1, "barrier", *FIT, "fit.py 3"), busy(2)],
            [["fit.py 2"], ["fit.py 3"], []],
        ),
        "a rank in the user's callback": (
            [waits_at(0, "barrier", *FIT, "fit.py 2"), busy(1, stack=stack(*FIT, "fit.py 3", "In[1] 9"))],
            [["fit.py 2"], ["fit.py 3", "In[1] 9"]],
        ),
        "alone in a framework": ([waits_at(0, "barrier", *FIT), finished(1)], [["fit.py 1"], []]),
        "one helper with two callers": (
            [waits_at(0, "barrier", "In[1] 1", "In[1] 9"), waits_at(1, "broadcast", "In[1] 2", "In[1] 9")],
            [["In[1] 1", "In[1] 9"], ["In[1] 2", "In[1] 9"]],
        ),
        "the user's own lines": ([waits_at(0, "barrier", "In[1] 1"), waits_at(1, "broadcast", "In[1] 2")], [[], []]),
        "a GPU's rank that has run on": ([waiting(0, SUM, stack=stack(*FIT)), finished(1)], [[], []]),
        "no wait": ([busy(0, stack=stack(*FIT, "fit.py 2")), busy(1, stack=stack(*FIT, "fit.py 3"))], [[]]),
    },
)
def test_rows_show_where_the_ranks_part(views, paths):
    report = report_of(*views, *(finished(rank) for rank in range(len(views), 3)))
    rows = [row for row in report.rows if row.ranks[0] < len(views)]
    assert [[f"{frame.file} {frame.line}" for frame in row.path] for row in rows] == paths


def test_a_long_path_keeps_its_ends_in_text_and_html_and_json():
    report = report_of(waits_at(0, "barrier", "In[1] 1", *(f"fit.py {n}" for n in range(20))), finished(1), finished(2))
    for shown in (report_text(report), report_html(report)):
        assert re.findall(r"fit.py, line (\d+)|12 more frames", shown) == [*"01234", "", "17", "18", "19"]
    assert Report.from_json(report.to_json()).rows == report.rows


# Causes


def raised(rank, message="boom", at=1, **fields):
    return failed(rank, Failure("ValueError", message, (line(at),), **fields))


@table(
    ("views", "ranks"),
    {
        "alike": ([raised(0), raised(1)], [[0, 1]]),
        "other lines": ([raised(0), raised(1, at=2)], [[0], [1]]),
        "a few other messages": ([raised(0, "a"), raised(1, "b")], [[0], [1]]),
        "a message for each of many": ([raised(rank, f"rank {rank}") for rank in range(6)], [[0, 1, 2, 3, 4, 5]]),
        "many lines": ([raised(rank, at=rank) for rank in range(9)], [[0], [1], [2], [3]]),
        "deaths come first": ([raised(0), dead(1), dead(2), dead(3, "exited with status 1")], [[1, 2], [3], [0]]),
        "no fault": ([finished(0)], []),
    },
)
def test_identical_causes_are_merged(views, ranks):
    assert [cause.ranks for cause in report_of(*views).causes] == ranks


OPENING, FILLER = "Something went wrong in the last iteration.", "Here is some advice. " * 30


@table(
    ("message", "title"),
    {
        "none": ("", "ValueError"),
        "the first line": ("\nshort\nmore", "ValueError: short"),
        "whole sentences": (f"{OPENING} {FILLER}", f"ValueError: {OPENING}"),
        "not only a short one": (f"Oh. {OPENING} {FILLER}", f"ValueError: Oh. {OPENING}"),
        "not a rule": (f"\n{'=' * 60}\ntrain FAILED\n{'-' * 60}", "ValueError: train FAILED"),
        "what a colon announces": (
            "Errors in Net:\n\tMissing: a\n\tUnexpected: b",
            "ValueError: Errors in Net: Missing: a",
        ),
        "whole words": ("word " * 100, f"ValueError: {'word ' * 60}…"),
    },
)
def test_a_title_is_the_opening_of_its_message(message, title):
    assert causes.title_of(Failure("ValueError", message)) == title


def test_a_long_message_is_shown_once_with_what_differs():
    report = report_of(*(raised(rank, f"{OPENING} {FILLER}It was rank {rank}.") for rank in range(2)))
    (cause,) = report.causes
    assert report.summary == f"ranks 0-1 raised ValueError: {OPENING}"
    assert cause.text == f"{FILLER}It was rank 0.\n\nOn rank 1 it differs: It was rank 1."


def test_a_huge_message_keeps_its_ends():
    (cause,) = report_of(raised(0, f"title\nhead{'x' * 10**6}tail")).causes
    assert len(cause.text) < 5000 and cause.text.startswith("head") and cause.text.endswith("tail")


def test_memory_is_reported_also_from_an_earlier_exception():
    full = Failure("OutOfMemoryError", "full", memory=(Memory("cuda", 1, 2, 3, 4),))
    report = report_of(finished(0), raised(1, cause=full))
    assert [(each.rank, each.total) for each in report.memory] == [(1, 10)]
    assert report.causes[0].earlier.title == "OutOfMemoryError: full"


@pytest.mark.parametrize(("most", "kept"), [(1, [4]), (3, [0, 2, 4]), (4, [0, 2, 3, 4]), (9, [0, 1, 2, 3, 4])])
def test_of_too_many_frames_the_innermost_and_the_users_stay(most, kept):
    frames = [Frame("file", number, "f", user=number in (0, 2)) for number in range(5)]
    assert [frame.line for frame in causes.fewer_frames(frames, most)] == kept


ON_GPU = collective(on_stream=True)


@table(
    ("peer", "chosen"),
    {
        "finished": (finished(1), (1, False)),
        "held in a collective": (waiting(1, SUM), (1, True)),
        "waiting for a message, perhaps a later one": (waiting(1, recv(1, 0)), (1, False)),
        "on a GPU, perhaps steps ahead": (waiting(1, ON_GPU), (1, False)),
        "on a GPU, held before its step": (waiting(1, replace(ON_GPU, optional=True, issuer=DDP_GRADIENTS)), (1, True)),
        "at work": (busy(1), None),
        "failed too": (failed(1), None),
    },
)
def test_tensors_are_compared_only_with_a_rank_that_stands_still(peer, chosen):
    views = [raised(0, tensors=(TensorInfo("x", "[2]", "float32", "cpu"),)), peer]
    finding = judge(views)
    found = causes.healthy_peer(finding, views, causes.causes_of(finding, views)[0])
    assert chosen == (found and (found[0], found[1].waits_for_it))


# Waits outside collectives


def held_by(rank, what="the lock `a`", seconds=5.0, worker=()):
    return busy(rank, outside_wait=OutsideWait(what, seconds, worker), stack=(line(3, "a.acquire()"), LIBRARY))


@table(
    ("views", "kind", "sentences"),
    {
        "all wait": ([held_by(0), held_by(1)], "waiting", ["Ranks 0-1 wait for the lock `a`, at In[1], line 3"]),
        "for different things": ([held_by(0), held_by(1, "a key")], "waiting", ["the lock", "a key"]),
        "each for its child": ([held_by(0, "process 7"), held_by(1, "process 8")], "waiting", ["as seen on rank 0"]),
        "one is at work": ([held_by(0), busy(1)], "running", ["Rank 0 waits"]),
        "a worker": ([held_by(0, worker=(line(8, "read()"), LIBRARY))], "waiting", ["line 8 (`read()`), and from"]),
        "a short wait": ([held_by(0, seconds=0.5)], "running", []),
        "after the cell": ([finished(0, outside_wait=OutsideWait("a key", 5.0))], "ok", []),
    },
)
def test_a_wait_outside_a_collective_is_named_and_is_no_fault(views, kind, sentences):
    report = with_outside_waits(report_of(*views), views)
    assert (report.kind, report.blame) == (kind, [])
    assert all(words in advice for words, advice in zip(sentences, report.advice, strict=True))


def test_a_wait_outside_a_collective_does_not_change_a_verdict():
    views = [held_by(0)]
    report = with_outside_waits(explain(Finding("timeout"), views), views)
    assert report.kind == "timeout" and "the lock" in report.advice[0] and "--timeout" in report.advice[1]
