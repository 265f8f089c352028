"""A rank that holds the GIL gives no snapshot. Behind an unmatched operation it still gets its verdict."""

import pytest

from support import PATIENCE
from support.faults import PRELUDE, assert_works, failure_of
from support.scripts import write

SET_UP = """
import ctypes
with_the_gil = ctypes.PyDLL(None)
other = dist.new_group()
for group in (None, other):
    dist.all_reduce(t := ones(1), group=group)
"""
BLOCK = "with_the_gil.cudaDeviceSynchronize()"


@pytest.fixture
def pair(nccl_pool):
    session = nccl_pool(2)
    session.run(PRELUDE + SET_UP, timeout=PATIENCE)
    return session


@pytest.mark.parametrize(
    ("ours", "theirs", "kind"),
    [
        ("for _ in range(3): dist.all_reduce(t, async_op=True).wait()", "pass", "missing"),
        ("dist.all_reduce(t)", "dist.barrier()", "mismatch"),
        (
            "dist.all_reduce(t); dist.all_reduce(t, group=other)",
            "dist.all_reduce(t, group=other); dist.all_reduce(t)",
            "deadlock",
        ),
    ],
)
def test_a_cell_ends_with_its_verdict(pair, ours, theirs, kind):
    error = failure_of(pair, f"if rank:\n    {theirs}\nelse:\n    {ours}\n    {BLOCK}")
    assert error.report.kind == kind and "all_reduce #" in str(error)
    if kind == "missing":
        assert error.report.blame == [1] and "%dist_restart 0" in str(error)
    pair.restart(0)
    assert_works(pair, lost=[0])


def test_a_healthy_rank_may_hold_it_for_long(pair):
    cell = """
work = None if rank else dist.all_reduce(ones(1), group=other, async_op=True)
if rank: time.sleep(2.5)
dist.all_reduce(t)
if not rank: with_the_gil.system(b"sleep 5")
t.item()"""
    assert pair.run(cell, timeout=PATIENCE).results == {0: "4.0", 1: "4.0"}
    pair.run("dist.all_reduce(ones(1), group=other) if rank else work.wait()", timeout=PATIENCE)


def test_a_script_ends(gpu_job, tmp_path):
    write(
        tmp_path,
        """
        import ctypes
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl")
        for _ in range(2 - rank):
            dist.all_reduce(torch.ones(1, device="cuda"))
        ctypes.PyDLL(None).cudaDeviceSynchronize()
        """,
    )
    job = gpu_job(2, "job.py")
    assert job.returncode == 1 and "rank 0 waits in all_reduce #2 for rank 1" in job.stderr, job.stderr


def test_numpy_waits_without_it(nccl_pool):
    session = nccl_pool(2)
    session.restart()  # a rank that has used the compiler has lost the patch
    session.run(PRELUDE + "dist.all_reduce(t := ones(1))\nbest = None", timeout=PATIENCE)
    error = failure_of(session, "if rank == 0:\n    dist.all_reduce(t)\n    best = t.numpy(force=True)")
    assert error.report.kind == "missing" and "%dist_restart" not in str(error)
    assert session.pull("best") == [None, None]
