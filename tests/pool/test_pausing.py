"""Pausing a running cell, pulling from it, and running cells beside it."""

import pytest
import torch

import nbdist
from nbdist._protocol import clients
from nbdist._protocol.hosts import Beat
from support import PATIENCE, wait_until
from support.live import (
    BUILD,
    LOOKED_AT,
    LOOP,
    WRAPPERS,
    await_progress,
    check_a_paused_run_equals_an_unpaused_one,
    finish,
    train,
)
from support.pools import coordinator_of


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_paused_run_equals_an_unpaused_one(warm_pool, wrapper):
    check_a_paused_run_equals_an_unpaused_one(warm_pool(2), wrapper)


def test_ddp_still_reduces_after_an_evaluation_in_another_dtype(warm_pool):
    train(session := warm_pool(2))
    session.pause()
    session.run("model.double().float()")
    session.resume()
    for _ in range(3):
        await_progress(session)
    session.pause()
    assert not session.diff("list(model.parameters())").entries
    finish(session)


def test_a_checked_cell_in_a_pause_names_the_module_of_a_nan(warm_pool):
    train(session := warm_pool(2))
    session.pause()
    session.run("model.module[2].weight.data[0, 0] = float('inf')")
    with pytest.raises(nbdist.RankError, match=r"module `2` \(Linear\)"):
        session.run("(model(torch.zeros(2, 4)) * 0).sum().backward()\noptimizers[0].step()", check=True)


def test_pull_and_diff_see_one_step_on_every_rank(warm_pool):
    train(session := warm_pool(2))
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


def test_ranks_do_not_pause_on_both_sides_of_an_epochs_end(warm_pool, tmp_path):
    loop = f"""
import pathlib
from nbdist._process.background import poll
from nbdist._training import events

def await_the_pause():
    "Rank 1 also waits until its loop counts as idle, so that the turn of the outer loop will hold it."
    pathlib.Path({str(tmp_path)!r}, str(rank)).touch()
    idle_at = time.monotonic() + 2.5 * rank
    poll(lambda: events.loop_turn.subscriptions and time.monotonic() > idle_at, lambda: None)

epoch = 0
while done < last:
    for batch in range(3):
        model(torch.ones(4)).sum().backward()
        if (rank, epoch, batch) == (0, 0, 2):
            await_the_pause()
        optimizers[0].step()
        done += 1
    if (rank, epoch) == (1, 0):
        await_the_pause()
    epoch += 1
"""
    session = warm_pool(2)
    session.run(BUILD.format("DDP"))
    session.submit(loop)
    wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
    session.pause()
    assert session.pull("done, epoch") == [(4, 1), (4, 1)]


def test_cells_see_the_paused_functions_variables_and_can_save_them(warm_pool, tmp_path):
    session = warm_pool(2)
    session.run("done, last, net = 0, 10**9, torch.nn.Linear(2, 1)")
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
    assert "the paused function's `net`" in session.pause()
    session.run("sgd.param_groups[0]['lr'] = 0")
    assert "Saved" in session.save("net", "sgd", to=tmp_path)
    bias = session.pull("net.module.bias.item()", 0)
    assert float(finish(session).results[0]) == bias
    assert session.ranks_that_define("sgd") == [] and session.pull("type(net).__name__", 0) == "Linear"


def test_a_pause_keeps_the_loaders_place_and_gradients_that_accumulate(warm_pool):
    session = warm_pool(2)
    set_up = (
        BUILD.format("DDP")
        + """
order, workers = torch.Generator().manual_seed(rank), dict(num_workers=1, persistent_workers=True)
loader = torch.utils.data.DataLoader(torch.randn(64, 4), 2, True, generator=order, **workers)
"""
    )
    loop = """
while done < last:
    for x in loader:
        model(x).sum().backward()
        optimizers[0].step()
        optimizers[0].zero_grad(set_to_none=False)
        done += 1
"""
    session.run(set_up)
    session.submit(loop)
    await_progress(session)
    session.pause()
    with pytest.raises(nbdist.RankError):
        session.run("for x in loader: model(x).sum().backward()\n1 / rank", timeout=PATIENCE)
    finish(session)
    state = "[model.module[0].weight, model.module[2].weight.grad]"
    steps, paused = session.pull("done", 0), session.pull(state, 0)
    session.run(f"{set_up}last = {steps}{loop}del loader", timeout=PATIENCE)
    torch.testing.assert_close(paused, session.pull(state, 0), rtol=0, atol=0)


def test_a_pause_keeps_accelerates_loader_and_accumulation(warm_pool):
    pytest.importorskip("accelerate")
    session = warm_pool(2)
    set_up = """
from accelerate import Accelerator
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
torch.manual_seed(0)
net, data = torch.nn.Linear(4, 1), torch.utils.data.DataLoader(torch.randn(40, 4), batch_size=4, shuffle=True)
model, optimizer, loader = accelerator.prepare(net, torch.optim.Adam(net.parameters()), data)
done, last = 0, 10**9
"""
    loop = """
while done < last:
    for x in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(x).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        done += 1
"""
    session.run(set_up, timeout=PATIENCE)
    session.submit(loop)
    await_progress(session)
    session.pull("len(list(loader))")
    session.pause()
    session.run("next(iter(loader))\nfor batch in loader:\n    with accelerator.accumulate(model): pass")
    session.run("last = done + 10")
    session.resume()
    session.wait()
    steps, paused = session.pull("done", 0), session.pull("net.state_dict()", 0)
    session.run(f"{set_up}last = {steps}{loop}", timeout=PATIENCE)
    torch.testing.assert_close(paused, session.pull("net.state_dict()", 0), rtol=0, atol=0)


def test_a_save_and_a_restore_amid_a_pauses_evaluations_give_the_same_run(warm_pool, tmp_path):
    session = warm_pool(2)
    set_up = BUILD.format("") + LOOKED_AT.format("DDP")
    session.run(set_up)
    session.submit("learn()")
    await_progress(session)
    session.pause()
    session.run("held_out_loss()")
    session.save("model", "optimizer", "done", to=tmp_path)
    session.resume()
    await_progress(session)
    session.pause()
    session.run("held_out_loss()")
    session.restore()
    session.run("held_out_loss()")
    finish(session)
    steps, restored = session.pull("done", 0), session.pull("model.state_dict()", 0)
    session.run(f"{set_up}last = {steps}\nlearn()", timeout=PATIENCE)
    torch.testing.assert_close(restored, session.pull("model.state_dict()", 0), rtol=0, atol=0)


def test_the_timeline_stays_that_of_the_paused_cell(warm_pool):
    def operations():
        return {span.name for line in session.timeline() for span in line.spans}

    train(session := warm_pool(2))
    session.pause()
    session.run("for _ in range(3): dist.barrier()")
    session.diff("model")
    assert "all_reduce" in operations() and not {"barrier", "all_gather"} & operations()
    finish(session)
    session.diff("model")
    assert "all_reduce" in operations() and not {"barrier", "all_gather"} & operations()


def test_a_client_that_stalls_in_a_pull_does_not_keep_the_cell_paused(warm_pool, monkeypatch):
    session = warm_pool(2)
    session.run("large, huge = bytes(60 << 20), bytes(200 << 20)", ranks=0)
    train(session)
    monkeypatch.setattr(clients, "ChunkReceived", lambda id: Beat())  # so it confirms nothing
    assert len(session.pull("large", 0)) == 60 << 20
    with pytest.raises(nbdist.OptionError, match="could go on"):
        session.pull("huge", 0)
    await_progress(session)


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
    job = session._jobs.backgrounds[0]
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


def test_the_magics(notebook):
    notebook.run(f"%%distributed\n{BUILD.format('DDP')}")
    training = notebook.run(f"%%distributed --background --watch loss --watch 'x.sum() + 1'{LOOP}")
    notebook.until(lambda: training.reports and all(entry["steps_per_second"] for entry in training.report["ranks"]))
    assert notebook.run("%dist_peek {'r': rank}, 1").text == "[0] ({'r': 0}, 1)\n[1] ({'r': 1}, 1)\n"
    assert notebook.run("%dist_peek -r 1 x.shape").text == "[1] torch.Size([8, 4])\n"
    assert "is not an expression" in notebook.attempt("%dist_peek x = 1").text
    notebook.run("name = 'done'\n%dist_pull $name\n%dist_pull rate=optimizer.defaults['lr'] n={'n': done} -r 1")
    notebook.run("assert done[0] == done[1] <= n['n'] and rate == 0.01")
    assert "%dist_pause holds it" in notebook.attempt("%%distributed\npass").text
    assert "is paused after step" in notebook.run("%dist_pause").text
    notebook.until(lambda: {entry["state"] for entry in training.report["ranks"]} == {"paused"})
    notebook.run("%%distributed\nmodel.eval()\nlast = done + 1")
    notebook.run("%dist_resume")
    notebook.until(lambda: training.report["kind"] == "ok")
    assert "put back in train() mode" in training.text and "during the pause to `last`" in training.text
    assert {curve["expression"] for curve in training.report["curves"] if curve["y"]} == {"loss", "x.sum() + 1"}
    assert "no cell is running" in notebook.attempt("%dist_pause").text
