"""Child processes, callbacks, time-outs, stores and RPC behave on a rank as they do under torchrun."""

import pytest

import nbdist
from support import PATIENCE
from support.faults import PRELUDE, assert_destroyed_groups_are_freed, assert_works, failure_of
from support.nodes import Nodes


@pytest.fixture
def session(warm_pool, tmp_path):
    session = warm_pool(2)
    session.push(folder=str(tmp_path))
    session.run(PRELUDE)
    return session


_CHILDREN = """
import multiprocessing
def child(answers):
    os.environ["MASTER_PORT"] = port
    dist = torch.distributed
    {before}
    dist.init_process_group("gloo", {url}, rank=rank, world_size=2)
    dist.all_reduce(total := torch.tensor([rank + 10]), group=dist.new_group())
    dist.destroy_process_group()
    answers.put(total.item())
context = multiprocessing.get_context({method!r})
answers = context.SimpleQueue()
process = context.Process(target=child, args=(answers,))
process.start()
process.join()
assert process.exitcode == 0
answers.get()
"""


@pytest.mark.parametrize(
    ("method", "url", "before"),
    [
        ("fork", "'env://'", "dist.destroy_process_group()"),
        ("fork", "f'file://{folder}/store'", ""),
        ("spawn", "f'tcp://127.0.0.1:{port}'", ""),
    ],
)
def test_children_make_a_group_of_their_own(session, tmp_path, method, url, before):
    with Nodes(tmp_path) as nodes:
        session.push(port=nodes.port())
        result = session.run(_CHILDREN.format(method=method, url=url, before=before), timeout=PATIENCE)
    assert result.results == {0: "21", 1: "21"}
    assert_works(session)


def test_children_that_find_their_port_taken_get_the_advice_for_mp_spawn(session):
    cell = """
import socket
taken = socket.create_server(("", 0))
def main(child):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{taken.getsockname()[1]}", rank=child, world_size=1)
torch.multiprocessing.start_processes(main, start_method="fork")"""
    assert "once per rank" in str(failure_of(session, cell, ranks=0))


def test_a_fork_cannot_make_a_subgroup_of_the_pool(session):
    cell = "torch.multiprocessing.start_processes(lambda _: dist.new_group(), start_method='fork')"
    assert "a child process, such as a DataLoader worker, cannot" in str(failure_of(session, cell))
    assert_works(session)


def test_a_destroyed_group_gives_back_its_sockets(session):
    assert_destroyed_groups_are_freed(session)


_LATE = """
import asyncio, concurrent.futures as futures, _thread
def send(*_): dist.send(ones(1), 1)
def send_late(*_): time.sleep(1); send()
"""


@pytest.mark.parametrize(
    "cell",
    [
        "workers = futures.ThreadPoolExecutor(1); workers.submit(time.sleep, 0.7); workers.submit(send)",
        "workers = futures.ProcessPoolExecutor(1); workers.submit(time.sleep, 1).add_done_callback(send)",
        "asyncio.ensure_future(asyncio.sleep(1)).add_done_callback(send)",
        "asyncio.get_running_loop().call_later(0.05, send_late)",
        "signal.signal(signal.SIGALRM, send); signal.alarm(1)",
        "signal.signal(signal.SIGALRM, send_late); signal.setitimer(signal.ITIMER_REAL, 0.05)",
        "_thread.start_new_thread(send_late, ())",
    ],
)
def test_a_rank_that_will_still_send_has_not_finished(session, cell):
    result = session.run(f"{_LATE}if rank == 0: {cell}\nelse: dist.recv(got := torch.zeros(1), 0)", timeout=PATIENCE)
    assert (result.report.kind, session.pull("got", 1).item()) == ("ok", 1)


def test_idle_pools_and_a_cancelled_alarm_hide_no_hang(session):
    cell = """
pools = futures.ThreadPoolExecutor(1), futures.ProcessPoolExecutor(1)
for each in pools: each.submit(abs, 1).add_done_callback(repr)
signal.signal(signal.SIGALRM, send); signal.alarm(60); signal.alarm(0)
if rank == 1: dist.recv(ones(1), 0)"""
    assert failure_of(session, _LATE + cell).report.kind == "missing"


def test_without_the_guard_a_groups_time_out_holds_also_on_a_replaced_rank(pool):
    session = pool(2, guard=False)
    session.run(
        "from datetime import timedelta\ndist.init_process_group('gloo', timeout=timedelta(seconds=0.6))\n"
        "group = dist.new_group(timeout=timedelta(seconds=0.5))"
    )
    alone = "dist.all_reduce(torch.ones(1), group={})"
    assert "500ms" in str(failure_of(session, alone.format("group"), ranks=0))
    assert "600ms" in str(failure_of(session, alone.format(None), ranks=0))
    session.restart(1)
    assert "600ms" in str(failure_of(session, alone.format(None), ranks=1))
    by_name = "list(dist.distributed_c10d._world.pg_map)[-1]"
    assert "500ms" in str(failure_of(session, alone.format(by_name), ranks=1))


def test_a_replaced_rank_shares_the_stores_of_the_survivors(pool):
    session = pool(2)
    stores = """
c10d = dist.distributed_c10d
stores = [c10d._get_default_store(), *map(c10d._get_process_group_store, list(c10d._world.pg_map)[1:])]
stores += [group.get_group_store() for group in c10d._world.pg_map]
"""
    session.run("dist.new_group()" + stores + "held = stores[0]\ncounts = [s.add('count', 1) for s in stores]")
    failure_of(session, "import os\nos._exit(1)", ranks=1)
    session.run("held.set('key', 'value')", ranks=0)
    session.run("dist.new_group(use_local_synchronization=True)" + stores + "for s in stores: s.add('count', 1)")
    result = session.run("stores[0].check(['key']), [s.add('count', 0) for s in stores]")
    assert result.results == dict.fromkeys((0, 1), "(True, [8, 8, 4, 8, 8, 4])")
    session.restart()
    assert session.run(stores + "stores[0].check(['key'])").results == {0: "False", 1: "False"}


_RPC = """
from torch.distributed import rpc
rpc.init_rpc(f"worker{rank}")
if rank == 0:
    held = rpc.remote("worker1", torch.add, (torch.ones(1), 3))
    print(held.to_here().item())
"""


def test_rpc_with_an_rref_runs_again_also_after_a_rank_was_replaced(pool):
    session = pool(2)
    for run in range(3):
        if run == 2:
            session.restart(1)
        assert session.run(_RPC + "rpc.shutdown()", timeout=30).stdout[0] == "4.0\n"
    with pytest.raises(nbdist.RankError, match="only the owner of an RRef"):
        session.run(_RPC + "    held.rpc_sync().sum()", timeout=30)
