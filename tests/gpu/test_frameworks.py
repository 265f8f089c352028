"""Libraries that expect torchrun train in fp16, fail, and train on: with a GPU each, and on a shared one."""

import dataclasses
import importlib.util

import pytest

from support import PATIENCE, require
from support.faults import failure_of


@dataclasses.dataclass
class Framework:
    package: str
    set_up: str
    """Defines `model`, and `train(steps)`, whose second step raises where `sick` is true."""


ACCELERATE = Framework(
    "accelerate",
    """
from accelerate import Accelerator
accelerator = Accelerator(mixed_precision="fp16", gradient_accumulation_steps=3)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
loader = DataLoader(torch.randn(64, 4), batch_size=4)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.05), loader)

def train(steps):
    for step, batch in zip(range(steps), loader):
        with accelerator.accumulate(model):
            loss = model(batch).square().mean()
            if sick and step == 1:
                raise ValueError("a bad batch")
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()

accelerator.wait_for_everyone()
assert accelerator.device == device and accelerator.gather(torch.tensor([rank], device=device)).tolist() == [0, 1]
""",
)

TRANSFORMERS = Framework(
    "transformers",
    """
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2))
texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (64, 8))]

class Sickness(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if sick and state.global_step == 1:
            raise ValueError("a bad batch")

def train(steps):
    arguments = TrainingArguments(
        folder, max_steps=steps, per_device_train_batch_size=4, learning_rate=0.01, fp16=True, report_to=[]
    )
    Trainer(model, arguments, train_dataset=texts, callbacks=[Sickness()]).train()
""",
)

LIGHTNING = Framework(
    "lightning",
    """
import lightning

class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    def training_step(self, batch, step):
        assert batch.device == device
        if sick and step == 1:
            raise ValueError("a bad batch")
        return self.layers(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)

model, loader = Regression(), DataLoader(torch.randn(64, 4), batch_size=4)

def train(steps):
    # Lightning takes entry LOCAL_RANK of its devices, so a shared GPU is listed once for each rank.
    devices = world_size if torch.cuda.device_count() > 1 else [0] * world_size
    trainer = lightning.Trainer(
        accelerator="gpu", devices=devices, precision="16-mixed", max_steps=steps, default_root_dir=folder
    )
    trainer.fit(model, loader)
""",
)

PRELUDE = """
from torch import nn
from torch.utils.data import DataLoader
torch.manual_seed(0)
sick = False
def weights():
    return torch.cat([weight.detach().flatten().cpu() for weight in model.parameters()])
"""
ENV = {"HF_HUB_OFFLINE": "1"}  # also keeps these libraries' global state out of the other tests' pools


@pytest.fixture(params=["a GPU each", "shared over gloo", "shared over NCCL"])
def new_session(request, gpu_pool, nccl_pool):
    get = gpu_pool if "gloo" in request.param else nccl_pool
    return lambda: get(2, [0] if "shared" in request.param else [0, 1], env=ENV)


def assert_trains(session):
    session.run("before = weights()\ntrain(6)", timeout=PATIENCE)
    session.run("assert weights().isfinite().all() and 0 < (weights() - before).abs().max() < 1")
    assert session.diff("weights()").entries == ()


@pytest.mark.parametrize("framework", [ACCELERATE, TRANSFORMERS, LIGHTNING], ids=lambda framework: framework.package)
def test_it_trains_fails_and_trains_on(new_session, framework, tmp_path):
    require(importlib.util.find_spec(framework.package), f"{framework.package} is not installed")
    session = new_session()
    session.push(folder=str(tmp_path))
    session.run(PRELUDE + framework.set_up, timeout=2 * PATIENCE)
    assert_trains(session)

    # The rank that stops early may go on to the framework's own closing collective.
    hang = failure_of(session, "train(3 - rank)")
    assert hang.report.kind in ("missing", "mismatch"), hang
    assert_trains(session)

    error = failure_of(session, "sick = rank == 1\ntrain(3)")
    assert (error.report.kind, error.report.blame) == ("error", [1]) and "a bad batch" in str(error), error
    session.run("sick = False")
    assert_trains(session)
