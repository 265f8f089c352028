"""What --check adds to a training step."""

import nbdist

SET_UP = """
import time
from torch import nn
def timed(module, batch):
    model = nn.parallel.DistributedDataParallel(module.to(device))
    optimizer, batch = torch.optim.Adam(model.parameters(), 1e-4), batch.to(device)
    def train(steps):
        began = time.perf_counter()
        for step in range(steps):
            optimizer.zero_grad()
            loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
        loss.item()
        return (time.perf_counter() - began) / steps * 1000
    train(3)
    return train
small = timed(nn.Sequential(*(nn.Linear(128, 128) for _ in range(4))), torch.randn(64, 128))
layers = (nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(4))
transformer = timed(nn.Sequential(*layers), torch.randn(4, 64, 256))
"""
CELLS = {
    "A small DDP step with `--check`": "small(50)",
    "A transformer's DDP step with `--check`": "transformer(3)",
}


def checks(rounds):
    with nbdist.start(2, quiet=True) as session:
        session.run(SET_UP)
        for measure, cell in CELLS.items():
            for _ in range(4 * rounds):
                for who, check in (("without", False), ("nbdist", True)):
                    yield measure, "ms", who, float(session.run(cell, check=check).results[0])
