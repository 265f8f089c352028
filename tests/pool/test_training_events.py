"""The events of training on real ranks, and the table of the patches behind them."""

import subprocess
import sys

import pytest

import nbdist
from nbdist._torch import table
from support import PATIENCE

SETUP = """
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from nbdist._training import events

net = DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(net.parameters(), 0.1)
loader = DataLoader(torch.randn(4, 2) + rank, batch_size=2)

def record(*names):
    seen = []
    for name in names:
        subscription = getattr(events, name).subscribe(lambda *_, name=name: seen.append(name), "A test fails")
        events.until_the_cell_ends(subscription)
    return seen

def compute(batch):
    optimizer.zero_grad()
    loss = net(batch).sum()
    loss.backward()
    return loss
"""
OF_A_STEP = ["batch", "forward", "backward", "before_step", "after_step"]


@pytest.fixture(scope="module")
def pool():
    with nbdist.start(2) as session:
        session.run(SETUP, timeout=PATIENCE)
        yield session


@pytest.mark.parametrize("step", ["compute(batch); optimizer.step()", "optimizer.step(lambda: compute(batch))"])
def test_each_turn_of_a_loop_has_each_event_once(pool, step):
    pool.run(f"seen = record(*{OF_A_STEP})\nfor batch in loader: {step}", timeout=PATIENCE)
    pool.run("compute(torch.ones(1, 2))", timeout=PATIENCE)
    assert pool.pull("seen") == [OF_A_STEP * 2] * 2


def test_optimizers_that_wrap_each_other_take_one_step(pool):
    cell = """
from torch.distributed.optim import ZeroRedundancyOptimizer
outer = ZeroRedundancyOptimizer(net.parameters(), torch.optim.SGD, lr=0.1)
compute(torch.ones(1, 2))
seen = record("before_step", "after_step", "update_begins")
outer.step()
"""
    pool.run(cell, timeout=PATIENCE)
    assert pool.pull("seen") == [["update_begins", "before_step", "update_begins", "after_step"]] * 2


def test_a_broken_subscriber_costs_one_notice_and_no_step(pool, capsys):
    cell = """
events.until_the_cell_ends(events.before_step.subscribe(lambda optimizer: 1 / 0, "Something may be missing"))
seen = record("after_step")
for batch in loader:
    compute(batch)
    optimizer.step()
"""
    for _ in range(2):
        pool.run(cell, timeout=PATIENCE)
    assert pool.pull("len(seen)") == [2, 2]
    assert capsys.readouterr().out.count("Something may be missing, because nbdist failed") == 1


def test_the_table_lists_what_a_rank_has_patched(pool):
    pool.run("import torch.distributed.fsdp", timeout=PATIENCE)
    pool.run("from nbdist._torch import patches\ncompute(torch.ones(1, 2))", check=True, timeout=PATIENCE)
    assert pool.pull("patches.failed()") == [{}, {}]
    assert pool.pull("patches.replaced()")[0] - table.attributes() == set()


def test_the_doctor_prints_the_table():
    done = subprocess.run([sys.executable, "-m", "nbdist", "doctor"], capture_output=True, text=True, timeout=PATIENCE)
    assert "  guard (installed; a promise depends on it)" in done.stdout
    assert [patch for each in table.FEATURES for patch in each.patches if patch.reason not in done.stdout] == []


def test_an_untested_torch_gets_one_notice(tmp_path, capsys, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "from nbdist._torch import versions\nversions.NEWEST = versions.OLDEST = (1, 0)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with nbdist.start(2) as session:
        assert capsys.readouterr().out.count("nbdist is tested with torch 1.0 to 1.0, and this is 2.") == 1
        session.run("pass", timeout=PATIENCE)
        assert "tested with" not in capsys.readouterr().out
