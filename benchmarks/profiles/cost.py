"""What a profile adds to a step, and what following the phases adds to a cell that is not profiled."""

import statistics

from profiles.causes import quiet_session

ROUNDS = 16
SECONDS_OF_A_RUN = 0.6
MODELS = {
    "Transformer, 4 layers of width 128": (
        "nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True), 4)",
        (4, 32, 128),
    ),
    "MLP, 4 layers of width 512": ("mlp(4, 512)", (64, 512)),
    "MLP, 50 layers of width 32": ("mlp(50, 32)", (8, 32)),
    "One layer of width 8": ("mlp(1, 8)", (8, 8)),
}
SETUP = """
import statistics, time
from torch import nn
from nbdist._training import events
def mlp(depth, width):
    return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU())))
model = nn.parallel.DistributedDataParallel({model})
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
x = torch.randn{shape}
def train(steps, follows_phases=True):
    for subscription in [] if follows_phases else list(events._of_the_cell):
        if type(getattr(subscription.callback, "__self__", None)).__name__ == "Phases":
            subscription.cancel()
    began = time.perf_counter()
    for batch in torch.utils.data.DataLoader([x] * steps, batch_size=None):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return (time.perf_counter() - began) / steps
train(5)
seconds = train(10)
"""


def measure(words, verbose):
    """The three kinds of run take turns, and neighbours in time are compared, so that a drift hits them alike."""
    print("| Model under DDP, 2 ranks | A step | Added when off | Added by --profile |\n|---|---|---|---|")
    with quiet_session(2) as session:
        for name, (model, shape) in MODELS.items():
            if words and not any(word in name for word in words):
                continue
            session.run(SETUP.format(model=model, shape=shape))
            steps = max(20, round(SECONDS_OF_A_RUN / session.pull("seconds", 0)))
            times = {"bare": [], "off": [], "on": []}
            for turn in range(ROUNDS):
                for kind in list(times)[:: -1 if turn % 2 else 1]:
                    session.run(f"seconds = train({steps}, {kind != 'bare'})", profile=kind == "on")
                    times[kind].append(session.pull("seconds", 0))
            step = f"{1000 * statistics.median(times['off']):.3g} ms"
            print(f"| {name} | {step} | {_added(times['off'], times['bare'])} | {_added(times['on'], times['off'])} |")


def _added(ours, theirs):
    low, middle, high = statistics.quantiles([mine / other - 1 for mine, other in zip(ours, theirs, strict=True)])
    return f"{middle:+.1%} ({low:+.1%} to {high:+.1%})"
