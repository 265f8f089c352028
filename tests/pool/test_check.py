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


DIVERGED = [name for name, case in silent.WRONG.items() if case.code == "diverged"]


@pytest.mark.parametrize("name", [name for name in DIVERGED if name not in silent.UNDECLARED_COPIES])
def test_a_divergence_is_named_with_its_cause(warm_pool, name):
    words = [word for word in silent.WRONG[name].words if word != "0.1 on rank 1"]
    error = checked.failure_of(warm_pool(2), silent.WRONG[name].cell)
    assert all(word in str(error) for word in ("diverged", *words)), error


@pytest.mark.parametrize("name", silent.UNDECLARED_COPIES)
def test_copies_that_no_wrapper_declares_get_a_warning_and_run_through(warm_pool, name):
    warnings = silent.warnings_of(warm_pool(2), silent.WRONG[name].cell, check=True)
    assert [warning.code for warning in warnings] == ["diverged"]


@pytest.mark.parametrize(
    ("cell", "is_in_the_weights"),
    [
        ("net.module[2].weight.data[0, 0] = nan\nfit(net)", True),
        ("net = build()\nnet[0].requires_grad_(False).weight[0, 0] = nan\nfit(net)", True),
        ("fit(net, lambda model, x: model(x * nan).sum())", False),
    ],
)
def test_what_all_ranks_find_is_said_once(warm_pool, cell, is_in_the_weights):
    error = checked.failure_of(warm_pool(2), cell)
    assert error.report.summary.startswith("ranks 0-1 raised CheckFailed: NaN") and len(error.report.causes) == 1
    assert ("There is NaN or inf in `net` on ranks 0-1." in str(error)) == is_in_the_weights, error
    assert ("All variables are intact" in str(error)) != is_in_the_weights, error


def test_a_sender_that_has_left_the_cell_is_still_named(warm_pool, tmp_path):
    session = warm_pool(2)
    session.run(checked.PRELUDE + "import os, time\nnet, x = build(), torch.ones(2)")
    cell = f"""
if rank:
    dist.send(net(torch.ones(4) * nan), 0)
else:
    dist.recv(x, 1)
    while not os.path.exists({str(tmp_path / "left")!r}): time.sleep(0.01)
    x.requires_grad_().sum().backward()"""
    session.submit(cell, check=True, timeout=PATIENCE)
    wait_until(lambda: session.peek("x.isnan().any().item()", 0) and session.status()[1].state == "idle")
    (tmp_path / "left").touch()
    with pytest.raises(nbdist.RankError, match="rank 0 raised CheckFailed: for rank 1: NaN came with the input"):
        session.wait()


def test_any_faults_report_tells_of_nan_in_the_weights_but_not_of_a_mask(warm_pool):
    session = warm_pool(2)
    session.run(checked.PRELUDE)
    for value, is_told in (("-inf", False), ("nan", True)):
        with pytest.raises(nbdist.RankError) as caught:
            session.run(f"net.module[0].bias.data[0] = {value}\nassert False")
        assert ("There is NaN or inf in `net` on ranks 0-1." in str(caught.value)) == is_told, caught.value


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
