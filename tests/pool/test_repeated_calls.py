"""The guard describes a repeated call once, lets plain calls skip the dispatcher, and waits in torch's own call."""

import pytest

from support import functional
from support.faults import PRELUDE, assert_works, failure_of


@pytest.fixture
def session(warm_pool):
    session = warm_pool(2)
    session.run(PRELUDE + "F, name = torch.ops._c10d_functional, dist.group.WORLD.group_name")
    return session


@pytest.mark.parametrize(
    "call",
    [
        "dist.all_reduce(torch.ones(2 + odd))",
        "dist.all_reduce(torch.ones(2, dtype=torch.int32 if odd else torch.float32))",
        "dist.all_reduce(torch.ones(2), dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM)",
        "dist.all_reduce(torch.ones(2, 2).t() if odd else torch.ones(2, 2))",
        "dist.broadcast(torch.ones(2), int(odd))",
        "dist.all_gather_into_tensor(torch.ones(4 + 2 * odd), torch.ones(2 + odd))",
        "dist.reduce_scatter_tensor(torch.ones(2), torch.ones(4), dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM)",
        "dist.all_to_all_single(torch.ones(4), torch.ones(4), [2, 2], [1, 3] if odd else [2, 2])",
        "F.wait_tensor(F.all_reduce(torch.ones(2), 'max' if odd else 'sum', name))",
        "F.wait_tensor(F.all_gather_into_tensor(torch.ones(2 + odd), 2, name))",
        "dist.recv(torch.ones(2 + odd), 0) if rank else dist.send(torch.ones(2), 1)",
    ],
)
def test_a_line_that_has_agreed_many_times_is_still_compared(session, call):
    cell = f"for step in range(6):\n    odd = step == 5 and rank == 1\n    {call}\n    dist.barrier()"
    assert failure_of(session, cell).report.kind == "mismatch"
    assert session.pull("step") == [5, 5]


def test_one_line_reaches_each_peer_and_tag_that_it_names(session):
    cell = """
got = []
for tag in (0, 1, 0):
    for source in (0, 1):
        t = torch.tensor([10.0 * rank + tag])
        dist.send(t, 1 - rank, tag=tag) if rank == source else dist.recv(t, source, tag=tag)
        got.append(t.item())"""
    session.run(cell)
    assert session.pull("got") == [[0, 10, 1, 11, 0, 10]] * 2


def test_a_message_that_comes_late_is_waited_for_to_its_end(session):
    cell = """
t = torch.full((100_000,), float(rank))
for late in (0, 1):
    if rank == late:
        time.sleep(0.3)  # so that the peer's wait is woken, and goes on
    dist.recv(t, 0) if rank else dist.send(t + late + 1, 1)
    assert not rank or t.unique().tolist() == [late + 1]"""
    session.run(cell)


def test_a_handler_that_raises_in_a_wait_loses_no_message(session):
    cell = """
import signal
def ring(*_):
    raise TimeoutError
t = torch.full((4,), float(rank))
if rank:
    work = dist.irecv(t, 0)
    signal.signal(signal.SIGALRM, ring)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        work.wait()
    except TimeoutError:
        dist.barrier()
        work.wait()
else:
    dist.barrier()
    dist.send(t + 7, 1)"""
    session.run(cell)
    assert session.pull("t.tolist()") == [[0] * 4, [7] * 4]


def test_a_rank_is_freed_when_its_peer_dies_in_the_middle_of_a_message(pool):
    session = pool(2)
    session.run(PRELUDE + "import os, threading\nmine = 'yes'\nt = torch.full((50_000_000,), float(rank))")
    cell = """
if rank:
    work = dist.isend(t, 0)
    dist.recv(torch.ones(1), 0, tag=1)
    os._exit(1)
def tell_when_it_has_begun():
    while not t[0]:
        pass
    dist.send(torch.ones(1), 1, tag=1)
threading.Thread(target=tell_when_it_has_begun).start()
dist.recv(t, 1)
dist.barrier()"""
    report = failure_of(session, cell).report
    assert (report.kind, report.blame) == ("died", [1])
    session.run(PRELUDE)
    assert_works(session)
    assert session.pull("mine", 0) == "yes"


def test_an_operation_that_the_compiler_will_wait_for_is_registered(session):
    cell = """
import torch.distributed._functional_collectives as funcol
earlier = torch._C._distributed_c10d._get_work_registry_size()
with funcol.allow_inflight_collective_as_graph_input_ctx():
    dist.all_reduce(t := torch.ones(2), async_op=True)
    assert torch._C._distributed_c10d._get_work_registry_size() == earlier + 1
    assert torch.ops._c10d_functional.wait_tensor(t).tolist() == [2, 2]"""
    session.run(cell)


def test_functional_collectives_give_what_torch_gives_and_pair_up_with_it(session):
    session.run(functional.AS_THROUGH_THE_DISPATCHER)
