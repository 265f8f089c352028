"""Pausing, peeking and watching over NCCL."""

import pytest

import nbdist
from support import PATIENCE, live, wait_until


@pytest.fixture
def pair(nccl_pool):
    return nccl_pool(2)


@pytest.mark.parametrize("wrapper", live.WRAPPERS)
def test_a_paused_run_equals_an_unpaused_one(pair, wrapper):
    live.check_a_paused_run_equals_an_unpaused_one(pair, wrapper)


@pytest.mark.parametrize("wrapper", live.WRAPPERS)
def test_peeks_watches_pulls_and_diffs_leave_the_run_alone(pair, wrapper):
    live.check_looks_leave_the_run_alone(pair, wrapper)


def test_a_curve_has_each_ranks_true_values(pair):
    live.check_curves(pair)
    live.check_curves_from_a_helper(pair)


def test_a_peek_does_not_read_a_gpu_that_waits_in_a_collective(pair):
    pair.run("import threading\ngo, total = threading.Event(), torch.ones(1, device=device)\ndist.all_reduce(total)")
    pair.submit("if rank: go.wait()\ndist.all_reduce(total)\ntotal.item()", timeout=PATIENCE, watch="total")
    wait_until(lambda: pair.status()[0].state == "waiting")
    assert pair.peek("tuple(total.shape)") == [(1,), (1,)] and pair.peek("total.item()", 1) == 2
    with pytest.raises(nbdist.RankError, match=r"waiting in a collective|no answer"):
        pair.peek("total.item()", 0)
    pair.peek("go.set()")
    result = pair.wait()
    assert result.results == {0: "4.0", 1: "4.0"}
    assert {y for curve in result.report.curves for y in curve.y} <= {2, 4}


def test_a_rank_that_holds_the_gil_still_gives_its_stack(pair):
    pair.submit("import re\ndef stuck():\n    re.match('(a*)*b', 'a' * 60)\nif rank: stuck()", timeout=PATIENCE)
    try:
        wait_until(lambda: any(frame.function == "stuck" for frame in pair.stacks()[1].frames))
    finally:
        pair.interrupt()
