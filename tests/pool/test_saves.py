"""%dist_save and %dist_restore."""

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
AS_ON_NFS = """
import contextlib, glob, io
from unittest import mock
missing, patches = set(), contextlib.ExitStack()
def remembering(original):
    def call(path, *arguments, **named):
        if str(path) in missing and not str(arguments[:1]).startswith("('w"):
            raise FileNotFoundError(2, "No such file or directory", str(path))
        try:
            return original(path, *arguments, **named)
        except FileNotFoundError:
            if str(path).startswith({folder!r}) and f"rank-{{1 - rank}}" in str(path):
                missing.add(str(path))
            raise
    return call
for module, name in (os, "stat"), (io, "open"):
    patches.enter_context(mock.patch.object(module, name, remembering(getattr(module, name))))
class Late:
    times = 0
    def __reduce__(self):
        Late.times += 1
        while rank == {late} and Late.times == 2 and not glob.glob({folder!r} + "/*/rank-*/manifest.json"):
            time.sleep(0.01)
        return int, (rank,)
x = Late()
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
    assert "the random state and `kept` were not restored" in other.restore(source=tmp_path / "a 'b'")
    other.run("ours = train(6)\nassert epoch == 7 and kept == 100 + rank")
    torch.testing.assert_close(other.pull("ours", 0), session.pull("right", 0))


def test_a_stored_folder_of_version_1_loads(session):
    session.run(SHARDED + ANEW.format(1))
    session.restore(source=STORED / "v1")
    session.run(ALL_THE_STATE + "assert notes == {'rank': rank, 'seen': [1]}")
    torch.testing.assert_close(session.pull("ours", 0), torch.tensor(json.loads((STORED / "v1.json").read_text())))


@pytest.mark.parametrize("stored", ["v1-periodic", "v2-periodic"])
def test_a_stored_periodic_save_loads(session, stored):
    """Version 1's was written by the release at 9df93ec."""
    session.run(
        "model = DDP(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))\n"
        "optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)"
    )
    said = session.restore(source=STORED / stored)
    assert ("right after an optimizer step" in said) == (stored == "v1-periodic")
    session.run("assert (step, own) == (3, [rank])\nmomenta = [s['momentum_buffer'] for s in optimizer.state.values()]")
    ours = session.pull("torch.cat([t.flatten() for t in (*model.state_dict().values(), *momenta, torch.rand(1))])")
    assert [each.tolist() for each in ours] == json.loads((STORED / "periodic.json").read_text())


def test_torchs_own_tools_read_a_save_and_replicas_are_written_once(session, tmp_path):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    session.run("model, own = DDP(nn.Linear(500, 500)), ones(1) * rank\nweight = model.module.weight.detach()")
    assert "(1.0 MB)" in session.save("model", "own", to=tmp_path)
    dcp_to_torch_save(saves(tmp_path)[0], tmp_path / "whole.pt")
    whole = torch.load(tmp_path / "whole.pt")
    torch.nn.Linear(500, 500).load_state_dict(whole["model"])
    assert torch.equal(whole.pop("model")["weight"], session.pull("weight", 1))
    assert whole == {"own": 0, "rank-1": {"own": 1}}


def test_each_rank_gets_its_own_values_back_and_aliases_hold(session, warm_pool, tmp_path):
    session.run(
        "torch.manual_seed(rank)\n"
        "own, bare = nn.Linear(300, 300), torch.full((2,), rank + 1.0, requires_grad=True)\n"
        "optimizer, before = torch.optim.SGD([bare], 0.1), own.weight.detach().clone()\n"
        "losses = best = [torch.tensor(rank)]"
    )
    session.save("own", "bare", "losses", to=tmp_path)
    session.run("own.reset_parameters()\nbare.data += 5\nbest[0] += 10")
    session.restore("own", "bare", "losses")
    session.run(
        "assert torch.equal(own.weight, before) and optimizer.param_groups[0]['params'][0] is bare\n"
        "assert bare.tolist() == [rank + 1] * 2 and losses is best and best == [rank]"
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
    session.recover()
    session.save("x", to=tmp_path)
    assert [path.is_dir() for path in saves(tmp_path)] == [True, True, False]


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
        ("save.json", '{"version": 3}', "upgrade nbdist"),
        ("rank-1/values.pickle", "x", "damaged"),
        ("rank-1/manifest.json", "{", "damaged"),
        (".metadata", "x", "damaged"),
    ]:
        copy = shutil.copytree(saves(tmp_path)[0], tmp_path / "copy" / saves(tmp_path)[0].name, dirs_exist_ok=True)
        (copy / file).write_text(content)
        with pytest.raises(nbdist.RankError, match=message):
            session.restore(source=tmp_path / "copy")


def test_a_save_of_everything_holds_a_gathered_model_and_parameters_outside_it(session):
    anew = ANEW + "scale = nn.Parameter(torch.full((1,), {0}.0))\noptimizer.add_param_group({{'params': [scale]}})\n"
    session.run(SHARDED + anew.replace("{}", "{0}").format(0) + "with torch.no_grad(): y = model.eval()(ones(4))")
    session.save()
    session.run(anew.replace("{}", "{0}").format(1))
    session.restore()
    session.run("assert scale.item() == 0 and torch.equal(model.eval()(ones(4)), y)")


def test_a_restore_is_advised_when_it_undoes_only_the_step_in_progress(session):
    session.run(faults.FSDP_MODEL + "n = 2")
    session.save("model", "optimizer", "n")
    cell = "while True:\n    model(batch(n)).sum().backward()\n    assert (rank, n) != (1, 3)\n    optimizer.step()\n"
    assert failure_of(session, cell + "    n += 1", save_every=1).report.commands[-1] == "%dist_restore"
    session.restore()
    assert session.pull("n") == [3, 3]


def test_a_trained_save_gives_way_only_to_its_own_run_or_to_overwrite(session, tmp_path):
    session.run(faults.DDP_MODEL)
    assert "nothing was restored" in session.restore(source=tmp_path / "new", missing_ok=True)
    session.save("model", "optimizer", to=tmp_path)
    for anew in ("model = DDP(build())", "optimizer = torch.optim.Adam(model.parameters())"):
        session.run(anew)
        with pytest.raises(nbdist.OptionError, match=r"do not continue.*%dist_restore.*--overwrite"):
            session.save("model", "optimizer", to=tmp_path)
    session.save("model", "optimizer", to=tmp_path, overwrite=True)
    assert len(saves(tmp_path)) == 1


@pytest.mark.parametrize(
    ("names", "anew"),
    [
        ("model optimizer", "model.module[0].reset_parameters()\noptimizer = torch.optim.Adam(model.parameters())"),
        ("model optimizer kept", "model.module[0].reset_parameters()\nkept = 0"),
        ("model optimizer", "model.module[0].reset_parameters()"),
        ("model optimizer", "model.load_state_dict(twin.state_dict() | {'module.0.bias': ones(8)})"),
        ("model", "for p in model.parameters(): p.data.normal_()\nstep(model, optimizer, 0)"),
        ("model optimizer", "model.module[-1].bias.data.zero_()"),
        ("model", "model.module[-1] = nn.Linear(8, 4)"),
        ("model optimizer", "step(twin, twin_optimizer, 0)\nmodel.module[0].reset_parameters()"),
        ("by_hand", "by_hand = torch.zeros(3)"),
        ("model optimizer best", "best = None"),
    ],
)
def test_state_that_is_made_anew_does_not_push_out_the_only_copy(session, tmp_path, names, anew):
    session.run(faults.DDP_MODEL + "by_hand, best = torch.ones(3), copy.deepcopy(model.state_dict())")
    session.save(*names.split(), to=tmp_path)
    (trained,) = saves(tmp_path)
    session.run(anew)
    assert "may not continue it" in session.save(*names.split(), to=tmp_path)
    for _ in range(3):
        session.save(*names.split(), to=tmp_path)
    assert saves(tmp_path)[0] == trained and len(saves(tmp_path)) == 3


@pytest.mark.parametrize(
    ("names", "cell"),
    [
        ("model optimizer", "step(model, optimizer, 0)\nfor p in model.parameters(): p.data.clamp_(-0.1, 0.1)"),
        ("model optimizer", "old = copy.deepcopy(model.state_dict())\nmodel.apply(reset)\nmodel.load_state_dict(old)"),
        ("own", "own(batch(0)).sum().backward()\nfor p in own.parameters(): p.data -= 0.1 * p.grad"),
    ],
)
def test_what_a_run_does_to_its_own_weights_is_no_new_start(session, tmp_path, names, cell):
    session.run(faults.DDP_MODEL + "own, reset = build(), lambda m: getattr(m, 'reset_parameters', int)()")
    for _ in range(4):
        assert "may not continue it" not in session.save(*names.split(), to=tmp_path)
        session.run(cell)
    assert len(saves(tmp_path)) == 2


def test_weights_that_are_swapped_and_swapped_back_or_recovered_are_no_new_start(session, tmp_path):
    session.run(faults.DDP_MODEL)
    session.save("model", "optimizer", to=tmp_path)
    session.run("old = copy.deepcopy(model.state_dict())\nmodel.module[0].reset_parameters()")
    session.run("model.load_state_dict(old)")
    failure_of(session, "model(batch(0)).sum().backward()\n1 / rank\noptimizer.step()")
    session.run("'a look at what went wrong'")
    assert "Copied" in session.recover()
    assert "may not continue it" not in session.save("model", "optimizer", to=tmp_path)


def test_periodic_saves_after_a_reset_of_shards_keep_the_trained_save(session, tmp_path):
    session.run(SHARDED + "model, optimizer, schedule = make(0)\ntrain(2)")
    session.save("model", "optimizer", to=tmp_path)
    (trained,) = saves(tmp_path)
    session.run("for p in model.parameters(): nn.init.constant_(p, 0.1)\ntrain(7)", save_every=1)
    assert saves(tmp_path)[0] == trained and len(saves(tmp_path)) == 3


SWEEP = """
def start(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 4))
def reset(layer):
    getattr(layer, "reset_parameters", int)()
def average(model):
    model.load_state_dict({name: 0.99 * weight for name, weight in model.state_dict().items()})
def evaluate(model):
    trained = copy.deepcopy(model.state_dict())
    model.load_state_dict(initial)
    model.load_state_dict(trained)
del twin, twin_optimizer
model = DDP(start(0))
initial = copy.deepcopy(model.state_dict())
optimizer = torch.optim.SGD(model.parameters(), 0.01)
"""
NEW_OPTIMIZER = "optimizer = torch.optim.SGD(model.parameters(), 0.01)"


@pytest.mark.parametrize(
    ("between_runs", "kept"),
    [
        ("model.apply(reset)", [5, 10, 14, 15]),
        ("model.load_state_dict(initial)", [5, 10, 14, 15]),
        (f"[p.data.normal_(0, 0.1) for p in model.parameters()]; {NEW_OPTIMIZER}", [5, 10, 14, 15]),
        (f"average(model); {NEW_OPTIMIZER}", [5, 10, 14, 15]),
        (f"model.module[-1].reset_parameters(); {NEW_OPTIMIZER}", [5, 10, 14, 15]),
        (NEW_OPTIMIZER, [14, 15]),
        ("average(model)", [14, 15]),
        ("evaluate(model)", [14, 15]),
    ],
)
def test_each_run_of_a_sweep_in_one_cell_keeps_its_last_save(session, tmp_path, between_runs, kept):
    session.run(faults.DDP_MODEL + SWEEP)
    session.save("model", "optimizer", to=tmp_path)
    cell = f"""
for run in range(3):
    if run:
        {between_runs}
    for number in range(4):
        step(model, optimizer, number)
"""
    session.run(cell, save_every=1)  # a run makes five saves, since the last is made again at the outer loop's end
    assert [int(path.name.rpartition("-")[2]) for path in saves(tmp_path)] == kept


def test_a_run_that_has_gone_to_nan_keeps_its_last_finite_save(session, tmp_path):
    session.run(faults.DDP_MODEL + SWEEP + "done = 0")
    session.save("model", "optimizer", "done", to=tmp_path)
    cell = """
for done in range(1, 9):
    if done == 3: model.module[0].weight.data.fill_(torch.nan)
    if done == 5: model.apply(reset)
    step(model, optimizer, done)
"""
    session.run(cell, save_every=1)
    session.restore("done", source=saves(tmp_path)[0])
    assert session.pull("done") == [2, 2]


@pytest.mark.parametrize(("steps", "every", "between"), [(2, 6, "average(model)"), (3, 3, "pass")])
def test_rounds_with_an_optimizer_each_are_saved_as_one_loop(session, tmp_path, steps, every, between):
    session.run(faults.DDP_MODEL + SWEEP + "done = 0")
    session.save("model", "optimizer", "done", to=tmp_path)
    cell = f"""
for done in range(24):
    if done % {steps} == 0:
        {between}
        {NEW_OPTIMIZER}
    step(model, optimizer, done)
"""
    session.run(cell, save_every=every)
    session.restore("done", source=saves(tmp_path)[-1])
    assert session.pull("done") == [23, 23]
    assert len(saves(tmp_path)) <= 3  # the last two, and the one from before the first round


def test_a_reset_after_a_cells_last_step_keeps_the_trained_save(session, tmp_path):
    session.run(faults.DDP_MODEL + SWEEP)
    session.save("model", "optimizer", to=tmp_path)
    (trained,) = saves(tmp_path)
    session.run("for number in range(3): step(model, optimizer, number)\nmodel.apply(reset)")
    session.run("'another cell'")
    for _ in range(3):
        session.save("model", "optimizer", to=tmp_path)
    assert saves(tmp_path)[0] == trained and len(saves(tmp_path)) == 3


def test_a_restore_that_rounds_says_so_and_the_exact_save_stays(session, tmp_path):
    session.run("model = nn.Linear(2, 2)")
    session.save("model", to=tmp_path)
    (exact,) = saves(tmp_path)
    session.run("model = nn.Linear(2, 2).bfloat16().eval()")
    said = session.restore(source=tmp_path)
    assert "rounded to torch.bfloat16" in said and "stays in eval() mode" in said
    for _ in range(3):
        session.save("model", to=tmp_path)
    assert exact.exists()


def test_a_bad_copy_is_never_taken_for_an_empty_folder_or_passed_over(session, tmp_path):
    for x in (1, 2):
        session.run(f"x = {x}")
        session.save("x", to=tmp_path / "all")
    earlier, last = saves(tmp_path / "all")
    session.run("x = 0")
    session.restore(source=shutil.copytree(last, tmp_path / "final"), missing_ok=True)
    assert session.pull("x") == [2, 2]
    with pytest.raises(nbdist.OptionError, match="is itself a save"):
        session.save("x", to=tmp_path / "final", overwrite=True)
    for lost in (".*", "save.json"):
        copy = tmp_path / f"without {lost}"
        shutil.copytree(earlier, copy / earlier.name)
        shutil.copytree(last, copy / last.name, ignore=shutil.ignore_patterns(lost))
        with pytest.raises(nbdist.RankError, match=f"(?s)lacks its file.*{earlier.name}"):
            session.restore(source=copy, missing_ok=True)
        session.restore(source=copy / earlier.name)
        assert session.pull("x") == [1, 1]


def test_a_run_that_is_restored_from_one_folder_can_be_saved_to_its_other_one(session, tmp_path):
    session.run(faults.DDP_MODEL)
    session.save("model", "optimizer", to=tmp_path / "run")
    session.save("model", to=tmp_path / "snapshots")
    session.run("model = DDP(build())\noptimizer = torch.optim.Adam(model.parameters())")
    session.restore(source=tmp_path / "run")
    session.save("model", to=tmp_path / "snapshots")
    assert len(saves(tmp_path / "snapshots")) == 2


def test_a_save_of_fewer_names_leaves_the_others_in_the_folder(session, tmp_path):
    session.run(faults.DDP_MODEL + "count, right = 0, weights(model)")
    session.save("model", "count", to=tmp_path)
    session.run("count = 1")
    assert "The earlier save stays, since it also holds `model`" in session.save("count", to=tmp_path)
    for _ in range(2):
        session.save("count", to=tmp_path)
    session.run("model, count = DDP(build()), 2")
    session.restore(source=tmp_path)
    session.run("assert count == 1 and weights(model).equal(right)")


def test_a_variable_may_be_on_only_some_ranks(session, tmp_path):
    session.run("everywhere = 1\nif rank == 0: history = [1]")
    assert "`history` is defined only on rank 0" in session.save("history", "everywhere", to=tmp_path)
    session.run("if rank == 0: del history\nelse: del everywhere")
    with pytest.raises(nbdist.OptionError, match="`everywhere` is not defined on rank 1"):
        session.save("everywhere", to=tmp_path)
    session.restore()
    assert session.pull("globals().get('history'), everywhere") == [([1], 1), (None, 1)]


def test_a_generator_and_a_loader_come_back_in_place(session):
    session.run(
        "generator = torch.Generator().manual_seed(rank)\n"
        "loader = held = torch.utils.data.DataLoader(range(16), 16, shuffle=True, generator=generator)"
    )
    session.save("generator", "loader")
    session.run("right = next(iter(loader))")
    session.restore()
    session.run("assert loader is held and loader.generator is generator and next(iter(loader)).equal(right)")


def test_an_optimizer_keeps_its_groups_and_the_precision_of_its_state(session):
    session.run(
        "weight = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))\noptimizer = torch.optim.SGD([weight], 0.1)\n"
        "group, optimizer.state[weight]['master'] = optimizer.param_groups[0], torch.full((3,), 1.0001)"
    )
    session.save("optimizer")
    session.run("optimizer.state.clear()\ngroup['lr'] = 5")
    session.restore()
    session.run("assert group['lr'] == 0.1 and optimizer.state[weight]['master'].equal(torch.full((3,), 1.0001))")


@pytest.mark.parametrize("where", [0.5, 1])
@pytest.mark.parametrize("model", ["nn.Linear(300, 300)", "make(0)[0]"])
def test_zeroed_bytes_are_noticed_before_anything_is_loaded(session, tmp_path, model, where):
    session.run(SHARDED.replace("Linear(4, 5)", "Linear(9000, 5)") + f"model, count = {model}, 0")
    for _ in range(2):
        session.save("count", "model", to=tmp_path)
    file = max(saves(tmp_path)[1].glob("rank-*/*.distcp"), key=lambda file: file.stat().st_size)
    data = bytearray(file.read_bytes())
    end = int(len(data) * where)
    data[end - 4096 : end] = bytes(4096)
    file.write_bytes(data)
    session.run("count = 1")
    with pytest.raises(nbdist.RankError, match=f"(?s)is damaged.*{saves(tmp_path)[0].name}"):
        session.restore()
    assert session.pull("count") == [1, 1]


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("model = best = nn.Linear(2, 2)", "model = best = DDP(nn.Linear(2, 2))", "Restore it before you wrap it"),
        ("model, best = nn.Linear(2, 2), nn.Linear(2, 2)", "best = model", "are now one tensor"),
    ],
)
def test_weights_that_must_be_equal_never_get_different_values(session, before, after, message):
    session.run("torch.manual_seed(rank)\n" + before)
    session.save("model", "best")
    session.run(after)
    with pytest.raises(nbdist.RankError, match=message):
        session.restore()


def test_replicas_that_are_a_step_apart_are_not_saved(session):
    session.run(faults.DDP_MODEL)
    failure_of(session, "model(batch(2)).sum().backward()\nassert rank == 0\noptimizer.step()")
    with pytest.raises(nbdist.RankError, match="not at the same step"):
        session.save("model", "optimizer")
    session.recover()
    session.save("model", "optimizer")


@pytest.mark.parametrize("late", [0, 1])
def test_a_file_system_that_remembers_missing_names_loses_no_save(session, tmp_path, late):
    session.run(AS_ON_NFS.format(folder=str(tmp_path), late=late))
    try:
        session.save("x", to=tmp_path)
        session.run("x = None")
        session.restore()
        assert session.pull("x") == [0, 1]
    finally:
        session.run("patches.close()")


def test_a_class_of_settings_comes_back_and_a_metric_does_not_spoil_a_save(session, tmp_path):
    session.run("class Settings: rate = 1\nmodel, accuracy = nn.Linear(2, 2), torch.ones(3)")
    session.save("model", "Settings", "accuracy", to=tmp_path)
    (first,) = saves(tmp_path)
    (first / "exported.pt").touch()
    session.run("Settings.rate, accuracy[0] = 2, torch.nan")
    for _ in range(3):
        session.save("model", "Settings", "accuracy", to=tmp_path)
    session.run("Settings.rate = 3")
    session.restore()
    assert session.pull("Settings.rate") == [2, 2]
    assert (first / "exported.pt").exists()


def test_a_save_after_a_recovery_keeps_what_the_dead_rank_had(session, tmp_path):
    session.run(faults.DDP_MODEL + "log = []")
    session.save("model", "optimizer", "log", to=tmp_path)
    loop = "for n in range(9):\n    step(model, optimizer, n)\n    if rank == 0:\n        log.append(n)\n"
    failure_of(session, loop + "        if n == 2: os._exit(1)", save_every=2)
    before = saves(tmp_path)[-1]
    session.recover()
    session.run(loop.replace("log.append(n)", "pass"), save_every=1)
    session.restore("log", source=before)
    assert session.pull("log") == [[0, 1], []]


def test_the_size_counts_plain_values(session):
    session.run("numbers = list(range(10**6))")
    assert "(9.8 MB)" in session.save("numbers")


def test_many_small_replicas_are_written_once_and_a_ranks_own_among_them_comes_back(session, tmp_path):
    make = "[torch.full((1000,), -1.0 - rank if index == 1099 else float(index)) for index in range(1100)]"
    session.run(f"many = {make}")
    session.save("many", to=tmp_path)
    written = sum(file.stat().st_size for file in saves(tmp_path)[0].glob("rank-*/*.distcp"))
    assert written < 1100 * 4000 * 1.75  # each tensor is an archive, with about 1.5 kB of headers
    session.run("many = None")
    session.restore()
    session.run(f"assert torch.equal(torch.stack(many), torch.stack({make}))")


PROBE = """
probe = nn.Linear(2, 2)
own_optimizer = torch.optim.SGD(probe.parameters(), 0.1)
def fit_the_probe(steps):
    for _ in range(steps if rank == 0 else 0):
        own_optimizer.step()
done = 0
"""


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("before_the_loop", [0, 7])
def test_steps_that_only_one_rank_takes_cost_no_periodic_save(session, tmp_path, is_saved, before_the_loop):
    session.run(faults.DDP_MODEL + PROBE + "if rank: del probe, own_optimizer")
    session.save("model", "optimizer", "done", *["probe", "own_optimizer"] * is_saved, to=tmp_path)
    cell = f"fit_the_probe({before_the_loop})\nfor done in range(1, 7):\n    step(model, optimizer, done)\n"
    session.run(cell + "    fit_the_probe(2)", save_every=3)
    found = []
    for save in saves(tmp_path):
        session.restore("done", source=save)
        found.append(session.pull("done"))
    assert found == [[3, 3], [6, 6]]


def test_training_another_model_leaves_the_folder_of_the_saved_one_alone(tmp_path, capsys):
    with nbdist.start(1, env={"CUDA_VISIBLE_DEVICES": ""}) as session:
        session.run(PRELUDE + faults.DDP_MODEL)
        session.save("model", "optimizer", to=tmp_path)
        before = saves(tmp_path)
        session.run("for number in range(4): step(twin, twin_optimizer, number)", save_every=1)
    assert saves(tmp_path) == before
    said = "".join(capsys.readouterr())
    assert said.count("--save-every does not count") == 1 and "saved nothing" not in said
