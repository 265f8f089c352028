"""Cells that train the wrong thing in silence, and look-alikes that are right. gloo and NCCL both run them."""

import tempfile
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
def by_hand(model, opt, between=None, after=None, data=None):
    for number, (x,) in enumerate(batches(6) if data is None else data, 1):
        opt.zero_grad()
        loss = model(x.to(device)).square().mean()
        loss.backward()
        if between: between(model)
        opt.step()
        if after: after(loss.detach(), number)
def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor.div_(world_size))
def gradients(model):
    average(p.grad for p in model.parameters())
def log(loss, number):
    dist.all_reduce(loss)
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
PLAIN = "net = build()\nopt = sgd(net)\n"
APART = "net = build()\nwith torch.no_grad(): net[2].weight += rank\nopt = sgd(net)\n"
SPLIT = "DataLoader(rows, 8, sampler=DistributedSampler(rows))"
PLAN = """
net = build(nn.Tanh(), nn.Linear(8, 8), nn.Dropout(0.5))
with torch.no_grad(): net[4].weight += {offset}
parallelize_module(net, mesh(), {{"0": ColwiseParallel(), "2": RowwiseParallel()}})
torch.manual_seed({seed})
train(net, torch.optim.SGD(net.parameters(), 0.1, foreach=False), DataLoader(rows, 8))
"""
OWN_EXPERTS = """
inner = build()
DDP._set_params_and_buffers_to_ignore_for_model(inner, ["2.weight", "2.bias"])
net = DDP(inner)
train(net, sgd(net))
"""
DCP = "import torch.distributed.checkpoint as dcp\nfrom torch.distributed.checkpoint.state_dict import get_state_dict\n"
ADAM = (
    DCP
    + """
def fresh():
    model = fully_shard(build(), mesh=mesh())
    return model, torch.optim.Adam(model.parameters())
def both(model, opt):
    return {"model": model.state_dict(), "opt": opt.state_dict()}
net, opt = fresh()
train(net, opt)
"""
)
FSDP1 = """
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
net = FSDP(build(), device_id=device)
opt = torch.optim.Adam(net.parameters())
train(net, opt)
"""
THROUGH_OBJECTS = """
def after(loss, number):
    log(loss, number)
    if number == 4:
        dist.all_gather_object(states := [None] * world_size, {k: v.cpu() for k, v in net.state_dict().items()})
        net.load_state_dict({key: sum(state[key] for state in states) / world_size for key in states[0]})
"""
ZERO = """
from torch.distributed.optim import ZeroRedundancyOptimizer
train(net, opt := ZeroRedundancyOptimizer(net.parameters(), torch.optim.Adam))
"""
ZERO_BY_HAND = """
net = build()
opt = torch.optim.Adam(net[2 * rank].parameters())
def share(loss, number):
    for owner in range(2):
        for p in net[2 * owner].parameters(): dist.broadcast(p.data, owner)
by_hand(net, opt, gradients, share)
"""
STREAM = """
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter({})
for batch in DataLoader(Stream(), 8, num_workers=2): pass
"""
NOISE = """
class Noise(torch.utils.data.Dataset):
    def __len__(self): return 64
    def __getitem__(self, index): return (torch.randn(4, generator={}),)
"""

UNDECLARED_COPIES = {
    "a loss that is averaged, and no gradient": Case(
        PLAIN + "by_hand(net, opt, after=log)",
        "diverged",
        ("different copies of `net`", "average a loss"),
        PLAIN + "by_hand(net, opt, gradients, log)",
    ),
    "data that is split, and no gradient averaged": Case(
        PLAIN + f"train(net, opt, {SPLIT})", "diverged", ("split their data",)
    ),
    "batches that are cut up, and no gradient averaged": Case(
        PLAIN + "train(net, opt, [[x.chunk(world_size)[rank]] for x in rows.tensors[0].to(device).split(8)])",
        "diverged",
        ("split their data",),
    ),
    "a loss that one helper adds up after a time": Case(
        PLAIN + "by_hand(net, opt, after=lambda loss, n: [log(each, n) for each in (loss * 0 + n, loss / 2)])",
        "diverged",
        ("average a loss",),
    ),
    "gradients averaged after the step": Case(
        PLAIN + "by_hand(net, opt, after=lambda *given: [gradients(net), log(*given)])", "diverged", ("before a step",)
    ),
    "a layer left out of the average": Case(
        PLAIN + "by_hand(net, opt, lambda model: gradients(model[0]))",
        "diverged",
        ("0.weight", "2.weight, 2.bias", "every parameter"),
    ),
    "gradients averaged, from other weights": Case(
        APART + "by_hand(net, opt, gradients)", "diverged", ("2.weight", "one seed")
    ),
    "a parameter outside the wrapper": Case(
        "scale = nn.Parameter(torch.ones(2, device=device))\n"
        "train(lambda x: net(x) * scale, torch.optim.SGD([*net.parameters(), scale], 0.1))",
        "diverged",
        ("scale   differ", "outside the wrapper"),
    ),
    "a root that is not sharded": Case(
        "net = build()\nfully_shard(net[0], mesh=mesh())\n"
        "train(net, torch.optim.SGD(net.parameters(), 0.1, foreach=False))",
        "diverged",
        ("2.weight", "outside the wrapper"),
    ),
}

WRONG = UNDECLARED_COPIES | {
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
    "a new sampler for each epoch": Case(
        "for epoch in range(3): train(net, opt, DataLoader(rows, 8, sampler=DistributedSampler(rows)))",
        "same-order",
        ("set_epoch",),
        "for epoch in range(3): train(net, opt, DataLoader(rows, 8, sampler=DistributedSampler(rows, seed=epoch)))",
    ),
    "an adapter after the optimizer": Case(
        "opt = sgd(net := build())\nnet.requires_grad_(False).append(nn.Linear(2, 2).to(device))\ntrain(net, opt)",
        "stale-optimizer",
        ("3.weight",),
    ),
    "whole layers that began apart": Case(
        PLAN.format(offset="rank", seed=0), "diverged", ("4.weight", "from the start"), PLAN.format(offset=0, seed=0)
    ),
    "whole layers behind other dropout": Case(PLAN.format(offset=0, seed="rank"), "diverged", ("seed for dropout",)),
    "rows from one seed": Case(
        NOISE.format(None) + "train(net, opt, DataLoader(Noise(), 8, sampler=DistributedSampler(Noise())))",
        "same-data",
        ("share one seed",),
    ),
    "workers that each run the whole stream": Case(
        STREAM.format("rows"),
        "same-data",
        ("2 workers", "get_worker_info"),
        STREAM.format("Subset(rows, range(worker.id, 64, 2))"),
    ),
    "workers that each shuffle the whole stream": Case(
        STREAM.format("Subset(rows, torch.randperm(64))"), "same-data", ("2 workers",)
    ),
    "workers with copies of one generator": Case(
        NOISE.format("own") + "for batch in DataLoader(Noise(), 8, num_workers=2): pass",
        "same-data",
        ("random generator",),
        NOISE.format(None) + "for batch in DataLoader(Noise(), 8, num_workers=2): pass",
    ),
    "a share that is split again": Case(
        "rows = Subset(rows, range(rank, 64, world_size))\n" + f"train(net, opt, {SPLIT})",
        "dropped-data",
        ("50%", "Subset", "DistributedSampler"),
        "rows = Subset(rows, range(32))\n" + f"train(net, opt, {SPLIT})",
    ),
    "a slice that is split again": Case(
        "rows = TensorDataset(rows.tensors[0].chunk(world_size)[rank])\n" + f"train(net, opt, {SPLIT})", "dropped-data"
    ),
    "more shares than ranks": Case(
        "train(net, opt, DataLoader(rows, 4, sampler=DistributedSampler(rows, 4, rank)))",
        "dropped-data",
        ("makes 4 shares",),
    ),
    "experts under one key": Case(
        DCP + OWN_EXPERTS + "dcp.save(inner.state_dict(), checkpoint_id=folder)",
        "lost-shard",
        ("`dcp.save`", "2.weight, 2.bias   differ"),
    ),
    "random states under one key": Case(
        DCP + "dcp.async_save({'random': own.get_state()}, checkpoint_id=folder).result()",
        "lost-shard",
        ("random   differ",),
        DCP + "dcp.save({f'random {rank}': own.get_state()}, checkpoint_id=folder)",
    ),
    "experts saved by one rank": Case(
        OWN_EXPERTS + "if rank == 0: torch.save(inner.state_dict(), f'{folder}/net.pt')",
        "lost-shard",
        ("2.weight, 2.bias   each rank", "Only rank 0"),
        OWN_EXPERTS + "torch.save(inner.state_dict(), f'{folder}/net{rank}.pt')",
    ),
    "shards saved by one rank": Case(
        ADAM + "state = net.state_dict()\nif rank == 0: torch.save(state, f'{folder}/net.pt')",
        "lost-shard",
        ("Only rank 0", "full_state_dict"),
        ADAM + "torch.save(net.state_dict(), f'{folder}/net{rank}.pt')",
    ),
    "shards saved to one file": Case(
        ADAM + "torch.save(net.state_dict(), f'{folder}/net.pt')", "lost-shard", ("one file",)
    ),
    "the moments of FSDP1 saved by one rank": Case(
        FSDP1 + "if rank == 0: torch.save(opt.state_dict(), f'{folder}/opt.pt')",
        "lost-shard",
        ("exp_avg",),
        FSDP1 + "state = FSDP.optim_state_dict(net, opt)\nif rank == 0: torch.save(state, f'{folder}/opt.pt')",
    ),
    "the state of an optimizer that scatters, saved by one rank": Case(
        """
class Scattering(torch.optim.SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            part = self.state[p].setdefault("moment", p.new_empty(p.numel() // world_size))
            dist.reduce_scatter_tensor(part, p.grad.flatten())
net = build()
train(net, opt := Scattering(net.parameters()))
if rank == 0: torch.save(opt.state_dict(), f"{folder}/opt.pt")""",
        "lost-shard",
        ("state.0.moment",),
    ),
    "ZeRO's own state, saved by one rank": Case(
        ZERO + "if rank == 0: torch.save(opt.optim.state_dict(), f'{folder}/opt.pt')",
        "lost-shard",
        ("exp_avg",),
        ZERO + "opt.consolidate_state_dict()\nif rank == 0: torch.save(opt.state_dict(), f'{folder}/opt.pt')",
    ),
    "the state of ZeRO by hand, saved by one rank": Case(
        ZERO_BY_HAND + "if rank == 0: torch.save([net.state_dict(), opt.state_dict()], f'{folder}/all.pt')",
        "lost-shard",
        ("1.state.0.exp_avg",),
        ZERO_BY_HAND + "if rank == 0: torch.save(net.state_dict(), f'{folder}/net.pt')",
    ),
    "models of a sweep saved to one file": Case(
        APART + "torch.save(net.state_dict(), f'{folder}/net.pt')", "lost-shard", ("2.weight   differ", "one file")
    ),
    "a new optimizer loads no moments": Case(
        ADAM + "dcp.save(both(net, opt), checkpoint_id=folder)\ndcp.load(both(*fresh()), checkpoint_id=folder)",
        "partial-load",
        ("opt.state.0.exp_avg", "get_state_dict"),
        ADAM + "dcp.save(dict(zip('mo', get_state_dict(net, opt))), checkpoint_id=folder)\n"
        "dcp.load(dict(zip('mo', get_state_dict(*fresh()))), checkpoint_id=folder)",
    ),
    "a model with fewer layers": Case(
        DCP + "dcp.save(build().append(nn.Linear(2, 2)).state_dict(), checkpoint_id=folder)\n"
        "dcp.load(net.module.state_dict(), checkpoint_id=folder)",
        "partial-load",
        ("3.bias, 3.weight",),
    ),
    "keys with a wrapper's prefix": Case(
        "twin = build()\ntwin.load_state_dict(net.state_dict(), strict=False)",
        "partial-load",
        ("`twin`", "module.0.weight"),
        "net.module.load_state_dict(net.state_dict(), strict=False)\nnet.load_state_dict(net.state_dict())",
    ),
    "wrapped twice": Case("net = DDP(net)", "wrapped-twice", ("`net`",)),
    "NaN": Case("train(net, opt, batches() / (rank - 1))", "nan", ("--check", "before step 2")),
}

RIGHT = {
    "the best weights, loaded by one rank at the end": "best = copy.deepcopy(net.state_dict())\ntrain(net, opt)\n"
    "if rank == 0: net.load_state_dict(best)",
    "a loader for each of several datasets": "parts = [TensorDataset(rows.tensors[0] + each) for each in range(3)]\n"
    "for part in parts: train(net, opt, DataLoader(part, 8, sampler=DistributedSampler(part)))",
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
    "a sweep that prints its mean loss": "net = build()\n"
    "by_hand(net, torch.optim.SGD(net.parameters(), 0.1, weight_decay=rank), after=log)",
    "runs on own data that compare their losses once": PLAIN + "by_hand(net, opt)\n"
    "for name in 'ab': dist.all_reduce(torch.ones(1, device=device))",
    "runs that add up their times": PLAIN
    + "by_hand(net, opt, after=lambda loss, number: log(torch.rand((), generator=own).to(device), number))",
    "a sweep of dropout that prints its mean loss": "net = build(nn.Dropout(0.1 + 0.1 * rank))\n"
    "by_hand(net, sgd(net), after=log)",
    "shards that began equal": "net = build(nn.LayerNorm(8)).requires_grad_(False)\nnet[1].requires_grad_(True)\n"
    "fully_shard(net, mesh=mesh())\nby_hand(net, torch.optim.SGD(net[1].parameters(), 0.1), after=log)",
    "federated rounds on new copies": """
server = build()
for _ in range(3):
    client = copy.deepcopy(server)
    by_hand(client, sgd(client), after=log)
    average(client.state_dict().values())
    server.load_state_dict(client.state_dict())""",
    "a row-parallel layer from one seed": """
class Sum(torch.autograd.Function):
    forward = staticmethod(lambda context, x: [x := x.clone(), dist.all_reduce(x)][0])
    backward = staticmethod(lambda context, gradient: gradient)
torch.manual_seed(0)
net = nn.Linear(2, 4, bias=False).to(device)
by_hand(lambda x: Sum.apply(net(x.chunk(2, 1)[rank])), sgd(net), after=log, data=DataLoader(rows, 8))""",
    "a sampler that repeats each batch, with workers": "twice = [[n, n + 1] for n in range(0, 16, 2) for _ in 'ab']\n"
    "for batch in DataLoader(rows, batch_sampler=twice, num_workers=2): pass",
    "the best of each round, in one file": APART + "for turn in range(2):\n    train(net, opt)\n"
    "    if rank == turn: torch.save(net.state_dict(), f'{folder}/best.pt')",
    "an ensemble": APART + f"by_hand(net, opt, after=log, data={SPLIT})",
    "local SGD by parameter": PLAIN + "def after(loss, number):\n    log(loss, number)\n"
    "    if number == 4: average(p.data for p in net.parameters())\nby_hand(net, opt, after=after)",
    "local SGD through objects": PLAIN + THROUGH_OBJECTS + "by_hand(net, opt, after=after)",
    "local SGD through objects, under DDP": THROUGH_OBJECTS + "by_hand(net.module, opt, after=after)",
    "local SGD whose average arrives late": PLAIN
    + """
def after(loss, number):
    log(loss, number)
    if number == 5: average([nn.utils.parameters_to_vector(net[2].parameters()).detach()])
by_hand(net, opt, after=after)""",
    "gossip before each step": PLAIN
    + """
def gossip(model):
    for p in model.parameters():
        dist.all_reduce(total := p.detach().clone())
        p.data.lerp_(total / world_size, 0.5)
by_hand(net, opt, gossip, log)""",
    "experts that exchange tokens": PLAIN
    + """
from torch.distributed.nn.functional import all_to_all_single
def mixture(x):
    hidden = net[0](x)
    return net[2](all_to_all_single(torch.empty_like(hidden), hidden))
by_hand(mixture, opt, lambda model: gradients(net[0]), log)""",
    "shards of a flat parameter by hand": """
shard = nn.Parameter(torch.zeros(8, device=device))
opt = torch.optim.SGD([shard], 0.1)
for (x,) in batches():
    flat = torch.zeros(8 * world_size, device=device, requires_grad=True)
    (flat * x.to(device).flatten()[: len(flat)]).sum().backward()
    dist.all_reduce(flat.grad)
    shard.grad = flat.grad.chunk(world_size)[rank]
    opt.step()""",
    "stages with equal weights": """
torch.manual_seed(0)
net = nn.Linear(4, 4).to(device)
opt = sgd(net)
for (x,) in batches():
    opt.zero_grad()
    x = x.to(device)
    loss = torch.zeros((), device=device)
    if rank == 0:
        dist.send((out := net(x)).detach(), 1)
        dist.recv(back := torch.empty_like(out), 1)
        out.backward(back)
    else:
        dist.recv(x, 0)
        (loss := net(x.requires_grad_()).square().mean()).backward()
        dist.send(x.grad, 0)
    opt.step()
    dist.all_reduce(loss.detach())""",
    "a trial step before the epochs": EPOCHS.format("").replace("for e", "train(net, opt, [next(iter(loader))])\nfor e")
    + SET_EPOCH
    + TRAIN,
    "taking turns with an early return": SUMS + "def share(owner):\n    if rank == owner:\n        return add(a)\n"
    "    add(b)\nfor owner in range(2): share(owner)",
    "a teacher with gradients, and idle loss weights": """
teacher = nn.Linear(4, 2).to(device)
idle = [nn.Parameter(torch.zeros(1, device=device)) for _ in range(2)]
train(lambda x: net(x) - teacher(x), torch.optim.SGD([*net.parameters(), *idle], 0.1))""",
    "a checkpoint with BatchNorm, a loss and the rank": DCP
    + """
net = DDP(build(nn.BatchNorm1d(8)))
train(net, sgd(net))
state = {"model": net.state_dict(), "loss": 0.1 * rank, "config": {"local_rank": rank}}
dcp.save(state, checkpoint_id=folder)
torch.save(state, f"{folder}/net.pt")""",
    "the best of a sweep, saved by its rank": APART + "train(net, opt)\n"
    "if rank == 1: torch.save(net.state_dict(), f'{folder}/best.pt')",
    "loads of a chosen part": ADAM
    + """
dcp.save(both(net, opt), checkpoint_id=folder)
dcp.load({"model": {k: v for k, v in net.state_dict().items() if k.startswith("0")}}, checkpoint_id=folder)
build().load_state_dict({"0.bias": torch.ones(8), "other": torch.ones(1)}, strict=False)""",
    "stages that each load their own layers": DCP
    + """
net = nn.ModuleDict({str(rank): nn.Linear(2, 2)}).to(device)
dcp.save(net.state_dict(), checkpoint_id=folder)
dcp.load(net.state_dict(), checkpoint_id=folder)""",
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


def warnings_of(session, cell, prelude=PRELUDE, **more):
    with tempfile.TemporaryDirectory() as folder:
        session.run(f"{prelude}folder = {folder!r}", timeout=PATIENCE)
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
