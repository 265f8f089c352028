"""Warnings for the bugs that raise nothing."""

import subprocess
import sys

import pytest

import nbdist
from nbdist._protocol.report_text import warning_text
from nbdist._protocol.requests import Code
from support import PATIENCE, silent, wait_until
from support.pools import Board


@pytest.mark.parametrize("name", silent.WRONG)
def test_it_is_named_with_its_cause(warm_pool, name):
    silent.check_wrong(warm_pool(2), name)


@pytest.mark.parametrize("name", silent.RIGHT)
def test_a_look_alike_is_quiet(warm_pool, name):
    silent.check_right(warm_pool(2), name)


def test_a_warning_is_repeated_in_one_line_and_can_be_ignored(warm_pool):
    session, cell = warm_pool(2), silent.WRONG["bypassed"].cell
    assert silent.warnings_of(session, cell, ignore="nan, diverged") == []
    (first,), (again,) = (session.run(cell).report.warnings for _ in range(2))
    assert not first.is_repeat and "net.module(" in warning_text(first)
    assert warning_text(again) == "Warning, as before: the replicas of `net` have drifted apart. (diverged)"
    with pytest.raises(nbdist.OptionError, match="The codes are diverged"):
        session.run(cell, ignore=["diverge"])


@pytest.mark.parametrize(
    ("first", "later", "code"),
    [
        (silent.PLAIN + "by_hand(net, opt, after=log)", "by_hand(net, sgd(net), after=log)", "diverged"),
        ("net = DDP(net)", "train(net, opt)", "wrapped-twice"),
    ],
)
def test_a_warning_lasts_as_long_as_its_cause(warm_pool, first, later, code):
    session = warm_pool(2)
    assert [each.code for each in silent.warnings_of(session, first)] == [code]
    assert [(each.code, each.is_repeat) for each in session.run(later).report.warnings] == [(code, True)]


def test_parts_that_an_earlier_cell_has_trained_must_all_be_saved(warm_pool, tmp_path):
    session = warm_pool(2)
    assert silent.warnings_of(session, silent.OWN_EXPERTS) == []
    saved = session.run(f"if rank == 0: torch.save(net.state_dict(), {str(tmp_path / 'net.pt')!r})")
    assert [each.code for each in saved.report.warnings] == ["lost-shard"]


def test_layers_that_a_plan_leaves_whole_are_compared_under_fsdp_too(warm_pool):
    cell = """
grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
net = build(nn.Tanh(), nn.Linear(8, 8))
with torch.no_grad(): net[3].weight += rank % 2
parallelize_module(net, grid["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
fully_shard(net, mesh=grid["data"])
opt = torch.optim.SGD(net.parameters(), 0.1, foreach=False)
train(net, opt, DataLoader(rows, 8, sampler=DistributedSampler(rows, 2, rank // 2)))
"""
    (warning,) = silent.warnings_of(warm_pool(4), cell)
    assert warning.code == "diverged" and "3.weight" in warning.text and "from the start" in warning.text


def test_fsdp_never_gathers_shards_of_different_modules(warm_pool):
    silent.check_fsdp_units_never_mix(warm_pool(2))


def test_a_long_cell_is_warned_while_it_runs(warm_pool):
    session, board = warm_pool(2), Board()
    session.run(silent.PRELUDE + silent.FROZEN, timeout=PATIENCE)
    session.begin(Code("opt = sgd(net)\nwhile True: train(net, opt)", ""), background=True, listen=lambda: board)
    wait_until(lambda: board.report and board.report.warnings)
    session.interrupt()
    with pytest.raises(nbdist.Interrupted) as caught:
        session.wait()
    assert caught.value.report.warnings == board.report.warnings and "frozen when" in str(caught.value)


@pytest.mark.parametrize(("share", "codes"), [("rank // 2", []), ("0", ["same-data"] * 2)])
def test_on_a_mesh_only_the_data_parallel_ranks_need_different_batches(warm_pool, share, codes):
    cell = f"""
grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
net = parallelize_module(build(), grid["tensor"], {{"0": ColwiseParallel(), "2": RowwiseParallel()}})
fully_shard(net, mesh=grid["data"])
train(net, sgd(net), loader := DataLoader(rows, 8, sampler=DistributedSampler(rows, 2, {share})))
pair = DDP(build(), process_group=grid["data"].get_group())
train(pair, torch.optim.SGD(pair.parameters(), 0.1 + rank % 2), loader)
"""
    assert [warning.code for warning in silent.warnings_of(warm_pool(4), cell)] == codes


def test_a_script_is_warned_once_and_succeeds(tmp_path):
    start = "import torch, torch.distributed as dist\ndist.init_process_group()\n"
    start += "rank, world_size, device = dist.get_rank(), 2, torch.device('cpu')"
    (script := tmp_path / "job.py").write_text(start + silent.PRELUDE + "train(net.module, opt)\nnet = DDP(net)")
    command = [sys.executable, "-m", "nbdist", "run", "-n", "2", "--ignore", "wrapped-twice", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=True)
    assert done.stderr.count("Warning: ") == done.stderr.count("the replicas of `net`") == 1
