"""--check: the first NaN or divergence ends the cell, on the rank where it began."""

import pytest

import nbdist
from support import PATIENCE, checked, silent, wait_until


@pytest.mark.parametrize("name", checked.WRONG)
def test_the_origin_is_named(warm_pool, name):
    checked.check_wrong(warm_pool(2), name)


@pytest.mark.parametrize("name", checked.RIGHT)
def test_a_look_alike_runs_through(warm_pool, name):
    checked.check_right(warm_pool(2), name)


@pytest.mark.parametrize("name", [name for name, case in silent.WRONG.items() if case.code == "diverged"])
def test_a_divergence_is_named_with_its_cause(warm_pool, name):
    words = [word for word in silent.WRONG[name].words if word != "0.1 on rank 1"]
    error = checked.failure_of(warm_pool(2), silent.WRONG[name].cell)
    assert all(word in str(error) for word in ("diverged", *words)), error


def test_the_one_replica_that_differs_is_blamed(warm_pool):
    cell = "train(net, opt, batches(2))\nif rank == 1: net.module[2].bias.data += 0.01\ntrain(net, opt)"
    error = checked.failure_of(warm_pool(3), cell)
    assert error.report.blame == [1] and "on rank 1 after step 2" in str(error) and "2.bias   differ" in str(error)


@pytest.mark.parametrize(("code", "name"), [("nan", "NaN"), ("diverged", "bypassed")])
def test_either_half_can_be_ignored(warm_pool, code, name):
    assert silent.warnings_of(warm_pool(2), silent.WRONG[name].cell, check=True, ignore=code) == []


HOOKS = """(
    nn.Module.__call__, torch.autograd._engine_run_backward, torch.amp.GradScaler.scale,
    len(__import__('sys').modules['torch.optim.optimizer']._global_optimizer_post_hooks),
)"""


def test_it_leaves_nothing_behind_and_changes_no_value(warm_pool):
    session = warm_pool(2)
    session.run(f"{checked.PRELUDE}import gc, pickle, weakref\nhooks, data = {HOOKS}, batches()\ntrain(net, opt, data)")
    cell = "twin = DDP(build())\ntrain(twin, sgd(twin), data)\ncopied = pickle.loads(pickle.dumps(twin.module))"
    session.run(cell, check=True)
    session.run("gone = weakref.ref(twin.module)\ndel twin\ngc.collect()")
    same = "all(map(torch.equal, net.parameters(), copied.parameters()))"
    assert session.pull(f"hooks == {HOOKS}, gone() is None, {same}") == [(True, True, True)] * 2


def test_it_rests_during_a_pause(warm_pool):
    session = warm_pool(2)
    session.run(checked.PRELUDE + "scale, turn = 1, 0")
    session.submit("for turn in range(10**9):\n    train(net, opt, batches(1) * scale)", check=True, timeout=PATIENCE)
    wait_until(lambda: session.peek("turn", 0) > 1)
    session.pause()
    session.run("(build()(torch.ones(4)).sum() * nan).backward()\nif rank: scale = nan")
    with pytest.raises(nbdist.RankError, match="NaN came with the input"):
        session.resume()
        session.wait()
