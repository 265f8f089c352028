"""Regenerates docs/images from real cells in JupyterLab: python scripts/screenshots.py [FOLDER]"""

from __future__ import annotations

import io
import os
import re
import sys
import tempfile
from pathlib import Path

from PIL import Image, ImageOps
from playwright.sync_api import Locator, expect

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))

from browser.lab import Lab, chromium, find_chromium, jupyterlab  # noqa: E402

SET_UP = """%%distributed
import time
from io import open
from torch import nn
from torch.nn.parallel import DistributedDataParallel

model = DistributedDataParallel(nn.Linear(64, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

def read(path):
    return open(path, "rb").read()

def load_shard(number):
    print(f"reading shard-{number}.tar")
    return read(f"shard-{number}.tar")

def batches(count):
    for _ in range(count):
        time.sleep(0.16 if rank == 2 else 0.05 + 0.02 * torch.rand(1).item())
        yield torch.randn(32, 64), torch.randint(10, (32,))

def train_step(x, y):
    logits = model(x)
    loss = nn.functional.cross_entropy(logits, y)
    loss.backward()
    optimizer.step()

labels = torch.randint(10, (17 if rank == 1 else 32,))
steps = 11 if rank == 3 else 12
"""
SLOW = "%%distributed\nshard = load_shard(rank)\ndist.barrier()"
BEFORE_THE_PROFILE = """%%distributed
class Images(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        time.sleep(0.001)
        return super().__getitem__(index)

def write_checkpoint():
    time.sleep(0.4)

loader = torch.utils.data.DataLoader(Images(torch.randn(1280, 64), torch.randint(10, (1280,))), batch_size=40)
layers = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
layers[0].register_forward_hook(lambda *_: time.sleep(0.02))
layers[0].weight.register_hook(lambda _: time.sleep(0.04))
net = DistributedDataParallel(layers)
adam = torch.optim.Adam(net.parameters())"""
PROFILED = """%%distributed --profile
for step, (x, y) in enumerate(loader):
    nn.functional.cross_entropy(net(x), y).backward()
    adam.step()
    adam.zero_grad()
    if rank == 0 and step % 8 == 7:
        write_checkpoint()"""
UNEVEN = "%%distributed\nfor x, y in batches(steps):\n    model(x).sum().backward()"
ERROR = "%%distributed\ntrain_step(torch.randn(32, 64), labels)"
WATCHED = """%%distributed --background --watch loss --watch model.module.weight.norm()
for step in range(100_000):
    x = torch.randn(256, 64)
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x), x[:, :10].argmax(1))
    loss.backward()
    optimizer.step()
    time.sleep(0.05)"""
DEADLOCK = "%%distributed\ndist.recv(torch.zeros(8), src=(rank + 1) % world_size)"
MISMATCH = "%%distributed\ndist.all_gather([torch.empty_like(labels) for _ in range(4)], labels)"
DIFF = "%%rank 2\nmodel.module.bias.data[3] = float('nan')\nmodel.module.weight.data += 0.01"
UNFROZEN = """%%distributed
net = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
net[0].requires_grad_(False)
model = DistributedDataParallel(net)
net[0].requires_grad_(True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x, y in batches(5):
    train_step(x, y)"""
SPLIT_BY_HAND = """%%distributed
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(64), nn.Linear(64, 128), nn.Linear(128, 64, bias=False)
        self.enter = self.leave = lambda x: x
    def forward(self, x):
        return x + self.leave(self.down(self.up(self.enter(self.norm(x))).tanh()))
class Sum(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (dist.all_reduce(total := x.clone()), total)[1])
    backward = staticmethod(lambda ctx, gradient: gradient)
class Copy(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(Sum.forward)
def build():
    torch.manual_seed(0)
    net = nn.Sequential()
    net.embed, net.blocks, net.head = nn.Linear(64, 64), nn.Sequential(*(Block() for _ in range(8))), nn.Linear(64, 10)
    return net
plain, model = build(), build()
for number, block in enumerate(model.blocks):
    for parameter, dim in ((block.up.weight, 0), (block.up.bias, 0), (block.down.weight, 1)):
        parameter.data = parameter.data.chunk(world_size, dim)[rank].clone()
    block.leave = Sum.apply
    if number != 5:
        block.enter = Copy.apply
batch = torch.randn(16, 64), torch.randint(10, (16,))
def step(model, batch):
    nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()"""
WITHOUT_CHROME = """
.jp-cell-toolbar, .jp-Collapser, .jp-InputPrompt, .jp-OutputPrompt { display: none !important; }
.jp-InputArea-editor { border-color: var(--jp-border-color2) !important; box-shadow: none !important; }
.jp-Cell { outline: 0 !important; border: 0 !important; box-shadow: none !important; padding: 12px !important; }
.jp-OutputArea-output { padding-right: 0 !important; }
.jp-OutputArea-output[data-mime-type="application/vnd.jupyter.stderr"]:has(.ansi-red-fg) { display: none; }
"""


def photograph(lab: Lab, folder: Path) -> None:
    def save(name: str, cell: Locator) -> None:
        expect(cell.locator(".nbdist:visible")).to_have_count(1)
        lab.page.mouse.move(0, 0)
        picture = Image.open(io.BytesIO(cell.screenshot(style=WITHOUT_CHROME))).convert("RGB")
        picture = ImageOps.crop(picture, 6)  # the neighbouring cells' edges
        picture.quantize(255, Image.Quantize.MEDIANCUT, kmeans=1, dither=Image.Dither.NONE).save(
            folder / f"{name}.png", optimize=True
        )

    for number in range(3):
        (lab.folder / f"shard-{number}.tar").touch()
    os.mkfifo(lab.folder / "shard-3.tar")  # opening it blocks, as on a stuck file system
    lab.run("%load_ext nbdist\n%dist_init -n 4")
    lab.run(SET_UP)
    lab.run(BEFORE_THE_PROFILE)
    save("profile", lab.run(PROFILED))
    save("timeline", lab.run("%dist_timeline"))
    save("status", lab.run("%dist_status"))
    cell = lab.start(SLOW)
    cell.locator('button[data-rank="3"]').click()
    expect(cell.locator(".nbd-finding:visible")).to_contain_text("have waited")
    cell.locator('button[data-rank="3"]').blur()
    save("board", cell)
    lab.press_stop()
    lab.finish(cell)
    expect(lab.run(SLOW.replace("\n", " --background\n", 1)).locator(".nbd-finding:visible")).to_be_visible()
    save("stacks", lab.run("%dist_stacks"))
    lab.run("%dist_interrupt")
    save("hang", lab.run(UNEVEN))
    save("error", lab.run(ERROR))
    save("mismatch", lab.run(MISMATCH))
    lab.set_theme("JupyterLab Dark")
    save("deadlock", lab.run(DEADLOCK))
    lab.set_theme("JupyterLab Light")
    cell = lab.run(WATCHED)
    expect(cell.locator(".nbd-aside:visible")).to_contain_text(re.compile(r"steps? ([3-9]\d\d|\d,\d{3})"))
    save("curves", cell)
    lab.run("%dist_interrupt")
    lab.run(DIFF)
    save("diff", lab.run("%dist_diff model"))
    save("warning", lab.run(UNFROZEN))
    lab.run(SPLIT_BY_HAND)
    save("verify", lab.run("%dist_verify step(model, batch) --against step(plain, batch)"))


def main() -> None:
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else ROOT / "docs" / "images"
    folder.mkdir(parents=True, exist_ok=True)
    executable = find_chromium() or sys.exit("No browser: install chromium, or run `playwright install chromium`.")
    window = {"viewport": {"width": 1000, "height": 1600}, "device_scale_factor": 2}
    with (
        tempfile.TemporaryDirectory() as scratch,
        chromium(executable) as browser,
        jupyterlab(browser, scratch, **window) as lab,
    ):
        photograph(lab, folder)


if __name__ == "__main__":
    main()
