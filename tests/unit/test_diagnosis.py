"""Random programs, simulated: the diagnosis never condemns one that can finish, and condemns every one that cannot."""

import collections
import json
import random
from dataclasses import replace

import pytest

from nbdist._diagnosis import RankView, explain, judge
from nbdist._protocol.facts import Death
from nbdist._protocol.report import HEALTHY_KINDS, Report
from nbdist._protocol.report_text import report_text
from support import share_of
from support.simulation import Call, Simulation, random_programs

SEEDS = range(share_of(1000))


def simulate(seed):
    """Every state of one run, under a random scheduler."""
    chance = random.Random(seed)
    simulation = Simulation(random_programs(chance))
    moments = [simulation.views()]
    while movable := simulation.movable():
        simulation.advance(chance.choice(movable))
        moments.append(simulation.views())
    return chance, simulation, moments


@pytest.fixture(scope="module")
def runs():
    return [simulate(seed) for seed in SEEDS]


def test_the_last_state_is_condemned_exactly_when_the_program_cannot_finish(runs):
    kinds = collections.Counter()
    for seed, (_, simulation, moments) in zip(SEEDS, runs, strict=True):
        finding = judge(moments[-1])
        kinds[finding.kind] += 1
        assert (finding.kind == "ok") == simulation.finished, seed
        assert simulation.finished or (finding.kind not in HEALTHY_KINDS and finding.settled and finding.blame), seed
        report = explain(finding, moments[-1])
        assert simulation.finished or (report.advice and report.summary in report_text(report)), seed
        assert Report.from_json(json.loads(json.dumps(report.to_json()))) == report
    assert min(kinds[kind] for kind in ("ok", "missing", "deadlock", "mismatch")) > share_of(50), kinds


def test_snapshots_from_different_moments_never_condemn_a_program_that_can_finish(runs):
    waits = 0
    for seed, (chance, simulation, moments) in zip(SEEDS, runs, strict=True):
        for _ in range(12 if simulation.finished else 0):
            start, reach = chance.randrange(len(moments)), chance.choice((1, 4, 99))
            finding = judge([chance.choice(moments[start : start + reach])[rank] for rank in range(len(moments[0]))])
            waits += finding.kind == "waiting"
            assert finding.kind in HEALTHY_KINDS, seed
    assert waits > share_of(1000)


def test_a_settled_blame_does_not_depend_on_the_order_of_arrival():
    for seed in range(share_of(300)):
        programs, verdicts = random_programs(random.Random(seed)), set()
        for order in range(3):
            simulation, chance = Simulation(programs), random.Random(order)
            while movable := simulation.movable():
                simulation.advance(chance.choice(movable))
            finding = judge(simulation.views())
            verdicts.add((finding.kind, finding.blame))
        assert len(verdicts) == 1, seed


@pytest.mark.parametrize("kind", ["missing", "deadlock", "mismatch"])
def test_a_report_of_1024_ranks_is_short(kind):
    report = explain(judge(views := Simulation.at_scale(kind, 1024).views()), views)
    assert (report.kind, len(report.blame)) == (kind, 1024 if kind == "deadlock" else 1)
    assert len(report_text(report).splitlines()) < 30
    assert len(json.dumps(report.to_json())) < 100_000


def test_the_end_of_a_chain_of_waits_is_the_one_awaited():
    simulation = Simulation([[Call.recv(0, 1)], [Call.recv(1, 2)], [Call.send(2, 1)]])
    simulation.advance(0)
    simulation.advance(1)
    finding = judge(simulation.views())
    assert (finding.kind, finding.blame) == ("waiting", (2,))


def test_a_rank_whose_gpu_waits_may_still_post_on_the_cpu():
    simulation = Simulation([[Call("all_reduce", "gpu", (0, 1))], [Call("barrier", "cpu", (0, 1))]])
    simulation.advance(0)
    simulation.advance(1)
    first, second = simulation.views()
    assert judge([first, second]).kind == "deadlock"
    queued = replace(first.snapshot.pending[0], on_stream=True, awaited=True, waiter=None)
    running_on = replace(first.snapshot, pending=(queued,), free=True)
    assert judge([replace(first, snapshot=running_on), second]).kind == "waiting"


@pytest.mark.parametrize("counted", [True, False])
def test_the_out_of_memory_killer_is_named_only_when_the_cgroup_counted_it(counted):
    views = [RankView(0, "dead", death=Death("was killed by SIGKILL", out_of_memory=counted))]
    assert ("out-of-memory" in report_text(explain(judge(views), views))) == counted
