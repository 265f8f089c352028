"""Recovery, saves and the stop button with the state on GPUs."""

import pytest

from support import recovering
from support.faults import PRELUDE, failure_of

LINES = ("backward", "before step", "before schedule")


@pytest.fixture
def pair(nccl_pool):
    session = nccl_pool(2)
    session.run(PRELUDE)
    return session


@pytest.mark.parametrize("kind", ["amp", "fsdp", "fsdp1", "pipeline", "zero"])
def test_the_commands_give_the_weights_of_one_process(pair, kind):
    recovering.check_every_line(pair, kind, LINES)


@pytest.mark.parametrize("kind", ["amp", "fsdp"])
def test_training_goes_on_exactly_after_a_death(pair, kind):
    recovering.check_a_death(pair, kind, victim=1)


def test_a_replaced_rank_gets_its_tensors_on_its_own_gpu(pair):
    pair.run("same, own, where = ones(3), ones(3) * rank, [device]\ntorch.cuda.synchronize()")
    failure_of(pair, "if rank == 1: os._exit(1)\ndist.barrier()")
    assert "`own` (its own)" in pair.recover()
    pair.run("assert same.device == where[0] == device and same.tolist() == [1, 1, 1]")


def test_a_stop_needs_no_repair(pair):
    pair.run(f"{recovering.TRAINER}\ntrainer = Trainer('amp')\ntrainer.train(1)")
    for seconds in (0.11, 0.17, 0.23):
        assert failure_of(pair, "trainer.train(10**6)", timeout=seconds).report.commands == []
        pair.run("trainer.check()")


def test_weights_that_an_abort_once_made_suspect_do_not_condemn_a_later_run_that_repeats_them(pair):
    pair.run(recovering.TRAINER + "\ntrainer = Trainer('ddp')\ntrainer.train(2)")
    # The aborted operation writes beside the weights, in their storage. So they are suspect, and yet right.
    pair.run("bias = trainer.model.module[0][0].bias\nflat = torch.cat([bias.data, ones(4)])\nbias.data = flat[:-4]")
    error = failure_of(pair, "if rank: os._exit(1)\ndist.all_reduce(flat[-4:])")
    assert "known to be sound" in str(error)
    pair.recover()
    pair.run("trainer = Trainer('ddp')\ntrainer.train(2)")
    failure_of(pair, "trainer.train(1, (0, 'before backward', 0, 'raise'))")
    pair.restart(1)
    text = pair.recover()
    assert "sound" not in text, text
    recovering.assert_trains_on(pair)


def test_a_difference_that_was_mended_does_not_cost_a_new_rank_its_model(pair):
    pair.run(recovering.TRAINER + "\ntrainer = Trainer('ddp')\ntrainer.train(2)")
    failure_of(pair, "trainer.train(1, (0, 'before step', 0, 'raise'))")
    pair.run("torch.cuda.synchronize()")
    pair.recover()
    failure_of(pair, "trainer.train(4, (1, 'before step', 1, 'exit'))")
    pair.recover()
    recovering.assert_trains_on(pair)


@pytest.mark.parametrize("value", ["rank", "1"], ids=["other weights", "equal weights"])
def test_an_optimizer_is_not_lost_for_what_its_name_held_before_the_gpu_was_busy(nccl_pool, value):
    session = nccl_pool(4)
    session.run(PRELUDE)
    session.run(
        f"own = torch.nn.Parameter(ones(1) * {value})\noptimizer = torch.optim.Adam([own], lr=0.0)\n"
        "(own * rank).backward()\noptimizer.step()\ntorch.cuda.synchronize()"
    )
    session.run(
        "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(device))\n"
        "optimizer = torch.optim.Adam(model.parameters())\n"
        "model(ones(1)).backward()\noptimizer.step()\ntorch.cuda._sleep(1_000_000_000)"
    )
    failure_of(session, "torch.cuda.synchronize()\nif rank == 1: os._exit(1)\ndist.barrier()")
    assert "`optimizer`" not in session.recover().partition("lacks")[2]
    assert session.diff("model, optimizer").entries == ()
