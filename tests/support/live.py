"""A running loop to pause and to watch, on gloo and on NCCL."""

import re

import pytest
import torch

import nbdist
from support import PATIENCE, wait_until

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


LOOKED_AT = """
torch.manual_seed(0)
model = {}(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1)).to(device))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
torch.manual_seed(rank), random.seed(rank)
held_out, done, last = torch.randn(8, 4).to(device), 0, 10**9
def held_out_loss():
    return model(held_out * random.random()).square().mean()
def learn():
    global done
    while done < last:
        model.zero_grad()
        loss = model(torch.randn(8, 4).to(device) * random.random()).square().mean()
        loss.backward()
        optimizer.step()
        done += 1
"""


def peek_patiently(session, expression):
    """On a busy machine a peek can run out of time, which must leave the run alone too."""

    def attempt():
        try:
            return session.peek(expression)
        except nbdist.RankError as error:
            if not re.search("no answer|given up|Try again", str(error)):
                raise
            return None

    return wait_until(attempt)


def check_looks_leave_the_run_alone(session, wrapper):
    """FSDP's forward pass communicates, so a peek or a watch of it is refused."""
    compiled = "(lambda m: DDP(torch.compile(m, backend='aot_eager')))"
    set_up = BUILD.format("") + LOOKED_AT.format(WRAPPERS.get(wrapper, compiled))
    session.run(set_up)
    session.submit("learn()", watch="held_out_loss()")
    wait_until(lambda: min(session.peek("done")) > 1)
    for _ in range(2):
        if wrapper == "FSDP2":
            with pytest.raises(nbdist.RankError, match="would communicate"):
                peek_patiently(session, "held_out_loss()")
        else:
            assert all(value > 0 for value in peek_patiently(session, "held_out_loss().item()"))
        for text in ("loss.backward()", "optimizer.step()"):
            with pytest.raises(nbdist.RankError, match="would change the run"):
                peek_patiently(session, text)
        assert all(value > 0 for value in session.pull("held_out_loss().item()"))
        assert session.diff("model.eval()(held_out)").entries
        summed = session.pull("(dist.all_reduce(held_out), held_out)[1]")
        assert torch.equal(summed[0], sum(session.pull("held_out")))
        await_progress(session)
    session.pause()
    session.run("with torch.no_grad(): held_out_loss()", timeout=PATIENCE)
    curves = finish(session).report.curves
    assert all(("communicate" in each.problem) if wrapper == "FSDP2" else each.y for each in curves) and curves
    steps, looked_at = session.pull("done", 0), session.pull("model.state_dict()")
    session.run(f"{set_up}last = {steps}\nlearn()", timeout=PATIENCE)
    torch.testing.assert_close(looked_at, session.pull("model.state_dict()"), rtol=0, atol=0)


WATCHED = """
import time
optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1)
def train(steps):
    for step in range(1, steps + 1):
        loss = torch.tensor(float("nan") if step == 1 else 2.0 * step + rank, device=device)
        optimizer.step()
        time.sleep(0.0005)
train(400)
"""


def check_curves(session):
    watch = ["loss", "nothing", "dist.barrier()", "torch.ones(2)"]
    curves = {(c.expression, c.rank): c for c in session.run(WATCHED, watch=watch).report.curves}
    for rank in range(2):
        curve = curves["loss", rank]
        assert curve.unit == "step" and 2 <= len(curve.x) <= 256 and curve.x == sorted(set(curve.x))
        assert curve.y == [None if x == 1 else 2 * x + rank for x in curve.x] and curve.x[0] == 1
    problems = [curves[expression, 0].problem for expression in watch]
    assert not problems[0] and "not defined" in problems[1] and "communicate" in problems[2] and "mean" in problems[3]


IN_A_HELPER = """
weight = torch.ones(1, device=device, requires_grad=True)
optimizers = [torch.optim.SGD([weight], 0.0) for _ in range(2)]
def forward_and_backward(step):
    loss = weight.sum() * step
    loss.backward()
    return -loss.detach()
for turn in range(1, 301):
    {}forward_and_backward(turn)
    for optimizer in optimizers: optimizer.step()
"""


def check_curves_from_a_helper(session):
    """The helper's `loss` hides one from an earlier cell, but not one that the loop keeps itself."""
    session.run("loss = torch.zeros((), device=device)")
    for assignment, sign in (("", 1), ("loss.zero_(); loss += ", -1), ("loss = ", -1)):
        curve = session.run(IN_A_HELPER.format(assignment), watch="loss").report.curves[0]
        assert curve.x[-1] > 300 and curve.y == [sign * ((x + 1) // 2) for x in curve.x], curve
