"""How ranks, sizes, operations, curves and reports are read and written."""

import pytest

from nbdist._protocol import curves_text, memory_text, report_text
from nbdist._protocol.durations import describe_duration
from nbdist._protocol.facts import FSDP, Arguments, Curve, Frame, Memory, cell_file, cell_label, describe_exit
from nbdist._protocol.ranks import name_ranks, parse_numbers, span
from nbdist._protocol.report import RankState, Report
from nbdist._protocol.sharding import Shard, reasons_for
from support import table
from support.evidence import collective, line, recv, send


@pytest.mark.parametrize(
    ("text", "numbers"),
    [("3", [3]), ("0,2-3", [0, 2, 3]), ("[0, 1]", [0, 1]), (" 0 1 ", [0, 1]), ("1 - 2", [1, 2]), ("2,0", [2, 0])],
)
def test_ranks_are_read_as_people_write_them(text, numbers):
    assert parse_numbers(text) == numbers


@pytest.mark.parametrize("text", ["", "[]", "one", "-1", "3-1", "1.5", "0-99999999"])
def test_what_names_no_ranks_is_refused(text):
    with pytest.raises(ValueError, match="cannot read"):
        parse_numbers(text)


@pytest.mark.parametrize(
    ("ranks", "short", "named"),
    [
        ([3, 3], "3", "rank 3 waits"),
        ([5, 1, 0, 2], "0-2,5", "ranks 0-2, 5 wait"),
        (range(0, 18, 2), "0,2,4,6,8,10,12,14,16", "ranks 0, 2, 4, 6, 8, 10, … (9 in all) wait"),
    ],
)
def test_ranks_are_written_in_runs(ranks, short, named):
    assert (span(ranks), name_ranks(ranks, "waits", "wait")) == (short, named)


@pytest.mark.parametrize(
    ("write", "value", "text"),
    [
        (describe_duration, 119, "119 s"),
        (describe_duration, 120, "2 minutes"),
        (describe_duration, 12 * 3600, "12 hours"),
        (describe_duration, 2 * 86400, "2 days"),
        (memory_text.byte_size, 999, "999 B"),
        (memory_text.byte_size, 1000, "0.977 KiB"),
        (memory_text.byte_size, 80 << 30, "80 GiB"),
        (memory_text.byte_size, 3 << 40, "3 TiB"),
        (curves_text.number, 0.123456, "0.1235"),
        (curves_text.number, 123456, "123,456"),
        (curves_text.number, 1e9, "1e+09"),
        (curves_text.sparkline, [0, 1], "▁█"),
        (curves_text.sparkline, [5, None, 5], "▁✕▁"),
        (curves_text.sparkline, [-1e308, 1e308], "▁█"),
        (describe_exit, 3, "exited with status 3"),
        (describe_exit, -9, "was killed by SIGKILL"),
        (describe_exit, -99, "was killed by signal 99"),
        (cell_label, cell_file("In[7]", 3), "In[7]"),
        (cell_label, "<stdin>", None),
    ],
)
def test_a_value_in_words(write, value, text):
    assert write(value) == text


@pytest.mark.parametrize(
    ("op", "title", "detail"),
    [
        (collective("barrier", seq=3), "barrier #3", ""),
        (collective(issuer=FSDP, group="pair"), "all_reduce #1 (FSDP, pair)", ""),
        (send(0, 1, tag=7), "send #1 to rank 1 (tag 7)", ""),
        (recv(0, 1, arguments=Arguments("int32", ((2, 3),))), "recv #1 from rank 1", "int32 [2, 3]"),
        (collective("recv", any_source=True), "recv from any rank", ""),
        (collective("new_group", description="[0, 1]", group="pair"), "new_group([0, 1])", "[0, 1]"),
        (
            collective(arguments=Arguments("float32", ((1,),) * 5, "cuda", False, "MAX", 0)),
            "all_reduce #1",
            "float32 [1], [1], [1], [1], …, on cuda, not contiguous, MAX, root 0",
        ),
    ],
)
def test_an_operation_in_words(op, title, detail):
    assert (op.title, op.detail) == (title, detail)


@table(
    ("ranks", "text"),
    {
        "no optimizer": ([("running", 0, None)], ""),
        "read a step apart": ([("running", 1240, 31.5), ("waiting", 1241, 40.0)], "step 1,240 · 31.5 steps/s"),
        "further apart": ([("running", 3, None), ("running", 9, None)], "steps 3 to 9"),
        "a finished rank's pace does not count": ([("finished", 3, 1.0), ("running", 3, 2.0)], "step 3 · 2 steps/s"),
    },
)
def test_the_pace_is_that_of_the_slowest_rank(ranks, text):
    assert report_text.steps_text([RankState(rank, *each) for rank, each in enumerate(ranks)]) == text


@pytest.mark.parametrize(
    ("kind", "state", "headline"),
    [
        ("error", "failed", "RankError: it is so."),
        ("died", "dead", "RankDiedError: it is so."),
        ("deadlock", "waiting", "HangError: it is so."),
        ("interrupted", "interrupted", "Interrupted: it is so."),
        ("running", "running", "It is so."),
        ("running", "debugger", "Rank 0 is in the debugger."),
    ],
)
def test_a_headline_names_the_exception_of_a_fault(kind, state, headline):
    assert report_text.headline(Report(kind, [], "it is so.", [RankState(0, state)])) == headline


def test_a_stack_folds_each_run_of_library_frames():
    library = [Frame("torch.py", number, "f", "hidden()", user=False) for number in (1, 2)]
    assert report_text.stack_text([line(4, "train()"), *library]).splitlines() == [
        "  In[1], line 4",
        "      train()",
        "  (2 library frames, the last torch.py, line 2, in f)",
    ]


def curve(rank, *values, unit="step", problem=""):
    return Curve("loss", rank, unit, list(range(len(values))), list(values), problem)


@table(
    ("curves", "plots"),
    {
        "equal": ([curve(0, 1), curve(1, 1)], [("step", [[0, 1]], 0)]),
        "different": ([curve(0, 1), curve(1, 2)], [("step", [[0], [1]], 0)]),
        "other units": ([curve(0, 1), curve(1, 1, unit="s")], [("step", [[0]], 0), ("s", [[1]], 0)]),
        "one has no value": ([curve(0, 1), curve(1, unit="s", problem="undefined")], [("step", [[0]], 1)]),
        "many problems": ([curve(rank, problem=str(rank)) for rank in range(9)], [("", [], 4)]),
    },
)
def test_curves_that_agree_share_a_line(curves, plots):
    found = curves_text.plots_of(curves)
    assert [(plot.unit, [each.ranks for each in plot.lines], len(plot.problems)) for plot in found] == plots


def test_of_many_curves_the_extremes_and_the_broken_one_are_shown():
    (plot,) = curves_text.plots_of([*(curve(rank, rank) for rank in range(9)), curve(9, None, 4)])
    assert [each.ranks for each in plot.notable(room=4)] == [[0], [8], [9]]


def memory(rank, parameters, device="cuda", peak=1):
    return Memory(device, parameters, 0, 0, 0, peak, rank=rank)


@table(
    ("entries", "ranks"),
    {
        "alike but for the peak": ([memory(0, 5), memory(1, 5, peak=2)], [[0, 1]]),
        "the GPU comes first": ([memory(0, 9, "cpu"), memory(1, 5)], [[1], [0]]),
        "the fullest and the emptiest": (
            [memory(rank, rank) for rank in range(40)],
            [[rank] for rank in (0, *range(25, 40))],
        ),
    },
)
def test_ranks_with_the_same_memory_share_a_line(entries, ranks):
    assert [each.ranks for each in memory_text.lines_of(entries)[0]] == ranks


@pytest.mark.parametrize(
    ("local", "ranges", "is_partial", "is_whole"),
    [(4, (((0, 4),),), False, True), (2, (((0, 2),),), False, False), (4, None, False, False), (4, (), True, False)],
)
def test_a_shard_is_whole_only_if_that_is_known(local, ranges, is_partial, is_whole):
    assert Shard((4,), (local,), "float32", "cpu", ranges, is_partial=is_partial).is_whole == is_whole


def test_ranks_that_are_absent_for_one_reason_share_a_sentence():
    assert reasons_for({0: "no answer", 1: "dead", 2: "no answer"}) == ["Ranks 0, 2: no answer.", "Rank 1: dead."]
