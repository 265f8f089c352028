"""Pausing a running cell, pulling from it, and running cells beside it."""

import pytest
import torch

import nbdist
from support import PATIENCE, wait_until
from support.pools import coordinator_of

BUILD = """
import random, time
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.distributed.fsdp import fully_shard
from torch.distributed.device_mesh import init_device_mesh
torch.manual_seed(0)
model = {}(nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1)).to(device))
optimizers = [torch.optim.Adam([parameter], lr=0.01) for parameter in model.parameters()]
scheduler = torch.optim.lr_scheduler.StepLR(optimizers[0], 7, 0.9)
torch.manual_seed(rank), random.seed(rank)
done, last = 0, 10**9
"""
LOOP = """
while done < last:
    for x in torch.randn(5, 8, 4).to(device):
        y = x.sum(1, keepdim=True) * random.random()
        loss = (model(x) - y).square().mean()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        scheduler.step()
        done += 1
"""
EVALUATE = """
model.eval()
for x in torch.randn(2, 3, 4).to(device):
    y = loss = model(x).mean() * random.random()
    loss.backward()
counts = [None] * world_size
dist.all_gather_object(counts, (done, scheduler.last_epoch))
assert counts == [(done, done)] * world_size, counts
"""
WRAPPERS = {"DDP": "DDP", "FSDP2": "(lambda m: fully_shard(m, mesh=init_device_mesh(device.type, (world_size,))))"}


def train(session, wrapper="DDP", loop=LOOP, **more):
    session.run(BUILD.format(WRAPPERS[wrapper]))
    session.submit(loop, **more)
    await_progress(session)


def await_progress(session, ranks=None):
    first = max(session.peek("done", ranks))
    wait_until(lambda: min(session.peek("done", ranks)) > first + 1)


def finish(session, ranks=None):
    session.run("last = done + 3", ranks)
    session.resume()
    return session.wait()


def check_a_paused_run_equals_an_unpaused_one(session, wrapper):
    train(session, wrapper)
    for _ in range(2):
        assert "is paused after step" in session.pause()
        session.run(EVALUATE, timeout=PATIENCE)
        session.resume()
        await_progress(session)
        assert len(set(session.pull("done"))) == 1
    session.pause()
    report = finish(session).report
    steps, paused = session.pull("done", 0), session.pull("model.state_dict()", 0)
    assert [entry.steps for entry in report.ranks] == [4 * steps] * session.world_size
    session.run(f"{BUILD.format(WRAPPERS[wrapper])}last = {steps}{LOOP}", timeout=PATIENCE)
    torch.testing.assert_close(paused, session.pull("model.state_dict()", 0), rtol=0, atol=0)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_paused_run_equals_an_unpaused_one(warm_pool, wrapper):
    check_a_paused_run_equals_an_unpaused_one(warm_pool(2), wrapper)


def test_pull_and_diff_see_one_step_on_every_rank(warm_pool):
    train(session := warm_pool(3))
    for _ in range(10):
        found = session.pull_many(["done", "model.module[0].weight"])
        assert len(set(found["done"])) == 1
        assert all(torch.equal(found["model.module[0].weight"][0], each) for each in found["model.module[0].weight"])
    assert not session.diff("model, optimizers").entries and session.diff("x").entries
    with pytest.raises(nbdist.RankError, match="`nothing` is not defined"):
        session.pull("nothing + 1")
    await_progress(session)


@pytest.mark.parametrize(
    "loop",
    [
        "while done < last:\n    dist.all_reduce(torch.ones(1))\n    time.sleep(0.002 * rank)\n    done += 1",
        "while done < last:\n    model(torch.ones(4)).sum().backward()\n    for p in model.parameters():\n"
        "        p.data -= 0.01 * p.grad\n    done += 1",
        "while done < last:\n    time.sleep(0.01 + 0.002 * rank)\n    optimizers[0].step()\n    done += 1",
        "import asyncio\nwhile done < last:\n    await asyncio.sleep(0.002)\n    dist.barrier()\n    done += 1",
    ],
    ids=["no optimizer", "updates by hand", "no communication", "await"],
)
def test_other_loops_pause_at_one_turn_too(warm_pool, loop):
    train(session := warm_pool(2), loop=loop)
    session.pause()
    assert len(set(session.pull("done"))) == 1 and not session.diff("model").entries
    assert finish(session).report.kind == "ok"


def test_cells_see_the_paused_functions_variables_and_can_save_them(warm_pool, tmp_path):
    session = warm_pool(2)
    session.run("done, last = 0, 10**9")
    session.submit("""
def main():
    global done
    net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    sgd = torch.optim.SGD(net.parameters(), 0.001)
    while done < last:
        net(torch.ones(2)).sum().backward()
        sgd.step()
        done += 1
    return net.module.bias.item()
main()""")
    await_progress(session)
    session.pause()
    session.run("sgd.param_groups[0]['lr'] = 0")
    assert "Saved" in session.save("net", "sgd", to=tmp_path)
    bias = session.pull("net.module.bias.item()", 0)
    assert float(finish(session).results[0]) == bias
    assert session.ranks_that_define("net") == []


def test_faults_during_a_pause_heal_and_the_loop_goes_on(warm_pool):
    train(session := warm_pool(2))
    session.pause()
    with pytest.raises(nbdist.OptionError, match="paused"):
        session.wait()
    for code, error in (("1 / rank", nbdist.RankError), ("if rank: dist.barrier()", nbdist.HangError)):
        with pytest.raises(error) as caught:
            session.run(code, timeout=PATIENCE)
        assert all(frame.line == 1 for row in caught.value.report.rows for frame in row.stack if frame.user)
    with pytest.raises(nbdist.HangError, match="time-out"):
        session.run("time.sleep(1000)", timeout=0.2)
    assert [row.state for row in session.status()] == ["paused"] * 2
    assert finish(session).report.kind == "ok" and not session.diff("model").entries


def test_a_paused_cell_can_be_stopped_and_outlives_the_coordinator(warm_pool):
    train(session := warm_pool(2))
    session.pause()
    coordinator_of(session).kill()
    session.run("dist.barrier()", timeout=PATIENCE)
    session.resume()
    await_progress(session)
    session.pause()
    session.interrupt()
    with pytest.raises(nbdist.Interrupted):
        session.wait()
    assert [row.state for row in session.status()] == ["idle"] * 2 and not session.diff("model").entries


@pytest.mark.parametrize("in_a_cell", [False, True])
def test_a_paused_cell_ends_when_it_loses_a_rank(warm_pool, in_a_cell):
    train(session := warm_pool(2))
    session.pause()
    job = session._backgrounds[0]
    if in_a_cell:
        with pytest.raises(nbdist.RankDiedError):
            session.run("import os\nif rank: os._exit(3)")
    else:
        session.signal("SIGKILL", 1)
    wait_until(lambda: job.done)
    with pytest.raises(nbdist.DistributedError, match="rank 1"):
        session.wait()
    assert [row.state for row in session.status()] == ["idle"] * 2
    session.run("dist.barrier()", timeout=PATIENCE)


def test_free_ranks_run_other_cells_whose_faults_leave_the_first_alone(warm_pool):
    session = warm_pool(4)
    session.run("pair, others = dist.new_group([0, 1]), dist.new_group([2, 3])")
    session.run(BUILD.format("(lambda m: DDP(m, process_group=pair))"), "0-1")
    session.submit(LOOP + "print('trained')", "0-1")
    assert session.run("dist.barrier(others); print(rank)", "2-3").stdout == {2: "2\n", 3: "3\n"}
    session.push(value=7, ranks=3)
    assert session.pull("value", 3) == 7
    with pytest.raises(nbdist.OptionError, match="%%rank 2-3 runs beside it"):
        session.run("pass", "1-2")
    faults = {"1 / 0": "error", "if rank == 2: dist.barrier(others)": "missing", "import os; os._exit(1)": "died"}
    for code, kind in faults.items():
        with pytest.raises(nbdist.DistributedError) as caught:
            session.run(code, "2-3", timeout=PATIENCE)
        assert caught.value.report.kind == kind
        await_progress(session, "0-1")
    session.pause()
    assert finish(session, "0-1").stdout == {0: "trained\n", 1: "trained\n"}
