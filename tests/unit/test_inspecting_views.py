"""The views of %dist_status, %dist_stacks, %dist_timeline and %dist_diff, on simulated ranks."""

import dataclasses
import json
import random
import re

import pytest

from nbdist._protocol.comparison import Comparison, Entry, Variant
from nbdist._protocol.facts import Frame, Timeline
from nbdist._protocol.hosts import Gpu
from nbdist._protocol.status import RankStack, RankStatus
from nbdist._protocol.traces import perfetto_trace
from nbdist._views import comparison_view, stacks_view, status_view, timeline_view
from support import simulated

TAG = "<script>"


def test_status_has_gpu_columns_only_where_there_are_gpus():
    row = RankStatus(0, "a", 1, "cuda:0", "idle", 5.0, 2**30)
    gpu = Gpu(0, "uuid", "H100", 80 * 2**30, 20 * 2**30, 97)
    text = status_view([dataclasses.replace(row, gpu=gpu, gpu_memory=2**30)], "one rank").text
    assert re.search(r"0: H100 +97% +20.0 GiB of 80.0 GiB +1.0 GiB", text)
    assert "GPU" not in status_view([row], "one rank").text


def test_stacks_branch_where_the_ranks_part():
    top, left, right = Frame("In[1]", 2, "<module>", "main()"), Frame("a.py", 3, "f", "x"), Frame("a.py", 7, "g", "y")
    stacks = [RankStack(rank, "waiting", (top, left)) for rank in (0, 2)] + [RankStack(1, "running", (top, right))]
    assert stacks_view(stacks).text.splitlines()[2:] == [
        "ranks 0-2",
        "  In[1], line 2",
        "      main()",
        "  ├─ ranks 0, 2: waiting",
        "  │    a.py, line 3, in f",
        "  │        x",
        "  └─ rank 1: running",
        "       a.py, line 7, in g",
        "           y",
    ]


def test_a_lane_of_the_trace_has_neither_gaps_nor_overlaps():
    events = json.loads(perfetto_trace(simulated.timelines(2, lambda rank, step: 0.1 + rank)))["traceEvents"]
    lane = [event for event in events if event["ph"] == "X" and event["pid"] == 1]
    assert [event["name"] for event in lane] == ["compute", "waiting"] * 10
    assert [event["ts"] for event in lane[1:]] == [event["ts"] + event["dur"] for event in lane[:-1]]


@pytest.mark.parametrize(
    ("work", "finding"),
    [
        (lambda rank, step: 0.3 if rank in (1, 5) else 0.1, "Ranks 1, 5 are the stragglers, by 3.2 s"),
        (lambda rank, step: 0.1, "No rank stands out"),
        (lambda rank, step: 0.3 if rank == step % 8 else 0.1, "No rank stands out"),
        (lambda rank, step: 0.01 if rank == 0 else 0.1, "No rank stands out"),
    ],
)
def test_only_a_rank_that_is_steadily_slower_is_a_straggler(work, finding):
    assert timeline_view(simulated.timelines(8, work, steps=16)).text.startswith(finding)


def test_the_timeline_leaves_out_ranks_that_tell_of_an_earlier_cell():
    lines = simulated.timelines(2, lambda rank, step: 0.1)
    assert "rank 2" not in timeline_view([*lines, Timeline(2, 10.0, 11.0, (), 0)]).text
    assert "nothing to show" in timeline_view([Timeline(0, 0.0, 0.0, (), 0)]).text


@pytest.mark.parametrize(
    ("comparison", "finding"),
    [
        (Comparison("model", 4, 0, ()), "model is the same on every rank (4 values)."),
        (Comparison("a, b", 2, 0, ()), "(a, b) is the same on every rank (2 values)."),
        (Comparison("model", 0, 2, ()), "model is sharded, so the ranks are meant to differ."),
        (
            Comparison("x", 3, 0, (Entry("w", (Variant((0, 2), "a"), Variant((1,), "a", 0.5, "1 NaN"))),)),
            "x differs on rank 1, in 1 of 4 values, and holds NaN or inf on rank 1.",
        ),
        (
            Comparison("x", 0, 0, (Entry("x", (Variant((0,), "1"), Variant((1,), "2"))),)),
            "x differs between the ranks.",
        ),
    ],
)
def test_a_comparison_begins_with_its_finding(comparison, finding):
    assert comparison_view(comparison).text.splitlines()[0] == finding


@pytest.mark.parametrize("size", [64, 1024])
def test_views_of_a_large_pool_stay_small_and_keep_the_odd_rank_and_text_as_text(size):
    ranks, chance = range(size), random.Random(0)
    lines = simulated.timelines(size, lambda rank, step: chance.random() + (rank == 61), steps=200)
    lines[0] = dataclasses.replace(lines[0], spans=(dataclasses.replace(lines[0].spans[0], place=TAG),))
    variants = tuple(Variant((rank,), TAG, 1.0, "1 NaN" * (rank == 61)) for rank in ranks)
    views = [
        status_view([RankStatus(r, TAG, r, "cpu", "dead" if r == 61 else "idle", 1.0, 2**30) for r in ranks], "pool"),
        stacks_view([RankStack(r, "running", simulated.stack(TAG, 99 if r == 61 else r % 20)) for r in ranks]),
        timeline_view(lines[1:] + lines[:1]),
        comparison_view(Comparison(TAG, 0, 0, (Entry(TAG, variants),) * 300)),
    ]
    for view in views:
        assert len((view.html + view.text).encode()) < 200_000
        assert re.search(r"rank 61\b|^  61 ", view.text, re.MULTILINE)
        assert "&lt;script&gt;" in view.html and TAG not in view.html
