"""Times three workloads on every rank. Runs under torchrun, and unchanged in a cell."""

import json
import os
import statistics
import time

import torch
import torch.distributed as dist


def milliseconds(work, count):
    samples = []
    for _ in range(count):
        began = time.perf_counter()
        work()
        samples.append(time.perf_counter() - began)
    return 1e3 * statistics.median(samples)


def step():
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()


dist.init_process_group("gloo")
layers = [layer for _ in range(4) for layer in (torch.nn.Linear(512, 512), torch.nn.ReLU())]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer, batch = torch.optim.SGD(model.parameters(), 0.01), torch.randn(256, 512)
large, small = torch.zeros(1_000_000), torch.zeros(1)


def take_turn():
    figures = {
        "DDP step": milliseconds(step, 9),
        "4 MB all_reduce": milliseconds(lambda: dist.all_reduce(large), 41),
        "One-element all_reduce": milliseconds(lambda: dist.all_reduce(small), 501),
    }
    if dist.get_rank() == 0:
        print("figures", json.dumps(figures), flush=True)


if folder := os.environ.get("TURNS"):  # under torchrun: one turn for each line of this rank's pipe
    with open(f"{folder}/{dist.get_rank()}") as turns:
        for _ in turns:
            take_turn()
    os._exit(0)
