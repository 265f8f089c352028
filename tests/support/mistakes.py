"""Mistakes whose advice must name the real cause, each with the cell that results from following it."""

from dataclasses import dataclass

import pytest

from support import PATIENCE
from support.faults import PRELUDE, failure_of

SETUP = """
import asyncio, pathlib
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler
import torch.distributed.nn.functional as differentiable
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.block = nn.Linear(4, 4), nn.Linear(4, 4)
    def forward(self, x, how=lambda net, x: net.block(net.stem(x))):
        return how(self, x)
def wrap(net=None, **options):
    global model, optimizer, before
    torch.manual_seed(0)
    model = DDP((net or Net()).to(device), **options)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    before = [p.detach().clone() for p in model.parameters()]
def step(x, *how, loss=lambda out: out.square().mean()):
    optimizer.zero_grad()
    loss(model(x.to(device), *how)).backward()
    optimizer.step()
def on_any_rank(flag):
    dist.all_reduce(total := ones(1) * flag)
    return bool(total.item())
rows = torch.randn(12, 4) + rank
wrap()
"""
_ALL_LEARN_ALIKE = """
for old, new in zip(before, model.parameters()):
    dist.broadcast(first := new.detach().clone(), 0)
    assert torch.equal(first, new) and not torch.equal(old, new)
"""
_LOAD = """
def load(i):
    if (rank, i) == (last, 2):
        raise {error}("no room")
    return rows
"""
_SKIPS_ALONE = """
for i in range(4):
    try:
        step(load(i))
    except {error}:
        continue
"""
_SKIPS_TOGETHER = """
for i in range(4):
    try:
        x = load(i)
    except {error}:
        x = None
    if not on_any_rank(x is None):
        step(x)
"""
_UNEVEN = "for x in DataLoader(rows[: 8 if rank == last else 12], 4): step(x)"
_CHECKPOINTED = """
def how(net, x):
    run = lambda module, x: checkpoint(module, x, use_reentrant={reentrant})
    return {result}
for _ in range(2): step(rows, how)
"""
_TWICE, _FIRST = "run(net.block, run(net.block, net.stem(x)))", "net.block(run(net.stem, x))"
_GATHERS = """
def contrast(features):
    parts = [torch.empty_like(features) for _ in range(world_size)]
    {gather}
    return (torch.cat(parts) * model.module.block(ones(4))).square().mean()
for _ in range(2): step(rows, lambda net, x: net.stem(x), loss=contrast)
"""
_DETACHES = """
class Detaches(Net):
    def forward(self, x):
        return self.block(self.stem(x){detach})
wrap(Detaches())
for _ in range(2): step(rows)
"""
_PREPARES = """
def prepare():
    {first}
if rank == 0: prepare()
dist.barrier()
"""
_READS = """
path = pathlib.Path(folder, "{name}")
if rank == 0:
    while not path.with_suffix(".tried").exists(): time.sleep(0.01)
    torch.save(1, path)
else:
    {before}
    try:
        torch.load(path)
    finally:  # the rank's event loop gets to this once the cell has failed
        loop = asyncio.get_running_loop()
        loop.call_soon(loop.call_later, 0, path.with_suffix(".tried").touch)
dist.barrier()
"""
_READS_AFTER_A_BARRIER = "if rank == 0: torch.save(2, path)\ndist.barrier()\nassert torch.load(path) == 2"
_EXPERTS = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
net, mesh = Net().to(device), init_device_mesh(device.type, (world_size,))
for part in (net.stem, net.block, net):
    fully_shard(part, mesh=mesh)
net(ones(4), lambda net, x: net.block(x) if rank else net.stem(x)).sum().backward()
"""


@dataclass
class Mistake:
    name: str
    cell: str
    says: tuple[str, ...]
    mended: str
    avoids: tuple[str, ...] = ("uneven", "DistributedSampler", "Pass find_unused_parameters")
    trains: bool = True


MISTAKES = [
    Mistake(
        "uneven loaders",
        _UNEVEN,
        ("rank 1 ran out after 2 batches", "model.join()"),
        f"with model.join():\n    {_UNEVEN}",
        avoids=("Possible",),
    ),
    Mistake(
        "uneven loaders in an evaluation after training",
        "for x in DataLoader(rows, 4): step(x)\nfor x in DataLoader(rows[4 * rank :], 4): dist.all_reduce(ones(1))",
        ("rank 1 ran out after 2 batches",),
        "for x in DataLoader(rows, 4, sampler=DistributedSampler(rows)): dist.all_reduce(ones(1))",
        avoids=("join",),
    ),
    Mistake(
        "uneven loaders that do no harm, then a call on one rank",
        "list(DataLoader(rows[: 12 - 4 * rank], 4))\nfor _ in range(2):\n    if rank == 0: dist.all_reduce(ones(1))",
        ("under `if rank == 0`",),
        "for _ in range(2): dist.all_reduce(ones(1))",
        trains=False,
    ),
    Mistake(
        "a skipped batch",
        "for i, x in enumerate(DataLoader(rows, 4)):\n    if i == 1 and kept > 100: continue\n    step(x)",
        ("Rank 1 skipped a step", "3 batches, and 2 backward passes", "`if i == 1 and kept > 100`"),
        "for i, x in enumerate(DataLoader(rows, 4)):\n    if on_any_rank(i == 1 and kept > 100): continue\n    step(x)",
    ),
    Mistake(
        "an early stop",
        "for x in DataLoader(rows, 4):\n    step(x)\n    if kept > 100: break",
        ("Rank 1 left the loop early, after 1 batch", "`if kept > 100`"),
        "for x in DataLoader(rows, 4):\n    step(x)\n    if on_any_rank(kept > 100): break",
    ),
    Mistake(
        "a caught out-of-memory error",
        (_LOAD + _SKIPS_ALONE).format(error="torch.OutOfMemoryError"),
        ("Rank 1 caught an OutOfMemoryError", "in load"),
        _SKIPS_TOGETHER.format(error="torch.OutOfMemoryError"),
    ),
    Mistake(
        "another caught error",
        (_LOAD + _SKIPS_ALONE).format(error="OSError"),
        ("Possible causes: `except OSError`",),
        _SKIPS_TOGETHER.format(error="OSError"),
        avoids=("DistributedSampler",),
    ),
    Mistake(
        "a barrier on the main rank, amid training",
        "is_main = rank == 0\nfor x in DataLoader(rows, 4):\n    step(x)\n    if is_main: dist.barrier()",
        ("`if is_main`",),
        "for x in DataLoader(rows, 4):\n    step(x)\n    dist.barrier()",
    ),
    Mistake(
        "a barrier that pairs with a later one",
        _PREPARES.format(first="dist.barrier()"),
        ("in prepare) once, and rank 1 never", "Remove the extra barrier"),
        _PREPARES.format(first="pass"),
        trains=False,
    ),
    Mistake(
        "a gather that cuts the graph",
        _GATHERS.format(gather="dist.all_gather(parts, features)"),
        ("`stem.weight`, `stem.bias`", "all_gather cuts the graph", "torch.distributed.nn.functional"),
        _GATHERS.format(gather="parts = differentiable.all_gather(features)"),
    ),
    Mistake(
        "a gather for a metric, beside a layer that is left out",
        "def loss(out):\n    dist.all_gather([out.clone() for _ in range(world_size)], out)\n    return out.sum()\n"
        "for _ in range(2): step(rows, lambda net, x: net.stem(x), loss=loss)",
        ("`block.weight`, `block.bias`", "only if the step skips them on purpose"),
        "wrap(find_unused_parameters=True)\nstep(rows, lambda net, x: net.stem(x), loss=loss)\nstep(rows)",
        avoids=("cuts the graph",),
    ),
    Mistake(
        "a detach in the model",
        _DETACHES.format(detach=".detach()"),
        ("`stem.weight`, `stem.bias`", "may be cut at `return self.block(self.stem(x).detach())`"),
        _DETACHES.format(detach=""),
        avoids=(),
    ),
    Mistake(
        "parameters frozen after wrapping",
        "model.module.stem.requires_grad_(False)\nfor _ in range(2): step(rows)",
        ("`stem.weight`, `stem.bias`", "frozen after"),
        "wrap(model.module)\nfor _ in range(2): step(rows)",
        trains=False,
    ),
    Mistake(
        "a block twice under a reentrant checkpoint",
        _CHECKPOINTED.format(reentrant=True, result=_TWICE),
        ("`block.", "use_reentrant=False"),
        _CHECKPOINTED.format(reentrant=False, result=_TWICE),
    ),
    Mistake(
        "the first layer under a reentrant checkpoint",
        _CHECKPOINTED.format(reentrant=True, result=_FIRST),
        ("`stem.weight`, `stem.bias`", "use_reentrant=False"),
        "wrap(model.module)" + _CHECKPOINTED.format(reentrant=False, result=_FIRST),
    ),
    Mistake(
        "a file that is written later",
        _READS.format(name="late.pt", before=""),
        ("late.pt` did not exist yet when rank 1", "dist.barrier()"),
        _READS_AFTER_A_BARRIER,
        trains=False,
    ),
    Mistake(
        "a file that is half written",
        _READS.format(name="half.pt", before="path.touch()"),
        ("half.pt` was still being written when rank 1", "dist.barrier()"),
        _READS_AFTER_A_BARRIER,
        trains=False,
    ),
    Mistake(
        "a file that nobody writes",
        "dist.barrier()\nif rank == last: torch.load(pathlib.Path(folder, 'typo.pt'))\ndist.barrier()",
        (),
        "",
        avoids=("typo.pt", "barrier"),
        trains=False,
    ),
    Mistake(
        "FSDP ranks in different modules",
        _EXPERTS,
        ("rank 0 for stem, rank 1 for block", "by 0"),
        "net(ones(4), lambda net, x: net.stem(x) * (1 - rank) + net.block(x) * rank).sum().backward()\n"
        "assert all(p.grad.full_tensor().all() for p in net.parameters())",
        trains=False,
    ),
]

every_mistake = pytest.mark.parametrize("mistake", MISTAKES, ids=lambda mistake: mistake.name)


def check_mistake(session, mistake, folder):
    """For two ranks."""
    session.run(f"{PRELUDE}{SETUP}folder = {str(folder)!r}", timeout=PATIENCE)
    error = failure_of(session, mistake.cell)
    advice = "\n".join(error.report.advice)
    assert all(words in advice for words in mistake.says), str(error)
    assert not any(words in advice for words in mistake.avoids), str(error)
    session.run(mistake.mended + _ALL_LEARN_ALIKE * mistake.trains, timeout=PATIENCE)
