"""The judge of profiles, on ranks that train on paper, where the true gain of each mend is known."""

import dataclasses
import json
import pickle
import random

import pytest

from nbdist._diagnosis.profile.clocks import clock_offsets
from nbdist._diagnosis.profile.slicing import Sample, Slicer
from nbdist._diagnosis.profile.tally import Entry, Tally
from nbdist._diagnosis.profile.traces import timelines_of
from nbdist._diagnosis.profile.verdict import hint_for, judge_profile
from nbdist._protocol.phases import Phase
from nbdist._protocol.profiles import COMPILING, UNRECORDED, WARM_UP, Activity, CallSite, Growth, Operation, Place, Unit
from nbdist._protocol.report import Report
from nbdist._protocol.report_text import report_text
from nbdist._protocol.traces import perfetto_trace
from nbdist._views.report_html import report_html
from support import simulated_steps
from support.simulated_steps import LOGGING, data_parallel, pipeline

DATA, FORWARD, BACKWARD, OPTIMIZER, WAITING, TRANSFER, GC, OTHER = Phase
_, HEALTHY_SECONDS = data_parallel(2, 5)


def judged(recordings, hosts=None):
    return judge_profile(recordings, range(len(recordings)), hosts or {})


@pytest.mark.parametrize(
    ("code", "ranks", "steps", "extra"),
    [
        ("input", [0, 1, 2, 3], 30, lambda rank, step: {DATA: 0.1}),
        ("input", [3], 30, lambda rank, step: {DATA: 0.1 * (rank == 3)}),
        ("straggler", [2], 30, lambda rank, step: {FORWARD: 0.05 * (rank == 2)}),
        ("straggler", [0, 1, 3], 30, lambda rank, step: {BACKWARD: 0.05 * (rank != 2)}),
        ("straggler", [1], 30, lambda rank, step: {OPTIMIZER: 0.03 * (rank == 1)}),
        ("straggler", [0], 30, lambda rank, step: {OTHER: 0.5 * (rank == 0 and step % 10 == 5)}),
        # Only the latest steps are kept whole, and none of those has the checkpoint.
        ("straggler", [0], 3900, lambda rank, step: {OTHER: 60.0 * (rank == 0 and step % 2000 == 50)}),
        ("imbalance", [0, 1, 2, 3], 30, lambda rank, step: {BACKWARD: 0.06 if step % 4 == rank else -0.02}),
        ("gc", [0, 1, 2, 3], 30, lambda rank, step: {GC: 0.1 * (step % 4 == rank)}),
        ("overhead", [0, 1, 2, 3], 30, lambda rank, step: {OTHER: 0.05}),
    ],
)
def test_a_cause_is_named_with_the_gain_of_mending_it(code, ranks, steps, extra):
    recordings, seconds = data_parallel(4, steps, extra)
    _, bottlenecks = judged(recordings)
    assert [(each.code, each.ranks) for each in bottlenecks] == [(code, ranks)]
    assert bottlenecks[0].speedup == pytest.approx(seconds / HEALTHY_SECONDS, rel=0.04)


def test_a_cause_that_another_hides_promises_only_what_mending_it_alone_gives():
    def both(rank, step):
        return {DATA: 0.1 * (rank == 0), FORWARD: 0.06 * (rank == 1)}

    recordings, seconds = data_parallel(4, 20, both)
    _, mended = data_parallel(4, 20, lambda rank, step: {FORWARD: 0.06 * (rank == 1)})
    (only,) = judged(recordings)[1]
    assert only.code == "input"
    assert only.speedup == pytest.approx(seconds / mended, rel=0.01)


def test_a_transfer_is_told_from_a_wait():
    recordings, _ = data_parallel(2, 20, lambda rank, step: {FORWARD: 0.03 * rank}, transfer=0.05)
    profile, bottlenecks = judged(recordings)
    assert [each.code for each in bottlenecks] == ["communication", "straggler"]
    early, late = (times.seconds for times in profile.by_rank)
    assert (early[WAITING], early[TRANSFER]) == pytest.approx((0.03, 0.05), abs=1e-4)
    assert (late[WAITING], late[TRANSFER]) == pytest.approx((0, 0.05), abs=1e-4)


def test_a_bubble_is_priced_by_the_schedule():
    (bubble,) = judged(pipeline([0.01] * 4, parts=2)[0])[1]
    assert bubble.code == "bubble"
    assert bubble.speedup == pytest.approx((2 + 3) / 2, rel=0.02)
    assert judged(pipeline([0.01] * 4, parts=40)[0])[1] == []


def test_a_heavy_stage_is_a_straggler():
    recordings, seconds = pipeline([0.01, 0.01, 0.025, 0.01], parts=8)
    first = judged(recordings)[1][0]
    assert (first.code, first.ranks) == ("straggler", [2])
    assert first.speedup == pytest.approx(seconds / pipeline([0.01] * 4, parts=8)[1], rel=0.02)


@pytest.mark.parametrize("seed", range(20))
def test_noise_is_no_finding_and_random_lengths_blame_no_rank(seed):
    chance = random.Random(seed)
    size = chance.choice([2, 3, 8])
    profile, bottlenecks = judged(data_parallel(size, 30, lambda *_: {FORWARD: chance.gauss(0, 0.001)})[0])
    assert bottlenecks == []
    assert profile.is_healthy and "% of it is computing, and nothing stands out" in profile.summary
    _, bottlenecks = judged(data_parallel(size, 30, lambda *_: {FORWARD: chance.uniform(0, 0.3)})[0])
    assert [each.code for each in bottlenecks] == ["imbalance"]


@pytest.mark.parametrize("seed", range(10))
def test_clocks_that_differ_change_nothing(seed):
    chance = random.Random(seed)
    offsets = [0.0, 0.0, *[chance.choice([-30, -0.02, 0.02, 4])] * 2]
    hosts = {0: "a", 1: "a", 2: "b", 3: "b"}
    late = chance.randrange(4)
    recordings, seconds = data_parallel(4, 12, lambda rank, step: {FORWARD: 0.05 * (rank == late)}, offsets=offsets)
    assert list(clock_offsets(recordings, hosts).values()) == pytest.approx(offsets, abs=1e-4)
    (found,) = judged(recordings, hosts)[1]
    assert (found.ranks, found.speedup) == ([late], pytest.approx(seconds / HEALTHY_SECONDS, rel=0.01))
    starts = [line.began for line in timelines_of(recordings, hosts)]
    assert max(starts) - min(starts) < 1e-4


def test_warm_up_and_one_ranks_compiling_are_kept_apart():
    def extra(rank, step):
        return {FORWARD: 2.0 * (step <= 3) + 9.0 * ((rank, step) == (1, 15))}

    recordings, _ = data_parallel(2, 30, extra, apart=lambda rank, step: COMPILING * ((rank, step) == (1, 15)))
    profile, bottlenecks = judged(recordings)
    assert (bottlenecks, profile.steps) == ([], 26)
    assert profile.step_seconds == pytest.approx(HEALTHY_SECONDS, rel=0.01)
    assert "warm-up (6.19 s), compiling (9.06 s)" in profile.notes[0]


def test_recurring_work_counts_also_where_it_follows_the_last_step():
    tally = Tally(0, 1, Unit.OPTIMIZER_STEP)
    saving = Activity(OTHER, place=LOGGING)
    for number in range(1, 31):
        seconds = 1.0 if number in (11, 21) else 0.0
        marks = [(0.0, saving), (seconds, Activity(FORWARD)), (seconds + 0.1, Activity(OTHER))]
        tally.add(Entry(*Slicer().slice(number, marks, [])))
    once = Activity(OTHER, place=Place(("export",), "", ""))
    assert tally.recording({saving: 5.0, once: 50.0}).recurring[OTHER] == pytest.approx(3 / 30 - 2 / 29)


def test_the_record_of_a_rank_is_bounded():
    sizes = [len(pickle.dumps(data_parallel(1, steps)[0])) for steps in (2048, 8192)]
    assert sizes[1] < 1.05 * sizes[0]


def test_of_many_ranks_the_late_one_is_replayed_and_drawn():
    recordings, seconds = data_parallel(512, 24, lambda rank, step: {FORWARD: 0.05 * (rank == 333)})
    profile, (found,) = judged(recordings)
    assert (found.ranks, found.speedup) == ([333], pytest.approx(seconds / HEALTHY_SECONDS, rel=0.01))
    assert 333 in [row.rank for row in profile.by_step]
    assert len(json.dumps(Report("ok", [], "", profile=profile).to_json())) < 50_000


def test_a_cause_that_moves_among_many_ranks_is_priced_in_full():
    recordings, seconds = data_parallel(512, 48, lambda rank, step: {GC: 0.1 * (rank == step * 7)})
    (found,) = judged(recordings)[1]
    assert (found.code, found.speedup) == ("gc", pytest.approx(seconds / HEALTHY_SECONDS, rel=0.02))


@pytest.mark.parametrize(
    ("steps", "says"), [(0, "no rank took a step"), (1, "no step in common after the warm-up"), (3, "too few steps")]
)
def test_too_little_evidence_is_not_called_healthy(steps, says):
    recordings = data_parallel(2, steps)[0] if steps else [Tally(0, 1, Unit.FORWARD_PASS).recording()]
    profile, _ = judged(recordings)
    assert says in profile.summary and not profile.is_healthy


def test_a_rank_without_a_record_is_named_and_its_peers_wait_is_no_transfer():
    recordings, _ = data_parallel(3, 20, lambda rank, step: {FORWARD: 0.2 * (rank == 2)})
    profile, bottlenecks = judge_profile(recordings[:2], range(3), {})
    assert bottlenecks == [] and not profile.is_healthy
    assert "Rank 2 has sent no record." in profile.notes


@pytest.mark.parametrize(
    ("seconds", "apart", "hint"),
    [
        (0.06, {}, "This run lost about 49% of its time to waiting for data."),
        (0.02, {}, ""),
        (0.06, {WARM_UP: 10.0}, ""),
        (0.06, {WARM_UP: 10.0, UNRECORDED: 500.0}, "The last 39 steps lost about 49% of their time"),
    ],
)
def test_the_hint_needs_a_third_of_the_whole_cell(seconds, apart, hint):
    recordings, _ = data_parallel(2, 40, lambda rank, step: {DATA: seconds})
    found = hint_for([dataclasses.replace(each, apart=apart) for each in recordings], {})
    assert found.startswith(hint) and bool(found) == bool(hint)


@pytest.mark.parametrize("seed", range(50))
def test_slices_cover_a_step_exactly_once(seed):
    chance = random.Random(seed)

    def interval():
        began = chance.uniform(-1, 11)
        return began, began + chance.expovariate(2)

    marks = [(time, Activity(chance.choice([DATA, FORWARD, BACKWARD, OTHER]))) for time in range(11)]
    site = CallSite("all_reduce", "", "", 0, 2, (), True)
    waits = [interval() for _ in range(chance.randrange(5))]
    operations = [Operation(site, "", 0, began, began, ended) for began, ended in waits]
    samples = [
        Sample(time, LOGGING, chance.random() < 0.2) for time in sorted(chance.uniform(0, 10) for _ in range(20))
    ]
    step, activities = Slicer().slice(1, marks, operations, sorted(interval() for _ in range(2)), samples)
    ends = [each.ended for each in step.slices]
    assert ends == sorted(ends) and ends[-1] == 10
    assert sum(step.seconds) == pytest.approx(10) == sum(activities.values())
    assert step.seconds[WAITING] <= sum(ended - began for began, ended in waits) + 1e-9


def test_a_report_keeps_its_profile_and_the_users_names_stay_text(monkeypatch):
    name = '<img src=x onerror="alert(1)">'
    monkeypatch.setattr(simulated_steps, "LOGGING", Place((name,), name, name))
    recordings, _ = data_parallel(2, 12, lambda rank, step: {OTHER: 0.05 * rank})
    recordings[0] = dataclasses.replace(recordings[0], growth=Growth(1 << 20, name))
    profile, bottlenecks = judged(recordings)
    report = Report("ok", [], "", profile=profile, bottlenecks=bottlenecks)
    assert Report.from_json(json.loads(json.dumps(report.to_json()))) == report
    assert name in report_text(report)
    assert "<img" not in report_html(report) and "&lt;img" in report_html(report)
    events = json.loads(perfetto_trace(timelines_of(recordings, {})))["traceEvents"]
    assert {name, "waiting", "backward", "step 12"} <= {event["name"] for event in events}
