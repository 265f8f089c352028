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


CUT_AT = """
import inspect, sys
def cut_at(function, text):
    "Take a step, and stop it as a second press of stop would, before the line of `function` that has this text."
    lines, first = inspect.getsourcelines(function := inspect.unwrap(function))
    number = first + next(index for index, line in enumerate(lines) if text in line)
    def trace(frame, event, argument):
        if (frame.f_code.co_filename, frame.f_lineno) == (function.__code__.co_filename, number):
            raise KeyboardInterrupt
        return trace
    sys.settrace(trace)
    try:
        trainer.train(1)
    finally:
        sys.settrace(None)
from torch.optim.adam import _single_tensor_adam as adam
from torch.optim.lr_scheduler import LambdaLR
"""
IN_ADAM = "cut_at(adam, 'exp_avg.lerp_')"
IN_THE_SCHEDULER = "cut_at(LambdaLR.get_lr, 'base_lr * lmbda')"


def cut_short(session, kind, cut, line):
    """Rank 0, which would win a tie, is cut inside a step that rank 1 has not begun."""
    session.run(recovering.TRAINER + CUT_AT)
    save_every = recovering.begin_training(session, kind)
    cell = f"{cut} if rank == 0 else trainer.train(1, (1, {line!r}, 0, 'raise'))"
    return failure_of(session, cell, save_every=save_every)


def test_an_optimizer_that_was_cut_before_it_changed_a_weight_is_not_the_source(pair):
    error = cut_short(pair, "ddp", IN_ADAM, "before step")
    assert "On rank 0 an optimizer step" in str(error) and "copies from rank 1" in str(error)
    obey(pair, error.report)
    recovering.assert_trains_on(pair)


def test_a_scheduler_that_has_counted_its_step_and_not_set_the_rates_is_not_the_source(pair):
    error = cut_short(pair, "ddp", IN_THE_SCHEDULER, "before schedule")
    assert "copies from rank 1" in str(error) and "cut short" not in pair.recover()
    pair.run("trainer.schedule.step()")
    recovering.assert_trains_on(pair)


def test_a_scheduler_that_was_cut_on_every_rank_is_named(pair):
    pair.run(recovering.TRAINER + CUT_AT + "trainer = Trainer('ddp')")
    assert "On ranks 0-1 a scheduler's step of `trainer.model`" in str(failure_of(pair, IN_THE_SCHEDULER))


def test_a_shard_of_an_optimizer_that_was_cut_short_is_restored_although_the_weights_are_equal(pair):
    error = cut_short(pair, "zero", IN_ADAM, "before step")
    assert "On rank 0 an optimizer step" in str(error) and error.report.commands == ["%dist_restore"]
    obey(pair, error.report)
    recovering.assert_trains_on(pair)


def test_a_stop_inside_torchs_own_clean_up_leaves_gradients_on(pair):
    pair.run(faults.DDP_MODEL)
    pair.run("def stop(*_):\n    torch.set_grad_enabled(False)\n    raise KeyboardInterrupt")
    failure_of(pair, "with optimizer.register_step_post_hook(stop): step(model, optimizer, 2)")
    pair.run("assert torch.is_grad_enabled()")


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


COUNTING = """
import types
run = types.SimpleNamespace(n=2, skipped_steps=0)
def train(until, fails_at=None):
    while run.n < until:
        optimizer.zero_grad()
        model(batch(run.n)).square().mean().backward()
        assert (rank, run.n) != (0, fails_at)
        optimizer.step()
        run.skipped_steps += rank > 0 and run.n == 3
        run.n += 1
"""


def test_an_integer_is_moved_on_if_it_has_counted_the_steps_and_is_named_if_not(session):
    session.run(faults.DDP_MODEL + COUNTING)
    error = failure_of(session, "config = {'local_rank': rank}\ntrain(9, fails_at=6)")
    assert "local_rank']`" not in str(error)
    assert "moves `run.n` on" in str(error) and "`run.skipped_steps` (0 on rank 0, 1 on ranks 1-2)" in str(error)
    session.run("print(run)")
    assert "`run.skipped_steps`" in session.recover()
    assert session.run("run.n, run.skipped_steps").results == {0: "(7, 0)", 1: "(7, 1)", 2: "(7, 1)"}


def test_an_old_faults_mend_is_not_applied_to_a_new_run(pair):
    pair.run(faults.DDP_MODEL + COUNTING)
    failure_of(pair, "train(9, fails_at=6)")
    pair.run(faults.DDP_MODEL + "run.n = 2\ntrain(6)")
    assert "Moved" not in pair.recover()
    assert pair.pull("run.n") == [6, 6]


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
    lost = ["kept", "is_main", "shard", "lock", "only_here", "part", "os.environ['OWN']"]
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
    assert "`new` (not known to be equal on the ranks)" in text and "last compared: `count`." in text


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
    error = failure_of(
        pair, "for n in range(3):\n    step(model, optimizer, n)\n    assert not rank or n < 2\n    steps += 1"
    )
    assert "intact" not in str(error)
    obey(pair, error.report)
    assert pair.pull("steps") == [5, 5]


def test_a_compiled_model_with_values_of_its_own_comes_back_and_a_new_flag_does_not(session):
    session.run(faults.DDP_WITH_BUFFERS + "model.module.last = batch(0)\nmodel = torch.compile(model, backend='eager')")
    failure_of(session, "is_main = rank == 0\n" + DIE.format(0))
    text = session.recover()
    assert "`model._orig_mod.module.last`" in text.partition("stand in")[2] and "running_mean" in text, text
    assert "`is_main` (not known to be equal on the ranks)" in text and "Checked" not in text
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


def test_accelerate_on_a_new_rank_knows_which_process_it_is(pool):
    require(importlib.util.find_spec("accelerate"), "needs accelerate")
    session = pool(2)
    session.run(PRELUDE + "from accelerate import Accelerator, PartialState\nacc = Accelerator(cpu=True)")
    place = "acc.process_index, acc.is_main_process, acc.num_processes, str(vars(PartialState()))"
    before = session.pull(place)
    after_a_death(session)
    assert session.pull(place) == before and before[1][:3] == (1, False, 2)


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


@pytest.mark.parametrize("in_the_last_cell", [False, True])
def test_a_variable_that_leads_to_other_parameters_on_each_rank_does_not_cost_the_model(session, in_the_last_cell):
    session.run("torch.manual_seed(0)\nmodel = torch.nn.Linear(2, 2)\np = None")
    choose = "p = model.bias if rank == 1 else model.weight\n"
    session.run("" if in_the_last_cell else choose)
    failure_of(session, choose * in_the_last_cell + DIE.format(2 if in_the_last_cell else 1))
    assert "`p` (its own)" in session.recover().partition("lacks")[2]
    assert session.diff("model").entries == ()


def test_a_view_of_a_dict_that_has_been_copied_once_does_not_cost_the_model(session):
    session.run("torch.manual_seed(0)\nmodel = torch.nn.Linear(2, 2)\nview = {model.weight: 1}.values()")
    for victim in (1, 2, 1):
        assert "`model`" not in after_a_death(session, victim).partition("lacks")[2]


def test_a_rank_does_not_get_the_model_that_another_has_picked_from_a_common_list(session):
    session.run("torch.manual_seed(0)\nmodels = [torch.nn.Linear(2, 2) for _ in range(3)]\nmine = models[rank]")
    session.run("optimizer = torch.optim.SGD(mine.parameters())")
    after_a_death(session)
    assert [session.ranks_that_define(name) for name in ("mine", "optimizer")] == [[0, 2], [0, 2]]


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


HALVES = """
class Halves(torch.optim.Optimizer):
    "Each rank keeps the momentum of its share of each parameter, as distributed Muon does."
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})
    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            mine, grad = (t.chunk(world_size)[rank] for t in (p, p.grad))
            momentum = self.state[p].setdefault("momentum", torch.zeros_like(grad)).lerp_(grad, 0.1)
            dist.all_gather(list(p.chunk(world_size)), mine - momentum)
class Whole(Halves):
    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p -= self.state[p].setdefault("momentum", torch.zeros_like(p)).lerp_(p.grad, 0.1)
def momenta():
    return [state["momentum"].tolist() for state in optimizer.state.values()]
del twin, twin_optimizer, optimizer
"""
BUILD = "optimizer = {}(model.parameters())\nschedule = torch.optim.lr_scheduler.StepLR(optimizer, 9)\n"
TRAIN = "for n in range(3): step(model, optimizer, n)\n"


@pytest.mark.parametrize("cells_that_pass", [0, 1, 2])
def test_an_optimizer_that_is_sharded_by_hand_is_never_given_to_a_new_rank(pair, cells_that_pass):
    pair.run(faults.DDP_MODEL + HALVES)
    cells = [BUILD.format("Halves"), TRAIN]
    for cell in cells[:cells_that_pass]:
        pair.run(cell)
    failure_of(pair, "".join(cells[cells_that_pass:]) + DIE.format(1))
    text = pair.recover()
    assert "`optimizer`, `schedule`" in text.partition("lacks")[2] and "Checked" not in text, text
    assert [pair.ranks_that_define(name) for name in ("optimizer", "schedule", "model")] == [[0], [0], [0, 1]]


def test_an_optimizer_that_has_each_ranks_share_of_the_parameters_is_not_given_to_a_new_rank(pair):
    pair.run(faults.DDP_MODEL + "del optimizer")
    failure_of(pair, "optimizer = torch.optim.Adam(list(model.parameters())[rank::2])\n" + TRAIN + DIE.format(1))
    assert "`optimizer` (an optimizer that may be sharded" in pair.recover()


def test_an_optimizer_from_a_cell_moves_once_it_was_seen_to_be_equal(pair):
    pair.run(faults.DDP_MODEL + HALVES + BUILD.format("Whole") + TRAIN)
    pulled = pair.pull("optimizer", 0)
    assert type(pulled).__name__ == "Whole" and len(pulled.state) == 4
    failure_of(pair, TRAIN + DIE.format(1))
    assert "`optimizer`" in pair.recover().partition("last compared:")[2].partition("lacks")[0]
    pair.run("calls = []\noptimizer.register_step_pre_hook(lambda *_: calls.append(1))\n" + TRAIN)
    assert pair.pull("calls") == [[1, 1, 1]] * 2 and pair.diff("model, optimizer").entries == ()


def test_an_optimizer_that_was_never_compared_is_copied_when_it_is_named(pair):
    pair.run(faults.DDP_MODEL + HALVES)
    failure_of(pair, BUILD.format("Whole") + TRAIN + DIE.format(1))
    assert "build it again on that rank alone" in pair.recover()
    pair.run(BUILD.format("Whole"), ranks=1)
    pair.recover("optimizer")
    assert pair.diff("model, optimizer").entries == ()


@pytest.mark.parametrize("earlier", ["", TRAIN], ids=["in its first step", "later"])
def test_an_exception_never_costs_a_rank_its_shard_of_an_optimizer(pair, earlier):
    pair.run(faults.DDP_MODEL + HALVES + BUILD.format("Halves"))
    error = failure_of(pair, earlier + HALF_A_STEP)
    assert "not at the same step of `optimizer`" in str(error), str(error)
    before = pair.pull("momenta()")
    assert "Its state is left alone" in pair.recover()
    pair.recover("model")
    assert pair.pull("momenta()") == before and before[0] != before[1]


def test_an_optimizer_from_a_cell_that_was_equal_before_an_exception_is_mended(pair):
    pair.run(faults.DDP_MODEL + HALVES)
    obey(pair, failure_of(pair, BUILD.format("Whole") + TRAIN + HALF_A_STEP).report)
    assert pair.diff("model, optimizer").entries == ()


def test_no_value_is_invented_for_rank_zero(session):
    session.run(
        faults.DDP_MODEL + "import types\nfrom torch.utils.data import random_split\ntorch.manual_seed(rank)\n"
        "history, config, run = [], {'every': 0}, types.SimpleNamespace(model=model)\n"
        "class CFG: is_main = rank == 0\nclass Data: rows = batch(0)\ndata = Data()\n"
        "def log():\n    if rank == 0: history.append(1); run.best = 1"
    )
    session.run("log()")
    cell = (
        "every = config['every'] = 100 if rank == 0 else 1\nnew = {'every': every}\nclass Late: is_main = rank == 0\n"
    )
    failure_of(session, cell + DIE.format(0))
    given, _, lacks = session.recover().partition("lacks")
    lost = ["history", "every", "new", "Late", "Data", "data"]
    assert [name for name in [*lost, "run.best"] if f"`{name}`" not in lacks] == [], lacks
    assert "`config`" in given.partition("Unchanged")[0].partition("last compared:")[2], given
    assert "`CFG.is_main`" in given and "random_split" not in given + lacks
    session.run(f"assert globals().keys().isdisjoint({lost}) and CFG.is_main and random_split", ranks=0)


def test_every_value_that_comes_from_a_survivor_is_named(pair):
    pair.run("globals().update({f'v{n}': [n] for n in range(100)})\nfrom math import pi")
    failure_of(pair, "if rank == 1: v7.append(1)\n" + DIE.format(1))
    text = pair.recover()
    assert [name for name in ("pi", "ones", *(f"v{n}" for n in range(100))) if f"`{name}`" not in text] == []


def test_a_moving_average_survives_two_deaths_of_one_rank(pair):
    pair.run(
        faults.DDP_MODEL + "average = copy.deepcopy(model.module)\n"
        "def train():\n    step(model, optimizer, 2)\n"
        "    for old, new in zip(average.parameters(), model.parameters()): old.data.lerp_(new.data, 0.1)"
    )
    for _ in range(2):
        failure_of(pair, "train()\n" + DIE.format(1))
        assert "`average`" in pair.recover().partition("lacks")[0]
        assert pair.diff("average").entries == ()


def test_replicas_that_were_seen_to_differ_stay_lost_unless_a_fault_drove_them_apart(pair):
    pair.run(faults.DDP_MODEL + "with twin.no_sync(): step(twin, twin_optimizer, 2)")
    failure_of(pair, HALF_A_STEP)
    pair.run("pass")
    assert "`twin`, `twin_optimizer`" in after_a_death(pair, 0).partition("lacks")[2]
    assert (pair.ranks_that_define("model"), pair.ranks_that_define("twin")) == ([0, 1], [1])


def test_buffers_that_differ_are_not_called_equal(pair):
    pair.run(faults.DDP_WITH_BUFFERS)
    assert "equal across the ranks, apart from the buffers of `model`" in str(failure_of(pair, "typo"))


def test_a_survivors_random_state_is_named_and_left_as_it_was(pair):
    pair.run("import random, numpy\ntorch.manual_seed(0)\nrandom.seed(rank)\nnumpy.random.seed(rank)")
    pair.run("from random import shuffle\nfrom numpy.random import rand")
    states = "torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist()"
    before = pair.pull(states, 0)
    text = after_a_death(pair)
    assert "It has rank 0's random state (torch)" in text and "is new (NumPy, Python)" in text
    survivor, new = pair.pull(states)
    assert survivor == before and [one == other for one, other in zip(new, before, strict=True)] == [True, False, False]
    pair.run("assert shuffle is random.shuffle and rand is numpy.random.rand")


@pytest.mark.parametrize("kind", ["amp", "accelerate"])
def test_a_copy_does_not_look_different_from_its_source_when_that_dies_next(pair, kind):
    require(kind == "amp" or importlib.util.find_spec(kind), f"needs {kind}")
    pair.run(recovering.TRAINER)
    recovering.begin_training(pair, kind)
    for victim in (0, 1):
        text = after_a_death(pair, victim)
        assert "`trainer" not in text.partition("lacks")[2] and "stand in" not in text, text
    recovering.assert_trains_on(pair)
