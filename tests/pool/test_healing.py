import dataclasses

import psutil
import pytest

import nbdist
from support import faults, wait_until
from support.faults import PRELUDE, assert_works, failure_of
from support.notebook import Notebook


@pytest.fixture
def session(warm_pool):
    session = warm_pool(3)
    session.run(PRELUDE)
    return session


def states(session):
    return [row.state for row in session.status()]


def stop(session):
    session.interrupt()
    with pytest.raises(nbdist.Interrupted) as caught:
        session.wait()
    return caught.value.report


def test_an_error_that_strands_nobody_rebuilds_nothing(session):
    assert failure_of(session, "dist.barrier()\nassert rank").report.pool == ["All variables are intact."]


@pytest.mark.parametrize(
    "call",
    [
        "dist.all_reduce(ones(1))",
        "dist.recv(ones(1), last)",
        "dist.recv(ones(1))",
        "dist.send(ones(1), last)",
        "dist.new_group()",
        "dist.reduce_scatter_tensor(ones(1), ones(3))",
        "dist.monitored_barrier()",
        "dist.all_reduce(ones(1), async_op=True).get_future().wait()",
        "dist.destroy_process_group(); dist.init_process_group('gloo')",
    ],
)
def test_stop_frees_ranks_inside(session, call):
    session.submit(f"while rank == last: time.sleep(0.01)\n{call}")
    wait_until(lambda: states(session) == ["waiting", "waiting", "running"])
    assert stop(session).kind == "interrupted"
    assert_works(session)


def test_groups_can_be_made_after_every_rank_was_replaced(pool):
    session = pool(2)
    session.restart()
    assert session.run("dist.new_group().size()").results == {0: "2", 1: "2"}


def test_a_retried_all_reduce_does_not_count_twice(session):
    session.run("t = torch.full((300,), rank + 1.0)")
    failure_of(session, "time.sleep(rank == last)\nassert rank != last\ndist.all_reduce(t)")
    session.run("dist.all_reduce(t)\nassert t.unique().tolist() == [6], t.unique()")


def test_dropped_asynchronous_work_is_named_and_never_passes_for_done(session):
    report = failure_of(session, "assert rank != last\nwork = dist.all_reduce(ones(1), async_op=True)").report
    assert "was dropped" in " ".join(report.pool)
    assert "never completed" in str(failure_of(session, "work.wait()", ranks=0))


def test_meshes_and_dtensors_outlive_a_hang(session):
    session.run(
        "from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh\n"
        "x = distribute_tensor(torch.arange(6.0), init_device_mesh('cpu', (3,)), [Shard(0)])"
    )
    failure_of(session, "if rank == 0: x.full_tensor()")
    session.run("assert (x * 2).sum().full_tensor().item() == 30")


def test_a_rank_that_ignores_the_stop_is_named_and_can_be_replaced(session):
    session.submit(
        "while rank == 1:\n    try:\n        deaf = True\n        while True: time.sleep(1)\n"
        "    except BaseException: pass"
    )
    wait_until(lambda: session.ranks_that_define("deaf"))
    assert "%dist_restart 1" in " ".join(stop(session).pool)
    assert session.pull("kept", 0) == 100
    assert "rank 1 is not free" in str(failure_of(session, "1"))
    session.restart(1)
    assert_works(session, lost=[1])


def test_a_stopped_rank_is_frozen_after_the_deadline_and_never_killed(session):
    usual, session.options = session.options, dataclasses.replace(session.options, frozen_timeout=1)
    try:
        report = failure_of(session, "if rank == 1: os.kill(os.getpid(), signal.SIGSTOP)\ndist.barrier()").report
    finally:
        session.options = usual
    assert (report.kind, report.blame) == ("frozen", [1])
    assert session.run("kept", ranks=0).results == {0: "100"}
    psutil.Process(session.status()[1].pid).resume()
    wait_until(lambda: states(session) == ["idle"] * 3)
    assert_works(session)


def test_a_crash_is_reported_with_its_line_and_last_words(session):
    error = failure_of(session, "if rank == 1:\n    print('so far so good')\n    import ctypes; ctypes.string_at(0)")
    assert isinstance(error, nbdist.RankDiedError)
    (cause,) = error.report.causes
    assert (cause.ranks, cause.title, error.report.commands) == ([1], "was killed by SIGSEGV", ["%dist_recover"])
    assert "so far so good" in cause.text and [frame.line for frame in cause.frames if frame.user] == [3]


def test_a_death_between_cells_is_reported_before_anything_runs(session):
    session.run("dist.barrier()")
    psutil.Process(session.status()[2].pid).kill()
    wait_until(lambda: states(session)[2] == "dead")
    error = failure_of(session, "ran = True")
    assert (error.report.kind, error.report.blame) == ("died", [2])
    assert "nothing was run" in str(error) and "waiting" not in str(error)
    assert session.ranks_that_define("ran") == []


def test_a_restart_that_is_stopped_ends_its_cell_and_says_what_has_gone(tmp_path):
    with Notebook(tmp_path, {"CUDA_VISIBLE_DEVICES": ""}) as notebook:
        notebook.run("%load_ext nbdist\n%dist_init -n 2 --start-method spawn")  # so that a restart takes seconds
        old = int(notebook.run("import nbdist\nprint(nbdist.current().status()[1].pid)").text)
        cell = notebook.attempt("%dist_restart 1\nprint('went on')", stop_when=lambda _: not psutil.pid_exists(old))
        assert "rank 1 is new and empty, and the others have kept" in cell.text and "went on" not in cell.text
        assert "Rank 1 was replaced" in notebook.attempt("%%distributed\npass").text
        notebook.run("%%distributed\ndist.barrier()")


@pytest.mark.parametrize("victim", [0, 1], ids=["sender", "receiver"])
def test_a_peer_dies_in_the_middle_of_a_large_send(session, victim):
    cell = f"""
import threading
big = torch.ones(30_000_000)
if rank == {victim}: threading.Timer(0.5, os.kill, [os.getpid(), 9]).start()
while rank < 2:
    dist.send(big, 1) if rank == 0 else dist.recv(big, 0)"""
    report = failure_of(session, cell).report
    assert (report.kind, report.blame) == ("died", [victim])
    assert_works(session, lost=[victim])


def test_a_pushed_scheduler_steers_the_ranks_own_optimizer(session):
    session.run(faults.DDP_MODEL + "schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)")
    assert "schedule" in session.push_from(0, "model")
    rates = session.run("step(model, optimizer, 2)\nschedule.step()\noptimizer.param_groups[0]['lr']").results
    assert set(rates.values()) == {"0.005"}


def test_training_goes_on_after_a_crash_with_a_survivors_state(session):
    session.run(faults.DDP_MODEL + "subgroup = dist.new_group([0, 2])")
    failure_of(session, "if rank == 0: os._exit(1)\nstep(model, optimizer, 2)")
    copied = session.push_from(2, "model", "twin", "step", "batch", "weights", "subgroup", ranks=0)
    assert {"optimizer", "twin_optimizer"} <= set(copied)
    session.run(faults.TRAINS_AS_IF_UNDISTURBED + "if rank != 1: dist.barrier(subgroup)")
    assert session.diff("model").entries == session.diff("optimizer").entries == ()
    assert len(set(session.run("batch(0).sum().item()").results.values())) == 3  # it sees its own `rank`


def test_lost_shards_are_named_as_lost(session):
    session.run(faults.FSDP_MODEL)
    report = failure_of(session, "if rank == 1: os._exit(1)\nstep(model, optimizer, 2)").report
    assert "The shards of `model`" in " ".join(report.pool)
    with pytest.raises(nbdist.RankError, match="sharded"):
        session.push_from(0, "model", ranks=1)


def test_a_scheduler_that_only_some_ranks_stepped_is_named_and_mended(session):
    session.run(faults.DDP_MODEL + "schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)")
    error = failure_of(session, "step(model, optimizer, 2)\nassert rank != 0\nschedule.step()")
    assert "learning rates" in str(error) and "copies from rank 1" in str(error)
    session.push_from(1, "model", "optimizer")
    session.run("step(model, optimizer, 3)\nschedule.step()\nstep(model, optimizer, 4)")
    assert session.diff("model, optimizer, schedule").entries == ()


def test_a_zero_redundancy_optimizer_counts_as_sharded(session):
    session.run(faults.DDP_MODEL + "from torch.distributed.optim import ZeroRedundancyOptimizer as Zero")
    session.run("optimizer = Zero(model.parameters(), torch.optim.Adam)\nstep(model, optimizer, 2)")
    assert "The replicas of `model` differ" in str(failure_of(session, "model.module[0].bias.data += rank\n1 / 0"))
    assert session.push_from(0, "model") == ("model",)
    session.run("step(model, optimizer, 3)")
    assert session.diff("model").entries == ()


@pytest.mark.parametrize(
    "part",
    [
        "rank.evidence.failures.describe",
        "rank.debugging.prompts.stop_tracing",
        "rank.evidence.agents.live_tasks",
        "rank.cells.stack_of",
    ],
)
def test_a_fault_inside_nbdist_ends_the_cell_with_an_error(pool, part):
    session, (module, _, function) = pool(2), f"nbdist._{part}".rpartition(".")
    cell = f"import {module} as part\nif rank == 1:\n    part.{function} = None\n    1 / 0\ndist.barrier()"
    error = failure_of(session, cell)
    assert error.report.blame == [1] and ("nbdist itself failed" in str(error) or "ZeroDivision" in str(error))
    session.restart(1)
    session.barrier()


def test_a_healing_works_while_another_thread_is_importing_dtensor():
    with nbdist.start(2, quiet=True, env={"CUDA_VISIBLE_DEVICES": ""}) as session:
        session.run("""
import importlib, sys, threading
inside, go = threading.Event(), threading.Event()
def hold(event, arguments):
    if event == "exec" and getattr(arguments[0], "co_filename", "").endswith("tensor/_redistribute.py"):
        inside.set()
        go.wait()
sys.addaudithook(hold)
threading.Thread(target=importlib.import_module, args=["torch.distributed.tensor"], daemon=True).start()
inside.wait()""")
        cell = "dist.destroy_process_group(dist.new_group())\ndist.all_reduce(torch.ones(1 + rank))"
        text = str(failure_of(session, cell))
        assert "disagree" in text and "could not" not in text
