"""Tiny trainings, as the cells of a notebook."""

import dataclasses
import textwrap

STEPS_IN_AN_EPOCH = 3

_DEFINITIONS = """
import copy, random
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim.lr_scheduler import ExponentialLR, StepLR
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
import probe

class Sharded(torch.optim.Optimizer):
    "Each rank keeps the momentum of its own slice of each parameter."
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        updated = []
        for parameter in group["params"]:
            gradient = parameter.grad.chunk(world_size)[rank]
            momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(gradient))
            momentum.lerp_(gradient, 0.3)
            updated.append((parameter.chunk(world_size)[rank] - group["lr"] * momentum).flatten())
        mine = torch.cat(updated)
        everyones = [torch.empty_like(mine) for _ in range(world_size)]
        dist.all_gather(everyones, mine)
        for owner, flat in enumerate(everyones):
            for parameter, values in zip(group["params"], flat.split([len(each) for each in updated])):
                parameter.chunk(world_size)[owner].view(-1).copy_(values)

def jitter(x):
    return x * random.uniform(0.9, 1.1)

def loss_of(net, x):
    return (net(x) - x.roll(1, 1)).square().mean()

torch.manual_seed(0)
held_out = torch.randn(4, 6)
"""

# Each gives an epoch of three batches.
_LOADERS = {
    "sampler": "loader = DataLoader(data, batch_size=4, sampler=DistributedSampler(data))",
    "shuffle": "loader = DataLoader(TensorDataset(data.tensors[0][rank::world_size].clone()), 4, shuffle=True)",
    "generator": (
        "generator = torch.Generator().manual_seed(rank)\n"
        "loader = DataLoader(TensorDataset(data.tensors[0][rank::world_size].clone()), 4, True, generator=generator)"
    ),
}


@dataclasses.dataclass(frozen=True)
class Workload:
    ranks: int = 2
    loader: str | None = None
    """A key of `_LOADERS`. Without one there is a single loop over steps, which draws its batches."""
    dropout: bool = True
    """It comes with a seed for each rank."""
    batch_norm: str | None = "trained"
    """Or "frozen"."""
    average: str | None = "everywhere"
    """Where a moving average of the weights is kept. Or "rank 0"."""
    sharded: bool = False
    history: bool = True
    """Rank 0 alone keeps the losses."""
    in_function: bool = False
    for_epoch: bool = False
    """The outer loop is `for epoch in range(epoch + 1, …)`, and not a `while` that ends in `epoch += 1`."""
    zero_grad_last: bool = False

    @property
    def names(self):
        """What the notebook saves."""
        names = ["model", "optimizer", "by_step", "by_epoch", "step", "epoch"]
        if self.average:
            names.append("average")
        if self.history:
            names.append("history")
        if self.loader == "generator":
            names.append("generator")
        return names

    @property
    def build(self):
        layers = ["nn.Linear(6, 6)"]
        if self.batch_norm:
            layers.append("nn.BatchNorm1d(6)")
        if self.dropout:
            layers.append("nn.Dropout(0.3)")
        layers += ["nn.Tanh()", "nn.Linear(6, 6, bias=False)"]
        # A new DDP reorders its buckets after its first step, unless it looks for unused parameters. On more than two
        # ranks that changes the order of a sum, so a resumed run would differ by rounding, with or without nbdist.
        options = f"find_unused_parameters={self.ranks > 2}"
        lines = [_DEFINITIONS, f"model = DDP(nn.Sequential({', '.join(layers)}), {options})"]
        if self.batch_norm == "frozen":
            lines.append("model.module[1].eval()")
        lines += [
            f"optimizer = {'Sharded' if self.sharded else 'torch.optim.Adam'}(model.parameters(), lr=0.05)",
            "by_step = ExponentialLR(optimizer, 0.99)",
            "by_epoch = StepLR(optimizer, 2, 0.9)",
            "step = 0",
            f"epoch = {-1 if self.for_epoch else 0}",
        ]
        if self.average:
            condition = " if rank == 0 else None" if self.average == "rank 0" else ""
            lines.append(f"average = copy.deepcopy(model.module).requires_grad_(False){condition}")
        if self.history:
            lines += ["history = []", "log_every = 1 if rank == 0 else 0"]
        if self.loader:
            lines += ["data = TensorDataset(torch.randn(12 * world_size, 6))", _LOADERS[self.loader]]
        seed = "1 + rank" if self.dropout else "1"
        lines += [f"torch.manual_seed({seed})", f"random.seed({seed})"]
        if self.in_function:
            lines.append(_block("def train():", ["global step, epoch", self._loop()]))
        return "\n".join(lines)

    @property
    def train(self):
        """It goes on from `step` and `epoch`, until the test says that it is enough."""
        return "train()" if self.in_function else self._loop()

    def _loop(self):
        rest = "probe.mark(globals(), 'rest')"
        end_of_epoch = ["by_epoch.step()"] if self.for_epoch else ["by_epoch.step()", "epoch += 1"]
        if self.loader:
            body = ["loader.sampler.set_epoch(epoch)"] if self.loader == "sampler" else []
            body.append(_block("for (x,) in loader:", [*self._step(), "probe.mark(globals(), 'turn')"]))
            body += [*end_of_epoch, rest]
        else:
            body = ["x = torch.randn(4, 6) + rank", *self._step()]
            body += [_block(f"if step % {STEPS_IN_AN_EPOCH} == 0:", end_of_epoch), rest]
        if self.for_epoch:
            return _block("for epoch in range(epoch + 1, 10**6):", [*body, "if probe.is_enough(step): break"])
        return _block("while not probe.is_enough(step):", body)

    def _step(self):
        lines = [
            "probe.mark(globals(), 'forward')",
            "loss = loss_of(model, jitter(x))",
            "loss.backward()",
            "probe.mark(globals(), 'update')",
            "optimizer.step()",
            "by_step.step()",
            "probe.mark(globals(), 'books')",
        ]
        lines.insert(len(lines) if self.zero_grad_last else 0, "optimizer.zero_grad()")
        if self.average:
            update = "for mean, now in zip(average.parameters(), model.parameters()): mean.lerp_(now.detach(), 0.1)"
            lines.append(_block("if average is not None:", [update]))
        if self.history:
            lines.append("if log_every: history.append(loss.item())")
        return [*lines, "step += 1"]


def _block(head, lines):
    return head + "\n" + textwrap.indent("\n".join(lines), "    ")


WORKLOADS = {
    "steps": Workload(),
    "steps, sharded": Workload(sharded=True, in_function=True, average="rank 0"),
    "steps, frozen": Workload(batch_norm="frozen", zero_grad_last=True),
    "steps, three ranks": Workload(ranks=3, sharded=True),
    "steps, replicas only": Workload(dropout=False, batch_norm=None, history=False),
    "sampler": Workload(loader="sampler", in_function=True),
    "sampler, three ranks": Workload(ranks=3, loader="sampler", for_epoch=True, average="rank 0"),
    "sampler, replicas only": Workload(ranks=3, loader="sampler", dropout=False, batch_norm=None, history=False),
    "shuffle": Workload(loader="shuffle", sharded=True, for_epoch=True, zero_grad_last=True),
    "generator": Workload(loader="generator", in_function=True, for_epoch=True, batch_norm="frozen"),
}
