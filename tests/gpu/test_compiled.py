"""Compiled code, torch function modes and other threads see what they would see without nbdist."""

import subprocess
import sys

import pytest

from support import PATIENCE
from support.faults import PRELUDE, assert_works, failure_of

CAPTURES = """
from torch.overrides import TorchFunctionMode

class Tagged(torch.Tensor):
    pass

class Doubling(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result * 2 if func in (torch.Tensor.to, torch.Tensor.cpu) else result

class Listing(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        seen.append((func.__name__, type(func).__name__))
        return func(*args, **(kwargs or {}))

side = torch.cuda.Stream()

def on_streams(x):
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        y = x + 1
    with side:
        y = y * 2
    event = torch.cuda.Event()
    event.record(side)
    event.wait()
    torch.cuda.synchronize()
    return y

def copies(x):
    return torch.Tensor.cpu(torch.Tensor.to(x * 2, torch.float64)).cuda().to(torch.float32).cpu() + 1

def reads(x):
    return (x + 1) * x.sum().item() + len(x.tolist())

def arrays(x):
    read = [torch.Tensor.numpy(x, force=True), (x * 3).numpy(force=True), x.cpu().numpy()]
    return torch.stack([torch.from_numpy(each) for each in read])

def captured(function, x, mode):
    graphs = []

    def backend(module, inputs):
        graphs.append([str(getattr(node.target, "__name__", node.op)) for node in module.graph.nodes])
        return module

    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(function, backend=backend)
    for _ in range(2):
        keep_the_gpu_busy()
        with mode:
            value = compiled(x)
    return graphs, sum(torch._dynamo.utils.counters["graph_break"].values()), value.tolist()

import contextlib
x, plain = torch.ones(2, device=device), contextlib.nullcontext()
cases = [(copies, x, plain), (copies, x.as_subclass(Tagged), plain), (copies, x, device), (copies, x, Doubling())]
cases += [(arrays, x, plain), (arrays, x.as_subclass(Tagged), plain), (arrays, x, device), (arrays, x, Doubling())]
seen = [captured(*case) for case in [*cases, (reads, x, plain), (on_streams, x, plain)]]
keep_the_gpu_busy()
with Listing():
    copies(x), reads(x), bool(x[0]), torch.zeros(x[0].long())
print(*seen, sep="\\n")
"""
WITHOUT_NBDIST = "import torch\ndevice = torch.device('cuda', 0)\ndef keep_the_gpu_busy(): pass"
WITH_NBDIST = "def keep_the_gpu_busy():\n    torch.cuda._sleep(50_000_000)\n    dist.all_reduce(ones(1))"


@pytest.fixture
def pair(nccl_pool):
    session = nccl_pool(2)
    session.run(PRELUDE + "dist.all_reduce(t := ones(1))", timeout=PATIENCE)
    return session


def test_dynamo_and_modes_see_what_they_see_in_stock_torch(pair):
    command = [sys.executable, "-c", WITHOUT_NBDIST + CAPTURES]
    stock = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert stock.returncode == 0, stock.stderr
    ours = pair.run(WITH_NBDIST + CAPTURES, timeout=PATIENCE).stdout[0]
    assert ours.splitlines() == stock.stdout.splitlines()


def test_a_mode_sees_none_of_the_samples_that_are_taken_in_a_training_step(pair):
    cell = """
class Listing(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        callers.add(sys._getframe(1).f_code.co_filename)
        return func(*args, **(kwargs or {}))
import sys
callers = set()
model = DDP(nn.Linear(2, 2).to(device))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
with Listing():
    for batch in torch.utils.data.DataLoader(torch.ones(8, 2), 2):
        model(batch.cuda()).sum().backward()
        optimizer.step()
assert len(callers) > 1
[file for file in callers if "/nbdist/_training/" in file]"""
    assert pair.run(cell, timeout=PATIENCE).results[0] == "[]"


@pytest.mark.parametrize("read", ["t.item()", "bool(t)", "t.tolist()"])
def test_other_threads_run_while_one_waits_for_a_busy_gpu(pair, read):
    cell = f"""
import threading
stream, turns = torch.cuda.current_stream(), []
def count():
    while not stream.query():
        turns.append(time.sleep(0.001))
torch.cuda._sleep(1_000_000_000)
(counter := threading.Thread(target=count)).start()
{read}
counter.join()
assert len(turns) > 10"""
    pair.run(cell, timeout=PATIENCE)


def test_the_compilers_own_cuda_graphs_are_captured_again_after_a_healing(pair):
    train = """
for _ in range(4):
    torch.compiler.cudagraph_mark_step_begin()
    assert total(ones(1)).item() == 4"""
    compile = """
from torch.distributed import _functional_collectives as collectives
@torch.compile(backend="cudagraphs")
def total(x):
    return collectives.all_reduce(x + 1, "sum", dist.group.WORLD) * 1"""
    pair.run(compile + train, timeout=PATIENCE)
    error = failure_of(pair, "if rank == 0: dist.barrier()")
    assert "the next step compiles again" in str(error) and "capture them again" not in str(error)
    pair.run(train + "\ntorch.compiler.reset()", timeout=PATIENCE)
    assert_works(pair)
