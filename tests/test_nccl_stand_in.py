"""The guard's NCCL path, on a CPU backend that behaves as NCCL does."""

import shlex
import sys
from pathlib import Path

import pytest

from support import faults, wait_until


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-in")
    (folder / "sitecustomize.py").write_text("from support import nccl_stand_in\nnccl_stand_in.install()\n")
    path = shlex.quote(f"{folder}:{Path(__file__).parent}")
    script = folder / "python"
    script.write_text(f'#!/bin/sh\nOMP_NUM_THREADS=1 PYTHONPATH={path} exec {shlex.quote(sys.executable)} "$@"\n')
    script.chmod(0o755)
    return str(script)


@pytest.fixture
def session(warm_pool, python):
    session = warm_pool(2, python=python)
    session.run(faults.PRELUDE + "dist.all_reduce(ones(1))")
    return session


@faults.every_fault
def test_fault(session, fault):
    faults.check_fault(session, fault)


def test_a_cell_whose_operation_is_still_on_the_device_counts_as_waiting(session, tmp_path):
    session.push(gate=str(tmp_path / "gate"))
    session.submit(
        "t = ones(1)\nwhile rank and not os.path.exists(gate): time.sleep(0.01)\ndist.all_reduce(t)\nprint('returned')"
    )
    wait_until(lambda: [row.state for row in session.status()] == ["waiting", "running"])
    (tmp_path / "gate").touch()
    assert session.wait().stdout == {0: "returned\n", 1: "returned\n"}
    assert session.run("t.item()").results == {0: "2.0", 1: "2.0"}


def test_the_stop_button_reaches_a_rank_that_is_blocked_in_item(session):
    session.submit("t = ones(1)\nif rank: time.sleep(600)\ndist.all_reduce(t)\nt.item()")
    wait_until(lambda: session.status()[0].state == "waiting")
    session.interrupt()
    assert session.last_report.kind == "interrupted"
    assert "its result is invalid" in " ".join(session.last_report.pool)
    faults.assert_works(session)


def test_an_optimizer_step_is_held_until_the_peers_have_posted(session):
    session.run("weight = nn.Parameter(ones(2))\nweight.grad = ones(2)\noptimizer = torch.optim.SGD([weight], 0.5)")
    error = faults.failure_of(session, "if rank == 0:\n    dist.all_reduce(weight.grad)\n    optimizer.step()")
    assert error.report.kind == "missing"
    assert session.run("weight.tolist()").results == {0: "[1.0, 1.0]", 1: "[1.0, 1.0]"}


def test_a_step_behind_two_reductions_is_held_and_the_weights_are_not_called_suspect(session):
    session.run("weight = nn.Parameter(ones(2))\nweight.grad = ones(2)\noptimizer = torch.optim.SGD([weight], 0.5)")
    cell = "works = [dist.all_reduce(weight.grad, async_op=True) for _ in range(2 - rank)]\n"
    error = faults.failure_of(session, cell + "[work.wait() for work in works]\nif rank == 0: optimizer.step()")
    assert (error.report.kind, "suspect" in str(error)) == ("missing", False)


@pytest.mark.parametrize(
    ("other", "kind"), [("pass", "missing"), ("dist.broadcast(ones(1), 0)", "mismatch"), ("1 / 0", "error")]
)
def test_a_fault_on_a_side_stream_ends_the_cell(session, other, kind):
    session.run("from support import nccl_stand_in\nnccl_stand_in.current_stream = 'side'")
    try:
        cell = f"if rank:\n    time.sleep(0.5)\n    {other}\nelse:\n    dist.all_reduce(t := ones(1))\n    t.item()"
        assert faults.failure_of(session, cell).report.kind == kind
    finally:
        session.run("nccl_stand_in.current_stream = 'main'")
    faults.assert_works(session)


def test_what_was_computed_after_an_abort_is_named_invalid(session):
    error = faults.failure_of(session, "if rank == 0:\n    dist.broadcast(x := ones(1), 1)\n    best = x.item()")
    assert "its result is invalid" in str(error)


def test_what_only_gpus_reach_also_runs_on_plain_gloo(pool):
    session = pool(2)
    cell = """
import gc
from nbdist._worker.guard import groups, staging, transports
(group,) = [found for found in gc.get_objects() if type(found) is groups.Group]
group.nccl = transports.Nccl()
dist.barrier()
outputs = [torch.zeros(2), torch.zeros(4)]
gather = staging.OPERATORS["allgather_into_tensor_coalesced_"]
dist.Work.unbox(gather(None, group, (outputs, [torch.tensor([rank + 1.0]), torch.ones(2) * rank]))).wait()
group.connected, torch.cat(outputs).tolist()"""
    assert session.run(cell).results[1] == "({None}, [1.0, 2.0, 0.0, 0.0, 1.0, 1.0])"
