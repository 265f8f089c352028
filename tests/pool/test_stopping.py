"""The stop button lands between steps of training."""

import random
import time

import pytest

import nbdist
from nbdist._protocol.listener import Listener
from nbdist._protocol.requests import Code
from support import faults, recovering, wait_until
from support.faults import PRELUDE, failure_of

SLOW_UPDATE = """
class Slow(torch.optim.SGD):
    def step(self):
        global inside
        inside = True
        while rank == 1 and not os.path.exists(gate): time.sleep(0.01)
        super().step()
optimizer = Slow(model.parameters(), 0.1)
"""


class Progress(Listener):
    text = ""

    def progress(self, text):
        self.text = text or self.text


def stopped(job):
    with pytest.raises(nbdist.Interrupted) as caught:
        job.result()
    return caught.value


@pytest.fixture
def session(warm_pool):
    session = warm_pool(3)
    session.run(PRELUDE)
    return session


@pytest.mark.parametrize("kind", ["amp", "fsdp", "pipeline", "zero"])
def test_no_stop_needs_a_repair(session, kind):
    chance = random.Random(0)
    session.run(f"{recovering.TRAINER}\ntrainer = Trainer({kind!r})\ntrainer.train(1)")
    for _ in range(4):
        job = session.begin(Code("going = True\ntrainer.train(10**6)", "cell"))
        wait_until(lambda: len(session.ranks_that_define("going")) == 3)
        time.sleep(chance.random() / 30)
        job.stop()
        error = stopped(job)
        assert error.report.commands == [] and "fewer steps" not in str(error), str(error)
        session.run("del going\ntrainer.check()")


@pytest.fixture
def finishing(session, tmp_path):
    """A stop that waits for rank 1, whose update goes on once the gate exists."""
    session.push(gate=str(tmp_path / "gate"))
    session.run(faults.DDP_MODEL + SLOW_UPDATE)
    listener = Progress()
    job = session.begin(Code("while True: step(model, optimizer, 0)", "cell"), listen=lambda: listener)
    wait_until(lambda: len(session.ranks_that_define("inside")) == 3)
    job.stop()
    wait_until(lambda: "Finishing step 1 on rank 1" in listener.text)
    return job


def test_a_stop_says_which_step_it_is_finishing(session, finishing, tmp_path):
    (tmp_path / "gate").touch()
    assert stopped(finishing).report.commands == []
    assert session.diff("model").entries == ()


def test_the_scheduler_follows_an_update_however_long_that_took(session):
    session.run(faults.DDP_MODEL + "taken = []\nschedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)")
    session.run("optimizer.register_step_post_hook(lambda *_: taken.append(time.sleep(1.5)))")
    failure_of(session, "while True:\n    step(model, optimizer, 0)\n    schedule.step()", timeout=0.5)
    session.run("assert schedule.last_epoch == len(taken)")


def test_a_second_stop_acts_at_once_and_the_report_mends_what_it_cut(session, finishing):
    finishing.stop()
    error = stopped(finishing)
    assert "On rank 1 an optimizer step of `model` was cut short" in str(error)
    recovering.obey(session, error.report)
    assert session.diff("model").entries == ()


def test_a_rank_that_lags_takes_the_step_that_the_others_took(session):
    session.run(faults.DDP_MODEL + "schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)")
    cell = "while True:\n    model(batch(0)).sum().backward()\n    time.sleep(rank == 1)\n    optimizer.step()\n"
    report = failure_of(session, cell + "    time.sleep(rank == 2)\n    schedule.step()", timeout=0.5).report
    assert (report.kind, report.commands) == ("timeout", [])
    assert session.diff("model, optimizer, schedule").entries == ()


def test_a_rank_that_can_never_take_the_step_does_not_keep_the_cell_from_stopping(session):
    session.run(faults.DDP_MODEL)
    cell = "model(batch(0)).sum().backward()\nwhile rank == 1: time.sleep(0.01)\noptimizer.step()\ndone = True"
    job = session.begin(Code(cell, "cell"))
    wait_until(lambda: session.ranks_that_define("done") == [0, 2])
    job.stop()
    assert stopped(job).report.commands == ["%dist_recover"]


def test_a_handler_of_the_interrupt_may_step(session):
    session.run(faults.DDP_MODEL)
    cell = "try:\n    while True: step(model, optimizer, 0)\nfinally:\n    optimizer.step()\n    stepped = True"
    failure_of(session, cell, timeout=0.3)
    assert session.ranks_that_define("stepped") == [0, 1, 2]


def test_an_interrupt_that_lands_in_a_finalizer_is_not_lost(session):
    session.run(faults.DDP_MODEL + "class Lingering:\n    def __del__(self): time.sleep(600)")
    cell = "model(batch(0)).sum().backward()\nready = True\nif rank == 0: Lingering()\nelse: time.sleep(600)\n"
    job = session.begin(Code(cell + "optimizer.step()", "cell"))
    wait_until(lambda: len(session.ranks_that_define("ready")) == 3)
    wait_until(lambda: "__del__" in str(session.stacks()))
    job.stop()
    assert stopped(job).report.commands == []
    assert session.diff("model").entries == ()


STOPPED_AUTOCAST = """
import signal, time
class Stopped(torch.autocast):
    def __enter__(self):
        super().__enter__()
        if where == "enter": signal.raise_signal(signal.SIGINT)
    def __exit__(self, *error):
        if where == "exit": signal.raise_signal(signal.SIGINT)
        return super().__exit__(*error)
layer = torch.nn.Linear(1, 1, bias=False)
def output(weight):
    torch.nn.init.constant_(layer.weight, weight)
    with torch.autocast("cpu"):
        return layer(torch.ones(1)).item()
"""


@pytest.mark.parametrize("where", ["enter", "exit"])
def test_a_stop_does_not_leave_autocast_with_the_old_weights_in_its_cache(session, where):
    session.run(f"{STOPPED_AUTOCAST}where = {where!r}")
    error = failure_of(session, "with Stopped('cpu'): layer(torch.ones(1))\ntime.sleep(1000)")
    assert error.report.kind == "interrupted"
    session.run("assert (output(1), output(2), torch.is_autocast_enabled('cpu')) == (1, 2, False)")


def test_a_generator_in_the_traceback_does_not_keep_autocast_open(session):
    session.run(STOPPED_AUTOCAST + "def outputs():\n    with torch.autocast('cpu'): yield layer(torch.ones(1))")
    failure_of(session, "def evaluate():\n    each = outputs()\n    for _ in each: 1 / 0\nevaluate()")
    session.run("assert (output(1), output(2), torch.is_autocast_enabled('cpu')) == (1, 2, False)")


def test_a_context_manager_that_never_returns_is_stopped_all_the_same(session):
    session.run(STOPPED_AUTOCAST)
    cell = "class Waits(Stopped):\n    def __enter__(self):\n        signal.raise_signal(signal.SIGINT)\n"
    error = failure_of(session, cell + "        time.sleep(1000)\nwith Waits('cpu'): pass")
    assert error.report.kind == "interrupted"
