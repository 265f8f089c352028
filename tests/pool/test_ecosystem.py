"""Libraries that expect torchrun, on a pool."""

import textwrap

import pytest

import nbdist
from support import PATIENCE, require
from support.faults import PRELUDE, failure_of


@pytest.fixture
def run(warm_pool, tmp_path):
    session = warm_pool(2)
    session.push(folder=str(tmp_path))
    session.run(PRELUDE)
    return lambda code: session.run(code, timeout=3 * PATIENCE)


@pytest.fixture
def fresh(pool, tmp_path):
    """For libraries that keep global state."""
    session = pool(2)
    session.push(folder=str(tmp_path))
    return session


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_dataloader_workers_over_a_dataset_from_a_cell(run, method):
    result = run(
        f"""
offset = 10
class Squares(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, index): return torch.tensor(index**2 + offset)
def collate(items): return torch.stack(items) + rank
loader = torch.utils.data.DataLoader(
    Squares(), 2, num_workers=1, collate_fn=collate, multiprocessing_context={method!r}
)
[batch.tolist() for batch in loader]"""
    )
    assert result.results == {0: "[[10, 11], [14, 19]]", 1: "[[11, 12], [15, 20]]"}


@pytest.mark.parametrize(
    "call",
    [
        "batch = torch.ones(1)\nfor batch in torch.utils.data.DataLoader([0], num_workers=1, collate_fn=read): pass",
        "torch.multiprocessing.start_processes(read, start_method='fork')",
        "from torch.distributed.launcher import api\n"  # as accelerate's notebook_launcher does
        "config = api.LaunchConfig(1, 1, 1, start_method='fork', rdzv_backend='c10d', rdzv_endpoint='127.0.0.1:0', "
        "run_id='a', local_addr='127.0.0.1', max_restarts=0)\napi.elastic_launch(config, read)(0)",
    ],
    ids=["DataLoader", "spawn", "torchelastic"],
)
def test_the_headline_is_the_error_of_the_child_process(run, call):
    with pytest.raises(nbdist.RankError) as caught:
        run(f"def read(item):\n    return {{}}['label']\nif rank == 1:\n{textwrap.indent(call, '    ')}")
    report = caught.value.report
    assert report.summary == "rank 1 raised KeyError: 'label'"
    assert (report.causes[0].frames[-1].source, report.causes[0].tensors) == ("return {}['label']", [])


_REFERENCE = """
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))
reference, x = copy.deepcopy(model), torch.randn(8, 4)
reference(x).square().mean().backward()
"""


def test_tensor_parallelism_and_a_checkpoint(run):
    result = run(
        _REFERENCE
        + """
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
parallelize_module(model, init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()})
dcp.save(model.state_dict(), checkpoint_id=folder)
model[0].weight.data.zero_()
dcp.load(model.state_dict(), checkpoint_id=folder)
model(x).square().mean().backward()
torch.allclose(model[0].weight.grad.full_tensor(), reference[0].weight.grad, atol=1e-6)"""
    )
    assert result.results == {0: "True", 1: "True"}


def test_a_pipeline_trains_on_after_a_hang(run):
    run(
        _REFERENCE
        + """
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
part = model[:2] if rank == 0 else model[2:]
schedule = Schedule1F1B(PipelineStage(part, rank, 2, device), 4, loss_fn=nn.functional.mse_loss)
def step():
    part.zero_grad()
    schedule.step(x) if rank == 0 else schedule.step(target=torch.zeros(8, 4))
    return torch.allclose(part[0].weight.grad, reference[2 * rank].weight.grad, atol=1e-6)
assert step()"""
    )
    with pytest.raises(nbdist.HangError, match="Every stage must step"):
        run("if rank == 0: step()")
    assert run("step()").results == {0: "True", 1: "True"}
    run("hook = part[0].weight.register_hook(lambda gradient: gradient * (1 / (1 - rank)))")
    with pytest.raises(nbdist.RankError):
        run("step()")
    assert run("hook.remove()\nstep()").results == {0: "True", 1: "True"}


def test_a_compiled_ddp_model(run):
    result = run(
        _REFERENCE
        + """
compiled = torch.compile(DDP(model), backend="aot_eager")
compiled(x.chunk(2)[rank]).square().mean().backward()
torch.allclose(model[0].weight.grad, reference[0].weight.grad, atol=1e-6)"""
    )
    assert result.results == {0: "True", 1: "True"}


@pytest.fixture
def distilgpt2():
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "merges.txt", "model.safetensors"])
    except OSError as error:
        require(False, f"cannot download distilbert/distilgpt2: {error}")


def test_accelerate_and_a_transformers_trainer(fresh, distilgpt2):
    fresh.push(name=distilgpt2)
    fresh.run(
        """
from accelerate import Accelerator
accelerator = Accelerator()
assert (accelerator.num_processes, accelerator.process_index) == (2, rank)
assert accelerator.gather(torch.tensor([rank])).tolist() == [0, 1]"""
    )
    result = fresh.run(
        """
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
model.transformer.wte.requires_grad_(False)
ids = tokenizer("Every rank runs the same cell, and keeps its own variables.")["input_ids"]
arguments = TrainingArguments(
    folder, max_steps=4, per_device_train_batch_size=1, logging_steps=1, save_strategy="no", report_to=[],
    use_cpu=True, optim="sgd", learning_rate=0.05, disable_tqdm=True, gradient_accumulation_steps=2,
)
trainer = Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids}] * 8)
trainer.train()
assert arguments.world_size == 2 and isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]""",
        watch="loss",
    )
    losses = fresh.pull("losses", 0)
    assert losses[-1] < losses[0]
    first, second = (dict(zip(curve.x, curve.y, strict=True)) for curve in result.report.curves)
    means = {step: (first[step] + second[step]) / 2 for step in first.keys() & second.keys()}
    assert len(means) > 1 and means == pytest.approx({step: losses[int(step) - 1] for step in means}, rel=1e-3)
    assert fresh.diff("model").entries == ()
    fresh.restart()  # frees the two copies


def test_a_lightning_trainer_uses_the_existing_ranks(fresh):
    fresh.run(
        """
import os, lightning
class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def training_step(self, batch):
        seen.append((os.getpid(), self.trainer.global_rank, self.trainer.world_size))
        losses.append(self.layer(batch).square().mean())
        return losses[-1]
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)
def fit(rows=8, **options):
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, logger=False, enable_checkpointing=False, **options
    )
    trainer.fit(model, torch.utils.data.DataLoader(torch.arange(float(rows)).view(rows, 1), 2))
model, seen, losses = Line(), [], []
fit()
assert seen == [(os.getpid(), rank, 2)] * 2, seen"""
    )
    assert failure_of(fresh, "if rank == 0: fit()").report.blame == [1]
    curve = fresh.run("losses.clear()\nfit()", watch="loss").report.curves[0]
    assert curve.y == pytest.approx(fresh.pull("[each.item() for each in losses]", 0), rel=1e-4)
    curve = fresh.run("losses.clear()\nfit(accumulate_grad_batches=3)", watch="loss").report.curves[0]
    assert curve.y == pytest.approx([fresh.pull("(losses[0] + losses[1]).item() / 2", 0)], rel=1e-4)  # it has only two
    assert fresh.diff("model").entries == ()

    uneven = failure_of(fresh, "for fold in range(2): fit(8 + 2 * rank, use_distributed_sampler=False)")
    assert "uneven batches" in str(uneven) and "lightning/pytorch/loops/fit_loop.py" in str(uneven)
    assert str(uneven).endswith("so make a new one.")
