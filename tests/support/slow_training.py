"""Training with a planted cause of slowness, which `bug = False` mends. Its layers sleep, so ranks can share cores."""

from dataclasses import dataclass

PRELUDE = '''
import contextlib, gc, random, time
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset

class Sleep(torch.autograd.Function):
    @staticmethod
    def forward(context, x, forward, backward):
        context.seconds = backward
        time.sleep(forward)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        time.sleep(context.seconds)
        return gradient, None, None

class Layer(nn.Linear):
    """Takes so many seconds for each 8 rows."""
    def __init__(self, forward=0.008, backward=0.012):
        super().__init__(8, 8)
        self.seconds = forward, backward

    def forward(self, x):
        return Sleep.apply(super().forward(x), *(seconds * len(x) / 8 for seconds in self.seconds))

class Net(nn.Module):
    def __init__(self, **slow):
        super().__init__()
        self.embed, self.attention, self.head = Layer(), Layer(**slow), Layer()

    def forward(self, x):
        return self.head(self.attention(self.embed(x)))

class Rows(Dataset):
    def __init__(self, count, seconds):
        self.count, self.seconds = count, seconds

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return torch.randn(8)

def use(made):
    global model, optimizer
    model, optimizer = made, torch.optim.SGD(made.parameters(), 1e-3)

def sharded(net):
    mesh = init_device_mesh(device.type, (world_size,))
    for module in (*net.children(), net):
        fully_shard(module, mesh=mesh)
    return net

def pipeline(stage, parts, kind=ScheduleGPipe):
    global schedule
    use(stage)
    schedule = kind(PipelineStage(model, rank, world_size, device), parts, loss_fn=nn.MSELoss())

def learn(x):
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()

def pipeline_step(step):
    x = torch.randn(32, 8)
    schedule.step(*[x][: rank == 0], target=x if rank == world_size - 1 else None)
    optimizer.step()
    optimizer.zero_grad()

def build():
    use(DDP(Net()))

def one_step(step):
    learn(torch.randn(8, 8))

def train(steps):
    for step in range(steps):
        one_step(step)
'''


@dataclass(frozen=True)
class Cause:
    code: str
    size: int
    source: str
    ranks: tuple[int, ...] | None = None
    mentions: tuple[str, ...] = ()
    is_exact: bool = True
    """The mend removes the cause wholly, and changes nothing else."""


def _loader(arguments):
    return f"def train(steps):\n    for x in DataLoader({arguments}, batch_size=8):\n        learn(x)"


def _after_each_step(condition, call, definition):
    return (
        f"{definition}\ndef one_step(step):\n    learn(torch.randn(8, 8))\n    if bug and {condition}:\n        {call}"
    )


def _model(expression):
    return f"def build():\n    use({expression})"


def _rows(expression, more=""):
    return f"{more}\ndef one_step(step):\n    learn(torch.randn({expression}, 8))"


def _pipeline(arguments):
    return f"def build():\n    pipeline({arguments})\none_step = pipeline_step"


_EPOCHS = """
def slow_start(worker):
    time.sleep(0.3)
def build():
    global loader
    use(DDP(Net()))
    loader = DataLoader(Rows(40, 0), batch_size=8, num_workers=1, worker_init_fn=slow_start, persistent_workers=not bug)
def train(steps):
    for epoch in range(max(1, steps // 5)):
        for x in loader:
            learn(x)
"""
_GENERATOR = """
def read_shards(steps):
    for _ in range(steps):
        time.sleep(0.05 * bug)
        yield torch.randn(8, 8)
def train(steps):
    for x in read_shards(steps):
        learn(x)
"""
GET_BATCH = """
def get_batch():
    time.sleep(0.05 * bug)
    return torch.randn(8, 8)
def train(steps):
    for _ in range(steps):
        learn(get_batch())
"""
_SLOW_OPTIMIZER = """
class Slow(torch.optim.SGD):
    def step(self):
        super().step()
        time.sleep(0.05 if bug and rank == 1 else 0)
def build():
    global model, optimizer
    model = DDP(Net())
    optimizer = Slow(model.parameters(), 1e-3)
"""
_BY_HAND = """
def build():
    use(Net(forward=0.06 if bug and rank == 0 else 0.008))
def one_step(step):
    model(torch.randn(8, 8)).square().mean().backward()
    dist.all_reduce(torch.cat([p.grad.flatten() for p in model.parameters()]))
    optimizer.step()
    optimizer.zero_grad()
"""
_SMALL_CALLS = """
def one_step(step):
    learn(torch.randn(8, 8))
    metrics = torch.zeros(150)
    for part in metrics.split(1 if bug else 150):
        dist.all_reduce(part)
"""
_SMALL_BUCKETS = """
class Scaled(Net):
    def __init__(self):
        super().__init__()
        self.scales = nn.ParameterList(torch.ones(8) for _ in range(200))
    def forward(self, x):
        return super().forward(x * torch.stack(list(self.scales)).mean(0))
def build():
    use(DDP(Scaled(), bucket_cap_mb=1e-5 if bug else 25))
"""
_LARGE_CALL = """
def one_step(step):
    learn(torch.randn(8, 8))
    if bug:
        dist.all_reduce(table)
table = torch.zeros(12_000_000)
"""
_ACCUMULATION = """
class Wide(Net):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(3_000_000))
    def forward(self, x):
        return super().forward(x) * self.table[0]
def build():
    use(DDP(Wide()))
def one_step(step):
    for part in range(4):
        with contextlib.nullcontext() if bug or part == 3 else model.no_sync():
            model(torch.randn(1, 8)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
_UPLOAD = "def upload():\n    time.sleep(0.05)"
_CHECKPOINT = "def write_checkpoint():\n    time.sleep(0.4)"
_EVALUATE = "def evaluate():\n    with torch.no_grad():\n        for _ in range(8): model.module(torch.randn(8, 8))"
_CHECKPOINTED = """
class Checkpointed(Net):
    def forward(self, x):
        return self.head(torch.utils.checkpoint.checkpoint(self.attention, self.embed(x), use_reentrant=True))
def build():
    use(DDP(Checkpointed(forward=0.05 if bug and rank == 1 else 0.008)))
"""
_LENGTHS = "lengths = [random.Random(step).sample([2, 4, 8, 18], 4) for step in range(100)]"

CAUSES = {
    "loader without workers": Cause(
        "input", 2, _loader("Rows(8 * steps, 0.008 * bug)"), (0, 1), ("num_workers=0", "Rows.__getitem__")
    ),
    "slightly slow loader": Cause("input", 4, _loader("Rows(8 * steps, 0.002 * bug)")),
    "one rank's loader": Cause("input", 4, _loader("Rows(8 * steps, 0.01 * (bug and rank == 3))"), (3,)),
    "too few workers": Cause(
        "input", 2, _loader("Rows(8 * steps, 0.016 * bug), num_workers=1"), mentions=("num_workers=1",)
    ),
    "workers start at each epoch": Cause("input", 2, _EPOCHS, mentions=("persistent_workers",)),
    "own generator of batches": Cause("input", 2, _GENERATOR, mentions=("read_shards",)),
    "module slow forward": Cause(
        "straggler",
        4,
        _model("DDP(Net(forward=0.07 if bug and rank == 2 else 0.008))"),
        (2,),
        ("model.attention", "forward"),
    ),
    "module slow backward": Cause(
        "straggler",
        2,
        _model("DDP(Net(backward=0.07 if bug and rank == 1 else 0.012))"),
        (1,),
        ("model.attention", "backward"),
    ),
    "two slow ranks": Cause("straggler", 4, _model("DDP(Net(forward=0.05 if bug and rank % 2 else 0.008))"), (1, 3)),
    "module slow under FSDP2": Cause(
        "straggler", 2, _model("sharded(Net(forward=0.07 if bug and rank == 1 else 0.008))"), (1,), ("model.attention",)
    ),
    "module slow, gradients averaged by hand": Cause("straggler", 2, _BY_HAND, (0,), ("model.attention",)),
    "larger batches on one rank": Cause("straggler", 4, _rows("14 if bug and rank == 1 else 8"), (1,)),
    "slow optimizer on one rank": Cause("straggler", 2, _SLOW_OPTIMIZER, (1,), ("optimizer",)),
    "rank 0 logs": Cause("straggler", 4, _after_each_step("rank == 0", "upload()", _UPLOAD), (0,), ("upload",)),
    "rank 0 saves every tenth step": Cause(
        "straggler",
        2,
        _after_each_step("rank == 0 and step % 10 == 9", "write_checkpoint()", _CHECKPOINT),
        (0,),
        ("write_checkpoint",),
    ),
    "rank 0 evaluates every fifth step": Cause(
        "straggler", 2, _after_each_step("rank == 0 and step % 5 == 4", "evaluate()", _EVALUATE), (0,), ("`evaluate`",)
    ),
    "checkpointed module slow": Cause("straggler", 2, _CHECKPOINTED, (1,), ("model.attention",)),
    "heavy pipeline stage": Cause(
        "straggler", 4, _pipeline("Layer(0.016 if bug and rank == 1 else 0.004, 0.006), 8"), (1,), ("stage",)
    ),
    "long batch in turn": Cause("imbalance", 4, _rows("(17 if step % 4 == rank else 5) if bug else 8")),
    "random lengths": Cause("imbalance", 4, _rows("lengths[step][rank] if bug else 8", _LENGTHS)),
    "long batch in turn under FSDP2": Cause(
        "imbalance", 2, _rows("(14 if step % 2 == rank else 2) if bug else 8", _model("sharded(Net())"))
    ),
    "ranks log in turn": Cause(
        "imbalance", 4, _after_each_step("step % 4 == rank", "upload()", _UPLOAD), mentions=("upload",)
    ),
    "collections in turn": Cause(
        "gc", 4, _after_each_step("step % 4 == rank", "gc.collect()", ""), mentions=("gc.freeze",)
    ),
    "all ranks log": Cause("overhead", 2, _after_each_step("True", "upload()", _UPLOAD), (0, 1), ("upload",)),
    "many small all_reduces": Cause("communication", 2, _SMALL_CALLS, mentions=("150 calls", "join")),
    "needless large all_reduce": Cause("communication", 2, _LARGE_CALL, mentions=("all_reduce",)),
    "tiny DDP buckets": Cause("communication", 2, _SMALL_BUCKETS, mentions=("bucket_cap_mb",), is_exact=False),
    "no no_sync": Cause("communication", 2, _ACCUMULATION, mentions=("no_sync",), is_exact=False),
    "one micro-batch": Cause(
        "bubble", 4, _pipeline("Layer(0.008, 0.012), 1 if bug else 8"), mentions=("micro-batch",), is_exact=False
    ),
    "few micro-batches under 1F1B": Cause(
        "bubble", 4, _pipeline("Layer(0.012, 0.018), 4 if bug else 8, Schedule1F1B"), is_exact=False
    ),
}


def prepare(session, cause, bug):
    session.run(f"{PRELUDE}\nbug = {bug}\n{cause.source}\nbuild()\ntrain(2)")
