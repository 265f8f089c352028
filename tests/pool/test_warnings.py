"""Warnings for the bugs that raise nothing."""

import subprocess
import sys

import pytest

import nbdist
from nbdist._protocol.requests import Code
from support import PATIENCE, silent, wait_until
from support.pools import Board


@pytest.mark.parametrize("name", silent.WRONG)
def test_it_is_named_with_its_cause(warm_pool, name):
    silent.check_wrong(warm_pool(2), name)


@pytest.mark.parametrize("name", silent.RIGHT)
def test_a_look_alike_is_quiet(warm_pool, name):
    silent.check_right(warm_pool(2), name)


def test_a_warning_shows_once_for_an_object_and_can_be_ignored(warm_pool):
    session, cell = warm_pool(2), silent.WRONG["bypassed"].cell
    assert silent.warnings_of(session, cell, ignore="nan, diverged") == []
    assert [len(session.run(cell).report.warnings) for _ in range(2)] == [1, 0]
    with pytest.raises(nbdist.OptionError, match="The codes are diverged"):
        session.run(cell, ignore=["diverge"])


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
