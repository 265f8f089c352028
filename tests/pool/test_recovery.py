"""What a report says of the training state, and %dist_recover."""

import importlib.util

import pytest

import nbdist
from support import faults, recovering, require
from support.faults import PRELUDE, failure_of
from support.recovering import obey

HALF_A_STEP = "optimizer.zero_grad()\nmodel(batch(2)).square().mean().backward()\nassert rank != 0\noptimizer.step()"
DIE = "if rank == {}: os._exit(1)\ndist.barrier()"


@pytest.fixture
def session(warm_pool):
    session = warm_pool(3)
    session.run(PRELUDE)
    return session


@pytest.fixture
def pair(warm_pool):
    session = warm_pool(2)
    session.run(PRELUDE)
    return session


def after_a_death(session, victim=1):
    assert failure_of(session, DIE.format(victim)).report.commands == ["%dist_recover"]
    return session.recover()


@pytest.mark.parametrize("kind", [*recovering.REPLICATED, *recovering.SHARDED])
def test_the_commands_give_the_weights_of_one_process_after_a_fault_at_any_line(session, kind):
    package = {"accelerate": "accelerate", "fabric": "lightning"}.get(kind, "torch")
    require(importlib.util.find_spec(package), f"needs {package}")
    recovering.check_every_line(session, kind)


@pytest.mark.parametrize(
    ("kind", "victim"), [("amp", 0), ("by hand", 1), ("accelerate", 2), ("fabric", 1), ("fsdp", 0), ("pipeline", 2)]
)
def test_training_goes_on_exactly_after_a_death(session, kind, victim):
    package = {"accelerate": "accelerate", "fabric": "lightning"}.get(kind, "torch")
    require(importlib.util.find_spec(package), f"needs {package}")
    recovering.check_a_death(session, kind, victim)


@pytest.mark.parametrize(
    ("hide", "name"),
    [
        ("held = {'runs': [(model, optimizer)]}\nget = lambda: held['runs'][0]", "`held['runs'][0][0]`"),
        ("get = (lambda net, opt: lambda: (net, opt))(model, optimizer)", "`net` inside `get`"),
        ("import functools\nget = functools.partial(tuple, [model, optimizer])", "inside `get`"),
        ("class Run: pair = model, optimizer\nget = lambda: Run.pair", "`Run.pair[0]`"),
    ],
)
def test_a_model_is_found_wherever_it_is_held(session, hide, name):
    session.run(f"{faults.DDP_MODEL}{hide}\ndel model, optimizer")
    error = failure_of(session, HALF_A_STEP.replace("model", "get()[0]").replace("optimizer", "get()[1]"))
    assert name in str(error) and "The replicas of" in str(error)
    obey(session, error.report)
    session.run("model, optimizer = get()\nstep(twin, twin_optimizer, 2)\n" + faults.TRAINS_AS_IF_UNDISTURBED)


def test_a_report_says_what_it_checked_and_what_it_could_not(session):
    session.run(faults.DDP_MODEL + "own = nn.Linear(2, 2)\nnn.init.constant_(own.bias, rank)\nlazy = nn.LazyLinear(2)")
    report = failure_of(session, "typo").report
    checked, unchecked, kept = report.pool
    assert "`model`, `optimizer`" in checked and "`own`" in unchecked and "`lazy`" in unchecked
    assert "intact" not in kept and report.commands == []
    faults.assert_works(session)


def test_a_rank_that_refused_to_step_on_a_nan_is_the_source(session):
    session.run(faults.DDP_MODEL)
    error = failure_of(session, HALF_A_STEP.replace(".mean()", ".mean().mul(float('nan'))"))
    obey(session, error.report)
    session.run(faults.TRAINS_AS_IF_UNDISTURBED)


def test_a_rank_whose_update_was_cut_short_is_never_the_source(session):
    session.run(faults.DDP_MODEL)
    spoil = "def spoil(*_):\n    model.module[0].bias.data += 1\n    raise MemoryError\n"
    spoil += "if rank == 0: hook = optimizer.register_step_pre_hook(spoil)\n"
    error = failure_of(session, spoil + HALF_A_STEP.replace("rank != 0", "rank == 0"))
    assert "On rank 0 an optimizer step of `model` was cut short" in str(error)
    obey(session, error.report)
    session.run("if rank == 0: hook.remove()\n" + faults.TRAINS_AS_IF_UNDISTURBED)


def test_replicas_that_differ_on_purpose_are_left_alone_unless_they_are_named(session):
    session.run(faults.DDP_MODEL + "with model.no_sync(): step(model, optimizer, 2)\nbefore = weights(model)")
    error = failure_of(session, "typo")
    assert error.report.commands == [] and "%dist_recover model" in str(error)
    session.recover()
    session.run("assert torch.equal(weights(model), before)")
    session.recover("model")
    assert session.diff("model, optimizer").entries == ()
    with pytest.raises(nbdist.OptionError, match="holds no model"):
        session.recover("kept")


def test_models_that_each_rank_trains_for_itself_are_left_alone(session):
    session.run(faults.DDP_MODEL + "model = build()\noptimizer = torch.optim.Adam(model.parameters())")
    session.run("step(model, optimizer, 1)")
    assert failure_of(session, HALF_A_STEP).report.commands == []


def test_training_on_without_the_repair_does_not_hide_the_need_for_it(session):
    session.run(faults.DDP_MODEL)
    failure_of(session, HALF_A_STEP)
    assert failure_of(session, "for n in range(9): step(model, optimizer, n)\ntypo").report.commands == [
        "%dist_recover"
    ]


def test_each_subgroup_is_mended_from_its_own_ranks_and_buffers_stay(warm_pool):
    session = warm_pool(4)
    groups = "group, _ = dist.new_subgroups(2)\n"
    wrap = "wrap = lambda net: DDP(net, process_group=group, broadcast_buffers=False)"
    session.run(PRELUDE + groups + faults.DDP_WITH_BUFFERS.replace("wrap = DDP", wrap))
    error = failure_of(session, HALF_A_STEP.replace("rank != 0", "rank != 2"))
    session.run("mean = model.module[1].running_mean.clone()")
    assert "Copied `model`, `optimizer` from rank 3 to rank 2." in session.recover() and error.report.commands
    session.run("assert torch.equal(mean, model.module[1].running_mean)\nstep(twin, twin_optimizer, 2)")
    after_a_death(session, 3)
    session.run(faults.TRAINS_AS_IF_UNDISTURBED + "assert dist.get_process_group_ranks(group)[0] == rank // 2 * 2")


def test_a_counter_of_steps_is_mended_with_the_weights(session):
    session.run(faults.DDP_MODEL + "import types\nrun = types.SimpleNamespace(global_step=2, right=0)")
    obey(session, failure_of(session, HALF_A_STEP + "\nrun.global_step += 1\nrun.right += 1").report)
    assert session.run("run.global_step, run.right").results == {0: "(3, 0)", 1: "(3, 1)", 2: "(3, 1)"}


def test_the_gradients_of_an_unfinished_step_can_be_looked_at_and_a_typo_keeps_those_of_a_healthy_cell(session):
    session.run(faults.DDP_MODEL)
    error = failure_of(session, "step(model, optimizer, 2)\nmodel(batch(3)).sum().backward()\ntypo")
    assert "drops the gradients" in str(error)
    session.run("bias = model.module[2].bias\nassert bias.grad is not None\nmodel(batch(3)).sum().backward()")
    session.restart(2)
    session.recover()
    session.run("if rank == 2: bias.grad = torch.full_like(bias, 6)")
    failure_of(session, "typo")
    session.run("model(batch(3)).sum().backward()\nassert bias.grad.tolist() == [12] * 4, bias.grad")


def test_shards_that_are_a_step_apart_are_named_and_an_old_save_is_not_advised(session):
    session.run(faults.FSDP_MODEL)
    session.save("model", "optimizer")
    report = failure_of(session, "step(model, optimizer, 2)\n" + HALF_A_STEP).report
    assert "`optimizer` took fewer steps on rank 0" in " ".join(report.pool)
    assert "2 optimizer steps old" in " ".join(report.pool) and report.commands == []


VARIABLES = """
import torch.utils.data as data, xml.dom.minidom, dataclasses, threading, random
torch.set_default_dtype(torch.float64)
random.seed(1)
os.chdir("/")
os.environ.update(SHARED="yes", OWN=str(rank))
print("side effect")
@dataclasses.dataclass(frozen=True)
class Config:
    rate: float
    rank: int
config, table, alias = Config(0.1, rank), torch.arange(5000), None
alias, is_main, shard, lock = table, rank == 1, torch.randperm(5000), threading.Lock()
loader = data.DataLoader(table, sampler=data.DistributedSampler(table, shuffle=False), batch_size=2)
def scaled(x): return x * config.rate
if rank == 1: only_here = 1
if rank == 0: never_there = 1
"""


@pytest.mark.parametrize("size", [2, 3])
def test_a_replaced_rank_gets_what_is_equal_and_is_told_what_was_its_own(pool, size):
    session = pool(size)
    session.run(PRELUDE + VARIABLES)
    session.push(part=list(range(100)), scatter=True)
    lacks = after_a_death(session).partition("lacks")[2]
    lost = ["kept", "is_main", "shard", "lock", "only_here", "part"]
    assert [name for name in lost if f"`{name}`" not in lacks] == [] and lacks.count("`") == 2 * len(lost), lacks
    result = session.run(
        f"assert globals().keys().isdisjoint({[*lost, 'never_there']})\n"
        "assert alias is table and isinstance(config, Config) and config.rank == 1 and xml.dom.minidom\n"
        "assert next(iter(loader)).tolist() == [1, 1 + world_size] and torch.ones(1).dtype is torch.float64\n"
        "assert (os.getcwd(), os.environ['SHARED'], os.environ.get('OWN')) == ('/', 'yes', None)\n"
        "config = Config(2, 1)\nassert scaled(2) == 4",
        ranks=1,
    )
    assert result.stdout == {1: ""}
    assert len(set(session.run("random.random()").results.values())) == 1


def test_with_one_survivor_what_was_never_compared_is_named(pair):
    pair.run("count = 0")
    failure_of(pair, "count += 1\nnew = rank\n" + DIE.format(1))
    text = pair.recover()
    assert "`new` (not known to be equal on the ranks)" in text and "It has rank 0's `count`" in text


def test_a_trainer_comes_back_without_the_parts_that_were_its_own(session):
    session.run(
        faults.DDP_MODEL + "import tempfile, types\n"
        "model.module[0].bias.register_hook(lambda gradient: gradient * 0)\noptimizer.extra = 7\n"
        "run = types.SimpleNamespace(model=model, opt=optimizer, rank=rank, data=batch(0))\n"
        "run.log = tempfile.TemporaryFile()"
    )
    text = after_a_death(session)
    assert "`run.data`" in text and "`run.log` (cannot be copied: TypeError" in text
    session.run(
        "assert list(vars(run)) == ['model', 'opt', 'rank'] + ['data', 'log'] * (rank != 1)\n"
        "assert run.rank == rank and run.model is model and run.opt.extra == 7\n"
        "step(model, optimizer, 2)\nassert not model.module[0].bias.grad.any()"
    )
    assert session.diff("model, optimizer").entries == ()


def test_a_death_between_cells_and_a_second_one_are_mended_by_the_one_command(session):
    session.run(faults.DDP_MODEL)
    session.restart(1)
    error = failure_of(session, "model")
    assert error.report.commands == ["%dist_recover"]
    failure_of(session, "import os\n" + DIE.format("1 or rank == 2"))
    session.recover()
    session.run(faults.TRAINS_AS_IF_UNDISTURBED)


def test_the_source_that_a_report_names_stays_the_source_after_other_cells(pair):
    pair.run(faults.DDP_MODEL)
    assert "from rank 1" in str(failure_of(pair, "if rank == 0:\n    model.module[0].bias.data.zero_()\n    1 / 0"))
    pair.run("print(rank)")
    pair.recover()
    pair.run(faults.TRAINS_AS_IF_UNDISTURBED)


def test_a_counter_is_mended_when_only_it_is_behind(pair):
    pair.run(faults.DDP_MODEL + "steps = 2")
    error = failure_of(pair, "step(model, optimizer, 2)\nassert rank == 0\nsteps += 1")
    assert "intact" not in str(error)
    obey(pair, error.report)
    assert pair.pull("steps") == [3, 3]


def test_a_compiled_model_with_values_of_its_own_comes_back_and_flags_are_named(session):
    session.run(faults.DDP_WITH_BUFFERS + "model.module.last = batch(0)\nmodel = torch.compile(model, backend='eager')")
    failure_of(session, "is_main = rank == 0\n" + DIE.format(0))
    borrowed = session.recover().partition("It has rank 1's")[2]
    assert "`model.last`" in borrowed and "`is_main`" in borrowed
    session.run("step(model, optimizer, 2)")
    assert session.diff("list(model.parameters())").entries == ()


def test_a_death_in_the_middle_of_an_epoch_under_accelerate(pair):
    require(importlib.util.find_spec("accelerate"), "needs accelerate")
    pair.run(
        "from accelerate import Accelerator\nacc, net = Accelerator(), nn.Linear(1, 1)\n"
        "rows = torch.utils.data.DataLoader(torch.arange(8.0).view(8, 1))\n"
        "net, opt, rows = acc.prepare(net, torch.optim.SGD(net.parameters()), rows)\n"
        "def epoch(dies):\n    for x in rows:\n        if dies: os._exit(1)\n"
        "        acc.backward(net(x).sum())\n        opt.step()\n    return x.item(), acc.process_index"
    )
    failure_of(pair, "epoch(dies=rank == 1)")
    pair.recover()
    assert pair.run("epoch(dies=False)").results == {0: "(6.0, 0)", 1: "(7.0, 1)"}
    assert pair.diff("net").entries == ()


def test_a_rank_that_was_refilled_by_hand_can_be_the_source_later(pair):
    pair.restart(1)
    pair.run(PRELUDE + faults.DDP_MODEL + "globals()[1] = 'an odd key'")
    after_a_death(pair, 0)
    pair.run("globals().pop(1, None)\n" + faults.TRAINS_AS_IF_UNDISTURBED)


def test_a_mesh_that_is_built_again_after_a_death_uses_the_same_groups_on_every_rank(warm_pool):
    recovering.check_a_death(warm_pool(4), "mesh", victim=1)


def test_replicas_without_a_wrapper_are_mended_in_the_first_step_after_a_death(session):
    session.run(recovering.TRAINER)
    recovering.begin_training(session, "by hand")
    after_a_death(session)
    obey(session, failure_of(session, "trainer.train(2, (1, 'before step', 0, 'raise'))").report)
    recovering.assert_trains_on(session)


def test_a_zero_step_that_no_rank_finished_is_completed_by_the_owners(pair):
    pair.run(recovering.TRAINER + "\ntrainer = Trainer('zero')\ntrainer.train(2)")
    pair.run("zero = trainer.optimizer\nzero._sync_params = lambda: (vars(zero).pop('_sync_params'), 1 / 0)")
    error = failure_of(pair, "trainer.train(1)")
    assert "copies from the ranks that update each parameter" in str(error)
    assert "cut short" not in pair.recover()
    pair.run("trainer.schedule.step()\ntrainer.check()\ntrainer.train(2)\ntrainer.check()")


def test_a_copy_of_a_step_that_was_cut_short_everywhere_is_not_called_sound(pair):
    pair.run(faults.DDP_MODEL + "step(model, optimizer, 0)")
    pair.run("optimizer.register_step_post_hook(lambda *_: (model.module[0].bias.data.add_(rank), 1 / 0))")
    failure_of(pair, "step(model, optimizer, 1)")
    assert "may be half done" in pair.recover()
