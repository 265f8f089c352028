"""Cells for --check: NaN of each origin, and values that only look like a fault. gloo and NCCL both run them."""

from typing import NamedTuple

import pytest

import nbdist
from support import PATIENCE, silent

PRELUDE = (
    silent.PRELUDE
    + """
import dataclasses
from math import inf, nan
from torch.utils.checkpoint import checkpoint
class Apply(nn.Module):
    def __init__(self, function, *inner):
        super().__init__()
        self.function, self.inner = function, nn.ModuleList(inner)
    def forward(self, *arguments, **named):
        return self.function(*self.inner, *arguments, **named)
is_armed = True
def bad(value=nan, otherwise=1.0):
    return value if is_armed and rank == 1 and step == 3 else otherwise
def fit(model, loss=lambda model, x: model(x).square().mean(), scaler=None, then=lambda: None, make=torch.optim.Adam):
    global net, opt, step, again
    net, opt = model, make(model.parameters())
    scaler = scaler or torch.amp.GradScaler(enabled=False)
    def again():
        global step
        for step, (x,) in enumerate(batches(4), 1):
            opt.zero_grad()
            scaler.scale(loss(net, x.to(device))).backward()
            then()
            scaler.step(opt)
            scaler.update()
    again()
def bad_input(model, x):
    return model(x * bad()).sum()
def root_of_zero():
    return Apply(lambda x: (x.abs() * bad(0.0)).sqrt())
def split(model):
    return parallelize_module(model, mesh(), {"0": ColwiseParallel(), "2": RowwiseParallel()})
mask = torch.full((8, 8), -inf, device=device).triu(1)
"""
)

PIPELINE = """
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
net = nn.Sequential(nn.Linear(4, 4), Apply(lambda x: x * (nan if is_armed and (rank, step) == (0, 3) else 1)))
net, step = net.to(device), 0
opt = sgd(net)
schedule = ScheduleGPipe(PipelineStage(net, rank, 2, device), 2, loss_fn=nn.functional.mse_loss)
def again():
    global step
    for step, (x,) in enumerate(batches(4).to(device), 1):
        opt.zero_grad()
        schedule.step(target=x) if rank else schedule.step(x)
        opt.step()
again()
"""


class Case(NamedTuple):
    cell: str
    words: tuple[str, ...]
    blame: tuple[int, ...] = (1,)
    is_harmless: bool = True


WRONG = {
    "the input": Case(
        "fit(DDP(build(nn.BatchNorm1d(8), nn.ReLU(inplace=True))), bad_input)",
        ("rank 1 raised CheckFailed: NaN came with the input of `net`, in step 3", "argument 1"),
    ),
    "an input in a dataclass": Case(
        "Batch = dataclasses.make_dataclass('Batch', ['rows'])\n"
        "model = DDP(Apply(lambda inner, batch: {'out': (inner(batch.rows['x']),)}, build()))\n"
        "fit(model, lambda model, x: model(batch=Batch({'x': x * bad(inf)}))['out'][0].sum())",
        ("inf came with the input", "batch.rows['x']"),
    ),
    "an input that only the loss masks": Case(
        "fit(DDP(build()), lambda model, x: model(x * bad()).nan_to_num().sum())", ("the input", "loss was finite")
    ),
    "a module, among masks": Case(
        "masking = Apply(lambda x: x + mask), nn.Softmax(1)\nfit(DDP(build(*masking, Apply(lambda x: x * bad()))))",
        ("forward pass of module `3` (Apply)",),
    ),
    "between modules": Case(
        "fit(DDP(Apply(lambda a, b, x: b(a(x) / bad(0.0)), *build()[::2])))", ("own code before module `inner.1`",)
    ),
    "the targets": Case(
        "def loss(model, x):\n    wanted = x[:, :2] * bad()\n    return (model(x) - wanted).sum()\n"
        "fit(DDP(build()), loss)",
        ("in the loss",),
    ),
    "the backward pass": Case("fit(DDP(build(root_of_zero())))", ("backward pass of module `1`", "SqrtBackward")),
    **{
        f"a checkpoint, reentrant: {is_reentrant}": Case(
            f"again_later = Apply(lambda f, x: checkpoint(f, x, use_reentrant={is_reentrant}), "
            "nn.Sequential(nn.Linear(8, 8), root_of_zero()))\nfit(DDP(build(again_later)))",
            ("backward pass", "SqrtBackward"),
        )
        for is_reentrant in (False, True)
    },
    "FSDP": Case("fit(fully_shard(build(root_of_zero()), mesh=mesh()))", ("backward pass of module `1`",)),
    "tensor parallelism": Case("fit(split(build(Apply(lambda x: x * bad()))))", ("forward pass of module `1`",)),
    "a pipeline": Case(PIPELINE, ("forward pass of module `1`", "in step 3"), (0,)),
    "under a scaler": Case("fit(DDP(build()), bad_input, torch.amp.GradScaler(device.type))", ("the input",)),
    "a scaler that skips in vain": Case(
        "fit(build(root_of_zero()), scaler=torch.amp.GradScaler(device.type, 2.0**-20))", ("SqrtBackward", "near 0")
    ),
    "caught by the user": Case("try: fit(build(), bad_input)\nexcept BaseException: pass", ("the input",)),
    "after the backward pass": Case(
        "fit(build(), then=lambda: net[2].bias.grad.mul_(bad()))", ("after the backward pass", "2.bias")
    ),
    "the learning rate": Case(
        "fit(build(), then=lambda: opt.param_groups[0].update(lr=bad(inf, 0.1)))", ("learning rate", "is inf")
    ),
    "the update": Case(
        "fit(build(), lambda model, x: model(x).sum() * 0, make=lambda p: torch.optim.Adam(p, eps=1 - rank))",
        ("update by the optimizer `opt`", "cannot be undone"),
        is_harmless=False,
    ),
    "the optimizer's state": Case(
        "fit(net)\nif rank: opt.state[net.module[0].bias]['exp_avg'][0] = nan\n"
        "fresh = torch.optim.Adam(net.parameters())\n"
        "fresh.load_state_dict(opt.state_dict())\ntrain(net, fresh)",
        ("already in the state of the optimizer `fresh`", "0.bias", "There is NaN or inf in"),
        is_harmless=False,
    ),
    "the weights": Case(
        "if rank: net.module[2].weight.data[0, 0] = nan\nfit(net)",
        ("already in the weights of module `2`", "step 1", "There is NaN or inf in `net` on rank 1."),
        is_harmless=False,
    ),
    "a shard of the weights": Case(
        "net = build()\nnet[2].weight.data[1, 0] = nan\nfit(fully_shard(net, mesh=mesh()))",
        ("already in the weights", "2.weight"),
        is_harmless=False,
    ),
}

RIGHT = silent.RIGHT | {
    "masks": "attend = Apply(lambda x, mask: (x + mask).softmax(1))\n"
    "fit(DDP(build(Apply(lambda f, x: f(x, mask=mask), attend), Apply(lambda x: x + mask), nn.LogSoftmax(1), "
    "Apply(torch.exp))))",
    "labels that are masked": "labels = torch.tensor([1, nan], device=device).expand(8, 2)\n"
    "fit(DDP(Apply(lambda f, x, y: (f(x) - y.nan_to_num())[~y.isnan()], build())), lambda m, x: m(x, labels).sum())",
    "a gradient that is masked": "fit(DDP(build(Apply(lambda x: torch.where(x > 0, x, 0).sqrt()))))",
    "a gradient that a hook mends": "model = build(root_of_zero())\n"
    "for p in model.parameters(): p.register_hook(lambda g: g.nan_to_num(0, 0, 0))\nfit(DDP(model))",
    "an evaluation": "def evaluate():\n    with torch.no_grad():\n"
    "        dist.all_reduce(net(torch.full((1, 4), nan, device=device)))\nfit(net, then=evaluate)",
    "overflows": """
def loss(model, x):
    with torch.autocast(device.type, torch.float16):
        return model(x * bad(1e6)).float().square().mean()
for fused in (False, True):
    scaler = torch.amp.GradScaler(device.type, 2.0**18)
    fit(DDP(build(nn.ReLU())), loss, scaler, make=lambda p: torch.optim.Adam(p, fused=fused))
    assert scaler.get_scale() < 2.0**18""",
    "a step skipped, and mended": """
for step, (x,) in enumerate(batches(3)):
    net(x.to(device)).sum().backward()
    if step or not rank: opt.step()
    for p in net.parameters(): dist.broadcast(p.data, 0)""",
    "vmap and sparse gradients": "torch.vmap(build())(torch.ones(3, 4, device=device))\n"
    "fit(nn.Embedding(4, 2, sparse=True).to(device), lambda m, x: m((x > 0).long()).sum(), make=torch.optim.SGD)",
}

_IS_FINITE = """
state = [*net.state_dict().values(), *(value for each in opt.state.values() for value in each.values())]
assert all(getattr(each, "_local_tensor", each).isfinite().all() for each in state)
"""


def failure_of(session, cell):
    session.run(PRELUDE, timeout=PATIENCE)
    with pytest.raises(nbdist.RankError) as caught:
        session.run(cell, check=True, timeout=PATIENCE)
    assert caught.value.report.kind == "error" and "CheckFailed" in str(caught.value), caught.value
    return caught.value


def check_wrong(session, name):
    case = WRONG[name]
    error = failure_of(session, case.cell)
    assert tuple(error.report.blame) == case.blame and all(word in str(error) for word in case.words), error
    assert case.is_harmless or "All variables are intact" not in str(error), error
    if case.is_harmless:
        session.run(f"{_IS_FINITE}is_armed = False\nagain(){_IS_FINITE}", check=True, timeout=PATIENCE)


def check_right(session, name):
    assert silent.warnings_of(session, RIGHT[name], PRELUDE, check=True) == []
