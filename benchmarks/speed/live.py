"""What it costs to look into a running cell, and to check it."""

import time

import nbdist

SET_UP = """
import time
from torch import nn
model = nn.parallel.DistributedDataParallel(nn.Sequential(*(nn.Linear(128, 128) for _ in range(4))))
optimizer = torch.optim.SGD(model.parameters(), 0.001)
def train(steps):
    began = time.perf_counter()
    for step in range(steps):
        optimizer.zero_grad()
        loss = model(torch.ones(64, 128)).square().mean()
        loss.backward()
        optimizer.step()
    return (time.perf_counter() - began) / steps * 1000
train(10)
"""


def looks(rounds):
    with nbdist.start(2, quiet=True) as session:
        session.run(SET_UP)
        for _ in range(8 * rounds):
            for who, watch in (("without", ()), ("nbdist", "loss")):
                step = float(session.run("train(200)", watch=watch).results[0])
                yield "A small DDP step with `--watch loss`", "ms", who, step
            for who, ignore in (("without", "all"), ("nbdist", ())):
                step = float(session.run("train(500)", ignore=ignore).results[0])
                yield "A small DDP step with the checks for warnings", "ms", who, step
                began = time.perf_counter()
                session.run("for _ in range(4): dist.all_reduce(torch.ones(1))", ignore=ignore)
                yield "A cell that only communicates, likewise", "ms", who, (time.perf_counter() - began) * 1000
        session.submit("train(10**9)")
        calls = {
            "A peek during training": lambda: session.peek("step"),
            "A pull during training": lambda: session.pull("step"),
        }
        for measure, call in calls.items():
            for _ in range(10 * rounds):
                time.sleep(0.1)
                began = time.perf_counter()
                call()
                yield measure, "ms", "nbdist", (time.perf_counter() - began) * 1000
