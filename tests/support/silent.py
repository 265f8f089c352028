"""Cells that train the wrong thing in silence, and look-alikes that are right. gloo and NCCL both run them."""

from typing import NamedTuple

from support import PATIENCE
from support.faults import failure_of

PRELUDE = """
import contextlib, copy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset
def build(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), *(middle or [nn.Tanh()]), nn.Linear(8, 2)).to(device)
def mesh():
    return init_device_mesh(device.type, (world_size,))
def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)
own = torch.Generator().manual_seed(rank)
rows = TensorDataset(torch.randn(64, 4, generator=torch.Generator().manual_seed(9)))
def batches(count=5):
    return torch.randn(count, 1, 8, 4, generator=own)
def train(model, opt, data=None):
    for (x,) in batches() if data is None else data:
        opt.zero_grad()
        model(x.to(device)).square().mean().backward()
        opt.step()
net = DDP(build())
opt = sgd(net)
"""


class Case(NamedTuple):
    cell: str
    code: str = ""
    words: tuple[str, ...] = ()
    mended: str = ""
    """The cell after following the advice, which must be quiet."""


LOCAL_STEPS = "for step in range(6):\n    with net.no_sync():\n        train(net, opt, batches(1))\n"
EPOCHS = "loader = DataLoader(rows, 8, sampler=DistributedSampler(rows{}))\nfor epoch in range(2):\n"
SET_EPOCH = "    loader.sampler.set_epoch(epoch)\n"
TRAIN = "    train(net, opt, loader)\n"
FROZEN = "inner = build()\ninner[0].requires_grad_(False)\nnet = DDP(inner)\nnet.requires_grad_(True)\n"
SHARDED = "net = build()\nopt = sgd(net)\nfully_shard(net, mesh=mesh())\n"
SUMS = "a, b = torch.ones(2, 1, device=device)\ndef add(tensor):\n    dist.all_reduce(tensor)\n"
TABLE = "table = dict(sorted({'loss': a, 'hits': b}.items(), reverse=rank))\n"

WRONG = {
    "bypassed": Case("train(net.module, opt)", "diverged", ("`net`", "net.module(", "0.weight"), "train(net, opt)"),
    "unfrozen": Case(
        FROZEN + "train(net, sgd(net))",
        "diverged",
        ("0.weight, 0.bias   differ", "frozen when", "line 3"),
        FROZEN + "net = DDP(net.module)\ntrain(net, sgd(net))",
    ),
    "added": Case("net.module.append(nn.Linear(2, 2).to(device))\ntrain(net, sgd(net))", "diverged", ("added after",)),
    "loaded on one rank": Case(
        "if rank == 0: net.load_state_dict({k: v + 1 for k, v in net.state_dict().items()})\ntrain(net, opt)",
        "diverged",
        ("loaded on rank 0", "before step 1"),
    ),
    "no_sync at the step": Case(LOCAL_STEPS, "diverged", ("no_sync",)),
    "learning rates": Case(
        "plan = torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)\nfor _ in range(3):\n    train(net, opt, batches(1))\n"
        "    if rank == 0: plan.step()",
        "diverged",
        ("learning rates differ", "0.1 on rank 1"),
    ),
    "learning rates of shards": Case(
        SHARDED + "train(net, torch.optim.SGD(net.parameters(), 0.1 + rank))", "diverged", ("learning rates",)
    ),
    "a step left out": Case(
        "for step, (x,) in enumerate(batches()):\n    net(x.to(device)).sum().backward()\n"
        "    if step < 4 or rank: opt.step()",
        "diverged",
        ("4 on rank 0",),
    ),
    "updates by hand": Case(
        "for (x,) in batches():\n    net(x.to(device)).sum().backward()\n"
        "    for p in net.parameters(): p.data -= 0.01 * (1 + rank) * p.grad",
        "diverged",
        ("did not see why",),
    ),
    "a replicated DTensor": Case(
        "from torch.distributed.tensor import DTensor\ngrid = mesh()\nnet = distribute_module(build(), grid)\n"
        "if rank: net[2].bias.detach().to_local().add_(1)\n"
        "train(lambda x: net(DTensor.from_local(torch.ones_like(x), grid)), sgd(net))",
        "diverged",
        ("2.bias", "replicated DTensors"),
    ),
    "inside a function": Case(
        "def main():\n    mine = DDP(build())\n    train(mine.module, sgd(mine))\nmain()", "diverged", ("`mine`",)
    ),
    "no sampler": Case(
        "for batch in DataLoader(rows, 8, shuffle=True):\n    train(net, opt, [batch])",
        "same-data",
        ("same batches", "DistributedSampler(dataset)"),
        EPOCHS.format("") + SET_EPOCH + TRAIN,
    ),
    "no sampler, under FSDP": Case(SHARDED + "train(net, sgd(net), DataLoader(rows, 8))", "same-data", ("`net`",)),
    "no sampler, and own seeds": Case(
        "train(net, opt, DataLoader(rows, 8, shuffle=True, generator=own))", "same-data", ("all 64 samples",)
    ),
    "samplers with own seeds": Case(EPOCHS.format(", seed=7 * rank") + SET_EPOCH + TRAIN, "same-data", ("`seed`",)),
    "slices that overlap": Case(
        "train(net, opt, DataLoader(Subset(rows, range(8 * rank, 8 * rank + 32)), 16, shuffle=True, generator=own))",
        "same-data",
        ("overlapping shards",),
    ),
    "no set_epoch": Case(EPOCHS.format("") + TRAIN, "same-order", ("`loader`", "set_epoch")),
    "an optimizer from before sharding": Case(
        SHARDED + "train(net, opt)", "stale-optimizer", ("`opt`", "Sharding"), SHARDED + "train(net, sgd(net))"
    ),
    "a model built again": Case(
        "train(net, opt)\nold, net = net, DDP(build())\nopt = sgd(old)\ntrain(net, opt)", "stale-optimizer", ("`net`",)
    ),
    "a new head": Case(
        "net = build()\nopt = sgd(net)\nnet[2] = nn.Linear(8, 3).to(device)\ntrain(net, opt)",
        "stale-optimizer",
        ("a part of it", "2.weight, 2.bias"),
    ),
    "sums in opposite orders": Case(
        SUMS + "if rank:\n    add(a)\n    add(b)\nelse:\n    add(b)\n    add(a)", "crossed", ("add(a)", "add(b)")
    ),
    "a dict in another order": Case(
        SUMS + "for name, value in sorted({'loss': a, 'hits': b}.items(), reverse=rank):\n    dist.all_reduce(value)",
        "crossed",
        ("'loss'", "'hits'", "sorted()"),
    ),
    "a dict with other keys": Case(
        SUMS + "found = {'loss': a, ['hits', 'f1'][rank]: b}\nfor name in found:\n    add(found[name])",
        "crossed",
        ("'f1'", "'hits'"),
    ),
    "a comprehension": Case(SUMS + TABLE + "done = {name: add(value) for name, value in table.items()}", "crossed"),
    "a dict's values": Case(SUMS + TABLE + "for value in table.values():\n    add(value)", "crossed", ("'hits'",)),
    "an adapter after the optimizer": Case(
        "opt = sgd(net := build())\nnet.requires_grad_(False).append(nn.Linear(2, 2).to(device))\ntrain(net, opt)",
        "stale-optimizer",
        ("3.weight",),
    ),
    "wrapped twice": Case("net = DDP(net)", "wrapped-twice", ("`net`",)),
    "NaN": Case("train(net, opt, batches() / (rank - 1))", "nan", ("--check", "before step 2")),
}

RIGHT = {
    "accumulation": "for _ in range(3):\n    with net.no_sync():\n"
    "        net(batches()[0, 0].to(device)).sum().backward()\n    train(net, opt, batches(1))",
    "BatchNorm": "net = DDP(build(nn.BatchNorm1d(8)))\nopt = sgd(net)\n" + EPOCHS.format("") + SET_EPOCH + TRAIN,
    "an evaluation in the same order": "held_out = DataLoader(rows, 8, sampler=DistributedSampler(rows))\n"
    "for _ in range(2):\n    train(net, opt)\n    for (x,) in held_out: net(x.to(device))",
    "a GAN with the same noise": """
maker = DDP(nn.Linear(4, 4).to(device))
maker_opt = sgd(maker)
for (x,) in batches():
    fake = maker(torch.randn(8, 4, device=device))
    train(net, opt, [[torch.cat([x.to(device), fake.detach()])]])
    maker_opt.zero_grad()
    net(fake).sum().backward()
    maker_opt.step()""",
    "an average on one rank": "average = torch.optim.swa_utils.AveragedModel(net.module)\n"
    "for _ in range(3):\n    train(net, opt)\n    if rank == 0: average.update_parameters(net.module)",
    "experts": "inner = build()\nDDP._set_params_and_buffers_to_ignore_for_model(inner, ['2.weight', '2.bias'])\n"
    "net = DDP(inner)\ntrain(net, sgd(net))",
    "an unused head, and a probe": "inner = build()\ninner.spare = nn.Parameter(torch.ones(2, device=device))\n"
    "train(inner, torch.optim.SGD([inner.spare, *inner[2].parameters()], 0.1))",
    "local SGD": LOCAL_STEPS
    + "    if step == 3:\n        for p in net.parameters(): dist.all_reduce(p.data.div_(world_size))",
    "ZeRO": "from torch.distributed.optim import ZeroRedundancyOptimizer\n"
    "train(net, ZeroRedundancyOptimizer(net.parameters(), torch.optim.Adam))",
    "ZeRO by hand": """
opt = torch.optim.SGD(list(net.parameters())[rank::world_size], 0.1)
for _ in range(4):
    net.zero_grad()
    train(net, opt, batches(1))
    for index, p in enumerate(net.parameters()):
        dist.broadcast(p.data, index % world_size)""",
    "join": "for _ in range(3):\n    with net.join():\n        train(net, opt, batches(2 + rank))",
    "tensor parallelism": "plan = {'0': ColwiseParallel(), '2': RowwiseParallel()}\n"
    "net = parallelize_module(build(), mesh(), plan)\ntrain(net, sgd(net), DataLoader(rows, 8))",
    "groups of one": "net = DDP(build(), process_group=dist.new_subgroups(1)[0])\ntrain(net, sgd(net))",
    "a batch cut up": "train(lambda x: net(x.chunk(world_size)[rank]), opt, DataLoader(rows, 8, shuffle=True))",
    "a dataset each": "train(net, opt, DataLoader(TensorDataset(batches(8).view(64, 4)), 8, True, generator=own))",
    "taking turns": SUMS + "for turn in range(2):\n    if rank == turn:\n        add(a)\n    else:\n        add(b)",
    "own files": SUMS + "for file in ['shared', f'part {rank}']:\n    add(a)",
    "gradients that are never cleared": "train(twin := build(), sgd(twin))\n"
    + SHARDED
    + "opt = sgd(net)\nopt.zero_grad = bool\ntrain(net, opt)",
    "a baseline without no_grad": "for (x,) in DataLoader(rows, 8): net(x.to(device))\n"
    + EPOCHS.format("")
    + SET_EPOCH
    + TRAIN,
    "models that take turns, and a teacher": """
teacher, late = build(), build()
late_opt = sgd(late)
for (x,) in batches():
    late_opt.zero_grad()
    train(lambda x: net(x) - teacher(x), opt, [[x]])
    late_opt.step()""",
    "mended at once": "train(net.module, opt, batches(1))\nfor p in net.parameters(): dist.broadcast(p.data, 0)\n"
    "train(net, opt)",
}

EXPERTS = """
class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.experts = nn.Linear(4, 4), nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
    def forward(self, x, choice):
        return self.experts[choice](self.stem(x))
whole = copy.deepcopy(net := Mixture().to(device))
for part in (*net.experts, net):
    fully_shard(part, mesh=mesh())
"""


def warnings_of(session, cell, **more):
    session.run(PRELUDE, timeout=PATIENCE)
    return session.run(cell, timeout=PATIENCE, **more).report.warnings


def check_wrong(session, name):
    case = WRONG[name]
    warnings = warnings_of(session, case.cell)
    assert [warning.code for warning in warnings] == [case.code]
    assert all(word in warnings[0].text for word in case.words), warnings[0].text
    assert not case.mended or warnings_of(session, case.mended) == []


def check_fsdp_units_never_mix(session):
    session.run(PRELUDE + EXPERTS, timeout=PATIENCE)
    error = failure_of(session, "net(torch.ones(2, 4, device=device), rank).sum().backward()")
    assert error.report.kind == "mismatch", error
    assert [row.arguments.rpartition(", ")[2] for row in error.report.rows] == ["for experts.0", "for experts.1"]
    session.run("x = torch.ones(2, 4, device=device)\nassert torch.allclose(net(x, 1), whole(x, 1))", timeout=PATIENCE)


def check_right(session, name):
    assert warnings_of(session, RIGHT[name]) == []
    failed = "__import__('nbdist._torch.patches')._torch.patches.failed()"
    assert session.pull(failed) == [{}] * session.world_size
    assert session.pull("__import__('nbdist._process.events')._process.events.failures") == [{}] * session.world_size
