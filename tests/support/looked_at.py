"""A run with every kind of state that a look could disturb, and the looks that would."""

BUILD = """
import collections, copy, itertools, random
import numpy, torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, RandomSampler

class Counting(nn.Module):
    everywhere = 0
    def __init__(self):
        super().__init__()
        self.calls, self.recent = 0, collections.deque(maxlen=3)
        self.register_buffer("average", torch.zeros(4), persistent=False)
        self.codebook = nn.Parameter(torch.ones(4), requires_grad=False)
    def forward(self, x):
        self.calls += 1
        Counting.everywhere += 1
        self.recent.append(x.sum().item())
        self.average = 0.9 * self.average + 0.1 * x.detach().mean((0, 1))
        self.codebook.data.mul_(0.99)
        return x * self.codebook + self.average + 0.01 * self.calls + 0.001 * sum(self.recent) + random.random()

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.utils.spectral_norm(nn.Linear(4, 4))
        self.second = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.lstm = nn.LSTM(4, 4, 2, dropout=0.5, batch_first=True)
        self.norm, self.frozen, self.counting = nn.BatchNorm1d(3), nn.BatchNorm1d(3).eval(), Counting()
    def forward(self, x):
        x = self.lstm(self.attention(self.second(self.first(x))))[0]
        return self.counting(self.frozen(self.norm(x))).square().mean()

class Rows(Dataset):
    def __init__(self):
        self.rows, self.noise = torch.randn(12, 3, 4), numpy.random.RandomState(1)
    def __len__(self):
        return 12
    def __getitem__(self, index):
        return self.rows[index] + self.noise.rand() + numpy.random.rand()

class Weights:
    "An iterable of the user's own, which shuffles in place and counts its epochs."
    def __init__(self):
        self.order, self.epoch = numpy.arange(1., 7.), 0
    def __iter__(self):
        self.epoch += 1
        numpy.random.default_rng(self.epoch).shuffle(self.order)
        yield from self.order.tolist()

def make_counter():
    count = 0
    def counter():
        nonlocal count
        count += 1
        return count
    return counter

def evaluate():
    global evaluations
    evaluations += 1
    model.eval()
    torch.manual_seed(5)
    with torch.no_grad():
        total = sum(model(x) for x in loader)
    model.train()
    losses.append(total.item())
    return total

torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
model, probe = Net(), torch.randn(2, 3, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)
rows, weights = Rows(), Weights()
loader = DataLoader(rows, 2, sampler=RandomSampler(rows, generator=torch.Generator().manual_seed(2)))
sources = {"new": numpy.random.default_rng(3), "own": random.Random(4), "sobol": torch.quasirandom.SobolEngine(1)}
tickets, counter, losses, evaluations = {"next": itertools.count()}, make_counter(), [0.0], 0

def train(between_steps, in_mid_step):
    global loss, numbers
    numbers = (number for number in range(100))
    for epoch in range(2):
        for x, weight in zip(loader, weights):
            drawn = sources["new"].random() + sources["own"].random() + sources["sobol"].draw().item()
            loss = model(x + drawn) * weight / (1 + next(numbers) + next(tickets["next"]) + counter())
            in_mid_step()
            loss.backward()
            in_mid_step()
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
            losses.append(loss.item())
            between_steps()

def outcome():
    return [each.tolist() for each in (*model.parameters(), *model.buffers())], torch.rand(1).item()
"""

EVALUATIONS = [
    "model(probe)",
    "model.eval()(probe)",
    "model.train()",
    "model.frozen.train()(probe)",
    "model.lstm(probe)[0].sum()",
    "[model(x) for x in loader]",
    "next(iter(loader))",
    "sum(weights), next(iter(weights))",
    "rows[0]",
    "torch.randn(3), probe.clone().normal_(), numpy.random.rand(), random.random(), random.gauss(0, 1)",
    "sources['new'].normal(), sources['own'].random(), sources['sobol'].draw(3)",
    "torch.manual_seed(1), numpy.random.seed(1), random.seed(1)",
    "model(probe), 1 / 0",
]
"""These leave the run alone as looks, and as cells in a pause."""

EDITS = [
    "torch.nn.utils.parametrizations.weight_norm(model.norm)",
    "model.first.bias.register_hook(lambda gradient: gradient * 0)",
    "evaluate()",
    "model.first.bias.data.add_(1)",
    "model.norm.running_var.zero_()",
    "torch._foreach_mul_([p.grad for p in model.parameters() if p.grad is not None] or [probe], 2)",
    "torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3)",
    "torch.add(probe[0, 0], 1, out=model.counting.average)",
    "torch.nn.functional.batch_norm(probe, model.frozen.running_mean, model.frozen.running_var, training=True)",
    "model.norm.running_mean.unsqueeze_(0)",
    "loss.detach().mul_(2)",
    "model.zero_grad()",
    "model.requires_grad_(False)",
    "model.load_state_dict(Net().state_dict())",
    "model.norm.register_forward_hook(lambda *given: given[2] * 2)",
    "torch.autograd.grad(model(probe), model.first.bias)",
    "torch.set_grad_enabled(False)",
    "torch.set_default_dtype(torch.float64)",
    "optimizer.param_groups[0].update(lr=1)",
    "losses.pop(), counter(), weights.order.fill(0), sources.pop('new')",
    "globals()['losses'].clear()",
    "(evaluations := 7)",
    "__import__('random').random()",
]
"""A look undoes these too. In a cell they would be meant."""
