"""Rejected operations and a call's own time-out, on NCCL."""

import pytest

from support import PATIENCE, functional
from support.faults import PRELUDE, assert_works, failure_of

SET_UP = "from datetime import timedelta\ndist.all_reduce(t := ones(2))\ntorch.cuda.synchronize()"


@pytest.fixture
def pair(nccl_pool):
    session = nccl_pool(2)
    session.run(PRELUDE + SET_UP, timeout=PATIENCE)
    return session


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("dist.recv(t, 0) if rank else dist.send(ones(2, 2)[:, 0], 1)", "dist.recv(t, 0) if rank else dist.send(t, 1)"),
        ("dist.all_reduce(ones(2, 2)[:, 0])", "dist.broadcast(t, 0)"),
    ],
)
def test_a_rejected_operation_can_be_tried_again(pair, wrong, right):
    cell = f"{right}\ntime.sleep(0.2 * rank)\ntry: {wrong}\nexcept (RuntimeError, ValueError): {right}\nt[0].item()"
    result = pair.run(cell, timeout=PATIENCE)
    assert result.results == {0: "2.0", 1: "2.0"} and not result.report.pool
    assert_works(pair)


def test_a_long_time_out_is_shown_and_is_no_hang(pair):
    cell = "if rank == 0: dist.all_reduce(t, async_op=True).wait(timedelta(minutes=30))"
    report = failure_of(pair, cell, timeout=2).report
    assert (report.kind, report.blame, report.ranks[0].state) == ("timeout", [1], "waiting")
    assert_works(pair)


def test_nobody_sits_out_a_time_out_after_an_error(pair):
    cell = "assert rank == 0\ndist.all_reduce(t, async_op=True).wait(timedelta(minutes=30))"
    assert failure_of(pair, cell).report.blame == [1]
    assert_works(pair)


def test_tensors_whose_layouts_differ_are_not_reduced(nccl_pool):
    session = nccl_pool(2)
    session.run(PRELUDE + "t = ones(2, 3, 2, 2).to(memory_format=torch.channels_last)\ndist.all_reduce(t)")
    assert failure_of(session, "dist.all_reduce(t.contiguous() if rank else t)").report.kind == "mismatch"
    scatter = "dist.scatter(ones(2, 2), None if rank else list(ones(2, 4).chunk(2, dim=1)))"
    assert "not contiguous" in str(failure_of(session, scatter))


def test_functional_collectives_give_what_torch_gives_and_pair_up_with_it(pair):
    pair.run(functional.AS_THROUGH_THE_DISPATCHER, timeout=PATIENCE)
