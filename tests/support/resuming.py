"""Loops whose periodic saves must give the same run, on gloo and on NCCL."""

from support.faults import PRELUDE, failure_of

NAMES = ("model", "optimizer", "by_step", "by_epoch", "average", "generator", "step", "epoch")
SETUP = """
from torch.utils.data import DataLoader
def fresh():
    global model, optimizer, by_step, by_epoch, average, generator, loader, step, epoch
    torch.manual_seed(0)
    model = DDP(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1)).to(device))
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    by_step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    by_epoch = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    average = [p.detach().clone() for p in model.parameters()]
    generator = torch.Generator().manual_seed(rank)
    loader = DataLoader(torch.randn(16, 4), batch_size=4, shuffle=True, generator=generator)
    step, epoch = 0, -1
    torch.manual_seed(1 + rank)
def learn(x=None):
    assert step != dies_at, "the crash"
    optimizer.zero_grad()
    model((torch.randn(4, 4) if x is None else x).to(device)).square().mean().backward()
    optimizer.step()
    by_step.step()
    for ours, theirs in zip(average, model.parameters()):
        ours.lerp_(theirs.detach(), 0.1)
def state():
    tensors = [*model.state_dict().values(), *average, torch.rand(2), torch.rand(2, device=device)]
    return [t.tolist() for t in tensors], optimizer.param_groups[0]["lr"], step
dies_at = None
"""
LOOPS = {
    "while": "while step < 16:\n    learn()\n    step += 1",
    "for": "for step in range(step + 1, 17):\n    learn()",
    "epochs": (
        "for epoch in range(epoch + 1, 4):\n    for x in loader:\n        learn(x)\n        step += 1\n"
        "    by_epoch.step()"
    ),
    "a function for each epoch": (
        "def one_epoch():\n    global step\n    for x in loader:\n        learn(x)\n        step += 1\n"
        "for epoch in range(epoch + 1, 4):\n    one_epoch()\n    by_epoch.step()"
    ),
}


def check_resuming(session, loop):
    """A run that crashes after its second periodic save, and is built anew and restored, ends as an undisturbed one."""
    session.run(PRELUDE + SETUP + "fresh()\n" + LOOPS[loop] + "\nright = state()\nfresh()\ndies_at = 10")
    session.save(*NAMES)
    failure_of(session, LOOPS[loop], save_every=4)
    session.run("fresh()\ndies_at = None\ntorch.manual_seed(99)")
    said = session.restore()
    assert said.endswith(" old."), said
    assert session.pull("step") == [8, 8]
    session.run(LOOPS[loop] + "\nassert state() == right")
