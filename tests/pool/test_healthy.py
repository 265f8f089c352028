"""Work that looks like a hang, and is none. Both cores are kept busy meanwhile."""

import os

import psutil
import pytest

import nbdist
from support import PATIENCE, busy_cores, wait_until
from support.faults import PRELUDE, assert_works

# A sleep here is the workload: long enough for the kernel to have looked at the ranks several times.
CELLS = {
    "a slow rank": "time.sleep(2 * (rank == 0))\ndist.barrier()",
    "a rank that holds the GIL": "import ctypes\nassert rank or not ctypes.PyDLL(None).sleep(4)\ndist.barrier()",
    "a slow subgroup": "pair = dist.new_group([0, 1])\nif rank < 2:\n    time.sleep(2 * rank)\n    dist.barrier(pair)",
    "a late new_group": "time.sleep(2 * (rank == 0))\ndist.barrier(dist.new_group())",
    "async work left by a finished rank": "time.sleep(rank)\nwork = dist.all_reduce(ones(1), async_op=True)\n"
    "if rank: work.wait()",
    "a timer answers": "import threading\nthreading.Timer(2, dist.barrier).start() if rank == 0 else dist.barrier()",
    "an executor answers": """
from concurrent.futures import ThreadPoolExecutor
executor = ThreadPoolExecutor(1)
executor.submit(lambda: (time.sleep(2), dist.barrier())) if rank == 0 else dist.barrier()""",
    "a job that is queued on a ThreadPool answers": """
from multiprocessing.pool import ThreadPool
if rank == 0:
    workers = ThreadPool(1)
    workers.apply_async(time.sleep, (2,))
    workers.apply_async(dist.barrier)
    workers.close()
else:
    dist.barrier()""",
    "a task answers": """
import asyncio
async def later():
    await asyncio.sleep(2)
    dist.barrier()
task = asyncio.ensure_future(later()) if rank == 0 else dist.barrier()""",
    "a thread breaks a receive cycle": """
import threading
sender = threading.Timer(2, dist.send, [ones(1), (rank + 1) % world_size])
sender.start()
dist.recv(ones(1), (rank - 1) % world_size)
sender.join()""",
    "any source": "if rank == 0: [dist.recv(ones(1)) for _ in range(2)]\n"
    "else: time.sleep(2 * rank - 2); dist.send(ones(1), 0)",
    "tags out of order": """
if rank == 0:
    works = [dist.isend(ones(tag), 1, tag=tag) for tag in (1, 2)]
    [work.wait() for work in works]
if rank == 1:
    for tag in (2, 1):
        time.sleep(1)
        dist.recv(ones(tag), 0, tag=tag)""",
    "uneven batches under join": """
model = DDP(nn.Linear(2, 1))
with model.join():
    for _ in range(2 + rank):
        model(ones(1, 2)).sum().backward()""",
    "no_sync, unused parameters and a hook": """
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
net = nn.Linear(2, 1)
net.spare = nn.Parameter(ones(1))
model = DDP(net, find_unused_parameters=True)
model.register_comm_hook(None, default_hooks.allreduce_hook)
with model.no_sync():
    for _ in range(rank):
        model(ones(1, 2)).sum().backward()
model(ones(1, 2)).sum().backward()""",
    "shapes differ, counts agree": "dist.all_reduce(ones(2, 3) if rank else ones(6))",
    "uneven all_to_all": "dist.all_to_all_single(ones(6), ones(3 * (rank + 1)), [1, 2, 3], [rank + 1] * 3)",
    "objects of uneven size": """
dist.all_gather_object([None] * 3, "x" * 100 * rank)
dist.gather_object("x" * rank, [None] * 3 if rank == 0 else None)
dist.scatter_object_list([None], ["", "x", "x" * 99] if rank == 0 else None)
dist.broadcast_object_list([rank * "x"], src=2)""",
    "every collective": """
dist.reduce(ones(2), 1)
dist.gather(ones(2), [ones(2) for _ in range(3)] if rank == 0 else None)
dist.scatter(ones(2), [ones(2) for _ in range(3)] if rank == 0 else None)
dist.all_gather_into_tensor(ones(6), ones(2))
dist.reduce_scatter_tensor(share := ones(2), ones(6))
dist.reduce_scatter(ones(2), [ones(2) for _ in range(3)])
dist.monitored_barrier()
dist.all_reduce(torch.eye(3).to_sparse() if rank else torch.ones(3, 3).to_sparse())
assert share.tolist() == [3, 3]""",
    "a caught error": "try:\n    dist.broadcast(ones(1), 99)\nexcept Exception:\n    pass\ndist.barrier()",
    "a wait with its own time-out": """
from datetime import timedelta
if rank == 0:
    work = dist.all_reduce(ones(1), async_op=True)
    try:
        work.wait(timedelta(seconds=1))
    except RuntimeError:
        work.wait()
else:
    time.sleep(2)
    dist.all_reduce(ones(1))""",
    "a short group time-out": """
from datetime import timedelta
group = dist.new_group(timeout=timedelta(seconds=1))
time.sleep(2 * (rank == 0))
dist.barrier(group)""",
}


@pytest.fixture(scope="module", autouse=True)
def _load():
    """Under pytest-xdist the other workers are the load."""
    with busy_cores(0 if os.environ.get("PYTEST_XDIST_WORKER") else 2):
        yield


@pytest.fixture
def session(warm_pool):
    session = warm_pool(3)
    session.run(PRELUDE)
    return session


@pytest.mark.parametrize("name", CELLS)
def test_cell_is_not_stopped(session, name):
    assert session.run(CELLS[name], timeout=PATIENCE).report.kind == "ok"
    assert_works(session)


def test_unmatched_asynchronous_work_gets_a_warning_and_pairs_later(session):
    report = session.run("t = ones(1)\nwork = dist.all_reduce(t, async_op=True)", ranks=0).report
    assert "left an asynchronous all_reduce" in report.pool[0]
    session.run("work.wait() if rank == 0 else dist.all_reduce(t := ones(1))\nassert t.item() == 3")


def test_a_rank_that_is_stopped_and_continued_loses_nothing(session):
    session.submit("if rank == 0: os.kill(os.getpid(), signal.SIGSTOP)\ndist.barrier()")
    row = wait_until(lambda: next((row for row in session.status() if row.state == "stopped"), None))
    psutil.Process(row.pid).resume()
    assert session.wait().report.kind == "ok"


OWN_THREAD = """
import os, sys, threading, time
sys.setswitchinterval(1e-6)
threads = set()
class Local:
    def __del__(self): threads.add(threading.current_thread().name)
def work(depth):
    local = Local()
    return work(depth - 1) if depth else time.sleep(0.0001)
while not os.path.exists(gate): work(20)
"""


def test_looking_at_a_rank_never_destroys_its_objects_on_another_thread(pool, tmp_path):
    session = pool(2)
    session.push(gate=str(tmp_path / "x"))
    session.submit(OWN_THREAD)
    for _ in range(100):
        session.stacks()
    (tmp_path / "x").touch()
    session.wait()
    assert session.pull("threads") == [{"MainThread"}] * 2


def test_a_hang_is_explained_among_more_messages_than_the_journal_keeps_of_forgotten_ones(pool):
    session = pool(2)
    cell = """
works = [dist.irecv(torch.ones(1), 1, tag=int(n > 0)) for n in range(5000)] if rank == 0 else []
for work in works[:1]:
    work.wait()"""
    with pytest.raises(nbdist.HangError) as caught:
        session.run(cell, timeout=PATIENCE)
    assert (caught.value.report.kind, caught.value.report.blame) == ("missing", [1])


def test_sends_whose_work_is_dropped_do_not_pin_their_tensors_for_good(pool):
    pool(2).run(
        """
import weakref
alive = weakref.WeakValueDictionary()
for n in range(9000):
    alive[n] = tensor = torch.ones(1)
    dist.recv(tensor, 0) if rank else dist.isend(tensor, 1)
    if n % 100 == 99:
        dist.barrier()
assert len(alive) <= 4100, len(alive)""",
        timeout=PATIENCE,
    )
