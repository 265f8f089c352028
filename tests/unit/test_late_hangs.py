"""A large pool is looked at rarely, and yet a hang is found soon. The clock is simulated."""

import random

import pytest

from nbdist._protocol import clients
from nbdist._protocol.requests import Code
from support.late_hangs import LateHang

SIZE = 256


@pytest.mark.parametrize("kind", ["missing", "mismatch", "deadlock"])
def test_a_hang_is_found_between_two_looks(kind):
    assert LateHang(random.Random(0), SIZE).seconds_to_the_verdict(kind, after=6.5) < 1


@pytest.mark.parametrize("words", ["spin", "spin sum"])
def test_a_healthy_cell_is_not_looked_at_more_often(words):
    world = LateHang(random.Random(0), SIZE)
    world.submit(clients.Run(Code(words, "cell"), tuple(range(SIZE)), None))
    world.run_until(bool, 10)
    assert world.snapshots_taken < 3 * SIZE
