"""Random programs on simulated GPU streams: the diagnosis condemns exactly those that cannot finish."""

import collections
import random

import pytest

from nbdist._diagnosis import explain, judge
from nbdist._protocol.report import HEALTHY_KINDS
from support import gpu_simulation, share_of


@pytest.fixture(scope="module")
def runs():
    return [gpu_simulation.run(random.Random(seed)) for seed in range(share_of(1000))]


def test_the_last_state_is_condemned_exactly_when_the_program_cannot_finish(runs):
    kinds = collections.Counter()
    for seed, (finishes, moments) in enumerate(runs):
        finding = judge(moments[-1])
        kinds[finding.kind] += 1
        assert (finding.kind == "ok") == finishes, seed
        if not finishes:
            assert finding.kind not in HEALTHY_KINDS and finding.settled and finding.blame, seed
            assert explain(finding, moments[-1]).advice, seed
    assert min(kinds[kind] for kind in ("ok", "missing", "deadlock")) > share_of(50), kinds


def test_snapshots_from_different_moments_never_condemn_a_program_that_can_finish(runs):
    chance = random.Random(0)
    for seed, (finishes, moments) in enumerate(runs):
        for _ in range(12 if finishes else 0):
            start, reach = chance.randrange(len(moments)), chance.choice((1, 4, 99))
            views = [chance.choice(moments[start : start + reach])[rank] for rank in range(len(moments[0]))]
            assert judge(views).kind in HEALTHY_KINDS, seed
