"""%dist_save, %dist_restore and --save-every."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import nbdist
from support import faults
from support.faults import PRELUDE, failure_of

STORED = Path(__file__).parent / "stored_saves"
SHARDED = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
def make(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 5), nn.Dropout(), nn.Linear(5, 2))
    fully_shard(model, mesh=init_device_mesh("cpu", (world_size,)))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
def train(until, dies_at=None):
    while schedule.last_epoch < until:
        if (rank, schedule.last_epoch) == (1, dies_at): os._exit(1)
        optimizer.zero_grad()
        loss = model(torch.randn(3, 4) if model.training else torch.eye(4)).square().mean()
        (loss / world_size if torch.__version__ < "2.9" else loss).backward()  # there, gloo does not average
        optimizer.step()
        schedule.step()
    return torch.cat([p.full_tensor().flatten() for p in model.parameters()]).detach()
"""
DIES_WHILE_IT_IS_SAVED = """
class Fatal:
    times = 0
    def __reduce__(self):
        Fatal.times += 1
        if rank == 1 and Fatal.times == 2: os._exit(1)  # the first time is the check
        return int, ()
x = Fatal()
"""
ALL_THE_STATE = """
tensors = [t for p in model.parameters() for t in (p, optimizer.state[p]["exp_avg"], optimizer.state[p]["exp_avg_sq"])]
small = torch.tensor([schedule.last_epoch, optimizer.param_groups[0]["lr"]])
ours = torch.cat([*(t.detach().full_tensor().flatten() for t in tensors), small, torch.rand(2)])
"""
ANEW = "model, optimizer, schedule = make({})\n"


@pytest.fixture
def session(warm_pool):
    session = warm_pool(2)
    session.run(PRELUDE)
    return session


def saves(folder):
    return sorted(folder.glob("save-*"))


def test_a_killed_fsdp_rank_reaches_the_weights_of_a_run_without_a_fault(session):
    session.run(SHARDED + ANEW.format(0) + "torch.manual_seed(rank)\nright = train(9)\n" + ANEW.format(0))
    session.run("torch.manual_seed(rank)")
    assert "`model`, `optimizer`, `schedule`" in session.save()
    error = failure_of(session, "train(9, dies_at=5)", save_every=2)
    assert "and 1 optimizer step old" in str(error)
    with pytest.raises(nbdist.OptionError, match="%dist_recover"):
        session.save()
    session.recover()
    with pytest.raises(nbdist.RankError, match="Run the cell that builds it"):
        session.restore()
    session.run(ANEW.format(1))
    session.restore()
    session.run("assert schedule.last_epoch == 4 and torch.equal(train(9), right)")


@pytest.mark.parametrize("size", [1, 3])
def test_a_folder_loads_at_another_world_size(session, warm_pool, tmp_path, size):
    session.run(SHARDED + ANEW.format(0) + "model.eval()\ntrain(3)\nepoch = 7")
    session.save("model", "optimizer", "schedule", "epoch", "kept", to=tmp_path / "a 'b'")
    session.run("right = train(6)")
    other = warm_pool(size)
    other.run(PRELUDE + SHARDED + ANEW.format(1) + "model.eval()")
    assert "own random state and `kept` stayed" in other.restore(source=tmp_path / "a 'b'")
    other.run("ours = train(6)\nassert epoch == 7 and kept == 100 + rank")
    torch.testing.assert_close(other.pull("ours", 0), session.pull("right", 0))


def test_a_stored_folder_of_version_1_loads(session):
    session.run(SHARDED + ANEW.format(1))
    session.restore(source=STORED / "v1")
    session.run(ALL_THE_STATE + "assert notes == {'rank': rank, 'seen': [1]}")
    torch.testing.assert_close(session.pull("ours", 0), torch.tensor(json.loads((STORED / "v1.json").read_text())))


def test_torchs_own_tools_read_a_save_and_replicas_are_written_once(session, tmp_path):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    session.run("model = DDP(nn.Linear(500, 500))\nweight = model.module.weight.detach()")
    assert "(1.0 MB)" in session.save("model", to=tmp_path)
    dcp_to_torch_save(saves(tmp_path)[0], tmp_path / "whole.pt")
    assert torch.equal(torch.load(tmp_path / "whole.pt")["model.weight"], session.pull("weight", 1))


def test_each_rank_gets_its_own_values_back_and_aliases_hold(session, warm_pool, tmp_path):
    session.run(
        "own, bare = nn.Linear(300, 300), torch.full((2,), rank + 1.0, requires_grad=True)\n"
        "optimizer, before = torch.optim.SGD([bare], 0.1), own.weight.detach().clone()\n"
        "losses = best = [torch.tensor(rank)]"
    )
    session.save("own", "bare", "losses", to=tmp_path)
    session.run("own.reset_parameters()\nbare.data += 5\nbest[0] += 10")
    session.restore("own", "bare", "losses")
    session.run(
        "assert torch.equal(own.weight, before) and optimizer.param_groups[0]['params'][0] is bare\n"
        "assert bare.tolist() == [rank + 1] * 2 and (losses[0], best[0]) == (rank, rank + 10)"
    )
    with pytest.raises(nbdist.RankError, match="each rank saved its own `own`"):
        warm_pool(3).restore(source=tmp_path)


def test_a_half_written_save_never_replaces_a_whole_one(session, tmp_path):
    (tmp_path / "save-notes.txt").write_text("mine")
    session.run("x = 1")
    session.save("x", to=tmp_path)
    session.run(DIES_WHILE_IT_IS_SAVED)
    with pytest.raises(nbdist.RankDiedError):
        session.save("x", to=tmp_path)
    session.restore()
    assert session.pull("x") == [1, 1]
    session.save("x", to=tmp_path)
    assert [path.is_dir() for path in saves(tmp_path)] == [True, False]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model = nn.Linear(4, 4)", "not built as the saved one was"),
        ("model = DDP(nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 4)))", "has the shape"),
        ("optimizer = torch.optim.Adam(model.module[0].parameters())", "other parameters"),
        ("optimizer = torch.optim.SGD(model.parameters())", "it is SGD, and was Adam"),
        ("if rank: optimizer = None", "is now a NoneType"),
    ],
)
def test_a_restore_that_cannot_work_changes_nothing(session, change, message):
    session.run(faults.DDP_MODEL + "count = 1")
    session.save("count", "model", "optimizer")
    session.run("count = 2\n" + change)
    with pytest.raises(nbdist.RankError, match=message):
        session.restore()
    assert session.pull("count") == [2, 2]


def test_bad_requests_and_damaged_folders_are_named(pool, tmp_path):
    session = pool(2, start_timeout=99)
    session.run("import threading\nlock, x = threading.Lock(), torch.ones(2)")
    for call, message in [
        (lambda: session.restore(), "has made no save"),
        (lambda: session.run("1", save_every=2), "there is none"),
        (lambda: session.save(), "name the variables"),
        (lambda: session.save("y"), "`y` is not defined"),
        (lambda: session.save("print(1)"), "not a variable"),
        (lambda: session.save("lock"), "cannot be pickled"),
        (lambda: session.save("x", to=__file__), "Not a directory"),
        (lambda: session.restore(source=tmp_path), "no whole save"),
        (lambda: (session.save("x", to=tmp_path), session.restore("y")), "does not hold `y`"),
        (lambda: session.run("1", save_every=0), "from 1 up"),
        (lambda: session.run("1", ranks=0, save_every=1), "needs every rank"),
    ]:
        with pytest.raises((nbdist.OptionError, nbdist.RankError), match=message):
            call()
    for file, content, message in [
        ("rank-1/__0_0.distcp", "", "cut short"),
        ("rank-1/manifest.json", '{"version": 2}', "upgrade nbdist"),
        ("rank-1/manifest.json", "{", "damaged"),
        (".metadata", "x", "damaged"),
    ]:
        copy = shutil.copytree(saves(tmp_path)[0], tmp_path / "copy" / saves(tmp_path)[0].name, dirs_exist_ok=True)
        (copy / file).write_text(content)
        with pytest.raises(nbdist.RankError, match=message):
            session.restore(source=tmp_path / "copy")


@pytest.mark.parametrize(
    ("loop", "saved"),
    [
        ("optimizer.step(); schedule.step()", (6, 6)),
        ("optimizer.step(); n % 4 == 3 and schedule.step()", (6, 1)),
        ("optimizer.step(); twin_optimizer.step(); schedule.step()", (6, 6)),
    ],
)
def test_a_periodic_save_comes_after_all_of_a_step(session, loop, saved):
    session.run(faults.DDP_MODEL + "schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)")
    session.save()
    failure_of(session, f"for n in range(8): {loop}\ntypo", save_every=3)
    session.restore()
    session.run(f"assert (optimizer.state_dict()['state'][0]['step'] - 2, schedule.last_epoch) == {saved}")


def test_a_save_of_everything_holds_a_gathered_model_and_parameters_outside_it(session):
    anew = ANEW + "scale = nn.Parameter(torch.full((1,), {0}.0))\noptimizer.add_param_group({{'params': [scale]}})\n"
    session.run(SHARDED + anew.replace("{}", "{0}").format(0) + "with torch.no_grad(): y = model.eval()(ones(4))")
    session.save()
    session.run(anew.replace("{}", "{0}").format(1))
    session.restore()
    session.run("assert scale.item() == 0 and torch.equal(model.eval()(ones(4)), y)")


def test_a_counter_that_was_saved_in_mid_loop_is_named_and_never_restored_unasked(session):
    session.run(faults.FSDP_MODEL + "n = 2")
    session.save("model", "optimizer", "n")
    cell = "while True:\n    model(batch(n)).sum().backward()\n    assert (rank, n) != (1, 3)\n    optimizer.step()\n"
    assert failure_of(session, cell + "    n += 1", save_every=1).report.commands == []
    assert "before the lines that follow had updated `n`" in session.restore()
