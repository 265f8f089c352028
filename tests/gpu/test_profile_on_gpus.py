"""A profile on a GPU is timed by events, and never makes the host wait."""

import pytest

from nbdist._protocol.listener import Listener
from nbdist._protocol.requests import Code
from support import PATIENCE

SETUP = """
import ctypes, os, time
from torch import nn
from torch.distributed.fsdp import fully_shard

class Busy(nn.Linear):
    def forward(self, x):
        torch.cuda._sleep(cycles * rank)
        return super().forward(x)

def build(wrap):
    global model, optimizer
    model = wrap(nn.Sequential(nn.Linear(8, 8), Busy(8, 8)).to(device))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

def train(steps):
    for _ in range(steps):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

def seconds_of(cycles):
    torch.cuda.synchronize()
    began = time.perf_counter()
    torch.cuda._sleep(cycles)
    torch.cuda.synchronize()
    return time.perf_counter() - began

x = torch.ones(2, 8, device=device)
cycles = 0
"""
DDP = "nn.parallel.DistributedDataParallel"


@pytest.mark.parametrize("wrap", [DDP, "fully_shard"])
def test_a_straggler_that_only_the_gpu_sees(gpu_pool, wrap):
    session = gpu_pool(2, [0, 1])
    session.run(f"{SETUP}build({wrap})\ntrain(3)\ncycles = int(10**8 * 0.3 / min(map(seconds_of, [10**8] * 2)))")
    report = session.run("train(7)", profile=True).report
    straggler = next(each for each in report.bottlenecks if each.code == "straggler")
    assert straggler.ranks == [1] and "forward pass of `model.1`" in straggler.text
    assert "timed on the GPU" in report.profile.notes[0]


def test_the_host_goes_on_while_its_gpu_cannot(gpu_pool, tmp_path):
    """Rank 0's GPU waits for an all_reduce that rank 1 posts only after rank 0's host has queued ten more steps.

    Those have no optimizer, since nbdist itself holds the host before a step that may need to be healed.
    """
    session = gpu_pool(2, [0, 1])
    session.push(signal=str(tmp_path / "queued"))
    session.run(f"{SETUP}build(lambda model: model)\ntrain(2)\ndist.all_reduce(x)")
    code = """
for step in range(16):
    if step == 4:
        while rank == 1 and not os.path.exists(signal):
            time.sleep(0.01)
        dist.all_reduce(x)
    if step == 14:
        open(signal, "w").close()
    model(x).sum().backward()
"""
    report = session.run(code, profile=True, timeout=PATIENCE).report
    assert report.profile.steps >= 8 and "timed on the GPU" in report.profile.notes[0]


def test_a_graph_can_be_captured_in_a_profile(gpu_pool):
    session = gpu_pool(2, [0, 1])
    code = """
build(lambda model: model[0])
train(4)
graph = torch.cuda.CUDAGraph()
with torch.no_grad(), torch.cuda.graph(graph):
    output = model(x)
train(4)
graph.replay()
torch.equal(output, model(x))
"""
    result = session.run(SETUP + code, profile=True)
    assert set(result.results.values()) == {"True"} and result.report.profile.steps > 3


def test_a_long_cell_that_was_not_profiled_is_judged_by_the_hosts_phases(gpu_pool):
    session = gpu_pool(2, [0, 1])
    session.run(f"{SETUP}build({DDP})\ntrain(2)\nfrom nbdist._training.profile import profiler")
    code = """
profiler.SECONDS_OF_A_LONG_CELL = 0
for _ in torch.utils.data.DataLoader(range(9), collate_fn=lambda rows: time.sleep(0.2)):
    train(1)
"""
    notes = []
    listener = Listener()
    listener.note = notes.append
    try:
        session.begin(Code(code, ""), listen=lambda: listener).result()
    finally:
        session.run("profiler.SECONDS_OF_A_LONG_CELL = 60")
    assert "may have lost" in notes[0] and "waiting for data" in notes[0]
