"""Parallel steps with a planted mistake, each with its mended form, and right steps of many kinds.

gloo and NCCL both run them. A set-up defines `model`, `batch` and `step`, and may read `bug`.
"""

from typing import NamedTuple

import pytest

import nbdist
from nbdist._protocol.report_text import report_text

PRELUDE = """
import collections, contextlib, copy, random, numpy, torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

class Attention(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.n_heads, self.head_dim, self.dropout = 4, 4, dropout
        self.q, self.k, self.v, self.out = (nn.Linear(16, 16) for _ in range(4))
    def attend(self, q, k, v):
        q, k, v = (t.unflatten(-1, (self.n_heads, -1)).transpose(1, 2) for t in (q, k, v))
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout, is_causal=True)
        return mixed.transpose(1, 2).flatten(2)
    def forward(self, x):
        return self.out(self.attend(self.q(x), self.k(x), self.v(x)))
class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)
    def forward(self, x):
        return self.down(F.gelu(self.up(x)))
class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm1, self.attn, self.norm2, self.mlp = nn.LayerNorm(16), Attention(dropout), nn.LayerNorm(16), Mlp()
        self.drop = nn.Dropout(dropout)
    def forward(self, x):
        x = x + self.drop(self.attn(self.norm1(x)))
        return x + self.drop(self.mlp(self.norm2(x)))
class Net(nn.Module):
    def __init__(self, dropout=0.0, tied=False, layers=3):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(12, 16)
        self.blocks = nn.Sequential(*(Block(dropout) for _ in range(layers)))
        self.head = nn.Linear(16, 12, bias=False)
        if tied:
            self.head.weight = self.embed.weight
        self.to(device)
    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))

def tokens(seed):
    return torch.randint(12, (8, 8), generator=torch.Generator().manual_seed(seed)).to(device)
whole = {"x": tokens(1), "y": tokens(2)}
def share(index=rank, count=world_size, dim=0):
    return {key: value.chunk(count, dim)[index] for key, value in whole.items()}
def entropy(logits, y, **more):
    return F.cross_entropy(logits.float().flatten(0, 1), y.flatten(), **more)
def plain_step(model, batch):
    entropy(model(batch["x"]), batch["y"]).backward()
def mesh(*shape, names=None):
    return init_device_mesh(device.type, shape or (world_size,), mesh_dim_names=names)
def sharded(net, **options):
    options.setdefault("mesh", mesh())
    for block in net.blocks:
        fully_shard(block, **options)
    return fully_shard(net, **options)
def tensor_parallel(net, on, sequence=False):
    rowwise = RowwiseParallel(output_layouts=Shard(1) if sequence else Replicate())
    plan = {f"blocks.*.{name}": ColwiseParallel() for name in ("attn.q", "attn.k", "attn.v", "mlp.up")}
    plan |= {"blocks.*.attn.out": rowwise, "blocks.*.mlp.down": rowwise}
    if sequence:
        plan |= {"blocks.*.norm1": SequenceParallel(), "blocks.*.norm2": SequenceParallel()}
        plan["embed"] = RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1))
        plan["head"] = ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate())
    for block in net.blocks:
        block.attn.n_heads = block.attn.n_heads // on.size()
    return parallelize_module(net, on, plan)

class Copy(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone()
        dist.all_reduce(grad)
        return grad
class Sum(torch.autograd.Function):
    backward = staticmethod(lambda ctx, grad: grad)
    @staticmethod
    def forward(ctx, x):
        x = x.clone()
        dist.all_reduce(x)
        return x
def split(layer, dim):
    layer.weight = nn.Parameter(layer.weight.detach().chunk(world_size, dim)[rank].clone())
    if dim == 0:
        layer.bias = nn.Parameter(layer.bias.detach().chunk(world_size)[rank].clone())
class SplitMlp(Mlp):
    enter, leave = Copy.apply, Sum.apply
    def forward(self, x):
        return self.leave(F.linear(F.gelu(self.up(self.enter(x))), self.down.weight)) + self.down.bias
class SplitAttention(Attention):
    enter = Copy.apply
    def forward(self, x):
        x = self.enter(x)
        return Sum.apply(F.linear(self.attend(self.q(x), self.k(x), self.v(x)), self.out.weight)) + self.out.bias
def split_by_hand():
    net = Net()
    for block in net.blocks:
        block.mlp.__class__, block.attn.__class__ = SplitMlp, SplitAttention
        block.attn.n_heads = 4 // world_size
        for layer in (block.mlp.up, block.attn.q, block.attn.k, block.attn.v):
            split(layer, 0)
        for layer in (block.mlp.down, block.attn.out):
            split(layer, 1)
    return net
def average(model):
    for p in model.parameters():
        dist.all_reduce(p.grad)
        p.grad /= dist.get_world_size()
"""

DEFAULTS = "step, plain, batch = plain_step, Net(), share()\n"
STEP = "step(model, batch)"
PLAIN = "plain_step(plain, whole)"

STATE = """
def state_of(model):
    def values(tensor):
        return None if tensor is None else (tensor.to_local() if hasattr(tensor, "to_local") else tensor).tolist()
    tensors = [*model.parameters(), *model.buffers(), *(p.grad for p in model.parameters())]
    generators = torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist()
    return list(map(id, model.parameters())), list(map(values, tensors)), generators
before = state_of(model)
"""


class Case(NamedTuple):
    setup: str
    phase: str = ""
    name: str = ""
    words: str = ""
    factor: float | None = None
    against: str | None = None
    step: str = STEP


BY_HAND = "model = Net()\ndef step(model, batch):\n    plain_step(model, batch)\n"
SPLIT = "model, batch = split_by_hand(), whole\nif bug:\n    "
STAGES = """
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
plain, net, batch = Net(tied={tied}), Net(tied={tied}), whole
model = nn.Sequential(net.embed, *net.blocks[:2]) if rank == 0 else nn.Sequential(net.blocks[2], net.head)
schedule = Schedule1F1B(PipelineStage(model, rank, 2, device), 4, loss_fn=entropy, scale_grads={scales})
def step(model, batch):
    schedule.step(batch["x"]) if rank == 0 else schedule.step(target=batch["y"])
"""

MISTAKES = {
    "a sum for a mean": Case(
        BY_HAND + "    for p in model.parameters():\n        dist.all_reduce(p.grad)\n"
        "        p.grad /= 1 if bug else world_size",
        "gradient", "embed.weight", "never divided by 2", factor=2,
    ),
    "a mean taken twice": Case(
        "model = DDP(Net())\ndef step(model, batch):\n    plain_step(model, batch)\n"
        "    for p in model.parameters():\n        p.grad /= world_size if bug else 1",
        "gradient", "embed.weight", "divided by 2 once too often", factor=0.5,
    ),
    "no reduction": Case(BY_HAND + "    bug or average(model)", "gradient", "embed.weight", "averaged over ranks 0-1"),
    "a pass that goes round DDP": Case(
        "model = DDP(Net())\ndef step(model, batch):\n    plain_step(model.module if bug else model, batch)",
        "gradient", "embed.weight", "averaged over ranks 0-1",
    ),
    "reduce for all_reduce": Case(
        BY_HAND + "    for p in model.parameters():\n"
        "        dist.reduce(p.grad, 0) if bug else dist.all_reduce(p.grad)\n        p.grad /= world_size",
        "gradient", "embed.weight", "right only on rank 0",
    ),
    "a parameter unfrozen after DDP": Case(
        "net = Net()\nnet.blocks[1].mlp.up.requires_grad_(not bug)\nmodel = DDP(net).requires_grad_(True)",
        "gradient", "blocks.1.mlp.up.weight", "averaged over ranks 0-1",
    ),
    "a gradient that one rank drops": Case(
        "model = DDP(Net())\ndef step(model, batch):\n    plain_step(model, batch)\n"
        "    if bug and rank == 1:\n        model.module.head.zero_grad()",
        "gradient", "head.weight", "`head.weight`",
    ),
    "a second optimizer's model without DDP": Case(
        """
model, other = DDP(Net(layers=1)), Net(layers=1) if bug else DDP(Net(layers=1))
optimizers = {each: torch.optim.SGD(each.parameters()) for each in (model, other)}
def step(model, batch):
    for each in (model, other):
        plain_step(each, batch)
        optimizers[each].step()
        optimizers[each].zero_grad()
""",
        "gradient", "other.embed.weight", "averaged over ranks 0-1",
    ),
    "no_sync on the last micro-batch": Case(
        """
model = DDP(Net())
def step(model, batch):
    for number, (x, y) in enumerate(zip(batch["x"].chunk(2), batch["y"].chunk(2))):
        with model.no_sync() if number == bug else contextlib.nullcontext():
            entropy(model(x), y).backward()
""",
        "gradient", "embed.weight", "averaged over ranks 0-1",
    ),
    "a mean of unequal means": Case(
        """
whole["y"][:4, 2:] = -100
model = DDP(Net())
def step(model, batch):
    count = (batch["y"] != -100).sum().float()
    if not bug:
        dist.all_reduce(count)
        count /= world_size
    (entropy(model(batch["x"]), batch["y"], reduction="sum") / count).backward()
""",
        "loss", "", "mean of unequal means",
    ),
    "batches of unequal sizes": Case(
        """
model, batch = DDP(Net()), {key: value.split([5, 3])[rank] for key, value in whole.items()}
def step(model, batch):
    weight = 1 if bug else len(batch["x"]) * dist.get_world_size() / 8
    (entropy(model(batch["x"]), batch["y"]) * weight).backward()
""",
        "loss", "", "0.75 on rank 0, 1.25 on rank 1",
    ),
    "clipping by a shard's norm": Case(
        """
model = FSDP(Net(), device_id=device)
def step(model, batch):
    plain_step(model, batch)
    nn.utils.clip_grad_norm_(model.parameters(), 0.01) if bug else model.clip_grad_norm_(0.01)
""",
        "gradient", "embed.weight", "clipping by a rank's own norm",
    ),
    "a gather without gradients": Case(
        """
import torch.distributed._functional_collectives as collectives
model = DDP(Net())
def step(model, batch):
    mine = model(batch["x"])
    if bug:
        parts = [torch.empty_like(mine) for _ in range(world_size)]
        dist.all_gather(parts, mine.detach())
        parts[rank] = mine
    else:
        parts = torch.distributed.nn.functional.all_gather(mine)
    features = torch.cat(list(parts))
    F.cross_entropy(features[:, 0] @ features[:, 1].T, torch.arange(len(features), device=device)).backward()
import torch.distributed.nn
""",
        "gradient", "embed.weight", "all_gather", factor=0.5,
    ),
    "a rank's own batch statistics": Case(
        "net = Net()\nnet.blocks[1].norm2 = (nn.BatchNorm1d(8) if bug else nn.LayerNorm(16)).to(device)\n"
        "model = DDP(net)",
        "forward", "blocks.1.norm2", "SyncBatchNorm",
    ),
    "five percent in one layer, in bfloat16": Case(
        """
model = sharded(Net(), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
def step(model, batch):
    plain_step(model, batch)
    model.blocks[1].mlp.up.weight.grad *= 1 + 0.05 * bug * (dist.get_world_size() - 1)
""",
        "gradient", "blocks.1.mlp.up.weight", "1.05 times", factor=1.05,
    ),
    "heads that are not divided": Case(
        "model, batch = tensor_parallel(Net(), mesh()), whole\nmodel.blocks[1].attn.n_heads = 4 if bug else 2",
        "forward", "blocks.1.attn", "`blocks.1.attn.out`",
    ),
    "a norm's gradient not summed under sequence parallelism": Case(
        """
model, batch = tensor_parallel(Net(), mesh(), sequence=True), whole
if bug:
    norm = model.blocks[2].norm2 = nn.LayerNorm(16).to(device)
    norm.register_forward_hook(lambda module, inputs, output: DTensor.from_local(output, mesh_of_all, [Shard(1)]))
from torch.distributed.tensor import DTensor
mesh_of_all = mesh()
""",
        "gradient", "blocks.2.norm2.weight", "summed over ranks 0-1",
    ),
    "no all_reduce in the forward pass": Case(
        SPLIT + "model.blocks[1].mlp.leave = lambda x: x",
        "forward", "blocks.1.mlp", "summed over ranks 0-1", against=PLAIN,
    ),
    "an all_reduce taken twice": Case(
        SPLIT + "model.blocks[1].mlp.enter = lambda x: Copy.apply(Copy.apply(x))",
        "backward", "blocks.1.mlp", "taken twice", factor=2, against=PLAIN,
    ),
    "no all_reduce in the backward pass": Case(
        SPLIT + "model.blocks[1].attn.enter = lambda x: x",
        "backward", "blocks.1.attn", "summed over ranks 0-1", against=PLAIN,
    ),
    "an all_reduce that sums gradients too": Case(
        SPLIT + "model.blocks[1].mlp.leave = lambda x: Copy.apply(Sum.apply(x))",
        "backward", "blocks.1.mlp", "2 times", factor=2, against=PLAIN,
    ),
    "a bias on every rank": Case(
        SPLIT + "mlp = model.blocks[0].mlp\n    mlp.leave = lambda x: Sum.apply(x + mlp.down.bias) - mlp.down.bias",
        "forward", "blocks.0.mlp", "bias belongs after", against=PLAIN,
    ),
    "every rank takes the same share": Case(
        "model, batch = DDP(Net()), share(0 if bug else rank)", "forward", "", "only 50%", against=PLAIN
    ),
    "attention within a rank's own part of the sequence": Case(
        """
import torch.distributed.nn
class Gathering(Attention):
    def attend(self, *parts):
        q, k, v = (torch.cat(torch.distributed.nn.functional.all_gather(each), 1) for each in parts)
        return Attention.attend(self, q, k, v).chunk(world_size, 1)[rank]
model, batch = Net(), share(dim=1)
for block in model.blocks[: 2 if bug else 3]:
    block.attn.__class__ = Gathering
def step(model, batch):
    plain_step(model, batch)
    average(model)
""",
        "forward", "blocks.2.attn", "on rank 1", against=PLAIN,
    ),
    "micro-batches not averaged": Case(
        STAGES.format(tied=False, scales="not bug"), "loss", "", "4 micro-batches", factor=4, against=PLAIN
    ),
    "tied weights in two stages": Case(
        STAGES.format(tied=True, scales=True) + "    bug or dist.all_reduce(net.embed.weight.grad)",
        "gradient", "embed.weight", "summed over ranks 0-1", against=PLAIN,
    ),
}  # fmt: skip

TRAINING_STEP = """
optimizer = torch.optim.AdamW(model.parameters())
def step(model, batch):
    optimizer.zero_grad()
    plain_step(model, batch)
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
step(model, batch)
"""

RIGHT = {
    "dropout": Case("model = DDP(Net(dropout=0.3))", words="Dropout was off"),
    "noise and a skipped layer": Case(
        """
net = Net()
net.blocks[0].register_forward_hook(lambda module, inputs, output: output + torch.randn_like(output))
net.blocks[1].register_forward_hook(lambda module, inputs, output: output * random.random())
model = DDP(net)
""",
        words="`randn` gave a fixed",
    ),
    "autocast": Case(
        "model = DDP(Net())\nstep = torch.autocast(device.type, torch.bfloat16)(plain_step)", words="%"
    ),
    "a whole training step": Case("model = sharded(Net(tied=False))" + TRAINING_STEP, words="`AdamW`"),
    "gradients in DDP's buckets": Case("model = DDP(Net(), gradient_as_bucket_view=True)" + TRAINING_STEP),
    "a static graph": Case("model = DDP(Net(), static_graph=True)"),
    "compressed gradients": Case(
        "from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook\n"
        "model = DDP(Net())\nmodel.register_comm_hook(None, fp16_compress_hook)"
    ),
    "accumulation": Case(
        """
model, batch = DDP(Net()), [share(2 * rank + index, 4) for index in range(2)]
def step(model, batches):
    with model.no_sync():
        plain_step(model, batches[0])
    plain_step(model, batches[1])
""",
        words="`batch[0]['x']`",
    ),
    "FSDP1 in units, with tied weights": Case(
        "from torch.distributed.fsdp.wrap import ModuleWrapPolicy\n"
        "model = FSDP(Net(tied=True), auto_wrap_policy=ModuleWrapPolicy([Block]), device_id=device)\n"
        "plain_step(model, batch)"
    ),
    "FSDP1 with its original parameters, in bfloat16": Case(
        "from torch.distributed.fsdp import MixedPrecision\n"
        "model = FSDP(Net(), use_orig_params=True, mixed_precision=MixedPrecision(torch.bfloat16), device_id=device)"
    ),
    "checkpointing": Case(
        "from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper\nnet = Net(0.1)\n"
        "net.blocks = nn.Sequential(*map(checkpoint_wrapper, net.blocks))\nmodel = sharded(net)"
    ),
    "tensor parallelism with a DTensor's methods": Case(
        "model, batch = tensor_parallel(Net(), mesh()), whole\ndef step(model, batch):\n    plain_step(model, batch)\n"
        "    model.blocks[0].mlp.up.weight.grad.full_tensor()",
        words="`n_heads` = 4",
    ),
    "hooks and a stored world size": Case(
        """
model = Net()
n = dist.get_world_size()
def reduce(p):
    dist.all_reduce(p.grad, async_op=True).wait()
    p.grad /= n
for p in model.parameters():
    p.register_post_accumulate_grad_hook(reduce)
""",
        words="`n` = 1",
    ),
    "gradients that are views of one buffer": Case(
        """
model = Net()
flat = torch.zeros(sum(p.numel() for p in model.parameters()), device=device)
for p, view in zip(model.parameters(), flat.split([p.numel() for p in model.parameters()])):
    p.grad = view.view_as(p)
def step(model, batch):
    plain_step(model, batch)
    dist.all_reduce(flat)
    flat.div_(world_size)
"""
    ),
    "a batch from a loader, and a mask of ones": Case(
        """
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
rows = TensorDataset(whole["x"], whole["y"], torch.ones(8, 8, device=device))
model, loader = DDP(Net()), DataLoader(rows, 2, sampler=DistributedSampler(rows))
def step(model, x, y, mask):
    (entropy(model(x), y, reduction="none") * mask.flatten()).mean().backward()
""",
        step="step(model, *next(iter(loader)))",
        words="`next(iter(loader))[2]`",
    ),
    "a body that takes its own batch": Case(
        "model, data = DDP(Net()), [tuple(share(index).values()) for index in range(world_size)]",
        step="x, y = data[rank]\nloss = entropy(model(x), y)\nloss.backward()",
    ),
    "the sequence first": Case(
        """
torch.manual_seed(0)
model = DDP(nn.TransformerEncoderLayer(4, 2, 8).to(device))
batch = torch.randn(2, 6, 3, 4)[rank].to(device), torch.randn(2, 3, 4)[rank].to(device)
def step(model, batch):
    F.mse_loss(model(batch[0])[-1], batch[1]).backward()
""",
        words="along dimension 1",
    ),
    "stacked micro-batches and a stored batch size": Case(
        """
model, batch, B = DDP(Net()), [each.reshape(2, 2, 8).clone() for each in batch.values()], 2
def step(model, batch):
    for x, y in zip(*batch):
        (entropy(model(x.reshape(B, -1)), y) / 2).backward()
""",
        words="dimension 1. One process had `B` = 4",
    ),
    "a sequence that the ranks cut": Case(
        "model, batch = DDP(Net(layers=0)), share(dim=1)", words="along dimension 1"
    ),
    "sparse gradients": Case("torch.manual_seed(0)\nmodel = DDP(nn.Embedding(12, 12, sparse=True))\n"
        "batch = {key: value.cpu() for key, value in batch.items()}"
    ),
    "gradients reduced to their owners": Case(
        """
model = Net(layers=1)
optimizer = torch.optim.SGD(list(model.parameters())[rank::2])
def step(model, batch):
    plain_step(model, batch)
    for number, p in enumerate(model.parameters()):
        dist.reduce(p.grad, number % world_size)
        p.grad /= world_size
""",
        words="Only some ranks train their copies",
    ),
    "a student and a frozen teacher": Case(
        "model, teacher = DDP(Net()), sharded(Net(layers=1).requires_grad_(False))\ndef step(model, batch):\n"
        "    F.mse_loss(model(batch['x']), teacher(batch['x'])).backward()",
        words="`model`, `teacher`",
    ),
    "the same model on a whole batch of the user's": Case(
        BY_HAND + "    average(model)", against="step(model, whole)", words="world size of 1"
    ),
    "a sharded model as its own reference": Case("model = sharded(Net())", against="step(model, whole)"),
    "a reference in a finer dtype": Case("model = DDP(Net().bfloat16())", against=PLAIN),
    "experts": Case(
        """
class Experts(nn.Module):
    def __init__(self, chosen):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(12, 16)
        self.experts = nn.ModuleList([Mlp() for _ in range(4)][chosen])
        self.to(device)
    def forward(self, tokens, enter=lambda x: x, leave=lambda x: x):
        x = enter(self.embed(tokens))
        return leave(sum(expert(x) for expert in self.experts))
plain, model, batch = Experts(slice(None)), Experts(slice(2 * rank, 2 * rank + 2)), whole
def step(model, batch):
    entropy(model(batch["x"], Copy.apply, Sum.apply), batch["y"]).backward()
""",
        against=PLAIN,
    ),
}  # fmt: skip

ON_FOUR_RANKS = {
    "FSDP2 over tensor and sequence parallelism": Case(
        'grid = mesh(2, 2, names=("dp", "tp"))\nbatch = share(rank // 2, 2)\n'
        'model = sharded(tensor_parallel(Net(), grid["tp"], sequence=True), mesh=grid["dp"])',
        words="of ranks 0, 2,",
    ),
    "hybrid sharding": Case('model = sharded(Net(), mesh=mesh(2, 2, names=("replicate", "shard")))'),
    "FSDP1's hybrid sharding": Case(
        "from torch.distributed.fsdp import ShardingStrategy\n"
        'grid = mesh(2, 2, names=("replicate", "shard"))\n'
        "model = FSDP(Net(), device_mesh=grid, sharding_strategy=ShardingStrategy.HYBRID_SHARD, device_id=device)"
    ),
}


def prepare(session, setup, bug=False):
    session.run(f"{PRELUDE}bug = {bug}\n{DEFAULTS}{setup}\n{STATE}")


def require_no_change(session, step=STEP):
    session.run(f"assert state_of(model) == before\n{step}")


def check_right(session, case):
    prepare(session, case.setup)
    report = session.verify(case.step, case.against)
    require_no_change(session, case.step)
    assert report.kind == "ok"
    return report


def check_mistake(session, case):
    prepare(session, case.setup, bug=True)
    with pytest.raises(nbdist.VerificationError) as raised:
        session.verify(case.step, case.against)
    require_no_change(session, case.step)
    cause = raised.value.report.differences[0]
    assert (cause.phase, cause.name) == (case.phase, case.name), raised.value
    assert not case.factor or cause.factor == pytest.approx(case.factor, rel=0.01), raised.value
    assert cause.error > cause.tolerance
    assert case.words in str(raised.value)
    check_right(session, case)


def check_words(session, case):
    assert case.words in report_text(check_right(session, case))


MODELS = {
    "DDP": "DDP(net, gradient_as_bucket_view=True)",
    "FSDP1": "FSDP(net, use_orig_params=True, device_id=device)",
    "FSDP2": "sharded(net)",
}
# Two models train alike, and only one is verified in between. `trouble` comes in the middle of a backward pass.
TWINS = """
import pathlib, time
class Trouble(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    @staticmethod
    def backward(ctx, grad):
        trouble()
        return grad
def trouble():
    pass
def build():
    net = Net(dropout=0.1, layers=2)
    net.blocks[0].norm1 = nn.BatchNorm1d(8).to(device)
    net.blocks[0].register_forward_hook(lambda module, inputs, output: Trouble.apply(output))
    model = {model}
    model.optimizer, model.losses = torch.optim.AdamW(model.parameters()), []
    return model
def step(model, batch):
    loss = entropy(model(batch["x"]), batch["y"])
    loss.backward()
    model.losses.append(loss.item())
    model.optimizer.step()
model, twin = build(), build()
for each in (model, twin):
    torch.manual_seed(rank)
    step(each, batch)
"""
GO_ON = """
assert state_of(model) == before
def trouble():
    pass
for each in (model, twin):
    torch.manual_seed(rank)
    for _ in range(2):
        step(each, batch)
assert model.losses == twin.losses and len(model.losses) == 3
assert state_of(model)[1] == state_of(twin)[1]
"""
TROUBLES = {
    "a difference": ("pass", nbdist.VerificationError),
    "an error on one rank": ("assert rank == 0", nbdist.RankError),
    "an error in the reference": ("assert dist.get_world_size() > 1", nbdist.OptionError),
}


def check_nothing_changes(session, model, trouble):
    code, error = TROUBLES[trouble]
    prepare(session, TWINS.format(model=MODELS[model]) + f"def trouble():\n    {code}")
    with pytest.raises(error):
        session.verify(STEP)
    session.run(GO_ON)
