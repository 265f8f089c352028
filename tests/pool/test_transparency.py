"""Rejected operations, a call's own time-out, layouts and splits: as under torchrun, but for wrong values."""

import contextlib
import inspect
import itertools
import pickle
import subprocess
import sys

import pytest
import torch.distributed as dist

from support import PATIENCE
from support.faults import PRELUDE, assert_works, failure_of

SET_UP = """
from datetime import timedelta
def raises(call, *arguments, **named):
    try:
        call(*arguments, **named)
    except RuntimeError:
        return
    raise AssertionError("it did not raise")
t, short, long = ones(2), timedelta(seconds=1.5), timedelta(minutes=30)
"""

# Each has the call that is rejected, and the one that works. Ranks 0 and 1 exchange the messages.
RETRIES = {
    "a send": ("dist.send(ones(2, 2)[:, 0], 1 - rank)", "dist.recv(t, 0) if rank else dist.send(t, 1)"),
    "a send of another size": ("dist.send(ones(9, 2)[:, 0], 1 - rank)", "dist.recv(t, 0) if rank else dist.send(t, 1)"),
    "a receive from any rank": ("dist.recv(ones(2, 2)[:, 0])", "dist.send(t, 0) if rank else dist.recv(t)"),
    "a root": ("dist.broadcast(t, group_src=9)", "dist.broadcast(t, 0)"),
    "a list": ("dist.all_gather([ones(3)] * 3, ones(5))", "dist.all_gather([ones(2) for _ in range(3)], t)"),
    "a size": ("dist.reduce_scatter_tensor(t, ones(9))", "dist.reduce_scatter_tensor(t, ones(6))"),
    "a sparse tensor": ("dist.broadcast(t.to_sparse(), 0)", "dist.broadcast(t, 0)"),
}


@pytest.fixture
def session(warm_pool):
    session = warm_pool(3)
    session.run(PRELUDE + SET_UP)
    return session


def assert_healthy(session, cell):
    report = session.run(cell, timeout=PATIENCE).report
    assert report.kind == "ok"
    assert_works(session)
    return report


@pytest.mark.parametrize("late", [0, 1])
@pytest.mark.parametrize("name", RETRIES)
def test_a_rejected_operation_can_be_tried_again(session, name, late):
    wrong, right = RETRIES[name]
    takes_part = "rank < 2" if "recv" in right else "True"
    cell = f"time.sleep(0.2 * (rank == {late}))\nif rank == 0: raises(lambda: {wrong})\nif {takes_part}: {right}"
    assert assert_healthy(session, cell).pool == []


def test_every_rank_can_make_the_same_mistake_and_go_on_with_another_operation(session):
    cell = "t = ones(2)\ntime.sleep(0.2 * rank)\nraises(dist.broadcast, t.to_sparse(), 0)\ndist.all_reduce(t)"
    assert assert_healthy(session, cell + "\nassert t[0] == 3").pool == []


@pytest.mark.parametrize("late", [0, 1])
def test_the_second_try_is_compared_too(session, late):
    cell = f"""
time.sleep(0.2 * (rank == {late}))
if rank == 0:
    raises(dist.send, ones(2, 2)[:, 0], 1)
    dist.send(ones(1), 1)
if rank == 1:
    dist.recv(t, 0)"""
    assert failure_of(session, cell).report.kind == "mismatch"
    assert_works(session)


AS_IF_ON_THREE_HOSTS = """
import dataclasses, gc
guard = next(each for each in gc.get_objects() if type(each).__name__ == "Guard" and hasattr(each, "journal"))
guard.plan = dataclasses.replace(guard.plan, hosts=(0, 1, 2))
service = (guard.plan, guard._services, guard._scratch)
"""
SERVICE = "import pickle, sys; from nbdist._host.ledger import main; main(*pickle.load(sys.stdin.buffer))"
PREDICTABLE = """
for _ in range(12):
    dist.all_reduce(t := ones(2))
    if rank < 2:
        dist.recv(t, 0) if rank else dist.send(t, 1)
"""


@pytest.fixture
def on_three_hosts(pool):
    """Ranks that take each other for remote, each with the ledger's service that its host would have."""
    session = pool(3)
    session.run(PRELUDE + SET_UP + AS_IF_ON_THREE_HOSTS)
    with contextlib.ExitStack() as stack:
        for arguments in session.pull("service"):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", SERVICE], stdin=subprocess.PIPE))
            stack.callback(process.kill)
            pickle.dump(arguments, process.stdin)
            process.stdin.flush()
        failure_of(session, "assert rank\ndist.barrier()")  # the new groups take the other ledger
        session.run("assert type(guard.groups[dist.group.WORLD].channel.ledger).__name__ == 'PredictingLedger'")
        yield session


def test_retries_and_splits_are_compared_across_hosts_too(on_three_hosts):
    session = on_three_hosts
    for name, late in itertools.product(RETRIES, [0, 1]):
        session.run(PREDICTABLE if late else "")
        test_a_rejected_operation_can_be_tried_again(session, name, late)
    session.run(PREDICTABLE)
    test_every_rank_can_make_the_same_mistake_and_go_on_with_another_operation(session)
    assert_healthy(session, "dist.all_to_all_single(ones(6), ones(3 * (rank + 1)), [1, 2, 3], [rank + 1] * 3)")
    cell = "n = 2 if rank == last else 1\ndist.all_to_all_single(ones(3), ones(3 * n), [1] * 3, [n] * 3)"
    report = failure_of(session, cell).report
    assert (report.kind, report.blame) == ("mismatch", [2])


TIMED = {
    "a collective": "dist.all_reduce(t, async_op=True).wait({})",
    "a message": "dist.irecv(t, 2).wait({})",
    "a message from any rank": "dist.irecv(t).wait({})",
    "a monitored barrier": "dist.monitored_barrier(timeout={})",
    "a monitored barrier for all": "dist.monitored_barrier(timeout={}, wait_all_ranks=True)",
}
if "timeout" in inspect.signature(dist.barrier).parameters:
    TIMED["a barrier"] = "dist.barrier(timeout={})"


@pytest.mark.parametrize("name", TIMED)
def test_a_time_out_that_is_caught_is_no_hang(session, name):
    report = session.run(f"if rank == 0: raises(lambda: {TIMED[name].format('short')})", timeout=PATIENCE).report
    assert report.kind == "ok"
    if "unmatched" in "".join(report.pool):
        session.run("if rank: dist.all_reduce(t)")
    assert_works(session)


@pytest.mark.parametrize("name", TIMED)
def test_a_long_time_out_is_shown_and_can_be_stopped(session, name):
    report = failure_of(session, f"if rank == 0: {TIMED[name].format('long')}", timeout=1.5).report
    assert (report.kind, report.ranks[0].state) == ("timeout", "waiting") and 2 in report.blame
    assert_works(session)


@pytest.mark.parametrize("name", TIMED)
def test_nobody_sits_out_a_time_out_after_an_error(session, name):
    report = failure_of(session, f"assert rank == 0\n{TIMED[name].format('long')}").report
    assert (report.kind, report.blame, report.ranks[0].state) == ("error", [1, 2], "waiting")
    assert_works(session)


@pytest.mark.parametrize("wait_all", [False, True])
def test_the_ranks_that_came_to_a_monitored_barrier_learn_of_its_time_out(session, wait_all):
    assert_healthy(session, f"if rank != 1: raises(dist.monitored_barrier, timeout=short, wait_all_ranks={wait_all})")


@pytest.mark.parametrize(
    ("cell", "blame"),
    [
        ("if rank: dist.monitored_barrier(timeout=short)", [0]),  # gloo keeps the time on rank 0 alone
        ("if rank < 2: dist.monitored_barrier(wait_all_ranks=True)", [2]),
        ("if rank < 2: dist.all_reduce(t, async_op=True).wait(*[long] * rank)", [2]),
    ],
)
def test_a_wait_that_no_time_out_ends_is_still_a_hang(session, cell, blame):
    report = failure_of(session, cell).report
    assert (report.kind, report.blame) == ("missing", blame)
    assert_works(session)


LAYOUTS = """
def laid_out(values, layout):
    tensor = {
        "contiguous": lambda rows, columns: torch.empty(rows, columns),
        "transposed": lambda rows, columns: torch.empty(columns, rows).t(),
        "with gaps": lambda rows, columns: torch.empty(rows, 2 * columns)[:, ::2],
        "transposed, with gaps": lambda rows, columns: torch.empty(columns, 2 * rows).t()[::2],
    }[layout](*values.shape)
    return tensor.copy_(values)
values = torch.arange(24.0).view(6, 4)
def coalesced(share, whole):
    with dist._coalescing_manager():
        dist.reduce_scatter_tensor(share, whole)
        dist.reduce_scatter_tensor(ones(1), ones(3))
def listed(share, whole):
    dist.reduce_scatter(share, list(whole.chunk(3)))
"""


@pytest.mark.parametrize("call", ["dist.reduce_scatter_tensor", "coalesced", "listed"])
def test_reduce_scatter_is_right_or_refused_in_any_layout(session, call):
    session.run(LAYOUTS)
    for odd, everywhere in itertools.product(["transposed", "with gaps", "transposed, with gaps"], [True, False]):
        cell = f"""
{call}(share := torch.zeros(2, 4), laid_out(values, {odd!r} if {everywhere} or rank == 1 else "contiguous"))
assert torch.equal(share, 3 * values.chunk(3)[rank]), "wrong" """
        if odd == "with gaps" or (everywhere and call != "listed"):
            session.run(cell, timeout=PATIENCE)
        else:
            report = failure_of(session, cell).report
            assert "contiguous" in report.summary + "".join(report.advice)
