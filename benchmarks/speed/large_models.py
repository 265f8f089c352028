"""What a typo, a diff, a save, a restore and a recovery cost beside a model of GPT-2's size with AdamW."""

import tempfile
import time

import nbdist

# Both have 124 M parameters, and 1.5 GB of state.
MODELS = {
    "GPT-2": "build(blocks=12, width=768, words=51_281)",
    "10 times the tensors": "build(blocks=123, width=240, words=162_000)",
}
SET_UP = """
import shutil
import torch.distributed.checkpoint as dcp
from torch import nn
def build(blocks, width, words):
    layers = [nn.TransformerEncoderLayer(width, 12, 4 * width, norm_first=True) for _ in range(blocks)]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Embedding(words, width), *layers))
    return model, torch.optim.AdamW(model.parameters(), fused=True)
def backward():
    optimizer.zero_grad()
    model(torch.randint(1000, (4, 1))).square().mean().backward()
def state():
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
def broadcast():
    for parameter in model.parameters():
        for tensor in (parameter.detach(), *optimizer.state[parameter].values()):
            dist.broadcast(tensor, 0)
"""
STEP = "backward()\noptimizer.step()"
STEP_ON_ONE_RANK = "backward()\n1 / (1 - rank)\noptimizer.step()"


def seconds(call, *arguments, **named):
    began = time.perf_counter()
    call(*arguments, **named)
    return time.perf_counter() - began


def fail(session, cell):
    try:
        session.run(cell)
    except nbdist.DistributedError:
        return
    raise AssertionError(f"{cell!r} did not fail")


def warm_the_page_cache():
    """Write and drop as much as two saves. On a virtual machine, memory that has lain unused fills much more slowly."""
    megabyte = bytes(1_000_000)
    with tempfile.TemporaryFile() as file:
        for _ in range(3000):
            file.write(megabyte)


def features(rounds):
    for name, build in MODELS.items():
        with nbdist.start(2, quiet=True) as session:
            session.run(SET_UP)
            without_a_model = [seconds(session.run, "pass") for _ in range(10 * rounds)]
            session.run(f"model, optimizer = {build}\n{STEP}")
            for each in without_a_model:
                yield f"{name}: an empty cell", "ms", "without the model", 1e3 * each
                yield f"{name}: an empty cell", "ms", "nbdist", 1e3 * seconds(session.run, "pass")
            for _ in range(rounds):
                for measure, unit, who, value in _round(session):
                    yield f"{name}: {measure}", unit, who, value


def _round(session):
    session.run(STEP)
    for _ in range(3):
        yield "a typo's report", "ms", "an empty cell", 1e3 * seconds(session.run, "pass")
        yield "a typo's report", "ms", "nbdist", 1e3 * seconds(fail, session, "modle")
    yield "`%dist_diff model`", "s", "nbdist", seconds(session.diff, "model")

    warm_the_page_cache()
    with tempfile.TemporaryDirectory() as folder:
        save = f"dcp.save(state(), checkpoint_id='{folder}/first');"
        yield "a save", "s", "`dcp.save`", seconds(session.run, save)
        save = f"dcp.save(state(), checkpoint_id='{folder}/second')\nif rank == 0: shutil.rmtree('{folder}/first')"
        yield "a save that removes another", "s", "`dcp.save` and `rmtree`", seconds(session.run, save)
        load = f"dcp.load(state(), checkpoint_id='{folder}/second')"
        yield "a restore", "s", "`dcp.load`", seconds(session.run, load)
    warm_the_page_cache()
    with tempfile.TemporaryDirectory() as folder:
        yield "a save", "s", "nbdist", seconds(session.save, to=folder)
        yield "a save that removes another", "s", "nbdist", seconds(session.save, to=folder, overwrite=True)
        yield "a restore", "s", "nbdist", seconds(session.restore)

    fail(session, STEP_ON_ONE_RANK)
    yield "a recovery", "s", "nbdist", seconds(session.recover)
    yield "a recovery", "s", "a broadcast of the state", seconds(session.run, "broadcast()")
