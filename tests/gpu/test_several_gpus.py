"""Every kind of fault through NCCL."""

import pytest

from support import faults, wait_until


@pytest.fixture
def session(gpu_pool, gpus):
    size = min(max(gpus, 2), 4)
    session = gpu_pool(size, range(size))
    session.run(faults.PRELUDE + "dist.all_reduce(ones(1))")
    assert "nccl" in session.description
    return session


@faults.every_fault
def test_fault(session, fault):
    faults.check_fault(session, fault)


def test_a_hang_before_the_communicator_exists(session):
    session.restart()
    faults.check_fault(session, next(fault for fault in faults.FAULTS if fault.name == "lone all_reduce, then read"))


def test_uneven_all_gather_is_allowed(session):
    session.run("parts = [ones(r + 1) for r in range(world_size)]\ndist.all_gather(parts, ones(rank + 1) * rank)")
    assert session.run("parts[1].tolist()").results[0] == "[1.0, 1.0]"


def test_the_stop_button_reaches_a_rank_that_is_blocked_in_item(session):
    session.submit("t = ones(1)\nif rank: time.sleep(600)\ndist.all_reduce(t)\nt.item()")
    wait_until(lambda: session.status()[0].state == "waiting")
    session.interrupt()
    assert session.last_report.kind == "interrupted"
    faults.assert_works(session)
