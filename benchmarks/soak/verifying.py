"""`%dist_verify` over many seeds: right steps must pass, and one layer's gradient that is 5% too large must not."""

import functools
import statistics

import nbdist
from support import public_models

SEEDS = 20
STEP = "step(model, batch)"
# Roundings tip ReLUs and routers over, which moves a gradient far more than the rounding itself.
WITH_EDGES = """
class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(256, 4), nn.ModuleList(nn.Linear(256, 256) for _ in range(4))
    def forward(self, x):
        weight, chosen = self.router(x).softmax(-1).max(-1, keepdim=True)
        return sum(expert(x) * weight * (chosen == number) for number, expert in enumerate(self.experts))
def prepare(kind, parallelism, dtype, seed):
    global model, batch, step
    torch.manual_seed(seed)
    middle = Routed() if kind == "a router" else nn.ReLU()
    net = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256), middle, nn.Linear(256, 16))
    model = parallelize_module(net.to(dtype), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    batch = torch.randn(2048, 256).to(dtype), torch.randint(16, (2048,))
    def step(model, batch):
        nn.functional.cross_entropy(model(batch[0]).float(), batch[1]).backward()
"""
SPOIL = """
def spoiled(model, batch):
    step(model, batch)
    weights = [each for each in model.parameters() if each.dim() == 2]
    weights[len(weights) // 2].grad *= 1.05 if dist.get_world_size() > 1 else 1
"""


def run(chance, share):
    seeds = [chance.randrange(1 << 30) for _ in range(max(1, round(SEEDS * share)))]
    with nbdist.start(2, quiet=True, env={"CUDA_VISIBLE_DEVICES": ""}) as session:
        session.run(public_models.SET_UP + SPOIL)
        for kind, parallelism in public_models.COMBINATIONS:
            yield from _sweep(session, kind, parallelism, seeds, spoils=parallelism != "FSDP1")
        session.run(WITH_EDGES)
        for kind in ("ReLUs", "a router"):
            yield from _sweep(session, kind, "tensor parallelism", seeds, spoils=False)


def _sweep(session, kind, parallelism, seeds, spoils):
    for dtype in ("float32", "bfloat16"):
        prepare = functools.partial(public_models.prepare, session, kind, parallelism, dtype)
        name = f"{kind} under {parallelism} in {dtype}"
        errors = []
        for seed in seeds:
            prepare(seed)
            try:
                layers = session.verify(STEP).layers
                errors += [each for layer in layers for each in layer.errors if each.phase == "gradient"]
            except (nbdist.DistributedError, nbdist.OptionError) as error:
                yield f"{name}, seed {seed}: {error}"
        if errors:
            used = max(each.error / each.tolerance for each in errors)
            typical = statistics.median(each.tolerance for each in errors)
            print(f"{name}: tolerance {typical:.2g}, of which at most {used:.0%} was used", flush=True)
        if spoils and dtype == "bfloat16":
            try:
                session.verify("spoiled(model, batch)")
                yield f"{name}: an error of 5% was missed"
            except nbdist.VerificationError:
                pass
